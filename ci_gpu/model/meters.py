"""Running statistics that use constant memory, however many values are added."""

from collections.abc import Iterable, Sequence
from math import inf, isfinite
from typing import Any, NamedTuple, TypeVar


class MetricStats(NamedTuple):
    """The minimum, mean and maximum of one metric. The mean is weighted by time."""

    min: float
    mean: float
    max: float


_T = TypeVar("_T")
_Number = TypeVar("_Number", int, float)

Load = tuple[float, int, float]
"""The devices' utilization in one sample, as (time-weighted sum, total weight, maximum)."""


def known(values: Iterable[_T | None]) -> list[_T]:
    """Returns the values that are not None."""
    return [value for value in values if value is not None]


def highest(*values: _Number | None) -> _Number | None:
    """Returns the highest of the values that are not None, or None if all are."""
    top = None
    for value in values:
        if value is not None and (top is None or value > top):
            top = value
    return top


class StatsMeter:
    """Accumulates the values of one metric into `MetricStats`."""

    def __init__(self) -> None:
        self._min = inf
        self._max = -inf
        self._sum = 0.0
        self._weight = 0

    def add(self, values: Sequence[float], weight_each: int) -> None:
        """Adds values that all have the same weight, which is the time that each value covers."""
        if not values or not weight_each:
            return
        self._min = min(self._min, min(values))
        self._max = max(self._max, max(values))
        self._sum += sum(values) * weight_each
        self._weight += len(values) * weight_each

    def add_weighted(self, values: Sequence[float | None], weights: Sequence[int]) -> None:
        """Adds values that each have their own weight. None values are skipped."""
        for value, weight in zip(values, weights, strict=True):
            if value is None or not weight:
                continue
            if value < self._min:
                self._min = value
            if value > self._max:
                self._max = value
            self._sum += value * weight
            self._weight += weight

    def stats(self) -> MetricStats | None:
        """Returns the statistics so far, or None if no value with a weight has been added."""
        if not self._weight:
            return None
        mean = self._sum / self._weight
        mean = min(max(mean, self._min), self._max)  # rounding errors can put the mean out of range
        return MetricStats(self._min, mean, self._max)


class UtilizationMeter:
    """Accumulates the utilization of the job, a phase or a test.

    It is called for every sample, so it does less work than `StatsMeter`.
    """

    def __init__(self) -> None:
        self.samples = 0
        self._weight = 0
        self._sum = 0.0
        self._max = 0.0

    def add_sample(self, load: Load | None) -> None:
        """Counts one sample. `load` is None if no device's utilization was read."""
        self.samples += 1
        if load:
            weighted_sum, weight, top = load
            self._sum += weighted_sum
            self._weight += weight
            if top > self._max:
                self._max = top

    @property
    def mean(self) -> float | None:
        """The mean utilization in percent, or None if none was read."""
        return min(self._sum / self._weight, self._max) if self._weight else None

    @property
    def max(self) -> float | None:
        """The highest utilization in percent, or None if none was read."""
        return self._max if self._weight else None


def load_of(utilizations: Sequence[Any], interval_ns: int) -> Load | None:
    """Combines the devices' utilizations in one sample. Returns None if no utilization was read."""
    if None in utilizations or not isfinite(sum(utilizations)):
        utilizations = [value for value in known(utilizations) if isfinite(value)]
    if not utilizations:
        return None
    return sum(utilizations) * interval_ns, len(utilizations) * interval_ns, max(utilizations)
