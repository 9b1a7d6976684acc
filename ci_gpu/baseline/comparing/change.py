"""Describes a job, phase, test or shared fixture in two runs, and decides whether it really changed."""

import struct
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

from ci_gpu.baseline.figures import OF_TESTS, Figures, memory_field
from ci_gpu.settings.thresholds import MEMORY_NOISE_BYTES

Kind = Literal["job", "phase", "test", "fixture"]
Metric = Literal["memory_bytes", "duration_s"]
METRICS: tuple[Metric, ...] = ("memory_bytes", "duration_s")
TIME_NOISE_S = 1
# Fixed noise thresholds, for comparing with a single run.
PLAIN_NOISE = {"memory_bytes": MEMORY_NOISE_BYTES, "duration_s": TIME_NOISE_S}
_UNKNOWN_FIGURES = Figures()
_as_figures: Callable[[tuple[Any, ...]], Figures] = partial(tuple.__new__, Figures)  # a faster `_make`
_INVERTED_BYTES = bytes(reversed(range(256)))


class Move(NamedTuple):
    """A figure's earlier and new value. Unchanged code could produce any value from `floor` to `ceiling`."""

    base: float
    new: float
    floor: float
    ceiling: float

    @property
    def sure_growth(self) -> float:
        """How far the new figure is above the ceiling or, as a negative number, below the floor."""
        if self.new > self.ceiling:
            return round(self.new - self.ceiling, 3)
        return round(self.new - self.floor, 3) if self.new < self.floor else 0


class Change(NamedTuple):
    """The figures of one job, phase, test or shared fixture, before and now.

    The fields are plain values, so that a `CompressedList` can store a `Change`.
    """

    kind: Kind
    name: str
    base: tuple[Any, ...] | None  # The earlier `Figures` as a plain tuple. None if the item is new.
    new: tuple[Any, ...] | None  # The new `Figures` as a plain tuple. None if the item has vanished.
    # For each metric, the noise margins (above, below), or None if the baseline has too few runs.
    # When comparing with a single run, the field itself is None and `PLAIN_NOISE` applies.
    noise: dict[str, tuple[float, float] | None] | None = None
    # For each metric, values that a different test order could produce with unchanged code.
    explained: dict[str, tuple[float, ...]] | None = None
    is_of_kept_memory: bool = False  # Whether kept memory is compared, instead of own memory, need or peak.
    rank: int | None = None  # Set if only the own memory on this one rank of a test is compared.
    # The part of the memory's ceiling that may have moved with the order of tests, but is not shown to have.
    doubtful_bytes: int = 0

    @property
    def is_in_both(self) -> bool:
        """Whether the item is present in both the base and the new run."""
        return self.base is not None and self.new is not None

    def sides(self) -> tuple[Figures, Figures]:
        """Returns the base and the new figures. For a missing side, every figure is None."""
        base = _as_figures(self.base) if self.base else _UNKNOWN_FIGURES
        new = _as_figures(self.new) if self.new else _UNKNOWN_FIGURES
        return base, new

    def explaining(self, metric: Metric, value: float) -> "Change":
        """Returns a copy in which any value between the base and `value` counts as unchanged."""
        explained = dict(self.explained) if self.explained else {}
        explained[metric] = (value,)
        return self._replace(explained=explained)

    def without_doubt(self) -> "Change":
        """Returns a copy that allows only for the memory that is shown to have moved."""
        if not self.doubtful_bytes:
            return self
        assert self.explained
        ceiling_bytes = max(self.explained["memory_bytes"]) - self.doubtful_bytes
        return self.explaining("memory_bytes", ceiling_bytes)._replace(doubtful_bytes=0)

    @property
    def memory_field(self) -> str:
        """The name of the `Figures` field that is used to compare memory."""
        return self._memory_field_of(*map(_as_figures, filter(None, (self.base, self.new))))

    def _memory_field_of(self, *sides: Figures) -> str:
        return "memory_kept_bytes" if self.is_of_kept_memory else memory_field(*sides)

    @property
    def bases_differ(self) -> bool:
        """Whether both runs measured memory, but in ways that are not comparable."""
        if not all(map(_has_memory, self.sides())):
            return False
        return self.move("memory_bytes") is None

    def memory_bytes(self) -> tuple[int | None, int | None]:
        """Returns the memory in the base and in the new run."""
        base, new = self.sides()
        field = self.memory_field
        return getattr(base, field), getattr(new, field)

    def move(self, metric: Metric) -> Move | None:
        """Returns how a metric changed. None if either run lacks it, or the runs measured it differently."""
        if self.base is None or self.new is None:
            return None
        base = _as_figures(self.base)
        new = _as_figures(self.new)
        field = "duration_s" if metric == "duration_s" else self._memory_field_of(base, new)
        before = getattr(base, field)
        now = getattr(new, field)
        if before is None or now is None:
            return None
        expected = [before]  # Values that unchanged code could produce.
        if self.explained:
            expected += self.explained.get(metric, ())
        if field == "memory_need_bytes":
            expected += _bounds_of_need_bytes(base, new)
        elif field == "memory_peak_bytes":
            if OF_TESTS in (base.memory_basis, new.memory_basis):
                expected.append(0)  # A different test order can lower such a peak by any amount.
            elif not _are_peaks_alike(base, new):
                return None
        return Move(before, now, min(expected), max(expected))

    def is_judged(self, metric: Metric) -> bool:
        """Whether a change in this metric is evidence of a change in the code under test."""
        if metric == "duration_s":
            return self.kind != "fixture" and not self.is_of_kept_memory and self.rank is None
        field = self.memory_field
        if field == "memory_need_bytes":
            return self._is_need_judged()
        if field == "memory_peak_bytes":
            return self._is_peak_judged()
        return True

    def real_growth(self, metric: Metric) -> float:
        """Returns the growth if it is certain and exceeds the noise, otherwise 0. A decrease is negative."""
        return self.real_growth_of(self.move(metric), metric)

    def real_growth_of(self, move: Move | None, metric: Metric) -> float:
        """`real_growth`, for a caller that already has the metric's move."""
        noise = self._noise_above_and_below(metric)
        if move is None or noise is None:
            return 0
        above, below = noise
        growth = move.sure_growth
        if -below <= growth <= above:
            return 0
        return growth if self.is_judged(metric) else 0

    def _is_need_judged(self) -> bool:
        """False if the base is an old report that has only a lower bound on the test's need."""
        base, _ = self.sides()
        return base.need_basis != "lower_bound" or base.held_bytes is not None

    def _is_peak_judged(self) -> bool:
        """False for a fixture, for a peak during tests, and for a packed format 1 base without a peak."""
        base, new = self.sides()
        if self.kind == "fixture" or new.memory_basis == OF_TESTS:
            return False
        return (base.memory_basis, base.memory_peak_bytes) != (OF_TESTS, None)

    def _noise_above_and_below(self, metric: Metric) -> tuple[float, float] | None:
        if self.noise is None:
            return PLAIN_NOISE[metric], PLAIN_NOISE[metric]
        return self.noise.get(metric)


def largest_first(change: Change) -> bytes:
    """A sort key that orders changes by real growth and then by raw difference, memory before time."""
    real_sizes = []
    sizes = []
    for metric in METRICS:
        move = change.move(metric)
        size = abs(move.new - move.base) if move else 0
        sizes.append(size)
        real_sizes.append(abs(change.real_growth_of(move, metric)) if size else 0)
    # Bytes take less memory than a tuple. Non-negative big-endian floats sort bytewise in numeric order, and
    # inverting the bytes reverses that order.
    return struct.pack(">4f", *real_sizes, *sizes).translate(_INVERTED_BYTES)


def _has_memory(side: Figures) -> bool:
    return side.memory_need_bytes is not None or side.memory_peak_bytes is not None


def _bounds_of_need_bytes(base: Figures, new: Figures) -> list[int]:
    """Returns further values that the need could have with unchanged code.

    Needs are compared when own memory is unknown, as in data from an earlier release. A need may then be
    known only within bounds.
    """
    bounds_bytes: list[int] = []
    is_base_live = base.held_basis == "live"
    is_new_live = new.held_basis == "live"
    if base.held_bytes and (is_base_live or base.need_basis == "lower_bound"):
        bounds_bytes += base.held_bytes
    if new.need_basis == "lower_bound" or is_base_live != is_new_live:
        bounds_bytes.append(0)  # The new value may be an underestimate, so ignore any decrease.
    return bounds_bytes


def _are_peaks_alike(base: Figures, new: Figures) -> bool:
    if base.has_counters or new.has_counters:  # The peak of such a test includes the framework's cache.
        return False
    known_bases = {base.memory_basis, new.memory_basis} - {None}
    return len(known_bases) < 2
