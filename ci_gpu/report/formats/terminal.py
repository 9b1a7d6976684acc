"""The summary for a terminal or a CI log, in 80 columns."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TextIO
from unicodedata import east_asian_width

from ci_gpu.model.plain_text import plain
from ci_gpu.report.formats import sparkline
from ci_gpu.report.names import cores, count, device_labels, shorten
from ci_gpu.report.sections import changes as changes_wording
from ci_gpu.report.sections import host as host_wording
from ci_gpu.report.sections import wording
from ci_gpu.report.types import DeviceReport, Report

WIDTH = 80
_SPARKLINE_WIDTH = 36
_MOST_PHASES = 12
_MOST_TESTS = 5
_MOST_EVENTS = 3
_MOST_CHANGES = 10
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
        return f"\x1b[{colour}m{text}\x1b[0m" if self.colour and colour else text


def style_for(stream: TextIO, environ: Mapping[str, str]) -> Style:
    colour = stream.isatty() and not environ.get("NO_COLOR") and environ.get("TERM") != "dumb"
    # Under the C locale Python sets this LC_CTYPE itself and writes UTF-8, which the reader may not expect.
    names = (environ.get("LC_ALL"), environ.get("LC_CTYPE", "").replace("C.UTF-8", ""), environ.get("LANG"))
    locale = next(filter(None, names), "utf8")
    encodings = (locale, stream.encoding or "utf8")
    return Style(colour, unicode=all("utf8" in name.lower().replace("-", "") for name in encodings))


def print_summary(report: Report, environ: Mapping[str, str], stream: TextIO) -> None:
    stream.write(render(report, style_for(stream, environ)))
    stream.flush()


def render(report: Report, style: Style) -> str:
    if report.devices:
        sections = filter(None, map("\n".join, _Page(report, style).sections()))
        text = "\n\n".join(sections)
    else:
        text = "\n".join((*_Page(report, style).verdict(), f"ci-gpu: {wording.nothing_sampled(report)}"))
    return (text if style.unicode else text.replace("°", "").encode("ascii", "replace").decode()) + "\n"


def _lines(text: str, cells: int) -> list[str]:
    # textwrap counts characters, so a wide one gets a filler, which plain text never has.
    filled = "".join(c + "\0" if east_asian_width(c) in "WF" else c for c in text)
    return [
        line.replace("\0", "")
        for line in textwrap.wrap(filled, cells - ("\0" in filled), break_on_hyphens=False)
    ]


class _Page:
    """The lines of one report."""

    def __init__(self, report: Report, style: Style) -> None:
        self._report = report
        self._paint = style.paint
        self._labels = device_labels(report)
        self._glyphs = sparkline.UNICODE if style.unicode else sparkline.ASCII

    def sections(self) -> Iterator[Iterator[str]]:
        yield from (self.verdict(), self._heading())
        yield from map(self._device, self._report.devices)
        yield from (
            self._host(),
            self._phases(),
            self._tests(),
            self._changes(),
            self._findings(),
            self._footer(),
        )

    def _wrap(self, text: str, colour: str | None = None, lead: str = "", indent: int = 0) -> Iterator[str]:
        """Each line is made plain, since wrapping can bring a name's `::` to its front. That adds a space."""
        margin = " " * max(indent, len(lead))
        for number, line in enumerate(_lines(plain(text), WIDTH - len(margin) - 1)):
            start = self._paint(lead, _DIM) if lead and not number else margin
            yield start + self._paint(plain(line), colour)

    def verdict(self) -> Iterator[str]:
        if verdict := self._report.verdict:
            yield from self._wrap(f"ci-gpu: verdict: {wording.verdict_title(self._report)}", _RED)
            yield from self._wrap(verdict.message, indent=2)

    def _heading(self) -> Iterator[str]:
        yield from self._wrap(f"ci-gpu: {wording.headline(self._report)}", _BOLD)
        if self._report.simulated:
            yield from self._wrap(wording.SIMULATED, _YELLOW)

    def _device(self, device: DeviceReport) -> Iterator[str]:
        yield from self._wrap(f"{self._labels[device.uuid]}  {device.name}", _BOLD)
        lines = sparkline.Sparklines(self._report, _SPARKLINE_WIDTH, self._glyphs)
        load = device.utilization
        metrics = wording.UNKNOWN
        if load:
            metrics = f"mean {wording.percent(load.mean)}, max {wording.percent(load.max)}"
        yield self._chart("util", lines.utilization(device), _GREEN, metrics)
        peak = wording.peak_memory(device)
        yield self._chart(
            "memory", lines.memory(device), _CYAN, peak if peak == wording.UNKNOWN else f"peak {peak}"
        )
        yield from self._wrap("busy {}, idle {}, unknown {}".format(*wording.times(device)), lead="  time   ")
        yield from self._wrap(", ".join(wording.sensors(device)), lead="  board  ")
        yield from self._wrap("; ".join(wording.statuses(device)), _YELLOW, lead="  status ")

    def _chart(self, title: str, line: str, colour: str, metrics: str) -> str:
        gap = self._glyphs.gap
        drawn = self._paint(gap, _DIM).join(part and self._paint(part, colour) for part in line.split(gap))
        return f"{self._paint(f'  {title:<7}', _DIM)}{drawn} {metrics}"

    def _host(self) -> Iterator[str]:
        if facts := host_wording.facts(self._report):
            yield self._paint("The job on its host", _BOLD)
        for label, text in facts:
            yield from self._wrap(text, lead=f"  {label:<9}")

    def _phases(self) -> Iterator[str]:
        phases = wording.longest_phases(self._report, _MOST_PHASES)
        rows = list(map(wording.phase_row, phases))
        title = "Phases" + wording.shown_of(len(phases), len(self._report.phases), "longest")
        if not self._report.host:
            return self._table((title, "time", "mean util", "peak memory"), rows)
        with_cpu = [(*row, cores(phase.cpu_cores_mean)) for row, phase in zip(rows, phases, strict=True)]
        return self._table((title, "time", "mean util", "peak memory", "CPU"), with_cpu)

    def _tests(self) -> Iterator[str]:
        tests = wording.heaviest_tests(self._report, _MOST_TESTS)
        title = "Tests" + wording.shown_of(len(tests), len(self._report.tests), "heaviest")
        columns = {title: [test.id for test in tests], "outcome": list(map(wording.outcome, tests))}
        if wording.has_own_memory(tests):
            columns["own memory"] = [wording.size(test.memory_own_bytes) for test in tests]
        columns["need"] = [wording.size(test.memory_need_bytes) for test in tests]
        columns["basis"] = list(map(wording.need_basis, tests))
        yield from self._table(list(columns), list(zip(*columns.values(), strict=True)))
        if kept := wording.most_kept(self._report):
            yield from self._wrap(kept, indent=2)
        if self._report.xdist_advice:
            yield from self._wrap(self._report.xdist_advice, indent=2)
        elif self._report.tests and not tests:
            yield f"No reading fell in any of the {count(len(self._report.tests), 'test')}."

    def _table(self, titles: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
        """A name, then figures aligned to the right."""
        if not rows:
            return
        from rich.cells import cell_len, set_cell_size

        widths = [max(map(len, column)) + 2 for column in zip(titles, *rows, strict=True)][1:]
        room = min(WIDTH - sum(widths), max(len(titles[0]), *(cell_len(row[0]) + 2 for row in rows)))

        def metrics(row: Sequence[str]) -> str:
            return "".join(map(str.rjust, row[1:], widths))

        yield self._paint(titles[0].ljust(room), _BOLD) + self._paint(metrics(titles), _DIM)
        for row in rows:
            yield "  " + set_cell_size(shorten(row[0], room - 2), room - 2) + metrics(row)

    def _changes(self) -> Iterator[str]:
        if changes := self._report.baseline:
            yield from self._wrap(changes_wording.title(changes), _BOLD)
            for line in changes_wording.lines(changes, _MOST_CHANGES):
                yield from self._wrap(line, indent=2)

    def _findings(self) -> Iterator[str]:
        for finding in wording.findings(self._report):
            yield self._paint(f"{finding.level}: {finding.code}", _LEVEL_COLOURS[finding.level])
            yield from self._wrap(finding.message, indent=2)

    def _footer(self) -> Iterator[str]:
        report = self._report
        labels = self._labels
        faults = [wording.describe_fault(fault, labels) for fault in report.faults[:_MOST_EVENTS]]
        yield from self._events("Fault:  ", faults, len(report.faults) + report.faults_left_out, _RED)
        gaps = [wording.describe_gap(g, labels) for g in wording.longest_gaps(report, _MOST_EVENTS)]
        yield from self._events(f"Gap {self._glyphs.gap}   ", gaps, len(report.gaps) + report.gaps_left_out)
        for caveat in wording.caveats(report) + wording.notes(report):
            yield from self._wrap(caveat, lead="Note:   ")
        colour = _YELLOW if self._report.delivery.is_owing or self._report.delivery.rejected_spans else None
        yield from self._wrap(wording.export_state(self._report), colour, lead="Export: ")

    def _events(self, lead: str, shown: list[str], total: int, colour: str | None = None) -> Iterator[str]:
        more = [f"and {total - len(shown):,} more"] if total > len(shown) else []
        return self._wrap("; ".join(shown + more), colour, lead)
