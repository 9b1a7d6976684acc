"""Running totals that stay the same size however much they are given."""

from collections.abc import Iterable, Sequence
from math import isfinite
from typing import Any, NamedTuple, TypeVar


class MetricStats(NamedTuple):
    """Of one metric. The mean is weighted by time."""

    min: float
    mean: float
    max: float


_T = TypeVar("_T")
_Number = TypeVar("_Number", int, float)

Load = tuple[float, int, float]
"""The utilizations in one sample: their weighted sum, their weight and the highest."""


class Log(list[_T]):
    """A list of values that never change, so that a deep copy of its owner need not copy them."""

    def __deepcopy__(self, memo: object) -> "Log[_T]":
        return Log(self)


def known(values: Iterable[_T | None]) -> list[_T]:
    return [value for value in values if value is not None]


def highest(*values: _Number | None) -> _Number | None:
    top = None
    for value in values:
        if value is not None and (top is None or value > top):
            top = value
    return top


class StatsMeter:
    """The least, the mean and the highest of one metric."""

    def __init__(self) -> None:
        self._min = self._max = self._sum = 0.0
        self._weight = 0

    def add(self, values: Sequence[float], weight_each: int) -> None:
        if not values:
            return
        low = min(values)
        high = max(values)
        self._min, self._max = (min(low, self._min), max(high, self._max)) if self._weight else (low, high)
        self._sum += sum(values) * weight_each
        self._weight += len(values) * weight_each

    def add_weighted(self, values: Sequence[float | None], weights: Sequence[int]) -> None:
        for value, weight in zip(values, weights, strict=True):
            if value is not None:
                self.add((value,), weight)

    def stats(self) -> MetricStats | None:
        if not self._weight:
            return None
        return MetricStats(self._min, min(max(self._sum / self._weight, self._min), self._max), self._max)


class UtilizationMeter:
    """The utilization of the job, a phase or a test. Each is given every sample, so it is kept lean."""

    def __init__(self) -> None:
        self.samples = self._weight = 0
        self._sum = self._max = 0.0

    def add_sample(self, load: Load | None) -> None:
        self.samples += 1
        if load:
            weighted_sum, weight, top = load
            self._sum += weighted_sum
            self._weight += weight
            if top > self._max:
                self._max = top

    @property
    def mean(self) -> float | None:
        return min(self._sum / self._weight, self._max) if self._weight else None

    @property
    def max(self) -> float | None:
        return self._max if self._weight else None


def load_of(utilizations: Sequence[Any], interval_ns: int) -> Load | None:
    if None in utilizations or not isfinite(sum(utilizations)):
        utilizations = [value for value in known(utilizations) if isfinite(value)]
    if not utilizations:
        return None
    return sum(utilizations) * interval_ns, len(utilizations) * interval_ns, max(utilizations)
