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
_UNREAD_S = 0.5  # a test this short can fall between two readings


class Expectation(NamedTuple):
    """What is expected of one test. A size is the largest of its recent runs, and None if unknown."""

    held_bytes: tuple[int, ...] | None  # enough, by its process's own numbers for the devices
    held_basis: HeldBasis | None
    need_bytes: int | None  # the least that it needs of its fullest device
    own_bytes: int | None
    kept_bytes: int | None
    uses_gpu: bool | None  # False: in every run it took nothing, while its process had no live tensor
    has_passed: bool  # in its latest run; False for an expected failure
    duration_s: float  # 0 if no run has its time, which happens only where another tool has dropped it
    is_timed_in_a_row: bool  # else its time was measured beside other tests
    is_current: bool  # it was in the latest build that has all its shards
    unseen_work: str | None = None  # what its figures may not cover, in any of its recent runs

    @property
    def packed_needs_bytes(self) -> tuple[int, ...] | None:
        """The memory to book for it on each device. None if it must run alone, to be measured."""
        if self.held_bytes is not None or self.need_bytes:
            return self.held_bytes
        # Running a quick test alone would not measure it either.
        return (MOST_CONTEXT_BYTES,) if self.duration_s < _UNREAD_S else None


class _ResultInBuild(NamedTuple):
    """A test's figures in one build."""

    figures: Figures
    ran_in_a_row: bool


def expectations(shards: Sequence[Shard]) -> dict[str, Expectation]:
    """Returns what is expected of each test of a history, by its `stable_key`.

    Where tests have the same key, the largest and slowest stands for all.
    """
    all_builds = builds(shards)
    first_current = _place_of_latest_whole_build(all_builds)
    current: set[str] = set()
    histories: dict[str, list[_ResultInBuild]] = {}
    for place, build in enumerate(all_builds):
        for key, result in _results(build).items():
            histories.setdefault(key, []).append(result)
            if place >= first_current:
                current.add(key)
    return {key: _expectation(history, is_current=key in current) for key, history in histories.items()}


def _place_of_latest_whole_build(all_builds: Sequence[Sequence[Shard]]) -> int:
    usual_count = max(map(len, all_builds[-_RECENT_RUNS:]), default=0)
    return max((place for place, build in enumerate(all_builds) if len(build) >= usual_count), default=0)


def _results(build: Sequence[Shard]) -> dict[str, _ResultInBuild]:
    results: dict[str, _ResultInBuild] = {}
    for shard in build:
        for name, figures in shard.tests.items():
            key = stable_key(name)
            result = _ResultInBuild(figures, shard.ran_in_a_row)
            results[key] = _worst_of(results[key], result) if key in results else result
    return results


def _worst_of(one: _ResultInBuild, other: _ResultInBuild) -> _ResultInBuild:
    """Makes one result that is safe to go by for either of two tests with the same key."""
    both = (one.figures, other.figures)
    figures = joined(both)._replace(duration_s=highest(one.figures.duration_s, other.figures.duration_s))
    if not figures.memory_need_bytes and not all(map(_took_nothing, both)):
        figures = figures._replace(need_basis="lower_bound")
    if not all(map(_has_passed, both)):
        figures = figures._replace(outcome="xfailed")
    return _ResultInBuild(figures, one.ran_in_a_row and other.ran_in_a_row)


def _expectation(history: Sequence[_ResultInBuild], *, is_current: bool) -> Expectation:
    runs = [result.figures for result in history]
    in_a_row_s = known(result.figures.duration_s for result in history if result.ran_in_a_row)
    times_s = in_a_row_s or known(run.duration_s for run in runs)
    holding = _best_runs_for_held(runs)
    return Expectation(
        held_bytes=most_by_device(*(run.held_bytes for run in holding)),
        held_basis=holding[-1].held_basis if holding else None,
        need_bytes=_largest_recent(run.memory_need_bytes for run in runs),
        own_bytes=_largest_recent(run.memory_own_bytes for run in runs),
        kept_bytes=_largest_recent(run.memory_kept_bytes for run in runs),
        uses_gpu=_uses_gpu(runs),
        has_passed=_has_passed(runs[-1]),
        duration_s=median(times_s[-_RECENT_RUNS:]) if times_s else 0,
        is_timed_in_a_row=bool(in_a_row_s),
        is_current=is_current,
        unseen_work=next(iter(known(run.unseen_work for run in runs[-_RECENT_RUNS:])), None),
    )


def _largest_recent(sizes_bytes: Iterable[int | None]) -> int | None:
    return highest(*known(sizes_bytes)[-_RECENT_RUNS:])


def _uses_gpu(runs: Sequence[Figures]) -> bool | None:
    if any(run.memory_need_bytes for run in runs):
        return True
    return False if all(map(_took_nothing, runs)) else None


def _best_runs_for_held(runs: Sequence[Figures]) -> list[Figures]:
    """Picks the recent runs that best show how much memory is enough.

    Best are those from an emptied cache, unless the test has grown since. Last come those without the cache.
    """
    measured = [run for run in runs if run.held_bytes is not None]
    tight_places = [place for place, run in enumerate(measured) if run.held_basis == "emptied_cache"]
    if tight_places:
        tight = [measured[place] for place in tight_places[-_RECENT_RUNS:]]
        largest = joined(tight)
        later = measured[tight_places[-1] + 1 :]
        if not any(_may_have_grown(largest, run) for run in later):
            return tight
    with_cache = [run for run in measured if run.held_basis != "live"]
    return (with_cache or measured)[-_RECENT_RUNS:]


def _may_have_grown(before: Figures, now: Figures) -> bool:
    if _may_be_larger(now.memory_own_bytes, before.memory_own_bytes):
        return True
    return _may_be_larger(now.memory_need_bytes, before.memory_need_bytes)


def _may_be_larger(size_bytes: int | None, before_bytes: int | None) -> bool:
    if size_bytes is None:
        return False
    # If the earlier size is unknown, all of the present one may be growth.
    growth_bytes = size_bytes if before_bytes is None else size_bytes - before_bytes
    return growth_bytes > EXACT_WITHIN_BYTES


def _took_nothing(run: Figures) -> bool:
    return run.memory_need_bytes == 0 and run.need_basis != "lower_bound"


def _has_passed(run: Figures) -> bool:
    """A baseline has no test that failed or was skipped, and format 1 kept no outcomes."""
    return run.outcome in ("passed", None)
