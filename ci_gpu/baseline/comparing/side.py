"""One side of a comparison: the reports of one run, reduced to the data that is compared."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

from ci_gpu.baseline.history import Shard, WholeRun, added_up, shard_of
from ci_gpu.baseline.identity import why_incomplete
from ci_gpu.baseline.skipped import skipped_ids
from ci_gpu.report.coverage import is_memory_known
from ci_gpu.report.types import Report


class _ReportedShard(NamedTuple):
    """The data retained from one report."""

    report: Report  # Stripped of its tests, which take most of a report's memory.
    shard: Shard
    why_incomplete: str | None
    skipped_ids: frozenset[str]


class Side:
    """The "new" or the "base" run of a comparison, made of the latest attempt at each shard."""

    def __init__(self, name: str, reports: Iterable[Report], *, only_passed: bool) -> None:
        def reduced(report: Report) -> _ReportedShard:
            shard = shard_of(report, only_passed=only_passed)
            return _ReportedShard(
                report._replace(tests=()), shard, why_incomplete(report), skipped_ids(report)
            )

        parts = _latest_attempts(list(map(reduced, reports)))
        self.name = name
        self.reports = [part.report for part in parts]
        self.shards = [part.shard for part in parts]
        self.skipped_ids = [test_id for part in parts for test_id in part.skipped_ids]
        self.cuts = list(
            dict.fromkeys(f"the {name} run {part.why_incomplete}" for part in parts if part.why_incomplete)
        )
        self.is_packed = any(shard.is_packed for shard in self.shards)
        self.is_simulated = any(report.simulated for report in self.reports)

    @cached_property
    def run(self) -> WholeRun:
        """All the shards together. It reads their tests, so it waits until no whole report is held."""
        return added_up(self.shards)

    def blind_spots(self) -> list[str]:
        """Returns a message if neither counters nor enough samples measured the run's memory."""
        has_counters = any(test.has_counters for test in self.run.tests.values())
        if has_counters or all(map(is_memory_known, self.reports)):
            return []
        return [f"too little is known of the {self.name} run's memory"]


def _latest_attempts(parts: Sequence[_ReportedShard]) -> list[_ReportedShard]:
    """Drops the shards that were retried, and duplicates of the same shard."""

    def is_replaced(part: _ReportedShard) -> bool:
        # Ignore a failed attempt's tests when matching, since it may not have reached the retry's tests.
        shard = part.shard._replace(tests={}) if part.why_incomplete else part.shard
        return any(shard.is_replaced_by(other.shard) for other in parts)

    by_run_ids = {part.shard.run_ids: part for part in parts if not is_replaced(part)}
    return list(by_run_ids.values())
