"""Every `python` block of the docs runs as a script, and every link leads somewhere."""

import pathlib
import re
import subprocess
import sys

import pytest

import shardwise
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


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.M | re.S)


def anchors_of(page):
    headings = re.findall(r"^#+ (.+)", prose_of(page), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def leads_somewhere(link, page):
    file, _, anchor = link.partition("#")
    target = page.parent / file if file else page
    if target.name == "api.md" and anchor:  # its headings are generated from the public names
        package, name, *method = anchor.split(".")
        is_public = package == "shardwise" and name in shardwise.__all__
        return is_public and all(hasattr(getattr(shardwise, name), each) for each in method)
    return target.exists() and (not anchor or anchor in anchors_of(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)", prose_of(page))
    assert [link for link in links if not leads_somewhere(link, page)] == []


def test_the_navigation_lists_every_page():
    listed = re.findall(r"[\w-]+\.md$", (ROOT / "mkdocs.yml").read_text("utf-8"), re.M)
    assert sorted(listed) == sorted(page.name for page in ROOT.glob("docs/*.md"))
