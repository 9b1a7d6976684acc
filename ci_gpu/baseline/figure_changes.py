"""Sets each figure of a run against its history, with the noise that the history shows."""

from collections.abc import Mapping, Sequence
from math import log
from statistics import median
from typing import Any

from ci_gpu.baseline.change import TIME_NOISE_S, Change, Kind, memory_field
from ci_gpu.baseline.figures import Figures
from ci_gpu.baseline.noise import Band, Rule, Series, bands
from ci_gpu.model.meters import known
from ci_gpu.settings.thresholds import MEMORY_NOISE_BYTES

LEAST_RUNS_FOR_TIME = 3
_MEMORY = Rule(
    least_runs=1,
    least_change=MEMORY_NOISE_BYTES,
    least_spread=0.004,
    usual_spread=0.01,
    usual_freedom=float("inf"),
    has_levels=True,
)
_TEST_TIME = Rule(
    least_runs=LEAST_RUNS_FOR_TIME, least_change=0.1, least_spread=0.01, usual_spread=0.04, usual_freedom=2
)
_LONG_TIME = _TEST_TIME._replace(least_change=TIME_NOISE_S)  # of the job or a phase
_SAMPLED_WELL_S = 0.5  # in a shorter test the readings may miss the peak, in any one run


def changes_of(
    kind: Kind, new: Mapping[str, Figures], runs: Sequence[Mapping[str, Figures]], *, is_whole: bool
) -> list[Change]:
    """If the run `is_whole`, what only the last of `runs` has is listed too."""
    histories = {name: [run[name] for run in runs if name in run] for name in new}
    memory = bands([_memory_series(histories[name], each) for name, each in new.items()], _MEMORY)
    times = bands(
        [_time_series(histories[name], each) for name, each in new.items()],
        _TEST_TIME if kind == "test" else _LONG_TIME,
    )
    changes = [
        _change(kind, name, histories[name], each, memory_band, time_band)
        for (name, each), memory_band, time_band in zip(new.items(), memory, times, strict=True)
    ]
    if is_whole:
        changes += [Change(kind, name, each[:], None) for name, each in runs[-1].items() if name not in new]
    return changes


def _sizes_bytes(history: Sequence[Figures], new: Figures) -> tuple[str, list[int]]:
    """The field that memory goes by, and its values."""
    field = memory_field(*history[-1:], new)
    return field, known(getattr(each, field) for each in history)


def _memory_series(history: Sequence[Figures], new: Figures) -> Series:
    field, sizes_bytes = _sizes_bytes(history, new)
    is_chancy = new.need_basis == "sampled" and (new.duration_s or 0) < _SAMPLED_WELL_S and len(history) < 3
    return Series([] if is_chancy else sizes_bytes, getattr(new, field) or 0, new.need_basis)


def _time_series(history: Sequence[Figures], new: Figures) -> Series:
    """Short tests stray by more of their time than long ones, so each pool has times of one size."""
    times_s = known(each.duration_s for each in history)
    return Series(times_s, new.duration_s or 0, round(log(max(median(times_s or [0]), 0.01), 4)))


def _change(
    kind: Kind, name: str, history: Sequence[Figures], new: Figures, memory: Band | None, time: Band | None
) -> Change:
    if not history:
        return Change(kind, name, None, new[:])
    base = history[-1]
    times_s = known(each.duration_s for each in history)
    base = base._replace(duration_s=round(time.usual if time else median(times_s), 3) if times_s else None)
    if memory:
        usual: dict[str, Any] = {_sizes_bytes(history, new)[0]: round(memory.usual)}
        base = base._replace(**usual)
    noise = {"memory_bytes": memory and memory[1:], "duration_s": time and time[1:]}
    return Change(kind, name, base[:], new[:], noise)
