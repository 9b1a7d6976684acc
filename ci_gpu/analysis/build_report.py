"""The way into the analysis: from a recording to its Report."""

from collections.abc import Callable, Sequence
from functools import partial

from ci_gpu.analysis.findings import find_all
from ci_gpu.analysis.findings.evidence import Evidence
from ci_gpu.analysis.findings.sizing import with_xdist_workers
from ci_gpu.analysis.replay.summarizer import Summarizer
from ci_gpu.analysis.verdict import find_verdict
from ci_gpu.baseline.summary import Against, against_file, with_changes
from ci_gpu.model.job import Delivery
from ci_gpu.model.records import RunStart
from ci_gpu.model.units import NS_PER_S
from ci_gpu.recording.checkpoint import read_delivery
from ci_gpu.recording.reader import Segment
from ci_gpu.recording.runs import records, runs_in_order
from ci_gpu.report.types import Report
from ci_gpu.settings.declarations import Settings


def build_report(
    segments: Sequence[Segment],
    settings: Settings,
    *,
    timelines: bool = True,
    series: bool = False,
    compare: Callable[[Report], Against] | None = None,
) -> Report:
    """Makes the Report of a recording: totals, verdict, findings, and what changed against the baseline.

    It takes the settings of the group `findings`. `compare` stands in for reading the baseline's file.
    Raises UserError, but never because of the baseline.
    """
    report = _replay(segments, settings, timelines=timelines, series=series)
    report = conclude(report, settings)
    report = with_xdist_workers(report)
    if report.is_packed:
        from ci_gpu.packing.outside.savings import packing_report

        report = report._replace(packing=packing_report(report, settings.baseline))
    if settings.baseline and report.devices:
        against = compare(report) if compare else against_file([report], settings.baseline)
        report = with_changes(report, against, settings)
    return report


def _replay(segments: Sequence[Segment], settings: Settings, *, timelines: bool, series: bool) -> Report:
    """The totals of all runs, with nothing concluded from them yet."""
    runs = runs_in_order(segments)
    # Asked first: a run that ends meanwhile was not killed.
    live = [segment.is_being_written() for _, segment in runs]
    stall_after_ns = round((settings.stall_after_s or 0) * NS_PER_S)
    make_summarizer = partial(Summarizer, timelines=timelines, series=series, stall_after_ns=stall_after_ns)
    summarizer = _sum_up(runs, make_summarizer())
    # Whose a device is may show only at the end, and a total cannot give its figures back.
    if neighbours_devices := summarizer.neighbours_devices:
        summarizer = _sum_up(runs, make_summarizer(left_out=neighbours_devices))
    report = summarizer.finish()
    unended = [is_live for is_live, run in zip(live, report.runs, strict=True) if run.end_reason is None]
    return report._replace(
        state="running" if any(unended) else "killed" if unended else "ended",
        has_killed_run=not all(unended),
        delivery=_total([read_delivery(segment) for _, segment in runs]),
        damaged_lines=sum(segment.damaged_lines for segment in segments),
        is_cut_at_limit=any(segment.cut_at_limit for segment in segments),
    )


def _sum_up(runs: Sequence[tuple[RunStart, Segment]], summarizer: Summarizer) -> Summarizer:
    for run, segment in runs:
        for record in records(run, segment):
            summarizer.add(record)
    return summarizer


def conclude(report: Report, settings: Settings, *, names_strangers: bool = True) -> Report:
    """Adds the verdict and the findings. `settings.ignore` replaces what the runs were told to ignore.

    Without `names_strangers`, their messages give only a count and a size of processes that may be others'.
    """
    report = report._replace(verdict=find_verdict(report, names_strangers=names_strangers))
    findings = find_all(Evidence(report, settings, names_strangers))
    ignored = settings.ignore or {code for run in report.runs for code in run.ignored_findings}
    return report._replace(
        findings=tuple(finding for finding in findings if finding.code not in ignored),
        ignored_findings=tuple(finding for finding in findings if finding.code in ignored),
    )


def _total(deliveries: list[Delivery]) -> Delivery:
    metrics_sent = [d.metrics_sent for d in deliveries if d.metrics_sent is not None]
    return Delivery(
        sent=sum(d.sent for d in deliveries),
        unsent=sum(d.unsent for d in deliveries),
        rejected_spans=sum(d.rejected_spans for d in deliveries),
        last_error=next((d.last_error for d in reversed(deliveries) if d.last_error), None),
        metrics_sent=sum(metrics_sent) if metrics_sent else None,
        metrics_unsent=sum(d.metrics_unsent or 0 for d in deliveries) if metrics_sent else None,
    )
