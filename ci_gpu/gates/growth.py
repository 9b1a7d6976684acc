"""Checks the comparison of a run with earlier runs against limits on growth."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from ci_gpu.baseline.comparing.change import PLAIN_NOISE, Change, Metric
from ci_gpu.baseline.comparing.comparison import Comparison
from ci_gpu.gates.answer import Objection, no, unknown
from ci_gpu.model.phrasing import count, quoted
from ci_gpu.model.units import format_duration, format_size, parse_duration_s, parse_number, parse_size_bytes
from ci_gpu.report.ranks import on_rank

_BRIEF_S = 1  # a phase or test that is shorter may fall between two samples
_FORMATS: dict[Metric, Callable[[float], str]] = {"memory_bytes": format_size, "duration_s": format_duration}
_NOUNS: dict[Metric, str] = {"memory_bytes": "use of memory", "duration_s": "time"}
_MEMORY_NOUNS = {
    "memory_own_bytes": "own memory",
    "memory_kept_bytes": "kept memory",
    "memory_need_bytes": "memory need",
    "memory_peak_bytes": "peak memory",
}


class GrowthLimit(NamedTuple):
    """How much the memory or the time of a job, a phase or a test may grow."""

    metric: Metric
    most: float  # the allowed growth, in the metric's unit or in percent
    is_percent: bool = False

    def __str__(self) -> str:
        return f"{self.most:g}%" if self.is_percent else _FORMATS[self.metric](self.most)

    def allowed_growth(self, base: float, change: Change) -> float:
        """Returns the most that a figure may grow from `base`, in the metric's unit."""
        if not self.is_percent:
            return self.most
        growth = base * self.most / 100
        # A comparison of two single runs has no measured noise, so allow at least the typical noise.
        if change.noise is None:
            return max(growth, PLAIN_NOISE[self.metric])
        return growth


def parse_memory_limit(text: str) -> GrowthLimit:
    """Parses a size or a percentage, such as `2GiB` or `10%`."""
    return _parse_limit(text, "memory_bytes", parse_size_bytes)


def parse_time_limit(text: str) -> GrowthLimit:
    """Parses a duration or a percentage, such as `30s` or `10%`."""
    return _parse_limit(text, "duration_s", parse_duration_s)


def _parse_limit(text: str, metric: Metric, parse_amount: Callable[[str], float]) -> GrowthLimit:
    if text.strip().endswith("%"):
        return GrowthLimit(metric, parse_number(text.strip().removesuffix("%")), is_percent=True)
    return GrowthLimit(metric, parse_amount(text))


def growth_objections(comparison: Comparison, limits: Iterable[GrowthLimit]) -> Iterator[Objection]:
    """Yields a no for each growth beyond a limit, and an unknown wherever growth cannot be determined."""
    for limit in limits:
        yield from map(unknown, (*comparison.mismatches, *comparison.cuts, *comparison.omissions))
        if limit.metric == "memory_bytes":
            yield from map(unknown, comparison.blind_spots)
        if _is_comparable(comparison, limit.metric):
            yield from _limit_objections(comparison, limit)


def _is_comparable(comparison: Comparison, metric: Metric) -> bool:
    if comparison.mismatches:
        return False
    # If a run was cut short, its memory use is still comparable but its duration is not.
    return metric == "memory_bytes" or not comparison.cuts


def _limit_objections(comparison: Comparison, limit: GrowthLimit) -> Iterator[Objection]:
    is_any_known = False
    for change in comparison.in_both():
        if not change.is_judged(limit.metric):
            continue
        if not is_any_known:
            is_any_known = change.move(limit.metric) is not None
        if objection := _change_objection(change, limit, comparison.baseline_runs):
            yield objection
        elif limit.metric == "memory_bytes" and change.doubtful_bytes:
            yield from _doubt(change, limit, comparison.baseline_runs)
    if not is_any_known and not comparison.omissions:
        yield unknown(f"no {_NOUNS[limit.metric]} is known for both the new run and an earlier one")


def _change_objection(change: Change, limit: GrowthLimit, baseline_runs: int | None) -> Objection | None:
    """Checks one job, phase or test against a limit. Returns None if it passes."""
    metric = limit.metric
    move = change.move(metric)
    what = _describe(change, metric)
    if move is None:
        return None if _is_too_brief(change, metric) else unknown(f"the change in {what} is unknown")
    if move.sure_growth <= limit.allowed_growth(move.ceiling, change):
        return None
    show = _FORMATS[metric]
    grew = f"{what} grew from {show(move.base)} to {show(move.new)}, by more than {limit}"
    if change.noise is None or change.real_growth(metric):
        return no(grew)
    is_within_noise = change.noise[metric] is not None
    if is_within_noise or _is_too_brief(change, metric):
        return None
    assert baseline_runs is not None, "only a baseline has a noise"
    return unknown(f"{grew}, but {count(baseline_runs, 'run')} cannot show whether that is noise")


def _doubt(change: Change, limit: GrowthLimit, baseline_runs: int | None) -> Iterator[Objection]:
    """Yields an unknown if a change passes only by an allowance for the order of tests that is not proven."""
    move = change.move("memory_bytes")
    if move and _change_objection(change.without_doubt(), limit, baseline_runs):
        yield unknown(
            f"{_describe(change, limit.metric)} rose from {format_size(move.base)} to "
            f"{format_size(move.new)}, which may be growth, or a cached model that moved with the order of "
            "tests: run them in the earlier order, or load the model in a shared fixture"
        )


def _describe(change: Change, metric: Metric) -> str:
    noun = "time" if metric == "duration_s" else _MEMORY_NOUNS[change.memory_field]
    who = "the job" if change.kind == "job" else f"{change.kind} {quoted(change.name)}"
    return f"the {noun} of {who}{on_rank(change.rank)}"


def _is_too_brief(change: Change, metric: Metric) -> bool:
    """Whether a phase or test is short enough to fall between two samples, which excuses a missing figure."""
    sides = change.sides()
    are_brief = [side.duration_s is not None and side.duration_s < _BRIEF_S for side in sides]
    if metric == "memory_bytes" and not any(side.uses_gpu for side in sides):
        # One short run is enough, since the other run may include a warm-up or have an incomparable time.
        return any(are_brief)
    return all(are_brief)
