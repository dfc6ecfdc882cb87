"""The docs' relative links, anchors, and named source paths and definitions resolve."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = sorted([ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("plugins/*/README.md")])
FOLDERS = "benchmarks|docker|docs|examples|gateway|plugins|protos|services|tests"
SOURCE_PATH = re.compile(rf"(?<![\w/.-])(?:{FOLDERS})/[\w./-]*\w")

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    """As GitHub derives them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(page, text, link):
    """A link to a Python file whose text is a name in backticks says that the file defines that name."""
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    if not target.exists():
        return False
    if target.suffix == ".py" and re.fullmatch(r"`[\w.]+`", text) and not text.endswith(".py`"):
        defined = re.findall(r"\b(?:class|def) (\w+)", target.read_text())
        return set(text.strip("`").split(".")) <= set(defined)
    return not anchor or anchor in anchors(target)


@every_page
def test_links_resolve(page):
    links = re.findall(r"\[([^\[\]]*)\]\((?!https?://)([^)\s]+)\)", prose(page))
    assert [(text, link) for text, link in links if not leads_somewhere(page, text, link)] == []


@every_page
def test_named_source_paths_exist(page):
    named = SOURCE_PATH.findall(re.sub(r"\]\([^)\s]+\)", "]", page.read_text()))
    assert [path for path in named if not ((ROOT / path).exists() or (page.parent / path).exists())] == []


def test_the_readme_leads_to_every_page():
    linked = set(re.findall(r"\(docs/([\w-]+\.md)", (ROOT / "README.md").read_text()))
    assert {page.name for page in ROOT.glob("docs/*.md")} == linked
