"""Writes a job's report for a terminal or a CI log, in 80 columns."""

from collections.abc import Mapping, Sequence
from typing import TextIO

from ci_gpu.model.phrasing import listing
from ci_gpu.report.blocks import Block, Room, Section, Text
from ci_gpu.report.formats.style import Style, style_for
from ci_gpu.report.formats.text_blocks import as_text
from ci_gpu.report.sections.all_sections import summary_sections
from ci_gpu.report.sections.headline import has_problem
from ci_gpu.report.types import Report

__all__ = ["Style", "print_summary", "render", "style_for"]

WIDTH = 80
MOST_HEALTHY_LINES = 25
_WHOLE_ROOM = Room(most_rows=20, is_wide=False)
_LOG_ROOM = Room(most_rows=5, is_wide=False)
_TIGHT_ROOM = Room(most_rows=3, is_wide=False, is_tight=True)
_TO_ASCII = str.maketrans("“”", '""', "°")


def print_summary(
    report: Report, environ: Mapping[str, str], stream: TextIO, *, is_whole: bool = False
) -> None:
    """Writes what `render` returns to a stream, in the style that suits the stream."""
    stream.write(render(report, style_for(stream, environ), is_whole=is_whole))
    stream.flush()


def render(report: Report, style: Style, *, is_whole: bool = False) -> str:
    """Returns the summary for a job's log, or with `is_whole` every section of the report."""
    blocks = summary_sections(report, _WHOLE_ROOM) if is_whole else _for_log(report)
    text = as_text(blocks, style, WIDTH)
    if not style.unicode:
        text = text.translate(_TO_ASCII).encode("ascii", "replace").decode()
    return text + "\n"


def _for_log(report: Report) -> Sequence[Block]:
    """The sections of the log. A healthy job's are shrunk to fit, and then the last optional ones go."""
    sections = _without_details(report, _LOG_ROOM)
    if has_problem(report) or _fits(sections):
        return sections
    sections = _without_details(report, _TIGHT_ROOM)
    optional_names = [section.name for section in sections if section.weight == "optional"]
    blocks: Sequence[Block] = sections
    for kept_count in reversed(range(len(optional_names))):
        if _fits(blocks):
            break
        left_out = optional_names[kept_count:]
        pointer = Text(f"'ci-gpu report' also shows: {listing(left_out, len(left_out))}.", tone="aside")
        blocks = [
            *(section for section in sections if section.name not in left_out),
            Section("", [pointer], "lead"),
        ]
    return blocks


def _without_details(report: Report, room: Room) -> list[Section]:
    return [section for section in summary_sections(report, room) if section.weight != "detail"]


def _fits(blocks: Sequence[Block]) -> bool:
    return len(as_text(blocks, Style(), WIDTH).splitlines()) <= MOST_HEALTHY_LINES
