"""The job, a phase or a test, before and now."""

import struct
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from ci_gpu.analysis.thresholds import MEMORY_NOISE_BYTES
from ci_gpu.baseline.figures import Figures

Kind = Literal["job", "phase", "test"]
Metric = Literal["memory_bytes", "duration_s"]
METRICS: tuple[Metric, ...] = ("memory_bytes", "duration_s")
TIME_NOISE_S = 1
PLAIN_NOISE = {"memory_bytes": MEMORY_NOISE_BYTES, "duration_s": TIME_NOISE_S}  # between two plain runs


class Move(NamedTuple):
    """A figure on both sides. An upper bound lies between the least and itself."""

    base: float
    new: float
    least_base: float
    least_new: float

    @property
    def sure_growth(self) -> float:
        return round(max(0, self.least_new - self.base) + min(0, self.new - self.least_base), 3)


class Change(NamedTuple):
    """Its fields are plain values, so that it can be packed."""

    kind: Kind
    name: str
    base: tuple[Any, ...] | None  # Figures; None if it is only on the other side
    new: tuple[Any, ...] | None
    noise: dict[str, tuple[float, float] | None] | None = None  # above and below, as a baseline shows it
    is_need_of_new_test: bool = False

    def sides(self) -> tuple[Figures, Figures]:
        return Figures(*self.base or ()), Figures(*self.new or ())

    @property
    def bases_differ(self) -> bool:
        return (
            bool(self.base and self.new)
            and self.move("memory_bytes") is None
            and None not in self.memory_bytes()
        )

    def memory_bytes(self) -> tuple[int | None, int | None]:
        """Each side's need, or else its peak."""
        base, new = self.sides()
        if base.memory_need_bytes is not None and new.memory_need_bytes is not None:
            return base.memory_need_bytes, new.memory_need_bytes
        before, now = (_need_or_peak(side, is_alone=not (self.base and self.new)) for side in (base, new))
        return before, now

    def move(self, metric: Metric) -> Move | None:
        """None if it is unknown, or was measured in ways that cannot be set against each other."""
        base, new = self.sides()
        before: float | None
        now: float | None
        before, now = (base.duration_s, new.duration_s) if metric == "duration_s" else self.memory_bytes()
        if before is None or now is None:
            return None
        if metric == "memory_bytes":
            if base.memory_need_bytes is not None and new.memory_need_bytes is not None:
                return Move(before, now, before, now)
            has_counters = self.kind == "test" and {base.need_basis, new.need_basis} - {None, "sampled"}
            if has_counters or len({base.memory_basis, new.memory_basis} - {None}) > 1:
                return None
        return Move(before, now, before, now)

    def is_judged(self, metric: Metric) -> bool:
        """A new test is listed apart, and so is what it does to the need of its job."""
        return not (self.is_need_of_new_test and metric == "memory_bytes")

    def may_hide_growth(self, allowed_bytes: Callable[[float], float]) -> bool:
        """By an upper bound. Bounds that have not moved are of the same work, and a test that
        allocates nothing has not grown."""

        def is_over(base: float, new: float) -> bool:
            return new - base > max(allowed_bytes(base), MEMORY_NOISE_BYTES)

        if not (move := self.move("memory_bytes")):
            return False
        is_bound = move.least_base < move.base or move.least_new < move.new
        has_moved = is_over(move.base, move.new) or is_over(move.least_base, move.least_new)
        return is_bound and has_moved and move.least_new > 0 and is_over(move.least_base, move.new)

    def real_growth(self, metric: Metric) -> float:
        """0 unless it is sure, and beyond the noise. A fall is negative."""
        move = self.move(metric) if self.is_judged(metric) else None
        noise = (PLAIN_NOISE[metric],) * 2 if self.noise is None else self.noise.get(metric)
        return move.sure_growth if move and noise and not -noise[1] <= move.sure_growth <= noise[0] else 0


def _need_or_peak(side: Figures, *, is_alone: bool) -> int | None:
    has_need = side.memory_need_bytes is not None
    return (
        side.memory_need_bytes
        if side.memory_peak_bytes is None or (is_alone and has_need)
        else side.memory_peak_bytes
    )


def largest_first(change: Change) -> bytes:
    """By memory, and then by time. Noise does not outrank a real change. Bytes take the least memory."""
    moves = [abs(move.sure_growth) if (move := change.move(metric)) else 0 for metric in METRICS]
    real = [size and abs(change.real_growth(metric)) for size, metric in zip(moves, METRICS, strict=True)]
    return (int.from_bytes(struct.pack(">4f", *real, *moves), "big") ^ ((1 << 128) - 1)).to_bytes(16, "big")
