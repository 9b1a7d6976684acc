"""Opens the reports and recordings given to a command, and removes duplicates of the same run."""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from ci_gpu.baseline.identity import job_identity, run_ids
from ci_gpu.fleet.finder import LabelledReport, ReportFinder
from ci_gpu.model.errors import UserError, Warn
from ci_gpu.report.types import Report


class CollectedReports(NamedTuple):
    """The reports that were found, and what was left out."""

    reports: list[Report]
    skipped: list[str]  # One line for each unusable file, with its path and the reason.
    repeats: int  # The number of reports dropped as duplicates.


def collect(paths: Sequence[str], warn: Warn, *, whole: bool = False) -> CollectedReports:
    """Opens all reports under these paths, and keeps one report for each run.

    Unusable files are skipped with a warning. Unless `whole` is set, each run of a recording becomes a
    separate report, and only the totals that a ranking needs are sure to be kept.
    """
    skipped: list[str] = []

    def skip(message: str) -> None:
        skipped.append(message)
        warn(f"skipped {message}")

    finder = ReportFinder(skip, totals_only=not whole)
    found = [
        (label, report if whole else report._replace(tests=(), phases=(), gaps=()))
        for path in paths
        for label, report in finder.reports_at(path)
    ]
    reports, repeats = _without_repeats(found, skip)
    return CollectedReports(reports, skipped, repeats)


def each_report(paths: Sequence[str], warn: Warn | None = None) -> Iterator[LabelledReport]:
    """Yields the reports under these paths one at a time, each with its path.

    An unusable file is skipped with a warning if `warn` is given, and raises UserError otherwise.
    """

    def skip(message: str) -> None:
        if not warn:
            raise UserError(message)
        warn(f"skipped {message}")

    for path in paths:
        yield from ReportFinder(skip, totals_only=False).reports_at(path)


def open_report(path: str) -> Report:
    """Opens a recording, or a file with one JSON report. Raises UserError."""
    report, *more = (report for _, report in each_report([path]))
    if more:
        raise UserError(f"{path}: it holds several reports")
    return report


def _without_repeats(found: list[LabelledReport], skip: Warn) -> tuple[list[Report], int]:
    """Returns one report for each run, and the number of duplicates that were dropped."""
    reports = []
    repeats = 0
    seen_ids: set[Hashable] = set()
    has_ids_by_fingerprint: dict[Hashable, bool] = {}
    for label, report in sorted(found, key=_longest_first):
        ids = run_ids(report)
        fingerprint = _fingerprint(report)
        if ids & seen_ids:
            if ids <= seen_ids:
                repeats += 1
            else:
                skip(f"{label}: some of its runs are also in another report")
            continue
        # Reports with the same fingerprint are duplicates, unless both have run ids and the ids differ.
        has_distinct_ids = bool(ids) and has_ids_by_fingerprint.get(fingerprint, False)
        if fingerprint in has_ids_by_fingerprint and not has_distinct_ids:
            repeats += 1
            continue
        reports.append(report)
        seen_ids |= ids
        has_ids_by_fingerprint[fingerprint] = bool(ids)
    return reports, repeats


def _longest_first(labelled: LabelledReport) -> tuple[int, int]:
    """A sort key that prefers the longer of two reports of a run. The shorter predates the run's end."""
    _, report = labelled
    duration_ns = round(report.duration_ns, -6)  # Round to milliseconds, the precision of JSON reports.
    return -duration_ns, -len(run_ids(report))


def _fingerprint(report: Report) -> Hashable:
    """Returns values that identify a run even if another tool has removed the run's id."""
    job = job_identity(report.job)
    if not report.job.start:
        return job, repr((report.duration_ns, report.devices))
    return job, report.job.start, frozenset(device.uuid for device in report.devices)
