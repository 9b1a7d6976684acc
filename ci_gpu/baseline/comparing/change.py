"""One job, phase, test or shared fixture in two runs, and whether its memory or time has really changed."""

import struct
from typing import Any, Literal, NamedTuple

from ci_gpu.baseline.figures import OF_TESTS, Figures, memory_field
from ci_gpu.settings.thresholds import MEMORY_NOISE_BYTES

Kind = Literal["job", "phase", "test", "fixture"]
Metric = Literal["memory_bytes", "duration_s"]
METRICS: tuple[Metric, ...] = ("memory_bytes", "duration_s")
TIME_NOISE_S = 1
PLAIN_NOISE = {"memory_bytes": MEMORY_NOISE_BYTES, "duration_s": TIME_NOISE_S}  # against a single run
_UNKNOWN_FIGURES = Figures()
_INVERTED_BYTES = bytes(reversed(range(256)))


class Move(NamedTuple):
    """One figure before and now. Unchanged code could give anything from the floor to the ceiling."""

    base: float
    new: float
    floor: float
    ceiling: float

    @property
    def sure_growth(self) -> float:
        """How far the new figure is above the ceiling or, as a negative number, below the floor."""
        above = max(0, self.new - self.ceiling)
        below = min(0, self.new - self.floor)
        return round(above + below, 3)


class Change(NamedTuple):
    """The figures of one job, phase, test or shared fixture, before and now.

    Its fields are plain values, so that a `PackedList` can hold it.
    """

    kind: Kind
    name: str
    base: tuple[Any, ...] | None  # `Figures` as a plain tuple; None if only the new run has it
    new: tuple[Any, ...] | None  # likewise; None if it has vanished
    # By metric, how far above and below the base is noise, or None if the baseline is too short to tell.
    # Against a single run the whole of it is None, and `PLAIN_NOISE` holds.
    noise: dict[str, tuple[float, float] | None] | None = None
    explained: dict[str, tuple[float, ...]] | None = None  # by metric, what another order of tests could give
    is_of_kept_memory: bool = False

    @property
    def is_in_both(self) -> bool:
        """Whether both the base and the new run have it."""
        return None not in (self.base, self.new)

    def sides(self) -> tuple[Figures, Figures]:
        """Returns the figures before and now. Those of a missing side are all unknown."""
        base = Figures._make(self.base) if self.base else _UNKNOWN_FIGURES
        new = Figures._make(self.new) if self.new else _UNKNOWN_FIGURES
        return base, new

    def explaining(self, metric: Metric, value: float) -> "Change":
        """Returns the same change, in which anything between the base and this value counts as unchanged."""
        explained = dict(self.explained) if self.explained else {}
        explained[metric] = (value,)
        return self._replace(explained=explained)

    @property
    def memory_field(self) -> str:
        """The field of `Figures` by which its memory is compared."""
        if self.is_of_kept_memory:
            return "memory_kept_bytes"
        return memory_field(*(Figures._make(side) for side in (self.base, self.new) if side))

    @property
    def bases_differ(self) -> bool:
        """Whether both sides have memory, measured in ways that cannot be set against each other."""
        if not all(map(_has_memory, self.sides())):
            return False
        return self.move("memory_bytes") is None

    def memory_bytes(self) -> tuple[int | None, int | None]:
        """Returns the memory before and now."""
        base, new = self.sides()
        field = self.memory_field
        return getattr(base, field), getattr(new, field)

    def move(self, metric: Metric) -> Move | None:
        """Returns how a metric has moved. None if a side lacks it, or measured it in another way."""
        base, new = self.sides()
        field = "duration_s" if metric == "duration_s" else self.memory_field
        before = getattr(base, field)
        now = getattr(new, field)
        if before is None or now is None:
            return None
        reach = [before]  # the values that unchanged code could give
        if self.explained:
            reach += self.explained.get(metric, ())
        if field == "memory_need_bytes":
            reach += _bounds_of_need_bytes(base, new)
        elif field == "memory_peak_bytes":
            if OF_TESTS in (base.memory_basis, new.memory_basis):
                reach.append(0)  # another order of tests can lower it by any amount
            elif not _are_peaks_alike(base, new):
                return None
        return Move(before, now, min(reach), max(reach))

    def is_judged(self, metric: Metric) -> bool:
        """Whether a move of this metric says anything about the code that is tested."""
        if metric == "duration_s":
            return self.kind != "fixture" and not self.is_of_kept_memory
        field = self.memory_field
        if field == "memory_need_bytes":
            return self._is_need_judged()
        if field == "memory_peak_bytes":
            return self._is_peak_judged()
        return True

    def real_growth(self, metric: Metric) -> float:
        """Returns the growth if it is sure and beyond the noise, and else 0. A fall is negative."""
        move = self.move(metric)
        noise = self._noise_above_and_below(metric)
        if move is None or noise is None:
            return 0
        above, below = noise
        growth = move.sure_growth
        if -below <= growth <= above:
            return 0
        return growth if self.is_judged(metric) else 0

    def _is_need_judged(self) -> bool:
        """It is not against an old report that gives only the least that a test needed."""
        base, _ = self.sides()
        return base.need_basis != "lower_bound" or base.held_bytes is not None

    def _is_peak_judged(self) -> bool:
        """It is not if it came during tests, or if format 1 gave a packed run's base no peak."""
        base, new = self.sides()
        if self.kind == "fixture" or new.memory_basis == OF_TESTS:
            return False
        return (base.memory_basis, base.memory_peak_bytes) != (OF_TESTS, None)

    def _noise_above_and_below(self, metric: Metric) -> tuple[float, float] | None:
        if self.noise is None:
            return PLAIN_NOISE[metric], PLAIN_NOISE[metric]
        return self.noise.get(metric)


def largest_first(change: Change) -> bytes:
    """A key for sorting changes: real changes before noise, and within each memory before time."""
    real_sizes = []
    sizes = []
    for metric in METRICS:
        move = change.move(metric)
        size = abs(move.new - move.base) if move else 0
        sizes.append(size)
        real_sizes.append(abs(change.real_growth(metric)) if size else 0)
    # Bytes take less memory than a tuple. Packed floats sort as their values do, and inverted in reverse.
    return struct.pack(">4f", *real_sizes, *sizes).translate(_INVERTED_BYTES)


def _has_memory(side: Figures) -> bool:
    return side.memory_need_bytes is not None or side.memory_peak_bytes is not None


def _bounds_of_need_bytes(base: Figures, new: Figures) -> list[int]:
    """Without own memory, as from an earlier release, a need may be known only to lie within bounds."""
    bounds_bytes: list[int] = []
    is_base_live = base.held_basis == "live"
    is_new_live = new.held_basis == "live"
    if base.held_bytes and (is_base_live or base.need_basis == "lower_bound"):
        bounds_bytes += base.held_bytes
    if new.need_basis == "lower_bound" or is_base_live != is_new_live:
        bounds_bytes.append(0)  # so a fall means nothing
    return bounds_bytes


def _are_peaks_alike(base: Figures, new: Figures) -> bool:
    if base.has_counters or new.has_counters:  # such a test has its framework's cache in its peak
        return False
    known_bases = {base.memory_basis, new.memory_basis} - {None}
    return len(known_bases) < 2
