"""Draws blocks as Markdown, for a CI job's page. Names are never interpreted as markup."""

import re
from collections.abc import Iterable, Sequence
from functools import partial
from typing import TextIO

from ci_gpu.model.phrasing import SHORT_NAME_CHARACTERS, WHOLE_NAME_CHARACTERS
from ci_gpu.model.plain_text import plain
from ci_gpu.model.units import KIB
from ci_gpu.report.blocks import (
    Block,
    Bullets,
    Cell,
    Item,
    Lines,
    Listing,
    Name,
    Notice,
    Notices,
    Room,
    Section,
    Table,
    Text,
    Timelines,
)
from ci_gpu.report.formats.markdown_text import code, escape, sentence, table
from ci_gpu.report.formats.style import Style
from ci_gpu.report.formats.text_timelines import timeline_lines
from ci_gpu.report.sections.all_sections import summary_sections
from ci_gpu.report.types import Report

_ROOM = Room(most_rows=20, is_wide=True)
_MOST_BYTES_WITH_WHOLE_NAMES = 512 * KIB  # CI sites accept 1 MiB, which the result of a budget shares
_ICONS = {"error": "❌", "warning": "⚠️", "advice": "💡"}
_SHORTEST_FENCE = 3


def write(report: Report, stream: TextIO) -> None:
    """Writes the report as Markdown."""
    stream.write(render(report))


def render(report: Report) -> str:
    """Returns the report as Markdown."""
    return as_markdown(summary_sections(report, _ROOM)) + "\n"


def as_markdown(blocks: Iterable[Block]) -> str:
    """Draws the blocks. Long names lose their middle only if a CI site would otherwise refuse the page."""
    blocks = list(blocks)
    text = _MarkdownDrawer(WHOLE_NAME_CHARACTERS).blocks(blocks)
    if len(text.encode()) <= _MOST_BYTES_WITH_WHOLE_NAMES:
        return text
    return _MarkdownDrawer(SHORT_NAME_CHARACTERS).blocks(blocks)


class _MarkdownDrawer:
    """Draws each type of block, with names of at most the given length."""

    def __init__(self, name_characters: int) -> None:
        self._code = partial(code, most=name_characters)
        self._sentence = partial(sentence, most=name_characters)

    def blocks(self, blocks: Sequence[Block]) -> str:
        """The blocks, with an empty line between them."""
        return "\n\n".join(filter(None, map(self._block, blocks)))

    def _block(self, block: Block) -> str:
        match block:
            case Section():
                return self._section(block)
            case Text():
                words = self._sentence(block.words)
                return f"> {words}" if block.tone == "warning" else words
            case Bullets():
                return "\n".join(f"- {self._sentence(item.words)}" for item in block.items)
            case Lines():
                return _code_block(block.lines)
            case Table():
                rows = [list(map(self._cell, row)) for row in block.rows]
                return table(list(map(escape, block.headers)), rows)
            case Listing():
                return "\n".join(map(self._item, block.items))
            case Notices():
                return "\n".join(map(self._notice, block.items))
            case Timelines():
                return _code_block(timeline_lines(block, Style()))

    def _section(self, section: Section) -> str:
        body = self.blocks(section.blocks)
        if not section.title:
            return body
        if section.weight in ("optional", "detail"):
            return f"<details><summary>{escape(section.title)}</summary>\n\n{body}\n\n</details>"
        heading = f"#### {escape(section.title)}"
        if section.weight == "lead":
            heading = f"### ci-gpu: {self._sentence(section.title)}"
        return f"{heading}\n\n{body}" if body else heading

    def _cell(self, cell: Cell) -> str:
        if not isinstance(cell, Name):
            return escape(cell)
        name = self._code(cell.text)
        return f"[{name}]({cell.safe_url})" if cell.safe_url else name

    def _item(self, item: Item) -> str:
        sentences = [f"  - {self._sentence(words)}" for words in item.sentences]
        return "\n".join([f"- {self._cell(item.name)}", *sentences])

    def _notice(self, notice: Notice) -> str:
        return f"- {_ICONS[notice.level]} **{notice.code}**: {self._sentence(notice.text.words)}"


def _code_block(lines: Sequence[str]) -> str:
    """Fences the lines with more backticks than any of them has in a row."""
    text = "\n".join(map(plain, lines))
    longest_run = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * max(_SHORTEST_FENCE, longest_run + 1)
    return f"{fence}text\n{text}\n{fence}"
