"""Tells memory that has moved to a step with the order of tests from memory that has grown.

A rise in a step's memory has up to three parts:

- The part that is *shown* to have moved. For kept memory, the step now has the very tensors, by size and
  count, that displaced steps had in the earlier run and no longer have in this process.
- The part that may have moved, by its amount alone. A gate cannot tell whether that is growth.
- The rest, which is growth.

`order.py` explains steps, and which of them are displaced.
"""

from collections import Counter
from functools import cached_property
from typing import NamedTuple

from ci_gpu.baseline.comparing.order import OrderStep, ProcessOrder, bytes_of
from ci_gpu.inprocess.constants import IMPORTS
from ci_gpu.model.units import MIB
from ci_gpu.report.reserved_names import OTHER_TESTS
from ci_gpu.settings.thresholds import MEMORY_NOISE_BYTES

_MAX_SOURCES = 200  # Only this many of a process's largest keepers are examined one by one.
_ROUNDING_BYTES = 2 * MIB  # A baseline stores whole MiB.


class Allowance(NamedTuple):
    """By how much a step's memory may rise without any change in the code."""

    shown_bytes: int  # The measurements show that this much has moved to the step.
    possible_bytes: int  # No more than this can have moved. It includes `shown_bytes`.


class _MemorySource(NamedTuple):
    """An earlier step from which memory may have moved."""

    step: OrderStep
    lost_bytes: int  # What the step had, less what it still has in the new process.
    lost_tensors: Counter[int] | None  # None if unknown.


class StepInTwoRuns:
    """One step, in the process `before` of the earlier run and in the process `now` of the new run."""

    def __init__(self, name: str, before: ProcessOrder, now: ProcessOrder) -> None:
        self._name = name
        self._before = before
        self._now = now
        self._earlier = before.steps[name]
        self._later = now.steps[name]
        self._kept_rise_bytes = self._later.kept_bytes - self._earlier.kept_bytes
        self._is_reordered = not before.is_same_until(name, now)

    def kept_allowance(self) -> Allowance:
        """How much more the step may keep than before."""
        garbage_bytes = uncollected_bytes(self._earlier, self._later)
        movable_bytes = self._movable_bytes()
        shown_bytes = min(movable_bytes, self._shown_bytes()) if movable_bytes else 0
        return Allowance(garbage_bytes + shown_bytes, garbage_bytes + movable_bytes)

    def own_allowance(self) -> Allowance:
        """How much more own memory the step may have than before.

        The counters do not say when in a test a model was loaded. So a rise is shown to be a move only if it
        ends at a figure that the move predicts.
        """
        earlier = self._earlier
        # Own memory excludes kept memory, so memory that the step no longer keeps can reappear in it.
        hidden_bytes = self._no_longer_kept_bytes()
        if not self._is_reordered:
            return Allowance(hidden_bytes, hidden_bytes)
        hidden_bytes += _fall_bytes(earlier)
        # While a cache replaces one model with another, the smaller model counts as own memory.
        swapped_bytes = _replaced_bytes(self._later)
        # Loading a model can have a peak, which was part of the own memory of the step that loaded it before.
        loading_peaks_bytes = (
            [source.step.own_bytes for source in self._sources] if self._has_loaded() else []
        )
        highest_bytes = swapped_bytes + max(loading_peaks_bytes, default=0)
        possible_bytes = max(hidden_bytes, highest_bytes - earlier.own_bytes)
        predicted_bytes = [
            earlier.own_bytes - self._kept_rise_bytes,
            earlier.own_bytes + _fall_bytes(earlier) - _fall_bytes(self._later),
            swapped_bytes,
            *loading_peaks_bytes,
        ]
        if any(abs(self._later.own_bytes - size) <= MEMORY_NOISE_BYTES for size in predicted_bytes):
            return Allowance(possible_bytes, possible_bytes)
        # If the step's peak was the loading itself, it had no other figure that could have grown.
        was_all_hidden = earlier.own_bytes <= _replaced_bytes(earlier) + MEMORY_NOISE_BYTES
        return Allowance(hidden_bytes if was_all_hidden else 0, possible_bytes)

    def _movable_bytes(self) -> int:
        """The most kept memory that can have moved to the step."""
        size_bytes = sum(source.lost_bytes for source in self._sources)
        if self._is_reordered:
            size_bytes += sum(map(self._before.kept_bytes, self._before.keepers[_MAX_SOURCES:]))
            # Kept memory is a net figure, so the step may have loaded more than it kept.
            size_bytes += _replaced_bytes(self._earlier) + self._evicted_bytes
        return size_bytes

    def _shown_bytes(self) -> int:
        """How much of the rise in kept memory is shown to have moved."""
        rise_bytes = max(0, self._kept_rise_bytes)
        unmatched_bytes = self._unmatched_bytes()
        # Models can have some sizes of tensor in common, so a match in part shows nothing.
        if unmatched_bytes is not None and unmatched_bytes <= MEMORY_NOISE_BYTES:
            return max(0, rise_bytes - unmatched_bytes)
        unlisted = [each for each in self._sources if None in (each.lost_tensors, self._later.tensors)]
        if any(abs(source.lost_bytes - rise_bytes) <= _ROUNDING_BYTES for source in unlisted):
            return rise_bytes
        if self._evicted_bytes:
            return 0
        # Whatever the tensors are, the rise is no growth as far as the process's other steps have lost it.
        return max(0, rise_bytes - self._before.excess_kept_bytes(self._now))

    def _unmatched_bytes(self) -> int | None:
        """The size of the step's tensors that neither it nor a source had before. None if unknown."""
        later = self._later
        if not later.tensors:
            return None
        unmatched = later.tensors.copy()
        for tensors in (self._earlier.tensors, *(source.lost_tensors for source in self._sources)):
            if tensors:
                unmatched -= tensors
        collected_bytes = max(0, later.listed_bytes - later.kept_bytes - later.released_bytes)
        return max(0, bytes_of(unmatched) - collected_bytes)

    def _no_longer_kept_bytes(self) -> int:
        """The part of its earlier kept memory that the step may not keep now."""
        earlier = self._earlier
        later = self._later
        if not earlier.kept_bytes:
            return 0
        if earlier.tensors is None or later.tensors is None:
            gone_bytes = self._movable_bytes() - self._kept_rise_bytes
        else:
            gone_bytes = bytes_of(earlier.tensors - later.tensors) if self._is_reordered else 0
        return min(earlier.kept_bytes, max(0, gone_bytes, -self._kept_rise_bytes))

    def _has_loaded(self) -> bool:
        """Whether the step leaves memory that it did not leave before."""
        earlier = self._earlier
        later = self._later
        if earlier.tensors is None or later.tensors is None:
            return self._kept_rise_bytes > MEMORY_NOISE_BYTES
        return bytes_of(later.tensors - earlier.tensors) > MEMORY_NOISE_BYTES

    @cached_property
    def _evicted_bytes(self) -> int:
        """What the new process has released up to the step, and so may have to load again."""
        if not self._is_reordered:
            return 0
        return self._now.released_until_bytes(self._later)

    @cached_property
    def _sources(self) -> list[_MemorySource]:
        before = self._before
        # A shard may import fewer modules, leaving a test to load their data.
        always = [name for name in (IMPORTS, OTHER_TESTS) if name in before.steps]
        keepers = [name for name in before.keepers[:_MAX_SOURCES] if name not in always]
        if self._evicted_bytes:  # A step that still precedes this one may have lost its model since.
            names = [name for name in keepers if before.may_precede(name, self._name)]
        else:
            names = list(before.displaced(self._name, self._now, keepers))
        return list(map(self._source, always + names))

    def _source(self, name: str) -> _MemorySource:
        step = self._before.steps[name]
        later = self._now.steps.get(name)
        if name == OTHER_TESTS:  # The name stands for other tests in each run.
            return _MemorySource(step, max(step.kept_bytes, step.listed_bytes), step.tensors)
        loaded_bytes = step.kept_bytes + _replaced_bytes(step)
        # After an eviction, the step may have its model only because it has loaded it again.
        if later is None or self._evicted_bytes or self._now.released_until_bytes(later):
            return _MemorySource(step, loaded_bytes, step.tensors)
        still_kept_bytes = max(0, later.kept_bytes - uncollected_bytes(step, later))
        tensors = step.tensors - later.tensors if step.tensors and later.tensors else step.tensors
        return _MemorySource(step, max(0, loaded_bytes - still_kept_bytes), tensors)


def uncollected_bytes(earlier: OrderStep, later: OrderStep) -> int:
    """Returns how much of a step's kept memory in the new run may be uncollected garbage.

    Garbage counts as own memory if it is collected during the test, and as kept memory otherwise. A drop in
    own memory can therefore explain an equal rise in kept memory.
    """
    lost_bytes = earlier.own_bytes - later.own_bytes
    if earlier.lasting_bytes and later.lasting_bytes:
        # Growth in lasting memory, such as a larger cached model, also lowers own memory, but is not garbage.
        lost_bytes -= max(0, later.lasting_bytes - earlier.lasting_bytes)
    return max(0, lost_bytes)


def _replaced_bytes(step: OrderStep) -> int:
    """The part of the memory that a step released in whose place it left tensors of its own."""
    return min(step.released_bytes, max(0, step.listed_bytes - step.kept_bytes))


def _fall_bytes(step: OrderStep) -> int:
    """How far live memory fell during a step."""
    return step.released_bytes - _replaced_bytes(step)
