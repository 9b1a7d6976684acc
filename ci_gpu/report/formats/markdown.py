"""Draws blocks as Markdown, for a CI job's page. Names are never interpreted as markup."""

import re
from collections.abc import Iterable, Sequence
from typing import TextIO

from ci_gpu.model.plain_text import plain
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

_ROOM = Room(most_rows=20, is_wide=True)  # keeps a report far below the CI sites' limit of 1 MiB
_ICONS = {"error": "❌", "warning": "⚠️", "advice": "💡"}
_SHORTEST_FENCE = 3


def write(report: Report, stream: TextIO) -> None:
    """Writes the report as Markdown."""
    stream.write(render(report))


def render(report: Report) -> str:
    """Returns the report as Markdown."""
    return as_markdown(summary_sections(report, _ROOM)) + "\n"


def as_markdown(blocks: Iterable[Block]) -> str:
    """Draws the blocks, with an empty line between them."""
    return "\n\n".join(filter(None, map(_block, blocks)))


def _block(block: Block) -> str:
    match block:
        case Section():
            return _section(block)
        case Text():
            return f"> {sentence(block.words)}" if block.tone == "warning" else sentence(block.words)
        case Bullets():
            return "\n".join(f"- {sentence(item.words)}" for item in block.items)
        case Lines():
            return _code_block(block.lines)
        case Table():
            return table(list(map(escape, block.headers)), [list(map(_cell, row)) for row in block.rows])
        case Listing():
            return "\n".join(map(_item, block.items))
        case Notices():
            return "\n".join(map(_notice, block.items))
        case Timelines():
            return _code_block(timeline_lines(block, Style()))


def _section(section: Section) -> str:
    body = as_markdown(section.blocks)
    if not section.title:
        return body
    if section.weight in ("optional", "detail"):
        return f"<details><summary>{escape(section.title)}</summary>\n\n{body}\n\n</details>"
    heading = f"#### {escape(section.title)}"
    if section.weight == "lead":
        heading = f"### ci-gpu: {sentence(section.title)}"
    return f"{heading}\n\n{body}" if body else heading


def _code_block(lines: Sequence[str]) -> str:
    """Fences the lines with more backticks than any of them has in a row."""
    text = "\n".join(map(plain, lines))
    longest_run = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * max(_SHORTEST_FENCE, longest_run + 1)
    return f"{fence}text\n{text}\n{fence}"


def _cell(cell: Cell) -> str:
    if not isinstance(cell, Name):
        return escape(cell)
    return f"[{code(cell.text)}]({cell.safe_url})" if cell.safe_url else code(cell.text)


def _item(item: Item) -> str:
    return "\n".join([f"- {_cell(item.name)}", *(f"  - {sentence(words)}" for words in item.sentences)])


def _notice(notice: Notice) -> str:
    return f"- {_ICONS[notice.level]} **{notice.code}**: {sentence(notice.text.words)}"
