"""The examples for Trainer and TRL, with the real weights of SmolLM2-135M-Instruct."""

import pathlib
import re
import shutil

import pytest

from tests.scripts import run_spawning_script

EXAMPLES = pathlib.Path(__file__).parents[2] / "examples"


def test_trainer_stops_resumes_on_another_mesh_and_saves_what_one_process_gets(tmp_path, capfd):
    run_spawning_script(EXAMPLES / "trainer.py", tmp_path / "run", "--steps", 3, folder=tmp_path)
    moved, apart = map(float, re.search(r"by up to (\S+)\. .* within (\S+)\.\n", capfd.readouterr().out).groups())
    assert apart < moved / 20
    shutil.rmtree(tmp_path / "run")  # gigabytes


@pytest.mark.slow
def test_sft_teaches_an_adapter(tmp_path, capfd):
    run_spawning_script(EXAMPLES / "sft.py", tmp_path / "adapter", folder=tmp_path)
    before, after = map(float, re.search(r"text: (\S+) without the adapter, (\S+)", capfd.readouterr().out).groups())
    assert after < before
