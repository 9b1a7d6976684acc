"""Lays out paragraphs and tables in a fixed-width font. A name is never broken, so that it can be copied."""

import re
from collections.abc import Sequence
from unicodedata import east_asian_width

from ci_gpu.model.phrasing import QUOTED_NAME, whole
from ci_gpu.model.plain_text import plain
from ci_gpu.report.blocks import Cell, Name, Table

_WORD = re.compile(
    rf"""(?:
        {QUOTED_NAME.pattern}  # a name is one word, even if it has spaces
        | GPU[ ]\d             # and so are a device,
        | \d[ ][KMGT]iB        # a size,
        | pytest[ ]-n[ ]\d     # and a command
        | \S
    )+""",
    re.VERBOSE,
)
_LONG_NAME_CELLS = 40
_GAP = "  "


def cells(text: str) -> int:
    """The width of the text on a terminal, where an East Asian character takes two cells."""
    if text.isascii():  # saves looking up each character
        return len(text)
    return sum(2 if east_asian_width(character) in ("W", "F") else 1 for character in text)


def wrapped(text: str, width: int | None) -> list[str]:
    """Breaks a paragraph between words. A word that is longer than `width` gets a line to itself."""
    if width is None:
        return [plain(text)]
    lines: list[str] = []
    for match in _WORD.finditer(plain(text)):
        word = match[0]
        if lines and cells(lines[-1]) + 1 + cells(word) <= width:
            lines[-1] += f" {word}"
        else:
            lines.append(plain(word))  # at the start of a line, a CI system would run `::x` as a command
    return lines


def table_lines(table: Table, width: int) -> list[str]:
    """A table's header and rows, with the first column aligned left and the others aligned right.

    If long names would push the figures beyond `width`, the names come last.
    """
    rows = [list(table.headers), *(list(map(_text_of, row)) for row in table.rows)]
    widths = [max(map(cells, column)) for column in zip(*rows, strict=True)]
    is_too_wide = sum(widths) + len(_GAP) * (len(widths) - 1) > width
    has_names_last = is_too_wide and widths[0] > _LONG_NAME_CELLS
    urls = [None, *map(_url_of, table.rows)]
    lines = []
    for (name, *figures), url in zip(rows, urls, strict=True):
        aligned = [_padding(figure, room) + figure for figure, room in zip(figures, widths[1:], strict=True)]
        parts = [*aligned, name] if has_names_last else [name + _padding(name, widths[0]), *aligned]
        if url:
            parts.append(url)
        lines.append(plain(_GAP.join(parts).rstrip()))
    return lines


def _text_of(cell: Cell) -> str:
    return whole(cell.text) if isinstance(cell, Name) else cell


def _url_of(row: Sequence[Cell]) -> str | None:
    return row[0].safe_url if isinstance(row[0], Name) else None


def _padding(text: str, width: int) -> str:
    return " " * (width - cells(text))
