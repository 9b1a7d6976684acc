"""What changed between two runs: for the job, each phase and each test."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from ci_gpu.baseline import figures
from ci_gpu.baseline.change import Change, largest_first
from ci_gpu.baseline.explained import with_order_of_memory
from ci_gpu.baseline.kept import kept_growth
from ci_gpu.baseline.order import Process
from ci_gpu.baseline.skipped import SKIPPED, SkippedTests
from ci_gpu.report.compact_list import PackedList
from ci_gpu.report.coverage import is_memory_known
from ci_gpu.report.types import Report

NO_NAME = "(no name)"


class Comparison(NamedTuple):
    """The changes from a run or a baseline to a new run."""

    job: Change
    phases: Sequence[Change] = ()  # the largest change first
    tests: Sequence[Change] = ()
    warnings: Sequence[str] = ()
    simulated: bool = False
    mismatches: Sequence[str] = ()  # why no difference means anything
    cuts: Sequence[str] = ()  # why a side is no whole job
    blind_spots: Sequence[str] = ()  # why growth of memory may have gone unseen
    baseline_runs: int | None = None
    shards: str | None = None  # as "1 of 3 shards", if some are lacking
    lacks_runs_for_time: bool = False
    omissions: Sequence[str] = ()  # why too little was compared
    skipped_gpu_tests: Sequence[str] = ()  # those that used the GPU before
    shared: Sequence[Change] = ()  # growth of kept memory, and the own memory of shared fixtures

    def in_both(self) -> Iterator[Change]:
        """All that both sides have."""
        changes = chain([self.job], self.phases, self.tests, self.shared)
        return (change for change in changes if change.base and change.new)


def shared_changes(
    fixtures: Iterable[Change], before: Sequence[Process], now: Sequence[Process]
) -> list[Change]:
    """Growth of what is kept, and then the real changes in the own memory of the fixtures' set-ups."""
    set_ups = [with_order_of_memory(each, before, now) for each in fixtures if each.name != figures.IMPORTS]
    changed = [each for each in set_ups if each.real_growth("memory_bytes")]
    return kept_growth(before, now) + sorted(changed, key=largest_first)


def without_skipped(tests: Sequence[Change], skipped: Iterable[str]) -> Sequence[Change]:
    """A test that was skipped has not vanished."""
    names = SkippedTests(skipped)
    if not names.counts:
        return tests
    return PackedList(Change, (test for test in tests if test.new or test.name not in names))


def all_gpu_tests_skipped(side: str, reports: Sequence[Report]) -> list[str]:
    """Why a side has shown too little, if each of the reports itself warns of skipped GPU tests."""
    for report in reports:
        if not any(finding.code == SKIPPED for finding in report.findings):
            return []
    return [f"the {side} run skipped tests that use the GPU"]


def with_first_tests(changes: Sequence[Change], tests: Iterable[Change]) -> list[Change]:
    """Where no test was recorded before, the job's and the phases' peaks are all that there is to go by."""
    if any(test.base for test in tests):
        return list(changes)
    return [
        change._replace(new=change.new and change.sides()[1]._replace(memory_basis=None)[:])
        for change in changes
    ]


def blind_spots(side: str, reports: Sequence[Report]) -> list[str]:
    return [] if all(map(is_memory_known, reports)) else [f"too little is known of the {side} run's memory"]
