"""Compares a job with a baseline file, and adds the changes to the job's report."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from ci_gpu.baseline.comparing.change import METRICS, Change
from ci_gpu.baseline.comparing.comparison import Comparison
from ci_gpu.baseline.comparing.omissions import describe_skipped, first_and_others
from ci_gpu.baseline.comparing.on_main import tests_on_main
from ci_gpu.baseline.skipped import SIZING_ADVICE, SKIPPED
from ci_gpu.model.errors import UserError
from ci_gpu.model.phrasing import listing, quoted
from ci_gpu.report.types import ChangeReport, ChangesReport, Finding, Report
from ci_gpu.settings.declarations import Settings
from ci_gpu.settings.thresholds import MEMORY_NOISE_BYTES

_MAX_LISTED = 100  # The limit on each list in a `ChangesReport`.
_MAX_NAMED = 3  # The limit on tests named in the finding about skipped tests.
_NOTABLE_GROWTH_SHARE = 0.1  # Unproven growth is mentioned only above this fraction of the base.


class BaselineComparison(NamedTuple):
    """The result of comparing with a baseline file, or the reason why no comparison was possible."""

    comparison: Comparison | None
    problem: str | None = None
    is_missing: bool = False  # No baseline exists yet, which is not an error.


def against_file(reports: Sequence[Report], path: str, *, is_whole_build: bool = False) -> BaselineComparison:
    """Compares one job, or its shards, with the baseline at `path`.

    A missing or unusable file is reported in the result instead of raising an error.
    """
    # Imported here, so that jobs without a baseline do not load these modules.
    from ci_gpu.baseline.comparing.compare import compare_with_baseline
    from ci_gpu.baseline.storage.file import MissingBaseline, read_baseline

    try:
        return BaselineComparison(
            compare_with_baseline(reports, read_baseline(path), is_whole_build=is_whole_build)
        )
    except UserError as error:
        return BaselineComparison(None, str(error), isinstance(error, MissingBaseline))


def with_changes(report: Report, against: BaselineComparison, settings: Settings) -> Report:
    """Returns the report with its changes against the baseline, and any warning about skipped GPU tests."""
    report = with_skipped_tests(report, against, settings.ignore)
    changes = changes_report(against)
    is_for_page = any(device.series is not None for device in report.devices)
    if is_for_page and against.comparison and changes.baseline_runs:
        changes = changes._replace(tests=tests_on_main(against.comparison))
    return report._replace(baseline=changes)


def with_skipped_tests(report: Report, against: BaselineComparison, ignore: Collection[str]) -> Report:
    """Adds a warning if the run skipped tests that use the GPU on main, and then removes sizing advice."""
    names = against.comparison.skipped_gpu_tests if against.comparison else ()
    if not names:
        return report
    warning = _skipped_finding(names, report)
    withdrawn = (SKIPPED, *SIZING_ADVICE)
    shown = [finding for finding in report.findings if finding.code not in withdrawn]
    ignored = [finding for finding in report.ignored_findings if finding.code not in withdrawn]
    if not ignore:
        ignore = {code for run in report.runs for code in run.ignored_findings}
    if SKIPPED in ignore:
        ignored.append(warning)
    else:
        error_count = sum(finding.level == "error" for finding in shown)
        shown.insert(error_count, warning)  # Errors stay at the top.
    return report._replace(
        findings=tuple(shown), ignored_findings=tuple(ignored), xdist_workers=None, xdist_advice=None
    )


def changes_report(against: BaselineComparison) -> ChangesReport:
    """Summarizes a comparison for a report: changes beyond noise, new tests and vanished tests."""
    comparison = against.comparison
    if comparison is None:
        return ChangesReport(baseline_runs=0, problem=against.problem)
    if comparison.mismatches:
        return ChangesReport(baseline_runs=0, problem=comparison.mismatches[0])
    changes = sorted(_real_changes(comparison), key=_growth_first)
    new = sorted(test.name for test in comparison.tests if not test.base)
    vanished = sorted(test.name for test in comparison.tests if not test.new)
    problems = (*comparison.cuts, *comparison.omissions, *comparison.blind_spots)
    return ChangesReport(
        baseline_runs=1 if comparison.baseline_runs is None else comparison.baseline_runs,
        problem=problems[0] if problems else _describe_unproven_growth(comparison),
        changes=tuple(changes[:_MAX_LISTED]),
        change_count=len(changes),
        new_tests=tuple(new[:_MAX_LISTED]),
        new_test_count=len(new),
        vanished_tests=tuple(vanished[:_MAX_LISTED]),
        vanished_test_count=len(vanished),
        shards=comparison.shards,
        are_times_compared=not comparison.lacks_runs_for_time,
    )


def _skipped_finding(names: Sequence[str], report: Report) -> Finding:
    examples = listing(list(map(quoted, names[:_MAX_NAMED])), _MAX_NAMED, len(names))
    message = (
        f"{describe_skipped(names, 'on main')} ({examples}), "
        "so this run has not shown what the job needs: see why with pytest -rs."
    )
    uuids = tuple(device.uuid for device in report.devices)
    return Finding(SKIPPED, message, "warning", uuids, tests=tuple(names[:_MAX_LISTED]))


def _real_changes(comparison: Comparison) -> Iterator[ChangeReport]:
    for change in comparison.in_both():
        for metric in METRICS:
            move = change.move(metric)
            if move and change.real_growth_of(move, metric):
                yield ChangeReport(change.kind, change.name, metric, move.base, move.new, change.rank)


def _growth_first(change: ChangeReport) -> tuple[bool, int, float]:
    """A sort key: increases before decreases, then memory before time, then the largest change first."""
    return change.new < change.base, METRICS.index(change.metric), -abs(change.new - change.base)


def _describe_unproven_growth(comparison: Comparison) -> str | None:
    """Describes the tests whose memory seems to have grown, but was measured too poorly to be sure."""
    names = [test.name for test in comparison.tests if _may_have_grown(test)]
    names += [change.name for change in comparison.in_both() if _may_have_moved(change)]
    names = list(dict.fromkeys(names))
    if not names:
        return None
    return f"the memory of {first_and_others(names)} may have grown, but was not measured well enough"


def _may_have_moved(change: Change) -> bool:
    """Whether a rise in memory is either growth or a move with the order of tests."""
    if not change.doubtful_bytes or change.real_growth("memory_bytes"):
        return False
    return change.without_doubt().real_growth("memory_bytes") > 0


def _may_have_grown(test: Change) -> bool:
    move = test.move("memory_bytes")
    if move is None:
        return test.bases_differ
    is_noise_unknown = test.noise is not None and test.noise["memory_bytes"] is None
    if not is_noise_unknown:
        return False
    return move.sure_growth > max(move.base * _NOTABLE_GROWTH_SHARE, MEMORY_NOISE_BYTES)
