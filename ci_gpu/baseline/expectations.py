"""Predicts each test's memory and time in its next run from the job's history, for packing and plans."""

from collections.abc import Iterable, Sequence
from statistics import median
from typing import NamedTuple

from ci_gpu.baseline.figures import Figures, HeldBasis, joined, most_by_device
from ci_gpu.baseline.history import Shard, builds
from ci_gpu.inprocess.ids import stable_key
from ci_gpu.model.meters import highest, known
from ci_gpu.settings.thresholds import EXACT_WITHIN_BYTES, MOST_CONTEXT_BYTES

_RECENT_RUNS = 3
_TOO_SHORT_TO_SAMPLE_S = 0.5  # A shorter test can fall between two samples.


class Expectation(NamedTuple):
    """The predicted memory and time of one test.

    Each size is the maximum over the test's recent runs, or None if it is unknown.
    """

    # Held memory, indexed by the device numbers that the test's process uses.
    held_bytes: tuple[int, ...] | None
    held_basis: HeldBasis | None
    need_bytes: int | None  # The need on the device that the test uses most.
    own_bytes: int | None
    kept_bytes: int | None
    # False if, in every run, the test allocated nothing and its process had no live tensor. None if unknown.
    uses_gpu: bool | None
    has_passed: bool  # Whether the latest run passed. False for an expected failure.
    # The median of recent durations. 0 if another tool has removed the duration from every run.
    duration_s: float
    is_timed_in_a_row: bool  # False if the test was timed only while running in parallel with other tests.
    is_current: bool  # Whether the test ran in the latest build that has all its shards, or in a later build.
    # Work in any recent run that the figures may not cover, such as a subprocess.
    unseen_work: str | None = None
    has_ranks: bool = False  # Whether the latest run was under a launcher such as torchrun.

    @property
    def packed_needs_bytes(self) -> tuple[int, ...] | None:
        """The memory to book for the test on each device. None if it must run alone to be measured."""
        if self.held_bytes is not None or self.need_bytes:
            return self.held_bytes
        # A very short test cannot be measured even when it runs alone, so book only a CUDA context for it.
        return (MOST_CONTEXT_BYTES,) if self.duration_s < _TOO_SHORT_TO_SAMPLE_S else None


class _ResultInBuild(NamedTuple):
    """A test's figures in one build."""

    figures: Figures
    ran_serially: bool


def expectations(shards: Sequence[Shard]) -> dict[str, Expectation]:
    """Returns the expectation for each test in a history, keyed by `stable_key`.

    Tests that share a key get the largest memory and the longest time among them.
    """
    all_builds = builds(shards)
    first_current = _index_of_latest_complete_build(all_builds)
    current: set[str] = set()
    histories: dict[str, list[_ResultInBuild]] = {}
    for index, build in enumerate(all_builds):
        for key, result in _results(build).items():
            histories.setdefault(key, []).append(result)
            if index >= first_current:
                current.add(key)
    return {key: _expectation(history, is_current=key in current) for key, history in histories.items()}


def _index_of_latest_complete_build(all_builds: Sequence[Sequence[Shard]]) -> int:
    usual_count = max(map(len, all_builds[-_RECENT_RUNS:]), default=0)
    return max((index for index, build in enumerate(all_builds) if len(build) >= usual_count), default=0)


def _results(build: Sequence[Shard]) -> dict[str, _ResultInBuild]:
    results: dict[str, _ResultInBuild] = {}
    for shard in build:
        for name, figures in shard.tests.items():
            key = stable_key(name)
            result = _ResultInBuild(figures, shard.ran_serially)
            results[key] = _worst_of(results[key], result) if key in results else result
    return results


def _worst_of(one: _ResultInBuild, other: _ResultInBuild) -> _ResultInBuild:
    """Merges the results of two tests that share a key into one result that is safe for either test."""
    both = (one.figures, other.figures)
    figures = joined(both)._replace(duration_s=highest(one.figures.duration_s, other.figures.duration_s))
    if not figures.memory_need_bytes and not all(map(_used_no_memory, both)):
        figures = figures._replace(need_basis="lower_bound")
    if not all(map(_has_passed, both)):
        figures = figures._replace(outcome="xfailed")
    return _ResultInBuild(figures, one.ran_serially and other.ran_serially)


def _expectation(history: Sequence[_ResultInBuild], *, is_current: bool) -> Expectation:
    runs = [result.figures for result in history]
    serial_times_s = known(result.figures.duration_s for result in history if result.ran_serially)
    times_s = serial_times_s or known(run.duration_s for run in runs)
    held_runs = _best_runs_for_held(runs)
    return Expectation(
        held_bytes=most_by_device(*(run.held_bytes for run in held_runs)),
        held_basis=held_runs[-1].held_basis if held_runs else None,
        need_bytes=_largest_recent(run.memory_need_bytes for run in runs),
        own_bytes=_largest_recent(run.memory_own_bytes for run in runs),
        kept_bytes=_largest_recent(run.memory_kept_bytes for run in runs),
        uses_gpu=_uses_gpu(runs),
        has_passed=_has_passed(runs[-1]),
        duration_s=median(times_s[-_RECENT_RUNS:]) if times_s else 0,
        is_timed_in_a_row=bool(serial_times_s),
        is_current=is_current,
        unseen_work=next(iter(known(run.unseen_work for run in runs[-_RECENT_RUNS:])), None),
        has_ranks=runs[-1].ranks is not None,
    )


def _largest_recent(sizes_bytes: Iterable[int | None]) -> int | None:
    return highest(*known(sizes_bytes)[-_RECENT_RUNS:])


def _uses_gpu(runs: Sequence[Figures]) -> bool | None:
    if any(run.memory_need_bytes for run in runs):
        return True
    return False if all(map(_used_no_memory, runs)) else None


def _best_runs_for_held(runs: Sequence[Figures]) -> list[Figures]:
    """Selects the recent runs that measured the test's held memory most accurately.

    Runs with an emptied cache are preferred, unless the test may have grown since. Runs that measured only
    live memory are the last resort.
    """
    measured = [run for run in runs if run.held_bytes is not None]
    emptied_indexes = [index for index, run in enumerate(measured) if run.held_basis == "emptied_cache"]
    if emptied_indexes:
        emptied_runs = [measured[index] for index in emptied_indexes[-_RECENT_RUNS:]]
        largest = joined(emptied_runs)
        later = measured[emptied_indexes[-1] + 1 :]
        if not any(_may_have_grown(largest, run) for run in later):
            return emptied_runs
    with_cache = [run for run in measured if run.held_basis != "live"]
    return (with_cache or measured)[-_RECENT_RUNS:]


def _may_have_grown(before: Figures, now: Figures) -> bool:
    if _may_be_larger(now.memory_own_bytes, before.memory_own_bytes):
        return True
    return _may_be_larger(now.memory_need_bytes, before.memory_need_bytes)


def _may_be_larger(size_bytes: int | None, before_bytes: int | None) -> bool:
    if size_bytes is None:
        return False
    # If the earlier size is unknown, the whole current size may be growth.
    growth_bytes = size_bytes if before_bytes is None else size_bytes - before_bytes
    return growth_bytes > EXACT_WITHIN_BYTES


def _used_no_memory(run: Figures) -> bool:
    return run.memory_need_bytes == 0 and run.need_basis != "lower_bound"


def _has_passed(run: Figures) -> bool:
    """Whether the test passed. Format 1 stored no outcomes, but also no failed or skipped tests."""
    return run.outcome in ("passed", None)
