"""Estimates from a baseline how much each figure varies by chance.

A baseline has at most ten values per figure, too few to estimate the figure's variance well. Similar figures
therefore share a pooled estimate, and a figure's own variance counts only where it is larger. Thousands of
figures are tested at once, so the thresholds include a Bonferroni correction.

Noise is proportional to a figure's size, so all calculations use logarithms. A "spread" is the standard
deviation of a figure's logarithm, and "freedom" is the degrees of freedom of that estimate.
"""

from collections.abc import Hashable, Sequence
from functools import cache, lru_cache
from itertools import pairwise, repeat
from math import exp, log, sqrt
from statistics import NormalDist, median
from typing import NamedTuple

_FALSE_ALARMS = 0.0005  # The accepted probability of a false increase, per run and kind of figure.
# Used when there is only one earlier run. The stricter rate would then hide growth of 10%.
_FALSE_ALARMS_OF_ONE_RUN = 0.003
_FALSE_FALLS = 0.00005  # The accepted probability of a false decrease.
_MIN_POOL_FREEDOM = 20  # A pooled estimate with fewer degrees of freedom is not used by itself.
# With this many tests, the differences between two runs are enough to estimate noise.
_MIN_TESTS_FOR_ONE_RUN = 200
_POOL_WEIGHT = 7  # The pool's weight, in degrees of freedom, when blended with a figure's own spread.
_MAX_SPREAD_OF_ONE_RUN = 0.025  # A larger spread across tests is treated as real change, not noise.
# A figure's noise extends above its maximum by at most this many times its historical range, unless the
# pool's margin is larger.
_MAX_RANGES = 3
_MAX_LOG_RISE = 20  # Prevents overflow in `exp`.
_MEDIAN_VARIANCE_FACTOR = 1.3  # The median of n values has about this / n times the variance of one value.
_MAD_TO_DEVIATION = 1.4826  # Converts a median absolute deviation to a normal standard deviation.


class NoiseModel(NamedTuple):
    """Assumptions about the noise in one kind of figure."""

    least_runs: int  # With fewer earlier runs, the noise is unknown.
    least_change: float  # A smaller absolute change is always treated as noise.
    least_spread: float  # A lower limit on the estimated spread.
    usual_spread: float  # The prior spread, used while there is too little data.
    usual_freedom: float  # The weight of the prior, in degrees of freedom.
    # Whether the figure normally repeats exactly, so that a rare jump indicates a code change, not noise.
    has_levels: bool = False

    def log_of(self, value: float) -> float:
        """Returns the logarithm of a value, after raising the value to at least `least_change`."""
        return log(max(value, self.least_change))

    def logs_of(self, values: Sequence[float]) -> list[float]:
        """`log_of` each value, which saves a call for each."""
        return list(map(log, map(max, values, repeat(self.least_change))))


class FigureHistory(NamedTuple):
    """One figure of one test, in the earlier runs and in the new one."""

    earlier: Sequence[float]  # Oldest first.
    new: float | None
    pool: Hashable = None  # Figures in the same pool are assumed to be about equally noisy.


class NoiseBand(NamedTuple):
    """A figure's typical value, and the margins above and below it that count as noise."""

    usual: float
    above: float
    below: float


class _Spread(NamedTuple):
    """An estimated spread, with the degrees of freedom of the estimate."""

    deviation: float
    freedom: float

    def margin(self, z_score: float) -> float:
        """Returns the deviation that has the same tail probability as a normal z-score."""
        return _t_quantile(z_score, self.freedom) * self.deviation


class _ZScores(NamedTuple):
    """The z-scores beyond which a change is significant, corrected for the number of figures tested."""

    rise: float
    rise_after_one_run: float
    fall: float


def noise_bands(figures: Sequence[FigureHistory], model: NoiseModel) -> list[NoiseBand | None]:
    """Returns each figure's noise band, or None for a figure with too few earlier runs."""
    if not figures:
        return []
    all_logs = [model.logs_of(figure.earlier) for figure in figures]
    spreads = _spreads_by_pool(figures, all_logs, model)
    chances = (_FALSE_ALARMS, _FALSE_ALARMS_OF_ONE_RUN, _FALSE_FALLS)
    z_scores = _ZScores(*(-NormalDist().inv_cdf(chance / len(figures)) for chance in chances))

    @cache  # Many tests have the same history, such as no memory or a millisecond in every run.
    def band_of(earlier: tuple[float, ...], pool: Hashable) -> NoiseBand | None:
        return _band(earlier, spreads[pool], z_scores, model) if len(earlier) >= model.least_runs else None

    return [band_of(tuple(figure.earlier), figure.pool) for figure in figures]


@lru_cache  # Thousands of figures share a few degrees of freedom.
def _t_quantile(z_score: float, freedom: float) -> float:
    """Approximates the quantile of Student's t distribution by Fisher's expansion."""
    first_term = (z_score**3 + z_score) / (4 * freedom)
    second_term = (5 * z_score**5 + 16 * z_score**3 + 3 * z_score) / (96 * freedom**2)
    return z_score + first_term + second_term


def _band(earlier: Sequence[float], pooled: _Spread, z_scores: _ZScores, model: NoiseModel) -> NoiseBand:
    # A larger difference between two runs cannot be explained by the pool's noise.
    min_jump = z_scores.rise * pooled.deviation * sqrt(2)
    logs = _since_last_step(model.logs_of(earlier), min_jump)
    usual = median(earlier[-len(logs) :])
    # Widen the margins, because the median is itself an estimate.
    widening = sqrt(1 + min(1, _MEDIAN_VARIANCE_FACTOR / len(logs)))
    rise_z_score = z_scores.rise_after_one_run if len(earlier) == 1 else z_scores.rise
    spread = _own_or_pooled_spread(logs, pooled)

    # A short history can produce a huge margin, so also limit the rise by the observed values.
    by_range = _allowed_ranges(logs, min_jump, model) * (max(logs) - min(logs))
    above_highest = max(pooled.margin(rise_z_score) * widening, by_range)
    max_rise = max(logs) - median(logs) + above_highest
    rise = min(spread.margin(rise_z_score) * widening, max_rise, _MAX_LOG_RISE)

    # Apply the upper margin as a factor and the lower margin as a linear difference. In each direction, that
    # gives the wider band.
    above = usual * (exp(rise) - 1)
    below = usual * spread.margin(z_scores.fall) * widening
    return NoiseBand(usual, max(above, model.least_change), max(below, model.least_change))


def _spreads_by_pool(
    figures: Sequence[FigureHistory], all_logs: list[list[float]], model: NoiseModel
) -> dict[Hashable, _Spread]:
    """Estimates the spread of a typical figure in each pool. A small pool uses the overall spread."""
    of_all = _pooled_spread(all_logs)
    overall = of_all
    if overall.freedom < _MIN_POOL_FREEDOM:
        overall = _spread_across_tests(figures, all_logs, model) or _blended_with_usual(overall, model)
    logs_by_pool: dict[Hashable, list[list[float]]] = {}
    for figure, logs in zip(figures, all_logs, strict=True):
        logs_by_pool.setdefault(figure.pool, []).append(logs)
    spreads = {}
    for pool, pool_logs in logs_by_pool.items():
        spread = of_all if len(logs_by_pool) == 1 else _pooled_spread(pool_logs)
        if spread.freedom < _MIN_POOL_FREEDOM:
            spread = overall
        spreads[pool] = spread._replace(deviation=max(spread.deviation, model.least_spread))
    return spreads


def _pooled_spread(all_logs: list[list[float]]) -> _Spread:
    """Estimates the median spread of the figures that have at least two values."""
    all_logs = [logs for logs in all_logs if len(logs) > 1]
    if not all_logs:
        return _Spread(deviation=0, freedom=0)
    freedom: float = sum(len(logs) - 1 for logs in all_logs)
    if len(all_logs) > 2:
        freedom /= 2  # Taking the median of the variances is about half as efficient as taking their mean.
    # The median of a sample variance is below its mean. Correct for that with the Wilson-Hilferty
    # approximation.
    variances = [_variance(logs) / (1 - 2 / (9 * (len(logs) - 1))) ** 3 for logs in all_logs]
    return _Spread(sqrt(median(variances)), freedom)


def _blended_with_usual(spread: _Spread, model: NoiseModel) -> _Spread:
    """Blends a spread that rests on few values with the model's prior, weighted by degrees of freedom."""
    freedom = spread.freedom + model.usual_freedom
    own_share = spread.freedom / freedom
    variance = own_share * spread.deviation**2 + (1 - own_share) * model.usual_spread**2
    return _Spread(sqrt(variance), freedom)


def _spread_across_tests(
    figures: Sequence[FigureHistory], all_logs: list[list[float]], model: NoiseModel
) -> _Spread | None:
    """Estimates the spread from the differences between the new run and the last run, across all tests.

    Returns None if the model requires several earlier runs, or if there are too few tests.
    """
    if model.least_runs > 1:
        return None
    moves = [
        model.log_of(figure.new) - logs[-1]
        for figure, logs in zip(figures, all_logs, strict=True)
        if logs and figure.new is not None
    ]
    if len(moves) < _MIN_TESTS_FOR_ONE_RUN:
        return None
    middle = median(moves)
    deviation = _MAD_TO_DEVIATION * median(abs(move - middle) for move in moves) / sqrt(2)
    return _Spread(min(deviation, _MAX_SPREAD_OF_ONE_RUN), freedom=len(moves) / 3)


def _indexes_after_jumps(logs: list[float], min_jump: float) -> list[int]:
    pairs = enumerate(pairwise(logs), start=1)
    return [index for index, (earlier, later) in pairs if abs(later - earlier) > min_jump]


def _since_last_step(logs: list[float], min_jump: float) -> list[float]:
    """Drops the values from before the figure's last lasting change of level.

    A figure that alternates between levels keeps all its values.
    """
    jumps = _indexes_after_jumps(logs, min_jump)
    if not jumps:
        return logs
    before = logs[: jumps[-1]]
    since = logs[jumps[-1] :]
    directions = {logs[index] > logs[index - 1] for index in jumps}
    if len(directions) == 1:
        return since if len(since) >= 2 else logs
    # The figure has jumped in both directions, so require a new level to lie outside all earlier values and
    # to last for three runs instead of two.
    is_beyond = max(since) < min(before) - min_jump or min(since) > max(before) + min_jump
    return since if is_beyond and len(since) >= 3 else logs


def _allowed_ranges(logs: list[float], min_jump: float, model: NoiseModel) -> int:
    """Returns how far above its maximum a figure may go, as a multiple of its historical range."""
    if not model.has_levels:
        return _MAX_RANGES
    jump_count = len(_indexes_after_jumps(logs, min_jump))
    are_jumps_rare = 0 < jump_count <= max(1, (len(logs) - 1) / 4)
    if not are_jumps_rare:
        return _MAX_RANGES
    return 1 if len(logs) < 4 else 0


def _own_or_pooled_spread(logs: list[float], pooled: _Spread) -> _Spread:
    """Returns the spread to use for one figure.

    This is the pooled spread if the figure's own spread is no larger, the figure's own spread if that is much
    larger, and otherwise a blend of the two.
    """
    freedom = len(logs) - 1
    if not freedom:
        return pooled
    own = sqrt(_variance(logs))
    if own <= pooled.deviation:
        return pooled
    # The difference is too large to be sampling error.
    if own > pooled.deviation * (1 + 2.5 / sqrt(freedom)):
        return _Spread(own, freedom)
    variance = (_POOL_WEIGHT * pooled.deviation**2 + freedom * own**2) / (_POOL_WEIGHT + freedom)
    return _Spread(sqrt(variance), pooled.freedom)


def _variance(values: Sequence[float]) -> float:
    """Returns the sample variance. `statistics.variance` uses exact fractions, which is too slow here."""
    mean = sum(values) / len(values)
    return sum([(value - mean) ** 2 for value in values]) / (len(values) - 1)
