"""Declares the figures that a baseline keeps of a job, a phase, a test and a shared fixture.

To keep one more figure of a test, add a field to the end of `Figures`, named as it is in `TestReport`.
Taking it from a report, joining reruns, storing it and reading it back all follow from that line.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import zip_longest
from typing import Annotated, Any, Literal, NamedTuple, get_args

from ci_gpu.model.meters import highest, known
from ci_gpu.settings.thresholds import MEMORY_NOISE_BYTES

OF_TESTS = "tests"  # the basis of a job's or phase's peak that depends on the order of its tests

HeldBasis = Literal["emptied_cache", "used_cache", "live"]
"""How held memory was measured: from an emptied cache, which is tight; with what earlier tests left in the
cache; or by an earlier release, which knew only live memory and so may fall short."""

ColumnKind = Literal["bytes", "bytes_by_device", "count", "number", "text"]


class Figure(NamedTuple):
    """Declares how a baseline treats one field of `Figures`."""

    column: ColumnKind | None  # how a test's value is stored; None if it has no column of its own
    join: Callable[..., Any] | None = None  # of several parts' values; by default the heaviest part's counts
    is_listed: bool = False  # in the JSON of `compare`, with its change


def most_by_device(*sizes_bytes: tuple[int, ...] | None) -> tuple[int, ...] | None:
    """Returns the largest size on each device, or None if no size is known."""
    by_device = zip_longest(*known(sizes_bytes), fillvalue=0)
    return tuple(map(max, by_device)) or None


def _total_s(*times_s: float | None) -> float | None:
    return None if None in times_s else round(sum(known(times_s)), 3)


def _first_known(*texts: str | None) -> str | None:
    return next(iter(known(texts)), None)


class Figures(NamedTuple):
    """The figures of a job, a phase, a test or a fixture in one run. None is unknown.

    A job and a phase have only the first four. The order of the fields is that of the stored columns.
    """

    memory_peak_bytes: Annotated[int | None, Figure(None, highest, is_listed=True)] = None
    duration_s: Annotated[float | None, Figure(None, _total_s, is_listed=True)] = None
    utilization_mean: Annotated[float | None, Figure(None, is_listed=True)] = None
    memory_basis: Annotated[str | None, Figure(None)] = None
    memory_need_bytes: Annotated[int | None, Figure(None, is_listed=True)] = None  # the least that it needs
    need_basis: Annotated[str | None, Figure(None)] = None
    memory_own_bytes: Annotated[int | None, Figure("bytes", highest, is_listed=True)] = None
    memory_kept_bytes: Annotated[int | None, Figure("bytes", highest, is_listed=True)] = None
    # By its process's own numbers for the devices.
    held_bytes: Annotated[tuple[int, ...] | None, Figure("bytes_by_device", most_by_device)] = None
    held_basis: Annotated[HeldBasis | None, Figure("text")] = None
    # Its process, among those of its shard.
    worker: Annotated[int | None, Figure("count")] = None
    # Its place among its shard's tests. None unless it ran once, and passed.
    turn: Annotated[int | None, Figure("count")] = None
    outcome: Annotated[str | None, Figure("text")] = None
    # The part of its kept memory that its process still had at the end, after garbage was collected.
    memory_lasting_bytes: Annotated[int | None, Figure("bytes", highest)] = None
    # What it did, or left undone, that its figures may not cover.
    unseen_work: Annotated[str | None, Figure("text", _first_known)] = None

    @property
    def has_counters(self) -> bool:
        """Whether a framework's counters measured it, and not the driver's readings alone."""
        return is_from_counters(self.memory_kept_bytes, self.need_basis)

    @property
    def is_hidden_by_earlier_peak(self) -> bool:
        """Whether counters saw a test allocate, but not how much, since their peak was not reset."""
        return self.memory_kept_bytes is not None and self.memory_own_bytes is None

    @property
    def uses_gpu(self) -> bool:
        """Whether a test is known to take memory of a device."""
        size_bytes = self.memory_peak_bytes if self.memory_need_bytes is None else self.memory_need_bytes
        if size_bytes is None:
            return False
        return size_bytes > (0 if self.has_counters else MEMORY_NOISE_BYTES)


FIGURES: dict[str, Figure] = {name: get_args(hint)[1] for name, hint in Figures.__annotations__.items()}


def is_from_counters(kept_bytes: int | None, need_basis: str | None) -> bool:
    """Whether a test with these figures was measured by a framework's counters."""
    return kept_bytes is not None or need_basis in ("exact", "lower_bound")


def memory_field(*sides: Figures) -> str:
    """Names the field by which memory is compared: own memory, else the need, else the peak.

    It is the first of these that all sides have.
    """
    for field in ("memory_own_bytes", "memory_need_bytes"):
        if all(getattr(side, field) is not None for side in sides):
            return field
    return "memory_peak_bytes"


def joined(parts: Sequence[Figures]) -> Figures:
    """Joins the figures of a job's shards, of a phase that was resumed, or of a test that was run again."""
    if len(parts) == 1:
        return parts[0]
    values = {
        name: figure.join(*(getattr(part, name) for part in parts))
        for name, figure in FIGURES.items()
        if figure.join
    }
    # These two depend on another figure of the same part.
    values["memory_basis"] = max(parts, key=lambda part: unknown_lowest(part.memory_peak_bytes)).memory_basis
    values["utilization_mean"] = weighted_mean((part.utilization_mean, part.duration_s) for part in parts)
    heaviest = max(parts, key=lambda part: unknown_lowest(part.memory_need_bytes))
    return heaviest._replace(**values)


def by_name(named: Iterable[tuple[str, Figures]]) -> dict[str, Figures]:
    """Collects figures by their names, and joins those that have the same name."""
    collected: dict[str, Figures] = {}
    for name, figures in named:
        collected[name] = joined([collected[name], figures]) if name in collected else figures
    return collected


def unknown_lowest(value: float | None) -> float:
    """A key for sorting, by which an unknown figure is below every known one."""
    return -1 if value is None else value


def weighted_mean(values_and_weights: Iterable[tuple[float | None, float | None]]) -> float | None:
    """Returns the mean of the values that are known and have a weight, or None if there are none."""
    total = 0.0
    total_weight = 0.0
    for value, weight in values_and_weights:
        if value is not None and weight:
            total += value * weight
            total_weight += weight
    return round(total / total_weight, 3) if total_weight else None
