"""Declares the figures that a baseline stores for a job, a phase, a test and a shared fixture.

To store another figure for tests, add a field at the end of `Figures`, with the same name as in `TestReport`.
That declaration is enough for the figure to be copied from reports, merged across reruns, stored and loaded.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, zip_longest
from typing import Annotated, Any, Literal, NamedTuple, get_args

from ci_gpu.model.meters import highest, known
from ci_gpu.settings.thresholds import MEMORY_NOISE_BYTES

OF_TESTS = "tests"  # The `memory_basis` of a job or phase whose peak depends on the order of its tests.

HeldBasis = Literal["emptied_cache", "used_cache", "live"]
"""How held memory was measured.

- `emptied_cache`: the framework's cache was emptied before the test. This is the most accurate.
- `used_cache`: the value includes the cache left by earlier tests, so it may be too high.
- `live`: an earlier release measured only live memory, so the value may be too low.
"""

ColumnKind = Literal["bytes", "sizes", "count", "counts", "number", "text"]
Tensors = tuple[int, ...]  # A size in bytes, then the number of tensors of that size, and so on.


class Figure(NamedTuple):
    """Declares how a baseline treats one field of `Figures`."""

    column: ColumnKind | None  # How a test's value is stored. None if the field has no column of its own.
    # Merges the values of several parts. By default, the part with the largest need supplies the value.
    join: Callable[..., Any] | None = None
    is_listed: bool = False  # Whether the JSON of `compare` lists the field and its change.


def most_by_device(*sizes_bytes: tuple[int, ...] | None) -> tuple[int, ...] | None:
    """Returns the largest size on each device, or None if no size is known."""
    by_device = zip_longest(*known(sizes_bytes), fillvalue=0)
    return tuple(map(max, by_device)) or None


def counts_by_size(tensors: Tensors) -> Counter[int]:
    """Returns the number of tensors of each size."""
    counts = Counter[int]()
    for size_bytes, number in zip(tensors[::2], tensors[1::2], strict=False):
        counts[size_bytes] += number
    return counts


def as_tensors(sizes_and_counts: Iterable[tuple[int, int]]) -> Tensors | None:
    """Converts pairs of a size in bytes and a count. Returns None if there are none."""
    return tuple(chain.from_iterable(sorted(sizes_and_counts))) or None


def most_tensors(*lists: Tensors | None) -> Tensors | None:
    """Returns the highest count of each size, or None if no tensor is listed."""
    counts = Counter[int]()
    for tensors in known(lists):
        counts |= counts_by_size(tensors)
    return as_tensors(counts.items())


def _total_s(*times_s: float | None) -> float | None:
    return None if None in times_s else round(sum(known(times_s)), 3)


def _first_known(*texts: str | None) -> str | None:
    return next(iter(known(texts)), None)


class Figures(NamedTuple):
    """The figures of a job, a phase, a test or a fixture in one run. None is unknown.

    Jobs and phases use only the first four fields. The field order determines the order of stored columns.
    """

    memory_peak_bytes: Annotated[int | None, Figure(None, highest, is_listed=True)] = None
    duration_s: Annotated[float | None, Figure(None, _total_s, is_listed=True)] = None
    utilization_mean: Annotated[float | None, Figure(None, is_listed=True)] = None
    # What the peak covers: "process", "device" or `OF_TESTS`.
    memory_basis: Annotated[str | None, Figure(None)] = None
    memory_need_bytes: Annotated[int | None, Figure(None, is_listed=True)] = None
    need_basis: Annotated[str | None, Figure(None)] = None
    memory_own_bytes: Annotated[int | None, Figure("bytes", highest, is_listed=True)] = None
    memory_kept_bytes: Annotated[int | None, Figure("bytes", highest, is_listed=True)] = None
    # Indexed by the device numbers that the test's process uses.
    held_bytes: Annotated[tuple[int, ...] | None, Figure("sizes", most_by_device)] = None
    held_basis: Annotated[HeldBasis | None, Figure("text")] = None
    # The number of the process that ran the test, within its shard.
    worker: Annotated[int | None, Figure("count")] = None
    # The test's position in its shard's run order. None unless the test ran once and passed.
    turn: Annotated[int | None, Figure("count")] = None
    outcome: Annotated[str | None, Figure("text")] = None
    # The part of the kept memory that was still live at the end, after garbage collection.
    memory_lasting_bytes: Annotated[int | None, Figure("bytes", highest)] = None
    # Work that the figures may not cover: a subprocess, or a skipped subtest.
    unseen_work: Annotated[str | None, Figure("text", _first_known)] = None
    # The ranks that ran the test, if it had any, and its own memory on each of them.
    ranks: Annotated[tuple[int, ...] | None, Figure("counts")] = None
    own_bytes_by_rank: Annotated[tuple[int, ...] | None, Figure("sizes")] = None
    # The tensors that were left allocated, and the memory of earlier tests that was freed, as by a cache.
    kept_tensors: Annotated[Tensors | None, Figure("counts", most_tensors)] = None
    released_bytes: Annotated[int | None, Figure("bytes", highest)] = None

    @property
    def has_counters(self) -> bool:
        """Whether the test was measured by a framework's counters, not only by sampling the driver."""
        return is_from_counters(self.memory_kept_bytes, self.need_basis)

    @property
    def is_hidden_by_earlier_peak(self) -> bool:
        """Whether the test's own memory is unknown because the counters' peak was not reset before it."""
        return self.memory_kept_bytes is not None and self.memory_own_bytes is None

    @property
    def uses_gpu(self) -> bool:
        """Whether the test is known to use device memory."""
        size_bytes = self.memory_peak_bytes if self.memory_need_bytes is None else self.memory_need_bytes
        if size_bytes is None:
            return False
        return size_bytes > (0 if self.has_counters else MEMORY_NOISE_BYTES)


FIGURES: dict[str, Figure] = {name: get_args(hint)[1] for name, hint in Figures.__annotations__.items()}


def is_from_counters(kept_bytes: int | None, need_basis: str | None) -> bool:
    """Whether a test with these figures was measured by a framework's counters."""
    return kept_bytes is not None or need_basis in ("exact", "lower_bound")


def memory_field(*sides: Figures) -> str:
    """Returns the name of the field to use when comparing memory.

    This is own memory if every side has it, otherwise the need if every side has it, otherwise the peak.
    """
    for field in ("memory_own_bytes", "memory_need_bytes"):
        for side in sides:
            if getattr(side, field) is None:
                break
        else:
            return field
    return "memory_peak_bytes"


def joined(parts: Sequence[Figures]) -> Figures:
    """Merges the figures of a job's shards, of a resumed phase's parts, or of a rerun test's attempts."""
    if len(parts) == 1:
        return parts[0]
    values = {
        name: figure.join(*(getattr(part, name) for part in parts))
        for name, figure in FIGURES.items()
        if figure.join
    }
    # These two fields cannot be merged alone: the basis follows the highest peak, and utilization is weighted
    # by duration.
    values["memory_basis"] = max(parts, key=lambda part: unknown_lowest(part.memory_peak_bytes)).memory_basis
    values["utilization_mean"] = weighted_mean((part.utilization_mean, part.duration_s) for part in parts)
    heaviest = max(parts, key=lambda part: unknown_lowest(part.memory_need_bytes))
    return heaviest._replace(**values)


def by_name(named: Iterable[tuple[str, Figures]]) -> dict[str, Figures]:
    """Builds a dict from (name, figures) pairs, merging figures that have the same name."""
    collected: dict[str, Figures] = {}
    for name, figures in named:
        collected[name] = joined([collected[name], figures]) if name in collected else figures
    return collected


def unknown_lowest(value: float | None) -> float:
    """A sort key that orders None below every known value."""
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
