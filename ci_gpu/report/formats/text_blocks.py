"""Draws blocks as text, for a terminal or a log."""

from collections.abc import Iterable, Iterator

from ci_gpu.model.phrasing import whole
from ci_gpu.model.plain_text import plain
from ci_gpu.report.blocks import Block, Bullets, Lines, Listing, Notices, Section, Table, Text, Timelines
from ci_gpu.report.formats.style import BOLD, CYAN, DIM, RED, YELLOW, Style
from ci_gpu.report.formats.text_layout import table_lines, wrapped
from ci_gpu.report.formats.text_timelines import timeline_lines

_INDENT = "  "
_USUAL_WIDTH = 120  # for the tables of a page whose paragraphs are not wrapped
_PLAIN = Style()
_LEVEL_COLOURS = {"error": RED, "warning": YELLOW, "advice": CYAN}
_TONE_COLOURS = {"plain": None, "warning": YELLOW, "aside": DIM}


def as_text(blocks: Iterable[Block], style: Style = _PLAIN, width: int | None = None) -> str:
    """Draws the blocks, with an empty line between them. Without a `width`, paragraphs are not wrapped."""
    drawer = _TextDrawer(style, width)
    lines: list[str] = []
    for block in blocks:
        drawn = list(drawer.lines(block, margin=""))
        if lines and drawn and not _continues_the_lead(block):
            lines.append("")
        lines += drawn
    return "\n".join(lines)


def _continues_the_lead(block: Block) -> bool:
    return isinstance(block, Section) and block.weight == "lead" and not block.title


class _TextDrawer:
    """Draws each type of block as lines, each of which begins with the given margin."""

    def __init__(self, style: Style, width: int | None) -> None:
        self._style = style
        self._width = width

    def lines(self, block: Block, margin: str) -> Iterable[str]:
        """The lines of any block."""
        match block:
            case Section():
                return self._section(block, margin)
            case Text():
                return self._paragraph(block.words, margin, _TONE_COLOURS[block.tone])
            case Bullets():
                return self._bullets(block, margin)
            case Lines():
                return [margin + plain(line) for line in block.lines]
            case Table():
                return self._table(block, margin)
            case Listing():
                return self._listing(block, margin)
            case Notices():
                return self._notices(block, margin)
            case Timelines():
                return [margin + line for line in timeline_lines(block, self._style)]

    def _section(self, section: Section, margin: str) -> Iterator[str]:
        if section.title:
            title = f"ci-gpu: {section.title}" if section.weight == "lead" else section.title
            yield from self._paragraph(title, margin, RED if section.is_failure else BOLD)
            margin += _INDENT
        for block in section.blocks:
            yield from self.lines(block, margin)

    def _paragraph(self, words: str, margin: str, colour: str | None = None) -> list[str]:
        width = None if self._width is None else self._width - len(margin)
        return [margin + self._style.paint(line, colour) for line in wrapped(words, width)]

    def _bullets(self, bullets: Bullets, margin: str) -> Iterator[str]:
        hanging_margin = margin + _INDENT
        for item in bullets.items:
            first, *others = self._paragraph(item.words, hanging_margin)
            yield f"{margin}- {first.removeprefix(hanging_margin)}"
            yield from others

    def _table(self, table: Table, margin: str) -> Iterator[str]:
        width = _USUAL_WIDTH if self._width is None else self._width
        header, *rows = table_lines(table, width - len(margin))
        yield margin + self._style.paint(header, DIM)
        yield from (margin + row for row in rows)

    def _listing(self, listing: Listing, margin: str) -> Iterator[str]:
        for item in listing.items:
            url = item.name.safe_url
            yield margin + whole(item.name.text) + (f"  {url}" if url else "")
            for sentence in item.sentences:
                yield from self._paragraph(sentence, margin + _INDENT)

    def _notices(self, notices: Notices, margin: str) -> Iterator[str]:
        for notice in notices.items:
            yield from self._paragraph(f"{notice.level}: {notice.code}", margin, _LEVEL_COLOURS[notice.level])
            yield from self._paragraph(notice.text.words, margin + _INDENT)
