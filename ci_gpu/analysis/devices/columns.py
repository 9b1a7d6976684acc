"""A device's readings by metric. Built-ins then do the arithmetic, several times faster than a loop would."""

from collections.abc import Sequence
from itertools import pairwise
from math import isfinite
from typing import NamedTuple

from ci_gpu.model.metrics import GAUGES, Reading

_REAL_NUMBERS = ("utilization", "utilization_peak", "energy_j", *GAUGES)


class Columns(NamedTuple):
    """Some consecutive readings of one device."""

    times_ns: Sequence[int]
    spans_ns: Sequence[int]  # how long each reading counts for
    utilization: Sequence[float | None]
    utilization_peak: Sequence[float | None]
    memory_used_bytes: Sequence[int | None]
    memory_peak_bytes: Sequence[int | None]
    memory_total_bytes: Sequence[int | None]
    energy_j: Sequence[float | None]
    throttle_reasons: Sequence[tuple[str, ...] | None]
    status: Sequence[str | None]
    gauges: Sequence[Sequence[float | None]]  # in the order of GAUGES; empty where never read

    def known_ns(self, values: Sequence[object]) -> int:
        """For how long one of the metrics is known."""
        if None not in values:
            return sum(self.spans_ns)
        return sum(span for span, value in zip(self.spans_ns, values, strict=True) if value is not None)

    def part(self, start: int, stop: int) -> "Columns":
        gauges = [column[start:stop] for column in self.gauges]
        return Columns._make([*(column[start:stop] for column in self[:-1]), gauges])


def to_columns(times_ns: list[int], readings: Sequence[Reading], until_ns: int, interval_ns: int) -> Columns:
    """A reading counts until the next, the last one until `until_ns`, and none for more than an interval."""
    apart_ns = [later - time for time, later in pairwise([*times_ns, max(until_ns, times_ns[-1])])]
    spans_ns = [span if span < interval_ns else interval_ns for span in apart_ns]
    metrics = dict(zip(Reading._fields, zip(*readings, strict=True), strict=True))
    for name in GAUGES:
        if metrics[name][0] is None and metrics[name].count(None) == len(readings):
            metrics[name] = ()
    for name in _REAL_NUMBERS:
        if not isfinite(sum(filter(None, metrics[name]))):
            metrics[name] = tuple(v if v is not None and isfinite(v) else None for v in metrics[name])
    gauges = [metrics[name] for name in GAUGES]
    return Columns._make([times_ns, spans_ns, *(metrics[name] for name in Columns._fields[2:-1]), gauges])
