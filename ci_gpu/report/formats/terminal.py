"""Draws the report as a summary for a terminal or a CI log, in 80 columns."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TextIO
from unicodedata import east_asian_width

from ci_gpu.model.plain_text import plain
from ci_gpu.report.formats import sparkline
from ci_gpu.report.names import cores, count, device_labels, shorten
from ci_gpu.report.sections import changes, devices, events, findings, host, phases, tests
from ci_gpu.report.sections.amounts import UNKNOWN, percent, size
from ci_gpu.report.sections.delivery import export_state
from ci_gpu.report.sections.headline import SIMULATED, headline, nothing_sampled
from ci_gpu.report.sections.notes import caveats, notes
from ci_gpu.report.types import DeviceReport, Report

WIDTH = 80
_SPARKLINE_WIDTH = 36
_MOST_PHASES = 12
_MOST_TESTS = 5
_MOST_EVENTS = 3
_MOST_CHANGES = 10
_FILLER = "\0"  # pads wide characters while wrapping; sanitized text never contains it

# ANSI colour codes.
_BOLD = "1"
_DIM = "2"
_RED = "1;31"
_GREEN = "32"
_YELLOW = "33"
_CYAN = "36"
_LEVEL_COLOURS = {"error": _RED, "warning": _YELLOW, "advice": _CYAN}


class Style(NamedTuple):
    """What the terminal can show."""

    colour: bool = False
    unicode: bool = True

    def paint(self, text: str, colour: str | None) -> str:
        """Puts an ANSI code around the text, if the terminal shows colours."""
        return f"\x1b[{colour}m{text}\x1b[0m" if self.colour and colour else text


def style_for(stream: TextIO, environ: Mapping[str, str]) -> Style:
    """Works out from a stream and the environment whether colours and Unicode will be shown."""
    is_colour_disabled = bool(environ.get("NO_COLOR")) or environ.get("TERM") == "dumb"
    encodings = [name for name in (_locale(environ), stream.encoding) if name]
    is_utf8 = all("utf8" in name.lower().replace("-", "") for name in encodings)
    return Style(colour=stream.isatty() and not is_colour_disabled, unicode=is_utf8)


def print_summary(report: Report, environ: Mapping[str, str], stream: TextIO) -> None:
    """Writes the summary to a stream, in the style that suits it."""
    stream.write(render(report, style_for(stream, environ)))
    stream.flush()


def render(report: Report, style: Style) -> str:
    """Returns the summary as text."""
    text = _Summary(report, style).text()
    if not style.unicode:
        text = text.replace("°", "").encode("ascii", "replace").decode()
    return text + "\n"


def _locale(environ: Mapping[str, str]) -> str | None:
    """The locale that the user has set for characters, if any."""
    # Under the C locale, Python itself sets LC_CTYPE=C.UTF-8. Ignore that value, because the terminal may not
    # support UTF-8.
    users_ctype = environ.get("LC_CTYPE", "").replace("C.UTF-8", "")
    names = (environ.get("LC_ALL"), users_ctype, environ.get("LANG"))
    return next(filter(None, names), None)


def _wrapped(text: str, width: int) -> list[str]:
    """Wraps text to a width in cells. textwrap counts characters, so wide characters get a filler each."""
    filled = "".join(char + _FILLER if east_asian_width(char) in ("W", "F") else char for char in text)
    if _FILLER in filled:
        width -= 1  # leave room in case a line break separates a wide character from its filler
    return [line.replace(_FILLER, "") for line in textwrap.wrap(filled, width, break_on_hyphens=False)]


class _Summary:
    """Renders one report. Each section's method yields that section's lines, or nothing if it is empty."""

    def __init__(self, report: Report, style: Style) -> None:
        self._report = report
        self._paint = style.paint
        self._labels = device_labels(report)
        self._glyphs = sparkline.UNICODE if style.unicode else sparkline.ASCII

    def text(self) -> str:
        """All the sections, with an empty line between them."""
        if not self._report.devices:
            return "\n".join([*self._verdict(), f"ci-gpu: {nothing_sampled(self._report)}"])
        sections = [
            self._verdict(),
            self._heading(),
            *map(self._device, self._report.devices),
            self._host(),
            self._phases(),
            self._tests(),
            self._changes(),
            self._findings(),
            self._footer(),
        ]
        texts = ["\n".join(lines) for lines in sections]
        return "\n\n".join(text for text in texts if text)

    def _verdict(self) -> Iterator[str]:
        if verdict := self._report.verdict:
            yield from self._wrap(f"ci-gpu: verdict: {findings.verdict_title(self._report)}", _RED)
            yield from self._wrap(verdict.message, indent=2)

    def _heading(self) -> Iterator[str]:
        yield from self._wrap(f"ci-gpu: {headline(self._report)}", _BOLD)
        if self._report.simulated:
            yield from self._wrap(SIMULATED, _YELLOW)

    def _device(self, device: DeviceReport) -> Iterator[str]:
        yield from self._wrap(f"{self._labels[device.uuid]}  {device.name}", _BOLD)
        sparklines = sparkline.Sparklines(self._report, _SPARKLINE_WIDTH, self._glyphs)
        stats = device.utilization
        utilization = f"mean {percent(stats.mean)}, max {percent(stats.max)}" if stats else UNKNOWN
        yield self._chart("util", sparklines.utilization(device), _GREEN, utilization)
        memory = UNKNOWN if device.memory_peak_bytes is None else f"peak {devices.peak_memory(device)}"
        yield self._chart("memory", sparklines.memory(device), _CYAN, memory)
        busy, idle, unknown = devices.times(device)
        yield from self._wrap(f"busy {busy}, idle {idle}, unknown {unknown}", lead="  time   ")
        yield from self._wrap(", ".join(devices.sensors(device)), lead="  board  ")
        yield from self._wrap("; ".join(devices.statuses(device)), _YELLOW, lead="  status ")

    def _host(self) -> Iterator[str]:
        if self._report.host:
            yield self._paint(host.TITLE, _BOLD)
        for label, text in host.facts(self._report):
            yield from self._wrap(text, lead=f"  {label:<9}")

    def _phases(self) -> Iterator[str]:
        longest = phases.longest(self._report, _MOST_PHASES)
        titles = [phases.title(self._report, len(longest)), "time", "mean util", "peak memory"]
        rows = [list(phases.row(phase)) for phase in longest]
        if self._report.host:
            titles.append("CPU")
            for row, phase in zip(rows, longest, strict=True):
                row.append(cores(phase.cpu_cores_mean))
        return self._table(titles, rows)

    def _tests(self) -> Iterator[str]:
        report = self._report
        heaviest = tests.heaviest(report, _MOST_TESTS)
        columns = {tests.title(report, len(heaviest)): [test.id for test in heaviest]}
        columns["outcome"] = [tests.outcome(test) for test in heaviest]
        if tests.has_own_memory(heaviest):
            columns["own memory"] = [size(test.memory_own_bytes) for test in heaviest]
        columns["need"] = [size(test.memory_need_bytes) for test in heaviest]
        columns["basis"] = [tests.need_basis(test) for test in heaviest]
        rows = list(zip(*columns.values(), strict=True))
        yield from self._table(list(columns), rows)
        if kept := tests.most_kept(report):
            yield from self._wrap(kept, indent=2)
        if report.xdist_advice:
            yield from self._wrap(report.xdist_advice, indent=2)
        elif report.tests and not heaviest:
            yield f"No reading fell in any of the {count(len(report.tests), 'test')}."

    def _changes(self) -> Iterator[str]:
        if baseline := self._report.baseline:
            yield from self._wrap(changes.title(baseline), _BOLD)
            for line in changes.lines(baseline, _MOST_CHANGES):
                yield from self._wrap(line, indent=2)

    def _findings(self) -> Iterator[str]:
        for finding in findings.shown(self._report):
            yield self._paint(f"{finding.level}: {finding.code}", _LEVEL_COLOURS[finding.level])
            yield from self._wrap(finding.message, indent=2)

    def _footer(self) -> Iterator[str]:
        report = self._report
        faults = [events.describe_fault(fault, self._labels) for fault in report.faults[:_MOST_EVENTS]]
        yield from self._events("Fault:  ", faults, events.fault_count(report), _RED)
        gaps = [events.describe_gap(gap, self._labels) for gap in events.longest_gaps(report, _MOST_EVENTS)]
        yield from self._events(f"Gap {self._glyphs.gap}   ", gaps, events.gap_count(report))
        for note in caveats(report) + notes(report):
            yield from self._wrap(note, lead="Note:   ")
        is_incomplete = report.delivery.has_unsent or report.delivery.rejected_spans
        yield from self._wrap(export_state(report), _YELLOW if is_incomplete else None, lead="Export: ")

    def _wrap(self, text: str, colour: str | None = None, lead: str = "", indent: int = 0) -> Iterator[str]:
        """Yields the text's lines, indented, with `lead` in the margin of the first."""
        margin = " " * max(indent, len(lead))
        start = self._paint(lead, _DIM) if lead else margin
        # Wrapping can move a name's `::` to the start of a line, where a CI system would run it as a command.
        # So each line is sanitized again, which may add one space.
        for line in _wrapped(plain(text), WIDTH - len(margin) - 1):
            yield start + self._paint(plain(line), colour)
            start = margin

    def _chart(self, title: str, line: str, colour: str, figures: str) -> str:
        """A sparkline between its title and its figures, with its gaps dimmed."""
        gap = self._glyphs.gap
        known_parts = [self._paint(part, colour) if part else "" for part in line.split(gap)]
        painted_line = self._paint(gap, _DIM).join(known_parts)
        return self._paint(f"  {title:<7}", _DIM) + f"{painted_line} {figures}"

    def _table(self, titles: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
        """Yields a table whose rows are a name, and then figures that are aligned to the right."""
        if not rows:
            return
        from rich.cells import cell_len, set_cell_size

        _, *figure_columns = zip(titles, *rows, strict=True)
        figure_widths = [max(map(len, column)) + 2 for column in figure_columns]
        longest_name = max(cell_len(row[0]) for row in rows)
        first_width = min(max(len(titles[0]), longest_name + 2), WIDTH - sum(figure_widths))
        name_width = first_width - 2  # a name is indented

        def aligned_figures(row: Sequence[str]) -> str:
            return "".join(map(str.rjust, row[1:], figure_widths))

        yield self._paint(titles[0].ljust(first_width), _BOLD) + self._paint(aligned_figures(titles), _DIM)
        for row in rows:
            name = set_cell_size(shorten(row[0], name_width), name_width)
            yield f"  {name}{aligned_figures(row)}"

    def _events(self, lead: str, shown: list[str], total: int, colour: str | None = None) -> Iterator[str]:
        """Yields faults or gaps as one paragraph, ending with the number that were omitted."""
        if total > len(shown):
            shown = [*shown, f"and {total - len(shown):,} more"]
        return self._wrap("; ".join(shown), colour, lead)
