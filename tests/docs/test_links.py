"""Checks the relative links of the manual."""

import re

import pytest

from tests.support.manual import PAGES, ROOT


def read_prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def get_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", read_prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in get_anchors(target), link


def test_readme_links_to_every_page():
    linked_pages = set(re.findall(r"\(docs/([\w-]+\.md)\)", read_prose(ROOT / "README.md")))
    assert linked_pages == {page.name for page in ROOT.glob("docs/*.md")}
