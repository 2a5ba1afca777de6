"""Reading the manual's pages: their code blocks, tables, headings and links."""

import re
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import pairwise
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parent.parent
PAGES = ["README.md", "CONTRIBUTING.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]


@dataclass(frozen=True)
class Block:
    language: str
    text: str
    lead: str
    """The paragraph before it."""


@dataclass(frozen=True)
class Table:
    heading: str
    """Of the section that it stands in."""
    titles: list[str]
    rows: list[list[str]]

    @property
    def names(self):
        """The code in its first column."""
        return {name for row in self.rows for name in code_in(row[0])}


class Page:
    def __init__(self, name):
        self.path = ROOT / name
        self._tokens = MarkdownIt().enable("table").parse(self.path.read_text())
        self._inline = [child for token in self._tokens for child in token.children or ()]

    @cached_property
    def blocks(self):
        found, lead = [], ""
        for token in self._tokens:
            if token.type == "fence":
                found.append(Block(token.info, token.content, lead))
            if token.type in ("fence", "inline"):
                lead = token.content if token.type == "inline" else ""
        return found

    @cached_property
    def tables(self):
        found, heading, rows = [], "", []
        for before, token in pairwise(self._tokens):
            if before.type == "heading_open":
                heading = token.content.replace("`", "")
            elif token.type == "tr_open":
                rows.append([])
            elif before.type in ("th_open", "td_open"):
                rows[-1].append(token.content)
            elif token.type == "table_close":
                found.append(Table(heading, rows[0], rows[1:]))
                rows = []
        return found

    @property
    def code(self):
        """What stands between backticks, outside the blocks."""
        return [token.content for token in self._inline if token.type == "code_inline"]

    @property
    def links(self):
        return [
            token.attrs.get("href") or token.attrs["src"]
            for token in self._inline
            if token.tag in ("a", "img") and token.attrs
        ]

    @property
    def anchors(self):
        headings = [token.content for before, token in pairwise(self._tokens) if before.type == "heading_open"]
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    def names_under(self, heading):
        return {name for table in self.tables if table.heading == heading for name in table.names}


page = cache(Page)


def code_in(text):
    return re.findall(r"`([^`]+)`", text)
