"""Every `python` block of the docs runs as a script."""

import pathlib
import re
import subprocess
import sys

import pytest

from tests.scripts import run_spawning_script

ROOT = pathlib.Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
BLOCKS = {
    f"{page.name}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S), 1)
}


@pytest.mark.parametrize("name", BLOCKS)
def test_example_runs(name, tmp_path):
    script = tmp_path / "example.py"
    script.write_text(BLOCKS[name], "utf-8")
    if "shardwise.spawn(" in BLOCKS[name]:
        run_spawning_script(script, folder=tmp_path)
    else:  # it may start a job in its own process
        subprocess.run([sys.executable, script], cwd=tmp_path, check=True, timeout=300)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.M | re.S)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
