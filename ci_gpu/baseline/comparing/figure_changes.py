"""Pairs each test, phase or fixture with its earlier figures and with the noise estimated from them."""

from collections.abc import Iterator, Mapping, Sequence
from math import inf, log
from operator import attrgetter
from statistics import median
from typing import Any

from ci_gpu.baseline.comparing.change import TIME_NOISE_S, Change, Kind
from ci_gpu.baseline.comparing.comparison import shown_name
from ci_gpu.baseline.comparing.noise import FigureHistory, NoiseBand, NoiseModel, noise_bands
from ci_gpu.baseline.figures import Figures, memory_field
from ci_gpu.model.meters import known
from ci_gpu.report.compact_list import replaced
from ci_gpu.settings.thresholds import MEMORY_NOISE_BYTES

LEAST_RUNS_FOR_TIME = 3
MEMORY_NOISE = NoiseModel(
    least_runs=1,
    least_change=MEMORY_NOISE_BYTES,
    least_spread=0.004,
    usual_spread=0.01,
    usual_freedom=inf,
    has_levels=True,
)
TEST_TIME_NOISE = NoiseModel(
    least_runs=LEAST_RUNS_FOR_TIME, least_change=0.1, least_spread=0.01, usual_spread=0.04, usual_freedom=2
)
# Used for everything other than tests.
_LONG_TIME_NOISE = TEST_TIME_NOISE._replace(least_change=TIME_NOISE_S)
_SAMPLED_WELL_S = 0.5  # In a shorter test, sampling may miss the peak in any given run.
_MIN_RUNS_FOR_SHORT_TEST = 3
_SHORTEST_POOL_S = 0.01  # All shorter durations share one noise pool.
_POOL_TIME_FACTOR = 4  # Each noise pool covers durations this many times longer than the previous pool.

_ByName = Mapping[str, Figures]
_duration_s = attrgetter("duration_s")


def changes_of(
    kind: Kind, new: _ByName, runs: Sequence[_ByName], *, is_whole: bool, learns_noise: bool = True
) -> Iterator[Change]:
    """Yields a change for each name in `new`, compared with the earlier `runs` (oldest first).

    If `is_whole` is set, the new run is complete, so names that have vanished since the last run are yielded
    too. If `learns_noise` is false, the base is the last run's exact figures, and fixed noise thresholds
    apply.
    """
    if learns_noise:
        yield from _against_usual_figures(kind, new, runs)
    else:
        for name, figures in new.items():
            yield _change(kind, name, runs[-1].get(name), figures)
    if is_whole:
        yield from (
            _change(kind, name, figures, None) for name, figures in runs[-1].items() if name not in new
        )


def _against_usual_figures(kind: Kind, new: _ByName, runs: Sequence[_ByName]) -> Iterator[Change]:
    histories = {name: [run[name] for run in runs if name in run] for name in new}
    memory_bands = noise_bands([_memory_history(histories[name], new[name]) for name in new], MEMORY_NOISE)
    time_model = TEST_TIME_NOISE if kind == "test" else _LONG_TIME_NOISE
    time_bands = noise_bands([_time_history(histories[name], new[name]) for name in new], time_model)
    for name, memory_band, time_band in zip(new, memory_bands, time_bands, strict=True):
        if not histories[name]:
            yield _change(kind, name, None, new[name])
            continue
        base = _usual_figures(histories[name], new[name], memory_band, time_band)
        noise = {"memory_bytes": _above_and_below(memory_band), "duration_s": _above_and_below(time_band)}
        yield Change(kind, shown_name(name), tuple(base), tuple(new[name]), noise)


def _change(kind: Kind, name: str, base: Figures | None, new: Figures | None) -> Change:
    return Change(kind, shown_name(name), tuple(base) if base else None, tuple(new) if new else None)


def _memory_history(history: Sequence[Figures], new: Figures) -> FigureHistory:
    field = memory_field(*history[-1:], new)
    sizes_bytes = known(map(attrgetter(field), history))
    if len(history) < _MIN_RUNS_FOR_SHORT_TEST and _may_have_missed_peak(new):
        sizes_bytes = []
    return FigureHistory(sizes_bytes, getattr(new, field), pool=new.need_basis)


def _may_have_missed_peak(test: Figures) -> bool:
    if test.need_basis != "sampled":
        return False
    return test.duration_s is None or test.duration_s < _SAMPLED_WELL_S


def _time_history(history: Sequence[Figures], new: Figures) -> FigureHistory:
    """Returns a test's durations, pooled with tests of similar duration.

    Pools are by duration because short tests vary by a larger fraction of their time than long tests do.
    """
    times_s = known(map(_duration_s, history))
    typical_s = max(median(times_s), _SHORTEST_POOL_S) if times_s else _SHORTEST_POOL_S
    return FigureHistory(times_s, new.duration_s, pool=round(log(typical_s, _POOL_TIME_FACTOR)))


def _usual_figures(
    history: Sequence[Figures], new: Figures, memory_band: NoiseBand | None, time_band: NoiseBand | None
) -> Figures:
    """Returns the last run's figures, with time and memory replaced by their typical historical values."""
    usual: dict[str, Any] = {}
    if time_band:
        usual["duration_s"] = round(time_band.usual, 3)
    elif times_s := known(map(_duration_s, history)):
        usual["duration_s"] = round(median(times_s), 3)
    if memory_band:
        usual[memory_field(history[-1], new)] = round(memory_band.usual)
    return replaced(history[-1], **usual)


def _above_and_below(band: NoiseBand | None) -> tuple[float, float] | None:
    return (band.above, band.below) if band else None
