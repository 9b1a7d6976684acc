"""Learns from a baseline how far each figure strays by chance.

Ten values say little of one figure's spread, and thousands are tested at once. So figures of a kind pool
their spread, one keeps its own where that is larger, and the threshold allows for how many there are.
"""

from collections.abc import Hashable, Sequence
from itertools import pairwise
from math import exp, log, sqrt
from statistics import NormalDist, median
from typing import NamedTuple

_FALSE_ALARMS = 0.0005  # for each run and kind of figure
_FALSE_ALARMS_OF_ONE_RUN = 0.003  # one run to go by would otherwise hide growth of 10%
_FALSE_FALLS = 0.00005
_LEAST_POOL = 20  # degrees of freedom
_POOL_WEIGHT = 7  # against a figure's own
_MOST_SPREAD_OF_ONE_RUN = 0.025  # more than this across the tests is change, and not noise
_MOST_RANGES = 3  # of its history: how far above its highest even the noisiest figure may stray
_MAD_TO_DEVIATION = 1.4826


class Rule(NamedTuple):
    """What is assumed of a kind of figure. A spread is the deviation of the logarithm."""

    least_runs: int
    least_change: float
    least_spread: float
    usual_spread: float  # until there is enough to learn from
    usual_freedom: float  # how far that is trusted
    has_levels: bool = False  # a figure that mostly repeats itself was changed, not shaken, where it did not


class Series(NamedTuple):
    """One figure."""

    history: Sequence[float]  # the oldest first
    new: float
    pool: Hashable = None


class Band(NamedTuple):
    """The usual value, and how far above and below it is still noise."""

    usual: float
    above: float
    below: float


def bands(all_series: Sequence[Series], rule: Rule) -> list[Band | None]:
    """None where there are too few runs."""
    logs = [[log(max(value, rule.least_change)) for value in series.history] for series in all_series]
    pools = _pools(all_series, logs, rule)
    chances = (_FALSE_ALARMS, _FALSE_ALARMS_OF_ONE_RUN, _FALSE_FALLS)
    usual_z, one_run_z, falling_z = (-NormalDist().inv_cdf(each / max(len(logs), 1)) for each in chances)
    found: list[Band | None] = []
    for series, values in zip(all_series, logs, strict=True):
        if len(values) < rule.least_runs:
            found.append(None)
            continue
        pooled, freedom = pools[series.pool]
        step = usual_z * pooled * sqrt(2)
        values = _since_last_step(values, step)
        usual = median(series.history[-len(values) :])
        widening = sqrt(1 + min(1, 1.3 / len(values)))  # the median strays too
        rising_z = one_run_z if len(series.history) == 1 else usual_z
        pooled_rise = _student(rising_z, freedom) * pooled * widening
        most_rise = (
            max(values) - median(values) + max(pooled_rise, _ranges(values, step, rule) * _range(values))
        )
        spread, freedom = _spread(values, pooled, freedom)
        rise = min(_student(rising_z, freedom) * spread * widening, most_rise, 20)
        # A rise is taken as a factor and a fall as a difference: each is the wider of the two.
        above = usual * (exp(rise) - 1)
        below = usual * _student(falling_z, freedom) * spread * widening
        found.append(Band(usual, max(above, rule.least_change), max(below, rule.least_change)))
    return found


def _pools(
    all_series: Sequence[Series], logs: list[list[float]], rule: Rule
) -> dict[Hashable, tuple[float, float]]:
    """The spread of each pool's typical figure, and its degrees of freedom."""
    members: dict[Hashable, list[list[float]]] = {series.pool: [] for series in all_series}
    for series, values in zip(all_series, logs, strict=True):
        members[series.pool] += [values] if len(values) > 1 else []
    overall = _pooled([values for values in logs if len(values) > 1])
    if overall[1] < _LEAST_POOL:
        overall = _across_tests(all_series, logs, rule) or _with_usual(*overall, rule)
    pools = {
        pool: own if (own := _pooled(each))[1] >= _LEAST_POOL else overall for pool, each in members.items()
    }
    return {pool: (max(spread, rule.least_spread), freedom) for pool, (spread, freedom) in pools.items()}


def _pooled(logs: list[list[float]]) -> tuple[float, float]:
    if not logs:
        return 0, 0
    # The median of three or more is half as efficient as their mean.
    freedom = sum(len(values) - 1 for values in logs) / (2 if len(logs) > 2 else 1)
    # The median of a variance lies below its mean, by Wilson and Hilferty's factor.
    return sqrt(median(_variance(each) / (1 - 2 / (9 * (len(each) - 1))) ** 3 for each in logs)), freedom


def _with_usual(spread: float, freedom: float, rule: Rule) -> tuple[float, float]:
    """For a small suite."""
    own_share = freedom / (freedom + rule.usual_freedom)
    return sqrt(own_share * spread**2 + (1 - own_share) * rule.usual_spread**2), freedom + rule.usual_freedom


def _across_tests(
    all_series: Sequence[Series], logs: list[list[float]], rule: Rule
) -> tuple[float, float] | None:
    """With one run to go by, the noise is what most tests differ by."""
    pairs = zip(all_series, logs, strict=True)
    moves = [log(max(series.new, rule.least_change)) - values[-1] for series, values in pairs if values]
    if len(moves) < 10 * _LEAST_POOL or rule.least_runs > 1:
        return None
    middle = median(moves)
    spread = _MAD_TO_DEVIATION * median(abs(move - middle) for move in moves) / sqrt(2)
    return min(spread, _MOST_SPREAD_OF_ONE_RUN), len(moves) / 3


def _jumps(values: list[float], step: float) -> list[int]:
    return [place for place, (a, b) in enumerate(pairwise(values), 1) if abs(b - a) > step]


def _since_last_step(values: list[float], step: float) -> list[float]:
    """A figure that has moved past all it ever was, and stayed, has a new level. One that flips is noisy."""
    if not (jumps := _jumps(values, step)):
        return values
    before = values[: jumps[-1]]
    since = values[jumps[-1] :]
    is_one_way = len({values[place] > values[place - 1] for place in jumps}) == 1
    is_beyond = max(since) < min(before) - step or min(since) > max(before) + step
    return since if (is_one_way and len(since) >= 2) or (is_beyond and len(since) >= 3) else values


def _ranges(values: list[float], step: float, rule: Rule) -> int:
    """How many times its range a figure may stray above its highest."""
    if rule.has_levels and 0 < len(_jumps(values, step)) <= max(1, (len(values) - 1) / 4):
        return 1 if len(values) < 4 else 0
    return _MOST_RANGES


def _range(values: list[float]) -> float:
    return max(values) - min(values)


def _spread(values: list[float], pooled: float, pool_freedom: float) -> tuple[float, float]:
    freedom = len(values) - 1
    own = sqrt(_variance(values)) if freedom else 0
    if own <= pooled:
        return pooled, pool_freedom
    if own > pooled * (1 + 2.5 / sqrt(freedom)):  # no chance makes it that much larger
        return own, freedom
    return sqrt((_POOL_WEIGHT * pooled**2 + freedom * own**2) / (_POOL_WEIGHT + freedom)), pool_freedom


def _variance(values: Sequence[float]) -> float:
    mean = sum(values) / len(values)
    return sum([(value - mean) ** 2 for value in values]) / (len(values) - 1)


def _student(z: float, freedom: float) -> float:
    """The quantile of Student's t that is as rare as z, by Fisher's expansion."""
    return z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)
