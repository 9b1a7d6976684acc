"""Turns a device's readings into a column for each metric.

Built-ins then do the arithmetic, several times faster than a loop over the readings would.
"""

from collections.abc import Sequence
from math import isfinite
from operator import sub
from typing import NamedTuple, TypeVar, cast

from ci_gpu.model.meters import known
from ci_gpu.model.metrics import GAUGES, Reading

_REAL_NUMBERS = ("utilization", "utilization_peak", "energy_j", *GAUGES)
_Number = TypeVar("_Number", int, float)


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


def known_in(values: Sequence[_Number | None]) -> Sequence[_Number]:
    """A column's known values. Most columns are whole, which saves the loop."""
    return known(values) if None in values else cast("Sequence[_Number]", values)


def highest_in(values: Sequence[_Number | None]) -> _Number | None:
    """A column's highest value, or None if none is known."""
    return max(known_in(values), default=None)


def known_ns(spans_ns: Sequence[int], values: Sequence[object]) -> int:
    """The total time for which a column's values are known."""
    if None not in values:
        return sum(spans_ns)
    return sum(span_ns for span_ns, value in zip(spans_ns, values, strict=True) if value is not None)


def to_columns(times_ns: list[int], readings: Sequence[Reading], until_ns: int, interval_ns: int) -> Columns:
    """Transposes readings into columns.

    Each reading covers the time until the next reading, or until `until_ns` for the last one, but never more
    than one interval.
    """
    end_ns = max(until_ns, times_ns[-1])
    distances_ns = map(sub, [*times_ns[1:], end_ns], times_ns)
    spans_ns = [distance_ns if distance_ns < interval_ns else interval_ns for distance_ns in distances_ns]
    metrics = dict(zip(Reading._fields, zip(*readings, strict=True), strict=True))
    for name in GAUGES:
        # Check the first value first, to skip the count for columns that have data.
        if metrics[name][0] is None and metrics[name].count(None) == len(readings):
            metrics[name] = ()
    for name in _REAL_NUMBERS:
        if not isfinite(sum(known_in(metrics[name]))):
            metrics[name] = tuple(map(_finite_or_none, metrics[name]))
    return Columns(
        times_ns=times_ns,
        spans_ns=spans_ns,
        gauges=[metrics[name] for name in GAUGES],
        **{name: metrics[name] for name in Columns._fields if name in metrics},
    )


def _finite_or_none(value: float | None) -> float | None:
    """The value, or None if it is infinite or not a number."""
    if value is None:
        return None
    return value if isfinite(value) else None
