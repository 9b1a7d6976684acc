"""Holds a comparison to limits on growth."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from ci_gpu.baseline.change import PLAIN_NOISE, Change, Metric
from ci_gpu.baseline.comparison import Comparison
from ci_gpu.gates.answer import Objection, no, unknown
from ci_gpu.model.units import format_duration, format_size, parse_duration_s, parse_number, parse_size_bytes
from ci_gpu.report.names import count, quoted

_BRIEF_S = 1  # a phase or test that is shorter may fall between two samples
_FORMATS: dict[Metric, Callable[[float], str]] = {"memory_bytes": format_size, "duration_s": format_duration}
_NOUNS: dict[Metric, str] = {"memory_bytes": "use of memory", "duration_s": "time"}
_MEMORY_NOUNS = {
    "memory_own_bytes": "own memory",
    "memory_kept_bytes": "kept memory",
    "memory_need_bytes": "memory need",
    "memory_peak_bytes": "peak memory",
}


class Limit(NamedTuple):
    """How much it may grow."""

    metric: Metric
    most: float
    is_percent: bool = False

    def __str__(self) -> str:
        return f"{self.most:g}%" if self.is_percent else _FORMATS[self.metric](self.most)

    def allows(self, base: float, change: Change) -> float:
        """Between two plain runs, only a percentage has a floor."""
        floor = PLAIN_NOISE[self.metric] if self.is_percent and change.noise is None else 0
        return max(base * self.most / 100 if self.is_percent else self.most, floor)


def parse_memory_limit(text: str) -> Limit:
    if text.strip().endswith("%"):
        return Limit("memory_bytes", parse_number(text.strip()[:-1]), is_percent=True)
    return Limit("memory_bytes", parse_size_bytes(text))


def parse_time_limit(text: str) -> Limit:
    is_percent = text.strip().endswith("%")
    return Limit(
        "duration_s", parse_number(text.strip()[:-1]) if is_percent else parse_duration_s(text), is_percent
    )


def growth_objections(comparison: Comparison, limits: Iterable[Limit]) -> Iterator[Objection]:
    for limit in limits:
        yield from map(unknown, (*comparison.mismatches, *comparison.cuts, *comparison.omissions))
        yield from map(unknown, comparison.blind_spots if limit.metric == "memory_bytes" else ())
        # The times of a run that broke off say nothing, but the memory that it took does.
        if not comparison.mismatches and not (comparison.cuts and limit.metric == "duration_s"):
            for change in (each for each in comparison.in_both() if each.is_judged(limit.metric)):
                yield from _objections(change, limit, comparison.baseline_runs)
            if not comparison.omissions and not _has_known_change(comparison, limit.metric):
                yield unknown(f"no {_NOUNS[limit.metric]} is known for both the new run and an earlier one")


def _has_known_change(comparison: Comparison, metric: Metric) -> bool:
    return any(change.is_judged(metric) and change.move(metric) for change in comparison.in_both())


def _objections(change: Change, limit: Limit, baseline_runs: int | None) -> Iterator[Objection]:
    move = change.move(limit.metric)
    what = _describe(change, limit.metric)
    if move is None:
        if not _is_too_brief(change, limit.metric):
            yield unknown(f"the change in {what} is unknown")
    elif move.sure_growth > limit.allows(move.ceiling, change):
        show = _FORMATS[limit.metric]
        grew = f"{what} grew from {show(move.base)} to {show(move.new)}, by more than {limit}"
        if change.noise is None or change.real_growth(limit.metric):
            yield no(grew)
        elif change.noise[limit.metric] is None and not _is_too_brief(change, limit.metric):
            yield unknown(f"{grew}, but {count(baseline_runs or 0, 'run')} cannot show whether that is noise")


def _describe(change: Change, metric: Metric) -> str:
    noun = "time" if metric == "duration_s" else _MEMORY_NOUNS[change.memory_field]
    who = "the job" if change.kind == "job" else f"{change.kind} {quoted(change.name)}"
    return f"the {noun} of {who}"


def _is_too_brief(change: Change, metric: Metric) -> bool:
    """Whether it may have fallen between two samples, so that a missing figure hides nothing."""
    base, new = change.sides()
    are_brief = [side.duration_s is not None and side.duration_s < _BRIEF_S for side in (base, new)]
    if metric == "memory_bytes" and not base.uses_gpu and not new.uses_gpu:
        return any(are_brief)  # the other side may have had a warm-up, or a time that does not compare
    return all(are_brief)
