"""Renders the report as Markdown, for a CI job's page.

Every list is truncated, to stay far below the CI sites' limit of 1 MiB.
"""

from collections.abc import Iterable, Iterator
from typing import TextIO

from ci_gpu.model.units import format_duration_ns
from ci_gpu.report.formats.markdown_text import code, escape, sentence, table
from ci_gpu.report.formats.sparkline import UNICODE, Sparklines
from ci_gpu.report.names import count, device_labels, quoted, shorten
from ci_gpu.report.sections import changes, devices, events, findings, host, phases, tests
from ci_gpu.report.sections.amounts import shown_of, size
from ci_gpu.report.sections.delivery import export_state
from ci_gpu.report.sections.headline import SIMULATED, headline, nothing_sampled
from ci_gpu.report.sections.notes import caveats, notes
from ci_gpu.report.types import DeviceReport, Finding, IdleStretch, Report, TestReport

_MOST_DEVICES = 256
_MOST_CHARTS_IN_VIEW = 4
_MOST_PHASES = 50
_MOST_ROWS = 20
_MOST_STRETCHES = 5
_MOST_SENSORS = 16
_MOST_STATUSES = 8
_MOST_DEVICE_CHARACTERS = 60  # for a device's name or UUID
_SPARKLINE_WIDTH = 60
_ICONS = {"error": "❌", "warning": "⚠️", "advice": "💡"}


def write(report: Report, stream: TextIO) -> None:
    """Writes the report as Markdown."""
    stream.write(render(report))


def render(report: Report) -> str:
    """Returns the report as Markdown."""
    return _joined(_blocks(report)) + "\n"


def _blocks(report: Report) -> Iterator[str]:
    """Yields the page's paragraphs, lists and tables. A block with no content is an empty string."""
    if report.verdict:
        yield f"### ci-gpu: verdict: {escape(findings.verdict_title(report))}"
        yield sentence(report.verdict.message)
    if not report.devices:
        yield f"**ci-gpu:** {sentence(nothing_sampled(report))}"
        return
    labels = device_labels(report)
    yield f"### ci-gpu: {escape(headline(report))}"
    if report.simulated:
        yield f"**{SIMULATED}**"
    if report.baseline:
        yield sentence(changes.title(report.baseline))
        yield _bullets(map(sentence, changes.lines(report.baseline, _MOST_ROWS)))
        yield "<!-- -->"  # ends the list, so that the findings do not continue it
    yield _bullets(map(_finding, findings.shown(report)))
    yield "\n>\n".join(f"> {sentence(caveat)}" for caveat in caveats(report))
    yield _devices(report, labels)
    charts = _charts(report, labels)
    yield charts if len(report.devices) <= _MOST_CHARTS_IN_VIEW else _collapsed("Timelines", charts)
    yield _host(report)
    yield _phases(report)
    yield _tests(report)
    yield _details(report, labels)
    yield from map(sentence, notes(report))
    yield f"Export: {sentence(export_state(report))}"


def _finding(finding: Finding) -> str:
    return f"{_ICONS[finding.level]} **{finding.code}**: {sentence(finding.message)}"


def _devices(report: Report, labels: dict[str, str]) -> str:
    rows = [
        (
            f"{escape(labels[device.uuid])} {code(shorten(device.name, _MOST_DEVICE_CHARACTERS))}",
            escape(devices.mean_utilization(device)),
            escape(devices.peak_memory(device)),
            *devices.times(device),
        )
        for device in report.devices[:_MOST_DEVICES]
    ]
    title = "Device" + shown_of(len(rows), len(report.devices))
    return table((title, "Mean utilization", "Peak memory", *devices.TIME_TITLES), rows)


def _charts(report: Report, labels: dict[str, str]) -> str:
    """Draws two sparklines for each device, on a shared time axis, in a code block."""
    sparklines = Sparklines(report, _SPARKLINE_WIDTH)
    label_width = max(map(len, labels.values()))
    no_label = " " * label_width
    lines = []
    for device in report.devices[:_MOST_DEVICES]:
        lines.append(f"{labels[device.uuid].ljust(label_width)}  util   {sparklines.utilization(device)}")
        lines.append(f"{no_label}  memory {sparklines.memory(device)}")
    has_gap = any(UNICODE.gap in line for line in lines)
    legend = f"{UNICODE.gap} unknown" if has_gap else ""
    axis = f"0s{legend:^{_SPARKLINE_WIDTH - 10}}{format_duration_ns(report.duration_ns):>8}"
    lines.append(f"{no_label}         {axis}")
    return "\n".join(("```text", *lines, "```"))  # the margin keeps any line from starting with a fence


def _host(report: Report) -> str:
    facts = _bullets(f"**{label}:** {sentence(text)}" for label, text in host.facts(report))
    rows = [_stretch_row(stretch) for stretch in host.longest_stretches(report, _MOST_STRETCHES)]
    return _collapsed(host.TITLE, facts, table(host.STRETCH_TITLES, rows))


def _stretch_row(stretch: IdleStretch) -> list[str]:
    start, duration, cause, process, where = host.stretch_row(stretch)
    names = [code(name) if name else "" for name in (process, where)]
    return [escape(start), escape(duration), escape(cause), *names]


def _phases(report: Report) -> str:
    rows = []
    for phase in phases.longest(report, _MOST_PHASES):
        name, *figures = phases.row(phase)
        figures += host.use(report, phase)
        rows.append([code(name), *map(escape, figures)])
    titles = (*phases.TITLES, *host.use_titles(report))
    return _collapsed(phases.title(report, len(rows)), table(titles, rows))


def _tests(report: Report) -> str:
    heaviest = tests.heaviest(report, _MOST_ROWS)
    has_own_memory = tests.has_own_memory(heaviest)
    rows = [_test_cells(report, test, has_own_memory) for test in heaviest]
    blocks = []
    if rows:
        blocks.append(table(list(rows[0]), [list(cells.values()) for cells in rows]))
    if kept := tests.most_kept(report):
        blocks.append(sentence(kept))
    if report.xdist_advice:
        blocks.append(escape(report.xdist_advice))
    return _collapsed(tests.title(report, len(rows)), *blocks)


def _test_cells(report: Report, test: TestReport, has_own_memory: bool) -> dict[str, str]:
    """Returns a test's cells, by column title."""
    cells = {
        "Test": code(test.id),
        "Outcome": escape(tests.outcome(test)),
        "Time": format_duration_ns(test.duration_ns),
        "Own memory": size(test.memory_own_bytes),
        "Need": size(test.memory_need_bytes),
        "Basis": tests.need_basis(test),
        "Used at start": size(test.memory_start_bytes),
        "Peak": size(test.memory_peak_bytes),
        "At end": size(test.memory_end_bytes),
    }
    if not has_own_memory:
        del cells["Own memory"]
    for title, text in zip(host.use_titles(report), host.use(report, test), strict=True):
        cells[title] = escape(text)
    return cells


def _details(report: Report, labels: dict[str, str]) -> str:
    sensors = [_device_details(device, labels) for device in report.devices[:_MOST_DEVICES]]
    faults = [events.describe_fault(fault, labels) for fault in report.faults[:_MOST_ROWS]]
    gaps = [events.describe_gap(gap, labels) for gap in events.longest_gaps(report, _MOST_ROWS)]
    warnings = list(map(quoted, report.warnings[:_MOST_ROWS]))
    return _collapsed(
        "Details",
        _counted_list("device", sensors, len(report.devices)),
        _counted_list("fault", faults, events.fault_count(report)),
        _counted_list("gap", gaps, events.gap_count(report)),
        _counted_list("warning", warnings, len(report.warnings)),
    )


def _device_details(device: DeviceReport, labels: dict[str, str]) -> str:
    phrases = [quoted(shorten(device.uuid, _MOST_DEVICE_CHARACTERS))]
    phrases += devices.sensors(device)[:_MOST_SENSORS]
    phrases += devices.statuses(device)[:_MOST_STATUSES]
    return f"{labels[device.uuid]}: {', '.join(phrases)}"


def _counted_list(noun: str, lines: list[str], total: int) -> str:
    """Renders a list under a heading that gives the total count."""
    if not lines:
        return ""
    heading = f"**{count(total, noun)}**"
    if len(lines) < total:
        heading += f", of which {len(lines)}:"
    return _joined([heading, _bullets(map(sentence, lines))])


def _bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {line}" for line in lines)


def _collapsed(title: str, *blocks: str) -> str:
    """Renders a collapsible section, or "" if all its blocks are empty."""
    body = _joined(blocks)
    if not body:
        return ""
    return f"<details><summary>{title}</summary>\n\n{body}\n\n</details>"


def _joined(blocks: Iterable[str]) -> str:
    return "\n\n".join(block for block in blocks if block)
