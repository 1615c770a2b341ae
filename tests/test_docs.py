"""Every Python block of the manual runs, and every link leads somewhere."""

import re

import pytest

from tests.processes import ROOT, run

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```$", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def runnable_pages():
    """Each page starts its frameworks anew, so only the README is among the quick tests."""
    for page in filter(blocks, PAGES):
        marks = [] if page.parent == ROOT else [pytest.mark.integration]
        yield pytest.param(page, id=page.name, marks=marks)


@pytest.mark.parametrize("page", list(runnable_pages()))
def test_a_pages_blocks_run_in_order(page, tmp_path):
    script = tmp_path / "page.py"
    script.write_text("\n".join(blocks(page)), "utf-8")
    run(["python", script], cwd=tmp_path)


def anchors(page):
    titles = re.findall(r"^#+ (.*)$", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_every_variable_that_the_product_names_is_documented():
    sources = [*(ROOT / "polyaccel").rglob("*.py"), *(ROOT / "backends").rglob("*.py")]
    pattern = re.compile(r"\bPOLYACCEL_[A-Z_]+")
    named = {name for source in sources for name in pattern.findall(source.read_text("utf-8"))}
    assert named == set(pattern.findall((ROOT / "docs" / "environment.md").read_text("utf-8")))
