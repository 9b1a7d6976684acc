"""The job, a phase, a test or a shared fixture, before and now."""

import struct
from typing import Any, Literal, NamedTuple

from ci_gpu.baseline.figures import OF_TESTS, Figures
from ci_gpu.settings.thresholds import MEMORY_NOISE_BYTES

Kind = Literal["job", "phase", "test", "fixture"]
Metric = Literal["memory_bytes", "duration_s"]
METRICS: tuple[Metric, ...] = ("memory_bytes", "duration_s")
TIME_NOISE_S = 1
PLAIN_NOISE = {"memory_bytes": MEMORY_NOISE_BYTES, "duration_s": TIME_NOISE_S}  # between two plain runs


class Move(NamedTuple):
    """A figure on both sides. Unchanged code could give anything from the floor to the ceiling."""

    base: float
    new: float
    floor: float
    ceiling: float

    @property
    def sure_growth(self) -> float:
        """How far the new figure is above the ceiling, or (negative) below the floor."""
        return round(max(0, self.new - self.ceiling) + min(0, self.new - self.floor), 3)


class Change(NamedTuple):
    """Its fields are plain values, so that it can be packed."""

    kind: Kind
    name: str
    base: tuple[Any, ...] | None  # Figures; None if it is only on the other side
    new: tuple[Any, ...] | None
    noise: dict[str, tuple[float, float] | None] | None = None  # above and below, as a baseline shows it
    explained: dict[str, tuple[float, float]] | None = None  # the floor and the ceiling, by the tests' order
    is_of_kept_memory: bool = False

    def sides(self) -> tuple[Figures, Figures]:
        """The figures before and now. Those of a missing side are empty."""
        return Figures(*self.base or ()), Figures(*self.new or ())

    def explaining(self, metric: Metric, value: float) -> "Change":
        """The same, where unchanged code could give anything between the base and this value."""
        return self._replace(explained={**(self.explained or {}), metric: (value, value)})

    @property
    def memory_field(self) -> str:
        """The field of its figures that memory goes by."""
        if self.is_of_kept_memory:
            return "memory_kept_bytes"
        return memory_field(*(Figures(*side) for side in (self.base, self.new) if side))

    @property
    def bases_differ(self) -> bool:
        """Whether both sides have memory, measured in ways that cannot be set against each other."""
        if not (self.base and self.new) or self.move("memory_bytes"):
            return False
        return all(
            side.memory_need_bytes is not None or side.memory_peak_bytes is not None for side in self.sides()
        )

    def memory_bytes(self) -> tuple[int | None, int | None]:
        """The memory before and now."""
        base, new = self.sides()
        field = self.memory_field
        return getattr(base, field), getattr(new, field)

    def move(self, metric: Metric) -> Move | None:
        """None if it is unknown, or was measured in ways that cannot be set against each other."""
        base, new = self.sides()
        field = "duration_s" if metric == "duration_s" else self.memory_field
        before = getattr(base, field)
        now = getattr(new, field)
        if before is None or now is None:
            return None
        reach = [before, *(self.explained or {}).get(metric, ())]
        if field == "memory_need_bytes":
            reach += _reach_of_need(base, new)
        elif field == "memory_peak_bytes" and OF_TESTS in (base.memory_basis, new.memory_basis):
            reach.append(0)
        elif field == "memory_peak_bytes" and not _are_peaks_alike(base, new):
            return None
        return Move(before, now, min(reach), max(reach))

    def is_judged(self, metric: Metric) -> bool:
        """Whether the figure says anything of the code."""
        if metric == "duration_s":
            return self.kind != "fixture" and not self.is_of_kept_memory
        base, new = self.sides()
        field = self.memory_field
        if field == "memory_need_bytes":  # an old report may give only the least that a test needed
            return base.need_basis != "lower_bound" or base.held_bytes is not None
        if field == "memory_peak_bytes":
            if base.memory_basis == OF_TESTS and base.memory_peak_bytes is None:
                return False
            return self.kind != "fixture" and new.memory_basis != OF_TESTS
        return True

    def real_growth(self, metric: Metric) -> float:
        """0 unless it is sure, and beyond the noise. A fall is negative."""
        move = self.move(metric) if self.is_judged(metric) else None
        noise = (PLAIN_NOISE[metric],) * 2 if self.noise is None else self.noise.get(metric)
        return move.sure_growth if move and noise and not -noise[1] <= move.sure_growth <= noise[0] else 0


def memory_field(*sides: Figures) -> str:
    """Own memory where all sides have it, else the need, else the peak."""
    for field in ("memory_own_bytes", "memory_need_bytes"):
        if all(getattr(side, field) is not None for side in sides):
            return field
    return "memory_peak_bytes"


def _reach_of_need(base: Figures, new: Figures) -> list[int]:
    """Without own memory, as from an earlier release, a need may be known only to lie within bounds."""
    reach: list[int] = []
    if base.held_basis == "live" or base.need_basis == "lower_bound":
        reach += base.held_bytes or ()
    if new.need_basis == "lower_bound" or (base.held_basis == "live") != (new.held_basis == "live"):
        reach.append(0)
    return reach


def _are_peaks_alike(base: Figures, new: Figures) -> bool:
    """A test with counters has its framework's cache in its peak."""
    if base.has_counters or new.has_counters:
        return False
    return len({base.memory_basis, new.memory_basis} - {None}) < 2


def largest_first(change: Change) -> bytes:
    """By memory, and then by time. Noise does not outrank a real change. Bytes take the least memory."""
    moves = [abs(move.new - move.base) if (move := change.move(metric)) else 0 for metric in METRICS]
    real = [size and abs(change.real_growth(metric)) for size, metric in zip(moves, METRICS, strict=True)]
    return (int.from_bytes(struct.pack(">4f", *real, *moves), "big") ^ ((1 << 128) - 1)).to_bytes(16, "big")
