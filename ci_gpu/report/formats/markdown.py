"""The report for a job's page. Every list is cut, so that it stays far below the sites' 1 MiB."""

from collections.abc import Iterable, Iterator
from typing import TextIO

from ci_gpu.model.units import format_duration_ns
from ci_gpu.report.formats.markdown_text import code, escape, sentence, table
from ci_gpu.report.formats.sparkline import UNICODE, Sparklines
from ci_gpu.report.names import count, device_labels, quoted, shorten
from ci_gpu.report.sections import changes as changes_wording
from ci_gpu.report.sections import host as host_wording
from ci_gpu.report.sections import wording
from ci_gpu.report.types import PhaseReport, Report, TestReport

_MOST_DEVICES = 256
_MOST_CHARTS_IN_VIEW = 4
_MOST_PHASES = 50
_MOST_ROWS = 20
_MOST_STRETCHES = 5
_SPARKLINE_WIDTH = 60
_ICONS = {"error": "❌", "warning": "⚠️", "advice": "💡"}


def write(report: Report, stream: TextIO) -> None:
    stream.write(render(report))


def render(report: Report) -> str:
    return "\n\n".join(filter(None, _blocks(report))) + "\n"


def _blocks(report: Report) -> Iterator[str]:
    if report.verdict:
        yield f"### ci-gpu: verdict: {escape(wording.verdict_title(report))}"
        yield sentence(report.verdict.message)
    if not report.devices:
        yield f"**ci-gpu:** {sentence(wording.nothing_sampled(report))}"
        return
    labels = device_labels(report)
    yield f"### ci-gpu: {escape(wording.headline(report))}"
    yield f"**{wording.SIMULATED}**" if report.simulated else ""
    if report.baseline:
        yield sentence(changes_wording.title(report.baseline))
        yield _bullets(map(sentence, changes_wording.lines(report.baseline, _MOST_ROWS)))
        yield "<!-- -->"  # or the findings would go on with that list
    yield _bullets(f"{_ICONS[f.level]} **{f.code}**: {sentence(f.message)}" for f in wording.findings(report))
    yield "\n>\n".join(f"> {sentence(caveat)}" for caveat in wording.caveats(report))
    yield _devices(report, labels)
    charts = _charts(report, labels)
    yield charts if len(report.devices) <= _MOST_CHARTS_IN_VIEW else _collapsed("Timelines", charts)
    yield _host(report)
    yield _phases(report)
    yield _tests(report)
    yield _collapsed("Details", *_details(report, labels))
    yield from map(sentence, wording.notes(report))
    yield f"Export: {sentence(wording.export_state(report))}"


def _devices(report: Report, labels: dict[str, str]) -> str:
    rows = [
        (
            f"{escape(labels[d.uuid])} {code(shorten(d.name, 60))}",
            escape(wording.percent(d.utilization.mean if d.utilization else None)),
            escape(wording.peak_memory(d)),
            *wording.times(d),
        )
        for d in report.devices[:_MOST_DEVICES]
    ]
    title = "Device" + wording.shown_of(len(rows), len(report.devices), "first")
    return table((title, "Mean utilization", "Peak memory", "Busy", "Idle", "Unknown"), rows)


def _charts(report: Report, labels: dict[str, str]) -> str:
    sparklines = Sparklines(report, _SPARKLINE_WIDTH)
    width = max(map(len, labels.values()))
    lines = []
    for device in report.devices[:_MOST_DEVICES]:
        lines.append(f"{labels[device.uuid]:<{width}}  util   {sparklines.utilization(device)}")
        lines.append(f"{'':<{width}}  memory {sparklines.memory(device)}")
    key = f"{UNICODE.gap} unknown" if any(UNICODE.gap in line for line in lines) else ""
    lines.append(
        f"{'':<{width + 9}}0s{key:^{_SPARKLINE_WIDTH - 10}}{format_duration_ns(report.duration_ns):>8}"
    )
    return "\n".join(("```text", *lines, "```"))  # no line can begin with a fence: each has its label


def _host(report: Report) -> str:
    facts = _bullets(f"**{label}:** {sentence(text)}" for label, text in host_wording.facts(report))
    rows = [
        (*map(escape, row[:3]), *(name and code(name) for name in row[3:]))
        for row in map(host_wording.stretch_row, host_wording.longest_stretches(report, _MOST_STRETCHES))
    ]
    return _collapsed("The job on its host", facts, table(host_wording.STRETCH_TITLES, rows))


def _use_titles(report: Report) -> tuple[str, ...]:
    return host_wording.USE_TITLES if report.host else ()


def _use(report: Report, interval: PhaseReport | TestReport) -> Iterable[str]:
    return map(escape, host_wording.use(interval)) if report.host else ()


def _phases(report: Report) -> str:
    phases = wording.longest_phases(report, _MOST_PHASES)
    rows = [(code(p.name), *map(escape, wording.phase_row(p)[1:]), *_use(report, p)) for p in phases]
    title = "Phases" + wording.shown_of(len(phases), len(report.phases), "longest")
    titles = ("Phase", "Time", "Mean utilization", "Peak memory", *_use_titles(report))
    return _collapsed(title, table(titles, rows))


def _tests(report: Report) -> str:
    tests = wording.heaviest_tests(report, _MOST_ROWS)
    has_own = wording.has_own_memory(tests)
    rows = [
        (
            code(test.id),
            escape(wording.outcome(test)),
            format_duration_ns(test.duration_ns),
            *([wording.size(test.memory_own_bytes)] if has_own else []),
            wording.size(test.memory_need_bytes),
            wording.need_basis(test),
            *map(wording.size, (test.memory_start_bytes, test.memory_peak_bytes, test.memory_end_bytes)),
            *_use(report, test),
        )
        for test in tests
    ]
    own_title = ["Own memory"] if has_own else []
    titles = ("Test", "Outcome", "Time", *own_title, "Need", "Basis", "Used at start", "Peak", "At end")
    figures = table((*titles, *_use_titles(report)), rows)
    title = "Tests" + wording.shown_of(len(tests), len(report.tests), "heaviest")
    kept = wording.most_kept(report)
    advice = report.xdist_advice
    return _collapsed(title, figures, sentence(kept) if kept else "", escape(advice) if advice else "")


def _details(report: Report, labels: dict[str, str]) -> Iterator[str]:
    devices = [
        f"{labels[d.uuid]}: "
        + ", ".join((quoted(shorten(d.uuid, 60)), *wording.sensors(d)[:16], *wording.statuses(d)[:8]))
        for d in report.devices[:_MOST_DEVICES]
    ]
    faults = [wording.describe_fault(fault, labels) for fault in report.faults[:_MOST_ROWS]]
    gaps = [wording.describe_gap(gap, labels) for gap in wording.longest_gaps(report, _MOST_ROWS)]
    notes = list(map(quoted, report.warnings[:_MOST_ROWS]))
    for noun, lines, total in (
        ("device", devices, len(report.devices)),
        ("fault", faults, len(report.faults) + report.faults_left_out),
        ("gap", gaps, len(report.gaps) + report.gaps_left_out),
        ("warning", notes, len(report.warnings)),
    ):
        if lines:
            yield f"**{count(total, noun)}**" + (f", of which {len(lines)}:" if len(lines) < total else "")
            yield _bullets(map(sentence, lines))


def _bullets(lines: Iterable[str]) -> str:
    return "\n".join(f"- {line}" for line in lines)


def _collapsed(title: str, *blocks: str) -> str:
    body = "\n\n".join(filter(None, blocks))
    return body and f"<details><summary>{title}</summary>\n\n{body}\n\n</details>"
