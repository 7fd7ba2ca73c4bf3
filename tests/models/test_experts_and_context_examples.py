import pathlib
import subprocess
import sys

import pytest

EXAMPLES = pathlib.Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("command", ["experts.py --steps 2", "long_context.py --length 301"])
def test_the_example_equals_one_process(command):
    script, *options = command.split()
    done = subprocess.run([sys.executable, EXAMPLES / script, *options], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.splitlines()[-1].startswith("2 ranks")
