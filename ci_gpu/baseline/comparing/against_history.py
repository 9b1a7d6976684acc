"""Compares a new run's job, phases, tests and shared fixtures with the job's earlier runs."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain

from ci_gpu.baseline.comparing.change import Change, Kind, largest_first
from ci_gpu.baseline.comparing.comparison import Comparison, all_gpu_tests_skipped
from ci_gpu.baseline.comparing.explained import with_order_of_memory, with_order_of_time
from ci_gpu.baseline.comparing.figure_changes import LEAST_RUNS_FOR_TIME, changes_of
from ci_gpu.baseline.comparing.kept import kept_growth
from ci_gpu.baseline.comparing.omissions import (
    count_tests,
    describe_skipped,
    hidden_own_memory,
    too_few_compared,
)
from ci_gpu.baseline.comparing.order import ProcessOrder
from ci_gpu.baseline.comparing.processes import processes_of
from ci_gpu.baseline.comparing.ranks import hidden_growth, on_rank, ranks_in
from ci_gpu.baseline.comparing.side import Side
from ci_gpu.baseline.figures import Figures
from ci_gpu.baseline.history import Shard, WholeRun, added_up, builds, recent_gpu_tests
from ci_gpu.baseline.many_tests import are_many
from ci_gpu.baseline.skipped import SkippedTests, skipped_gpu_tests
from ci_gpu.inprocess.constants import IMPORTS
from ci_gpu.model.phrasing import count
from ci_gpu.report.compression import CompressedList, sorted_and_compressed

_RECENT_RUNS = 3  # At least one of this many latest runs is assumed to have all its shards.


def with_all_changes(
    comparison: Comparison, new: Side, history: Sequence[Shard], *, is_whole_build: bool
) -> Comparison:
    """Returns the comparison with all changes filled in, and with notes on what could not be compared."""
    runs = _NewAndEarlierRuns(comparison, new, history)
    skipped = runs.skipped_gpu_tests()
    omissions = []
    if skipped:
        omissions.append(describe_skipped(skipped, "in the base" if runs.is_single_run else "on main"))
    omissions += comparison.omissions
    if not runs.lacks_shards:  # A single shard may legitimately have no GPU tests.
        omissions += all_gpu_tests_skipped("new", new.reports)

    runs_for_totals = runs.runs_with_comparable_totals(has_omissions=bool(omissions))
    tests = runs.test_changes()
    job, *phases = runs.job_and_phase_changes(
        runs_for_totals, has_earlier_tests=any(test.base for test in tests)
    )
    if not comparison.cuts:
        omissions += runs.uncompared_tests(tests, is_whole_build=is_whole_build)
        if not job.base and not any(test.is_in_both for test in tests):
            omissions.append("neither a test nor the job as a whole has an earlier run to be compared with")

    shards = f"{new.run.job_count} of {count(runs.usual_shard_count, 'shard')}" if runs.lacks_shards else None
    has_only_tests = runs.lacks_shards and not runs_for_totals
    return comparison._replace(
        job=job,
        phases=phases,
        tests=_without_skipped(tests, new.skipped_ids),
        warnings=[f"This is {shards}, so only its tests are compared."] if has_only_tests else [],
        blind_spots=[*comparison.blind_spots, *hidden_own_memory(tests)],
        shards=shards,
        lacks_runs_for_time=sum(map(_is_timed, runs.earlier_runs)) < LEAST_RUNS_FOR_TIME,
        omissions=omissions[:1],
        skipped_gpu_tests=skipped,
        shared=[*runs.growth_on_ranks(tests), *runs.shared_changes()],
    )


class _NewAndEarlierRuns:
    """A new run and its history, with the derived data that the steps of the comparison share."""

    def __init__(self, comparison: Comparison, new: Side, history: Sequence[Shard]) -> None:
        self._job_name = comparison.job.name
        self._is_incomplete = bool(comparison.cuts)
        self._new = new
        # Times of packed and unpacked runs are not comparable, so drop the times of the other kind.
        self._history = [shard if self._is_timed_alike(shard) else shard.without_times() for shard in history]
        self._own_names = {shard.name for shard in new.shards}
        self._same_shards = [shard for shard in self._history if shard.name in self._own_names]
        self.is_single_run = comparison.baseline_runs is None
        self.earlier_runs = list(map(added_up, builds(self._history)))
        self.usual_shard_count = max(run.job_count for run in self.earlier_runs[-_RECENT_RUNS:])
        self.lacks_shards = new.run.job_count < self.usual_shard_count
        self._processes_before = self._latest_processes(self._history)
        self._processes_now = _processes(new.shards)

    def skipped_gpu_tests(self) -> list[str]:
        """Lists the tests that the new run skipped, and that used the GPU before."""
        if not self._new.skipped_ids:
            return []
        return skipped_gpu_tests(self._new.skipped_ids, self._new.run.tests, recent_gpu_tests(self._history))

    def runs_with_comparable_totals(self, *, has_omissions: bool) -> list[WholeRun]:
        """Selects the earlier runs with which the figures of the whole job and its phases are compared."""
        new = self._new.run
        if self.is_single_run:
            return self.earlier_runs
        # The totals of a job that left work undone are not comparable.
        if self._is_incomplete or has_omissions:
            return []
        if not self.lacks_shards:
            runs = self.earlier_runs
        elif new.tests:  # Tests move between shards, so a single shard's totals are not comparable.
            return []
        else:  # Without tests, the only option is to compare with earlier runs of the same shards.
            runs = list(map(added_up, builds(self._same_shards)))
        runs = [run for run in runs if run.job_count == new.job_count and run.has_totals]
        if new.ran_only_cpu_tests:
            return runs
        # An earlier release stored runs that skipped all their GPU tests. Use those runs only as a last
        # resort.
        return [run for run in runs if not run.ran_only_cpu_tests] or runs

    def test_changes(self) -> Sequence[Change]:
        """Compares each test, allowing for changes in test order. The largest change comes first."""
        changes = self._unsorted_test_changes()
        if are_many(max(len(self._new.run.tests), len(self.earlier_runs[-1].tests))):
            return sorted_and_compressed(Change._make, changes, largest_first)
        return sorted(changes, key=largest_first)

    def _unsorted_test_changes(self) -> Iterator[Change]:
        before = self._processes_before
        timed = list(filter(self._is_timed_alike, self._history))
        timed_before = before if len(timed) == len(self._history) else self._latest_processes(timed)
        is_whole = not (self.lacks_shards or self._is_incomplete)
        earlier = [run.tests for run in self.earlier_runs]
        for test in self._changes("test", self._new.run.tests, earlier, is_whole=is_whole):
            test = with_order_of_memory(test, before, self._processes_now)
            yield with_order_of_time(test, timed_before, self._processes_now)

    def growth_on_ranks(self, tests: Sequence[Change]) -> Iterator[Change]:
        """Compares own memory on each rank, and yields the growth that the changes in `tests` do not show."""
        return hidden_growth(self._changes_on_ranks(), tests)

    def _changes_on_ranks(self) -> Iterator[Change]:
        new = self._new.run.tests
        for rank in ranks_in(new):
            earlier = [on_rank(run.tests, rank) for run in self.earlier_runs]
            for change in self._changes("test", on_rank(new, rank), earlier, is_whole=False):
                yield with_order_of_memory(
                    change._replace(rank=rank), self._processes_before, self._processes_now
                )

    def job_and_phase_changes(self, runs: Sequence[WholeRun], *, has_earlier_tests: bool) -> list[Change]:
        """Compares the job and its phases with `runs`. The job's change comes first in the result."""
        name = self._job_name
        earlier_jobs = [{name: run.job} for run in runs]
        changes = list(self._changes("job", {name: self._new.run.job}, earlier_jobs, is_whole=False))
        if runs:
            phases = self._changes("phase", self._new.run.phases, [run.phases for run in runs], is_whole=True)
            changes += sorted(phases, key=largest_first)
        # If there are no earlier tests to compare, peaks are the only evidence, so judge even peaks that
        # occurred during tests.
        return changes if has_earlier_tests else list(map(_with_judged_peak, changes))

    def shared_changes(self) -> list[Change]:
        """Returns growth in kept memory, followed by significant changes in fixtures' own memory."""
        earlier = [run.fixtures for run in self.earlier_runs]
        set_ups = [
            with_order_of_memory(fixture, self._processes_before, self._processes_now)
            for fixture in self._changes("fixture", self._new.run.fixtures, earlier, is_whole=False)
            if fixture.name != IMPORTS
        ]
        changed = [fixture for fixture in set_ups if fixture.without_doubt().real_growth("memory_bytes")]
        return kept_growth(self._processes_before, self._processes_now) + sorted(changed, key=largest_first)

    def uncompared_tests(self, tests: Sequence[Change], *, is_whole_build: bool) -> Iterator[str]:
        """Yields a message if too few of the tests expected in the new run were compared."""
        is_shard = not is_whole_build and self._may_have_other_shards()
        if is_shard and self._same_shards:
            expected = added_up(builds(self._same_shards)[-1])
        else:
            expected = next(
                run for run in reversed(self.earlier_runs) if run.job_count >= self.usual_shard_count
            )
        return too_few_compared(tests, count_tests(expected.tests.values()), is_shard=is_shard)

    def _may_have_other_shards(self) -> bool:
        if self.lacks_shards:
            return True
        # If main does not shard this job yet, the new shards have names that the baseline lacks.
        return None not in self._own_names and not self._same_shards

    def _changes(
        self,
        kind: Kind,
        new: Mapping[str, Figures],
        earlier: Sequence[Mapping[str, Figures]],
        *,
        is_whole: bool,
    ) -> Iterator[Change]:
        return changes_of(kind, new, earlier, is_whole=is_whole, learns_noise=not self.is_single_run)

    def _is_timed_alike(self, shard: Shard) -> bool:
        return bool(shard.is_packed) == self._new.is_packed

    def _latest_processes(self, shards: Sequence[Shard]) -> list[ProcessOrder]:
        """Returns the processes of the latest build. Missing shards are taken from earlier builds."""
        latest: list[Shard] = []
        for build in reversed(builds(shards)):
            names = {name for shard in latest for name in shard.tests}
            latest += [shard for shard in build if names.isdisjoint(shard.tests)]
            if len(build) >= self.usual_shard_count:
                break
        return _processes(latest)


def _processes(shards: Iterable[Shard]) -> list[ProcessOrder]:
    return [process for shard in shards for process in processes_of(shard)]


def _is_timed(run: WholeRun) -> bool:
    return any(figures.duration_s is not None for figures in chain([run.job], run.tests.values()))


def _with_judged_peak(change: Change) -> Change:
    """Clears the new side's `memory_basis`, so that a peak that occurred during tests is judged too."""
    if not change.new:
        return change
    _, new = change.sides()
    return change._replace(new=tuple(new._replace(memory_basis=None)))


def _without_skipped(tests: Sequence[Change], skipped_ids: Sequence[str]) -> Sequence[Change]:
    """Removes the skipped tests, so that they are not reported as vanished."""
    if not skipped_ids:
        return tests
    skipped = SkippedTests(skipped_ids)
    kept = (test for test in tests if test.new or test.name not in skipped)
    return CompressedList(Change._make, kept) if are_many(len(tests)) else list(kept)
