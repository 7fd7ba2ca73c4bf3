"""Every `python` block of the docs runs as a script."""

import pathlib
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

ROOT = pathlib.Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
BLOCKS = {
    f"{page.name}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S), 1)
}


def run_block(code, folder):
    (folder / "example.py").write_text(code, "utf-8")
    return subprocess.run([sys.executable, "example.py"], cwd=folder, capture_output=True, text=True, timeout=300)


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    """The selected blocks, two at a time: each spends most of its time importing, on one core."""
    names = [item.callspec.params["name"] for item in request.session.items if item.function is test_example_runs]
    with ThreadPoolExecutor(2) as pool:
        yield {name: pool.submit(run_block, BLOCKS[name], tmp_path_factory.mktemp("docs")) for name in names}


@pytest.mark.parametrize("name", BLOCKS)
def test_example_runs(name, runs):
    run = runs[name].result()
    assert run.returncode == 0, run.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.M | re.S)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
