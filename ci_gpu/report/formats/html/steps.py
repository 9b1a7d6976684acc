"""Turns a series of samples into the steps that a chart draws, and packs values into short numbers."""

from array import array
from collections.abc import Callable, Mapping, Sequence
from itertools import compress, count, pairwise, repeat
from operator import gt, ne, sub
from typing import Literal, NamedTuple

from ci_gpu.model.units import GIB, MIB, NS_PER_MS
from ci_gpu.report.series import UNKNOWN, Series

# The number of edges that a chart may have beyond one per step. It is divided by the samples per step.
_SPARE_EDGES = 20_000
_FIRST_GIB_CODE = 1024  # size codes below this are MiB; above it, they are this plus tenths of a GiB


class StepColumn(NamedTuple):
    """One metric's value in every sample, and the function that merges several values into one step."""

    values: Sequence[float]
    merge: Callable[[Sequence[float]], float]
    # What starts a new step: a change in whether the value is "known", or any change in the "value".
    breaks_at: Literal["known", "value"] | None = None


def mean(values: Sequence[float]) -> float:
    """The mean of the values that are known, or UNKNOWN if none is."""
    known = values if min(values) >= 0 else [value for value in values if value >= 0]
    return sum(known) / len(known) if known else UNKNOWN


def size_code(size_bytes: float) -> float:
    """Packs a size at the precision that `format_size` shows: whole MiB, or tenths of a GiB from 1 GiB up.

    `decodeSize` in data.js reverses this.
    """
    if size_bytes < 0:
        return -1
    if size_bytes >= GIB:
        return _FIRST_GIB_CODE + round(size_bytes * 10 / GIB)
    if 0 < size_bytes < MIB:
        return size_bytes / MIB  # not rounded, because a non-zero size must not become 0
    return round(size_bytes / MIB)


def whole(value: float) -> float:
    """Rounds to a whole number, except that a small non-zero value becomes 0.1 rather than 0."""
    return 0.1 if 0 < value <= 0.5 else round(value)


class Timing:
    """When a series' samples start and end. A hole shorter than `jitter_ns` is a late tick, and not a gap.

    Devices that were sampled together share one Timing, which saves working it out for each.
    """

    def __init__(self, series: Series, jitter_ns: int) -> None:
        self._series = series
        self.starts_ns = series.starts_ns
        next_starts_ns = series.starts_ns[1:]
        # Arrays take a fifth of the memory of lists. There is a hole after each sample but the last.
        self.holes_ns = array("q", map(sub, next_starts_ns, series.ends_ns))
        self.ends_ns = series.ends_ns[:]
        for index, hole_ns in enumerate(self.holes_ns):
            if hole_ns and hole_ns < jitter_ns:
                self.ends_ns[index] += hole_ns
        self.after_gaps = _indexes_after_differences(self.ends_ns, next_starts_ns)
        self._bounds: list[int] = []
        self._steps: dict[str, Sequence[float]] = {}  # for `_bounds`

    def fits(self, series: Series) -> bool:
        """Whether another series has the same times."""
        return series.starts_ns == self._series.starts_ns and series.ends_ns == self._series.ends_ns

    def of_steps(self, bounds: list[int]) -> dict[str, Sequence[float]]:
        """Each step's `wait` and `span`. `bounds` has the steps' first indexes, and then the sample count."""
        if bounds != self._bounds:
            starts_ms = [self.starts_ns[first] // NS_PER_MS for first in bounds[:-1]]
            ends_ms = [self.ends_ns[stop - 1] // NS_PER_MS for stop in bounds[1:]]
            self._bounds = bounds
            self._steps = {
                "wait": list(map(sub, starts_ms, [0, *ends_ms])),
                "span": list(map(sub, ends_ms, starts_ms)),
            }
        return self._steps


class Steps:
    """A series that can be merged into steps of several samples each.

    An "edge" is a sample that should start a new step, because it follows a gap or meets a column's
    `breaks_at`.
    """

    def __init__(self, timing: Timing, columns: Mapping[str, StepColumn]) -> None:
        self._timing = timing
        self._columns = {name: column for name, column in columns.items() if _has_known_value(column)}
        self._edges = set(timing.after_gaps)
        for column in self._columns.values():
            self._edges |= _breaks(column)

    def __len__(self) -> int:
        return len(self._timing.starts_ns)

    def merged(self, samples_per_step: int) -> dict[str, Sequence[float]]:
        """Merges up to `samples_per_step` samples into each step, and returns one list per step property.

        Besides the metrics, `wait` is the time since the previous step ended, and `span` is the step's
        duration, both in milliseconds. `partial` is 1 for a step that contains an edge, and is an empty list
        if no step does.
        """
        edges = self._edges_to_keep(samples_per_step)
        bounds: list[int] = []  # the index of each step's first sample, followed by the sample count
        for first, stop in pairwise([0, *edges, len(self)]):
            bounds += range(first, stop, samples_per_step)
        bounds.append(len(self))
        steps = self._timing.of_steps(bounds).copy()
        steps["partial"] = []
        if len(edges) < len(self._edges):
            steps["partial"] = [int(self._has_edge_inside(first, stop)) for first, stop in pairwise(bounds)]
        for name, (values, merge, _) in self._columns.items():
            if samples_per_step == 1:
                steps[name] = values
            else:
                steps[name] = [merge(values[first:stop]) for first, stop in pairwise(bounds)]
        return steps

    def _edges_to_keep(self, samples_per_step: int) -> list[int]:
        """Returns the edges in order.

        If there are too many, it keeps only those after a gap longer than a step.
        """
        edges = sorted(self._edges)
        most_edges = _SPARE_EDGES // samples_per_step + len(self) // samples_per_step
        if samples_per_step == 1 or len(edges) <= most_edges:
            return edges
        timing = self._timing
        usual_sample_ns = (timing.ends_ns[-1] - timing.starts_ns[0]) // len(self)
        return [edge for edge in edges if timing.holes_ns[edge - 1] > samples_per_step * usual_sample_ns]

    def _has_edge_inside(self, first: int, stop: int) -> bool:
        return not self._edges.isdisjoint(range(first + 1, stop))


def _has_known_value(column: StepColumn) -> bool:
    return any(value >= 0 for value in column.values)


def _breaks(column: StepColumn) -> set[int]:
    """The indexes of the samples at which the column requires a new step."""
    if column.breaks_at is None:
        return set()
    states = column.values
    if column.breaks_at == "known":
        if min(states) > UNKNOWN:  # saves two passes over a column that is whole
            return set()
        states = list(map(gt, column.values, repeat(UNKNOWN)))
    return _indexes_after_differences(states, states[1:])


def _indexes_after_differences(earlier: Sequence[float], later: Sequence[float]) -> set[int]:
    """Returns `index + 1` for each index at which the sequences differ.

    The loop runs in C, because a series can have millions of samples.
    """
    return set(compress(count(1), map(ne, earlier, later)))
