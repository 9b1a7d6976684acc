"""Opens the reports and recordings that a command was given, so that each run counts once."""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from ci_gpu.baseline.identity import job_identity, run_ids
from ci_gpu.fleet.finder import LabelledReport, ReportFinder
from ci_gpu.model.errors import UserError, Warn
from ci_gpu.report.types import Report


class CollectedReports(NamedTuple):
    """The reports that were found, and what was left out."""

    reports: list[Report]
    skipped: list[str]  # a line for each file: its path, and why
    repeats: int  # reports of runs that another report already has


def collect(paths: Sequence[str], warn: Warn, *, whole: bool = False) -> CollectedReports:
    """Opens all reports below these paths, and keeps one for each run. It warns of what it cannot use.

    Unless `whole`, each run of a recording is a report of its own, and has no tests, phases or gaps.
    """
    skipped: list[str] = []

    def skip(message: str) -> None:
        skipped.append(message)
        warn(f"skipped {message}")

    finder = ReportFinder(skip, splits_recordings=not whole)
    found = [
        (label, report if whole else report._replace(tests=(), phases=(), gaps=()))
        for path in paths
        for label, report in finder.reports_at(path)
    ]
    reports, repeats = _without_repeats(found, skip)
    return CollectedReports(reports, skipped, repeats)


def each_report(paths: Sequence[str], warn: Warn | None = None) -> Iterator[LabelledReport]:
    """Yields the reports below these paths one at a time, each with its own path.

    Without `warn`, a file that cannot be used raises UserError.
    """

    def skip(message: str) -> None:
        if not warn:
            raise UserError(message)
        warn(f"skipped {message}")

    for path in paths:
        yield from ReportFinder(skip, splits_recordings=False).reports_at(path)


def open_report(path: str) -> Report:
    """Opens a recording, or a file with one JSON report. Raises UserError."""
    report, *more = (report for _, report in each_report([path]))
    if more:
        raise UserError(f"{path}: it holds several reports")
    return report


def _without_repeats(found: list[LabelledReport], skip: Warn) -> tuple[list[Report], int]:
    """Returns one report for each run, and how many others there were."""
    reports = []
    repeats = 0
    seen_ids: set[Hashable] = set()
    has_ids_by_traits: dict[Hashable, bool] = {}
    for label, report in sorted(found, key=_fullest_first):
        ids = run_ids(report)
        traits = _traits(report)
        if ids & seen_ids:
            if ids <= seen_ids:
                repeats += 1
            else:
                skip(f"{label}: some of its runs are also in another report")
            continue
        # Two reports that look alike are of one run, unless both have ids that say otherwise.
        is_told_apart = bool(ids) and has_ids_by_traits.get(traits, False)
        if traits in has_ids_by_traits and not is_told_apart:
            repeats += 1
            continue
        reports.append(report)
        seen_ids |= ids
        has_ids_by_traits[traits] = bool(ids)
    return reports, repeats


def _fullest_first(labelled: LabelledReport) -> tuple[int, int]:
    """Of two reports of one run the longer counts, since the other was made before the run ended."""
    _, report = labelled
    duration_ns = round(report.duration_ns, -6)  # as exact as JSON has it
    return -duration_ns, -len(run_ids(report))


def _traits(report: Report) -> Hashable:
    """What tells one run from another where another tool has dropped their ids."""
    job = job_identity(report.job)
    if not report.job.start:
        return job, repr((report.duration_ns, report.devices))
    return job, report.job.start, frozenset(device.uuid for device in report.devices)
