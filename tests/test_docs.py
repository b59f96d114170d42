"""The manual and the design notes lead where they say."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PATTERNS = ("*.md", "docs/*.md", "training/*.md", "csrc/**/*.md", "lightx2v_xpu/**/*.md")
PAGES = sorted(page for pattern in PATTERNS for page in ROOT.glob(pattern))


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text(encoding="utf-8"))


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"(?m)^#+ (.+)", prose(page))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_relative_links_resolve(page):
    links = re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page))
    assert [link for link in links if not resolves(page, link)] == []


def test_the_pages_that_the_code_names_exist():
    sources = (path for folder in ("lightx2v_xpu", "benchmarks", "tools") for path in (ROOT / folder).rglob("*.py"))
    named = {page for path in sources for page in re.findall(r"\b\w+/[\w/-]+\.md\b", path.read_text(encoding="utf-8"))}
    bases = (ROOT, ROOT / "lightx2v_xpu")
    assert named
    assert [page for page in named if not any((base / page).exists() for base in bases)] == []
