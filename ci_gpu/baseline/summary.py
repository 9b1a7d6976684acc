"""Puts the changes against a baseline into a job's own report."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from ci_gpu.baseline.change import METRICS, Change
from ci_gpu.baseline.comparison import Comparison
from ci_gpu.baseline.omissions import describe_skipped
from ci_gpu.baseline.skipped import SIZING_ADVICE, SKIPPED
from ci_gpu.model.errors import UserError
from ci_gpu.report.names import count, listing, quoted
from ci_gpu.report.types import ChangeReport, ChangesReport, Finding, Report
from ci_gpu.settings.declarations import Settings
from ci_gpu.settings.thresholds import MEMORY_NOISE_BYTES

_MOST_LISTED = 100
_NOTABLE_GROWTH = 0.1


class Against(NamedTuple):
    """A comparison with a baseline's file, or why there is none."""

    comparison: Comparison | None
    problem: str | None = None
    is_missing: bool = False


def against_file(reports: Sequence[Report], path: str, *, is_whole_build: bool = False) -> Against:
    """Compares one job, or its shards, with the baseline at `path`."""
    from ci_gpu.baseline.against import compare_with_baseline
    from ci_gpu.baseline.file import Missing, read_baseline

    try:
        return Against(compare_with_baseline(reports, read_baseline(path), is_whole_build=is_whole_build))
    except UserError as error:
        return Against(None, str(error), isinstance(error, Missing))


def with_changes(report: Report, against: Against, settings: Settings) -> Report:
    """The report with all that its baseline adds to it."""
    report = with_skipped_tests(report, against, settings.ignore)
    return report._replace(baseline=changes_report(against))


def with_skipped_tests(report: Report, against: Against, ignore: Collection[str]) -> Report:
    """Warns of the GPU tests of main that the run skipped, and withdraws the advice on sizes."""
    names = against.comparison.skipped_gpu_tests if against.comparison else ()
    if not names:
        return report
    message = (
        f"{describe_skipped(names, 'on main')} ({listing(list(map(quoted, names[:3])), 3, len(names))}), "
        "so this run has not shown what the job needs: see why with pytest -rs."
    )
    warning = Finding(SKIPPED, message, "warning", tuple(device.uuid for device in report.devices))
    withdrawn = (SKIPPED, *SIZING_ADVICE)
    shown = [finding for finding in report.findings if finding.code not in withdrawn]
    ignored = [finding for finding in report.ignored_findings if finding.code not in withdrawn]
    if SKIPPED in (ignore or {code for run in report.runs for code in run.ignored_findings}):
        ignored.append(warning)
    else:  # the gravest stay first
        shown.insert(sum(finding.level == "error" for finding in shown), warning)
    return report._replace(
        findings=tuple(shown), ignored_findings=tuple(ignored), xdist_workers=None, xdist_advice=None
    )


def changes_report(against: Against) -> ChangesReport:
    comparison = against.comparison
    if comparison is None or comparison.mismatches:
        return ChangesReport(0, comparison.mismatches[0] if comparison else against.problem)
    changes = [
        ChangeReport(change.kind, change.name, metric, move.base, move.new)
        for change in comparison.in_both()
        for metric in METRICS
        if change.real_growth(metric) and (move := change.move(metric))
    ]
    changes.sort(
        key=lambda each: (each.new < each.base, METRICS.index(each.metric), -abs(each.new - each.base))
    )
    new = sorted(test.name for test in comparison.tests if not test.base)
    vanished = sorted(test.name for test in comparison.tests if not test.new)
    problems = (*comparison.cuts, *comparison.omissions, *comparison.blind_spots)
    return ChangesReport(
        comparison.baseline_runs or 0,
        problems[0] if problems else _doubt(comparison),
        tuple(changes[:_MOST_LISTED]),
        len(changes),
        tuple(new[:_MOST_LISTED]),
        len(new),
        tuple(vanished[:_MOST_LISTED]),
        len(vanished),
        comparison.shards,
        not comparison.lacks_runs_for_time,
    )


def _doubt(comparison: Comparison) -> str | None:
    """Of tests whose memory seems to have grown, where that cannot be shown."""
    names = [test.name for test in comparison.tests if test.base and test.new and _is_in_doubt(test)]
    if not names:
        return None
    others = f" and {count(len(names) - 1, 'other test')}" if names[1:] else ""
    return f"the memory of {quoted(names[0])}{others} may have grown, but was not measured well enough"


def _is_in_doubt(test: Change) -> bool:
    move = test.move("memory_bytes")
    if not move:
        return test.bases_differ
    if test.noise and not test.noise["memory_bytes"]:
        return move.sure_growth > max(move.base * _NOTABLE_GROWTH, MEMORY_NOISE_BYTES)
    return False
