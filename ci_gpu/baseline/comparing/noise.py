"""Learns from a baseline how far each figure strays by chance.

Ten values say little of one figure's spread, and thousands are tested at once. So figures of a kind pool
their spread, one keeps its own where that is larger, and the threshold allows for how many there are.

Noise is proportional to a figure's size, so all of this works on logarithms. A "spread" is the standard
deviation of a logarithm, and "freedom" is the degrees of freedom of that estimate.
"""

from collections.abc import Hashable, Sequence
from itertools import pairwise
from math import exp, log, sqrt
from statistics import NormalDist, median
from typing import NamedTuple

_FALSE_ALARMS = 0.0005  # for each run and kind of figure
_FALSE_ALARMS_OF_ONE_RUN = 0.003  # one run to go by would otherwise hide growth of 10%
_FALSE_FALLS = 0.00005
_LEAST_POOL_FREEDOM = 20
_LEAST_TESTS_FOR_ONE_RUN = 200  # from which the differences between two runs show the noise
_POOL_WEIGHT = 7  # against a figure's own degrees of freedom
_MOST_SPREAD_OF_ONE_RUN = 0.025  # more than this across the tests is change, and not noise
_MOST_RANGES = 3  # of its history: how far above its highest even the noisiest figure may stray
_MOST_LOG_RISE = 20  # keeps `exp` from overflowing
_MAD_TO_DEVIATION = 1.4826


class NoiseModel(NamedTuple):
    """What is assumed about the noise in one kind of figure."""

    least_runs: int  # with fewer, the noise is unknown
    least_change: float  # a smaller one is always noise
    least_spread: float
    usual_spread: float  # until there is enough to learn from
    usual_freedom: float  # how far that is trusted
    has_levels: bool = False  # it mostly repeats itself, so a rare jump is a change of code and not noise

    def log_of(self, value: float) -> float:
        """Returns a value's logarithm. Values that are too small to matter all have the same."""
        return log(max(value, self.least_change))


class FigureHistory(NamedTuple):
    """One figure of one test, in the earlier runs and in the new one."""

    earlier: Sequence[float]  # the oldest first
    new: float | None
    pool: Hashable = None  # figures with the same pool are taken to be about as noisy


class NoiseBand(NamedTuple):
    """A figure's usual value, and how far above and below that is still noise."""

    usual: float
    above: float
    below: float


class _Spread(NamedTuple):
    """An estimate of a spread, and how well it is founded."""

    deviation: float
    freedom: float

    def margin(self, z_score: float) -> float:
        """How far a value strays as rarely as this z-score: Student's t, by Fisher's expansion."""
        first_term = (z_score**3 + z_score) / (4 * self.freedom)
        second_term = (5 * z_score**5 + 16 * z_score**3 + 3 * z_score) / (96 * self.freedom**2)
        return (z_score + first_term + second_term) * self.deviation


class _ZScores(NamedTuple):
    """How many deviations make a change, given how many figures are tested at once."""

    rise: float
    rise_after_one_run: float
    fall: float


def noise_bands(figures: Sequence[FigureHistory], model: NoiseModel) -> list[NoiseBand | None]:
    """Returns the band of noise of each figure, or None where there are too few runs."""
    if not figures:
        return []
    all_logs = [list(map(model.log_of, figure.earlier)) for figure in figures]
    spreads = _spreads_by_pool(figures, all_logs, model)
    chances = (_FALSE_ALARMS, _FALSE_ALARMS_OF_ONE_RUN, _FALSE_FALLS)
    z_scores = _ZScores(*(-NormalDist().inv_cdf(chance / len(figures)) for chance in chances))
    return [
        _band(figure, logs, spreads[figure.pool], z_scores, model) if len(logs) >= model.least_runs else None
        for figure, logs in zip(figures, all_logs, strict=True)
    ]


def _band(
    figure: FigureHistory, logs: list[float], pooled: _Spread, z_scores: _ZScores, model: NoiseModel
) -> NoiseBand:
    least_jump = z_scores.rise * pooled.deviation * sqrt(2)  # between two runs, more is no noise of the pool
    logs = _since_last_step(logs, least_jump)
    usual = median(figure.earlier[-len(logs) :])
    widening = sqrt(1 + min(1, 1.3 / len(logs)))  # the median strays too
    rise_z_score = z_scores.rise_after_one_run if len(figure.earlier) == 1 else z_scores.rise
    spread = _own_or_pooled_spread(logs, pooled)

    # A short history can give a huge margin, so the rise is also bounded by the values that were seen.
    by_range = _allowed_ranges(logs, least_jump, model) * (max(logs) - min(logs))
    above_highest = max(pooled.margin(rise_z_score) * widening, by_range)
    most_rise = max(logs) - median(logs) + above_highest
    rise = min(spread.margin(rise_z_score) * widening, most_rise, _MOST_LOG_RISE)

    # A rise is taken as a factor and a fall as a difference: each is the wider of the two.
    above = usual * (exp(rise) - 1)
    below = usual * spread.margin(z_scores.fall) * widening
    return NoiseBand(usual, max(above, model.least_change), max(below, model.least_change))


def _spreads_by_pool(
    figures: Sequence[FigureHistory], all_logs: list[list[float]], model: NoiseModel
) -> dict[Hashable, _Spread]:
    """Estimates the spread of each pool's typical figure. A small pool gets that of all figures."""
    overall = _pooled_spread(all_logs)
    if overall.freedom < _LEAST_POOL_FREEDOM:
        overall = _spread_across_tests(figures, all_logs, model) or _blended_with_usual(overall, model)
    logs_by_pool: dict[Hashable, list[list[float]]] = {}
    for figure, logs in zip(figures, all_logs, strict=True):
        logs_by_pool.setdefault(figure.pool, []).append(logs)
    spreads = {}
    for pool, pool_logs in logs_by_pool.items():
        spread = _pooled_spread(pool_logs)
        if spread.freedom < _LEAST_POOL_FREEDOM:
            spread = overall
        spreads[pool] = spread._replace(deviation=max(spread.deviation, model.least_spread))
    return spreads


def _pooled_spread(all_logs: list[list[float]]) -> _Spread:
    """Estimates the spread of the median figure, from those that have two values or more."""
    all_logs = [logs for logs in all_logs if len(logs) > 1]
    if not all_logs:
        return _Spread(deviation=0, freedom=0)
    freedom: float = sum(len(logs) - 1 for logs in all_logs)
    if len(all_logs) > 2:
        freedom /= 2  # the median of three or more is half as efficient as their mean
    # The median of a variance lies below its mean, by Wilson and Hilferty's factor.
    variances = [_variance(logs) / (1 - 2 / (9 * (len(logs) - 1))) ** 3 for logs in all_logs]
    return _Spread(sqrt(median(variances)), freedom)


def _blended_with_usual(spread: _Spread, model: NoiseModel) -> _Spread:
    """Makes up for a small suite's few values with the spread that such figures usually have."""
    freedom = spread.freedom + model.usual_freedom
    own_share = spread.freedom / freedom
    variance = own_share * spread.deviation**2 + (1 - own_share) * model.usual_spread**2
    return _Spread(sqrt(variance), freedom)


def _spread_across_tests(
    figures: Sequence[FigureHistory], all_logs: list[list[float]], model: NoiseModel
) -> _Spread | None:
    """Estimates the spread from one earlier run, as what most tests differ from it by."""
    if model.least_runs > 1:
        return None
    moves = [
        model.log_of(figure.new) - logs[-1]
        for figure, logs in zip(figures, all_logs, strict=True)
        if logs and figure.new is not None
    ]
    if len(moves) < _LEAST_TESTS_FOR_ONE_RUN:
        return None
    middle = median(moves)
    deviation = _MAD_TO_DEVIATION * median(abs(move - middle) for move in moves) / sqrt(2)
    return _Spread(min(deviation, _MOST_SPREAD_OF_ONE_RUN), freedom=len(moves) / 3)


def _places_after_jumps(logs: list[float], least_jump: float) -> list[int]:
    pairs = enumerate(pairwise(logs), start=1)
    return [place for place, (earlier, later) in pairs if abs(later - earlier) > least_jump]


def _since_last_step(logs: list[float], least_jump: float) -> list[float]:
    """Drops the values from before a figure moved to a new level and stayed. One that flips keeps all."""
    jumps = _places_after_jumps(logs, least_jump)
    if not jumps:
        return logs
    before = logs[: jumps[-1]]
    since = logs[jumps[-1] :]
    directions = {logs[place] > logs[place - 1] for place in jumps}
    if len(directions) == 1:
        return since if len(since) >= 2 else logs
    # It has jumped both ways, so a new level must lie beyond all that it ever was, and last longer.
    is_beyond = max(since) < min(before) - least_jump or min(since) > max(before) + least_jump
    return since if is_beyond and len(since) >= 3 else logs


def _allowed_ranges(logs: list[float], least_jump: float, model: NoiseModel) -> int:
    """How many times its range a figure may stray above its highest value."""
    if not model.has_levels:
        return _MOST_RANGES
    jump_count = len(_places_after_jumps(logs, least_jump))
    are_jumps_rare = 0 < jump_count <= max(1, (len(logs) - 1) / 4)
    if not are_jumps_rare:
        return _MOST_RANGES
    return 1 if len(logs) < 4 else 0


def _own_or_pooled_spread(logs: list[float], pooled: _Spread) -> _Spread:
    """A figure has its pool's spread, its own if that is far larger, and in between a blend of both."""
    freedom = len(logs) - 1
    if not freedom:
        return pooled
    own = sqrt(_variance(logs))
    if own <= pooled.deviation:
        return pooled
    if own > pooled.deviation * (1 + 2.5 / sqrt(freedom)):  # no chance makes it that much larger
        return _Spread(own, freedom)
    variance = (_POOL_WEIGHT * pooled.deviation**2 + freedom * own**2) / (_POOL_WEIGHT + freedom)
    return _Spread(sqrt(variance), pooled.freedom)


def _variance(values: Sequence[float]) -> float:
    """`statistics.variance` computes with exact fractions, which is too slow for a large suite."""
    mean = sum(values) / len(values)
    return sum([(value - mean) ** 2 for value in values]) / (len(values) - 1)
