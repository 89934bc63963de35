"""Parses the Markdown pages of the manual."""

from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


class CodeBlock(NamedTuple):
    page: str
    line: int
    language: str
    code: str

    def __str__(self):
        return f"{self.page}:{self.line}"


def _parse_page(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def _list_code_spans(token):
    return [span.content for span in token.children or [] if span.type == "code_inline"]


def list_code_blocks(page):
    """Return the fenced and indented blocks of `page`. The default language is bash."""
    return [
        CodeBlock(page.name, token.map[0] + 1, token.info.strip() or "bash", token.content)
        for token in _parse_page(page)
        if token.type in ("fence", "code_block")
    ]


def list_inline_code(page):
    """Return the inline code spans of `page`."""
    return [span for token in _parse_page(page) for span in _list_code_spans(token)]


def list_table_keys(page):
    """Return the inline code spans in the first column of the tables of `page`, without their headers."""
    tokens = _parse_page(page)
    return [
        span
        for row, cell, content in zip(tokens, tokens[1:], tokens[2:], strict=False)
        if (row.type, cell.type) == ("tr_open", "td_open")
        for span in _list_code_spans(content)
    ]
