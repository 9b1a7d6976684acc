"""What a job's history says of each test's next run."""

from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from ci_gpu.baseline.figures import Figures, HeldBasis, joined, most_held_bytes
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
    duration_s: float
    is_timed_in_a_row: bool  # else its time was measured beside other tests
    is_current: bool  # it was in the latest build that has all its shards

    @property
    def packed_needs_bytes(self) -> tuple[int, ...] | None:
        """What to book. Running a quick test alone would not measure it either."""
        is_quick = self.held_bytes is None and not self.need_bytes and self.duration_s < _UNREAD_S
        return (MOST_CONTEXT_BYTES,) if is_quick else self.held_bytes


class _Result(NamedTuple):
    """A test in one build."""

    figures: Figures
    ran_in_a_row: bool


def expectations(shards: Sequence[Shard]) -> dict[str, Expectation]:
    """By each test's `stable_key`. Where tests have the same key, the largest and slowest stands for all."""
    by_build = builds(shards)
    usual_count = max(map(len, by_build[-_RECENT_RUNS:]), default=0)
    first_current = max((at for at, build in enumerate(by_build) if len(build) >= usual_count), default=0)
    current: set[str] = set()
    histories: dict[str, list[_Result]] = {}
    for at, build in enumerate(by_build):
        for key, result in _results(build).items():
            histories.setdefault(key, []).append(result)
            if at >= first_current:
                current.add(key)
    return {key: _expectation(history, is_current=key in current) for key, history in histories.items()}


def _results(build: Sequence[Shard]) -> dict[str, _Result]:
    results: dict[str, _Result] = {}
    for shard in build:
        for name, figures in shard.tests.items():
            key = stable_key(name)
            result = _Result(figures, shard.ran_in_a_row)
            results[key] = _larger(results[key], result) if key in results else result
    return results


def _larger(one: _Result, other: _Result) -> _Result:
    both = (one.figures, other.figures)
    figures = joined(both)._replace(duration_s=max(known(each.duration_s for each in both), default=None))
    if not figures.memory_need_bytes and not all(map(_took_nothing, both)):
        figures = figures._replace(need_basis="lower_bound")
    if not all(map(_has_passed, both)):
        figures = figures._replace(outcome="xfailed")
    return _Result(figures, one.ran_in_a_row and other.ran_in_a_row)


def _expectation(history: Sequence[_Result], *, is_current: bool) -> Expectation:
    runs = [result.figures for result in history]
    in_a_row_s = known(result.figures.duration_s for result in history if result.ran_in_a_row)
    times_s = in_a_row_s or known(run.duration_s for run in runs)
    holding = _best_for_held(runs)
    uses_gpu = None
    if any(run.memory_need_bytes for run in runs):
        uses_gpu = True
    elif all(map(_took_nothing, runs)):
        uses_gpu = False
    return Expectation(
        held_bytes=most_held_bytes(holding),
        held_basis=holding[-1].held_basis if holding else None,
        need_bytes=highest(*known(run.memory_need_bytes for run in runs)[-_RECENT_RUNS:]),
        own_bytes=highest(*known(run.memory_own_bytes for run in runs)[-_RECENT_RUNS:]),
        kept_bytes=highest(*known(run.memory_kept_bytes for run in runs)[-_RECENT_RUNS:]),
        uses_gpu=uses_gpu,
        has_passed=_has_passed(runs[-1]),
        duration_s=median(times_s[-_RECENT_RUNS:] or [0]),
        is_timed_in_a_row=bool(in_a_row_s),
        is_current=is_current,
    )


def _best_for_held(runs: Sequence[Figures]) -> list[Figures]:
    """The recent runs that best show how much is enough."""
    measured = [run for run in runs if run.held_bytes is not None]
    tight_places = [place for place, run in enumerate(measured) if run.held_basis == "emptied_cache"]
    if tight_places:
        tight = [measured[place] for place in tight_places[-_RECENT_RUNS:]]
        largest = joined(tight)
        if not any(_has_grown(largest, run) for run in measured[tight_places[-1] + 1 :]):
            return tight
    with_cache = [run for run in measured if run.held_basis != "live"]
    return (with_cache or measured)[-_RECENT_RUNS:]


def _has_grown(before: Figures, now: Figures) -> bool:
    own_growth_bytes = (now.memory_own_bytes or 0) - (before.memory_own_bytes or 0)
    need_growth_bytes = (now.memory_need_bytes or 0) - (before.memory_need_bytes or 0)
    return max(own_growth_bytes, need_growth_bytes) > EXACT_WITHIN_BYTES


def _took_nothing(run: Figures) -> bool:
    return run.memory_need_bytes == 0 and run.need_basis != "lower_bound"


def _has_passed(run: Figures) -> bool:
    """A baseline has no test that failed or was skipped, and format 1 kept no outcomes."""
    return run.outcome in ("passed", None)
