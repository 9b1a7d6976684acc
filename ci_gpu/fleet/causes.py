"""Groups failed jobs by the cause and the kind of their verdicts."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ci_gpu.fleet.rank import total
from ci_gpu.model.phrasing import word
from ci_gpu.report.types import Report, Verdict


class CauseRow(NamedTuple):
    """The failed jobs that share a cause and a kind. Simulated jobs get a separate row."""

    cause: str | None  # None if the reports have an exit status but no verdict
    kind: str | None
    simulated: bool
    failures: int
    retries_advised: int
    hosts: int  # the number of different hosts, among those that are known
    gpu_hours: float | None


def has_failed(report: Report) -> bool:
    """Whether a report is known to be of a failed job."""
    if report.exit_status:
        return True
    return report.verdict is not None and not _has_only_lost_its_sampler(report, report.verdict)


def _has_only_lost_its_sampler(report: Report, verdict: Verdict) -> bool:
    """Whether the verdict says no more than that the sampler was killed, which a job may survive."""
    if verdict.cause != "other" or not report.has_killed_run:
        return False
    if report.has_failed_command or any(run.has_failed for run in report.runs):
        return False
    return verdict.when is None  # an error or a failed test would have given it a time


def by_cause(reports: Iterable[Report]) -> list[tuple[CauseRow, list[Report]]]:
    """Returns each group of failed jobs with its row, the largest group first."""
    groups = defaultdict(list)
    for report in filter(has_failed, reports):
        cause_and_kind = (report.verdict.cause, report.verdict.kind) if report.verdict else None
        groups[cause_and_kind, report.simulated].append(report)
    rows = [(_row(group), group) for group in groups.values()]
    return sorted(rows, key=lambda pair: (-pair[0].failures, describe_cause(pair[0])))


def describe_cause(row: CauseRow) -> str:
    """Names a row's cause and kind, as "environment (disk_full)"."""
    if row.cause is None:
        return "no verdict"
    return f"{word(row.cause)} ({word(row.kind)})" if row.kind else word(row.cause)


def _row(reports: Sequence[Report]) -> CauseRow:
    verdict = reports[0].verdict
    return CauseRow(
        cause=verdict.cause if verdict else None,
        kind=verdict.kind if verdict else None,
        simulated=reports[0].simulated,
        failures=len(reports),
        retries_advised=sum(report.verdict.retry for report in reports if report.verdict),
        hosts=len({report.job.host for report in reports if report.job.host}),
        gpu_hours=total(reports, None).gpu_hours,
    )
