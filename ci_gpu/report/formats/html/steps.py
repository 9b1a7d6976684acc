"""A series as the steps that a chart draws: each is one sample, or several that no gap parts."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import compress, count, pairwise, repeat
from operator import gt, lt, ne, sub

from ci_gpu.model.units import GIB, MIB, NS_PER_MS
from ci_gpu.report.series import UNKNOWN, Series

Reduce = Callable[[Sequence[float]], float]
Columns = Mapping[str, tuple[Sequence[float], Reduce]]
_MOST_PARTS = 20_000


def mean(values: Sequence[float]) -> float:
    known = values if min(values) >= 0 else [value for value in values if value >= 0]
    return sum(known) / len(known) if known else UNKNOWN


def size_code(size_bytes: float) -> float:
    """The digits that `format_size` shows: MiB, and from 1024 on, tenths of a GiB. `decodeSize` undoes it."""
    if size_bytes >= GIB:
        return 1024 + round(size_bytes * 10 / GIB)
    if 0 < size_bytes < MIB:
        return size_bytes / MIB  # which would round to a false 0
    return -1 if size_bytes < 0 else round(size_bytes / MIB)


def whole(value: float) -> float:
    """Only a true 0 becomes 0."""
    return round(value) or (0.1 if value else 0)


class Steps:
    """A step ends at a gap, and where a telling column comes or goes, unless there are too many of those."""

    def __init__(self, series: Series, columns: Columns, telling: Sequence[str], jitter_ns: int) -> None:
        self._starts_ns, self._columns = (
            series.starts_ns,
            {name: each for name, each in columns.items() if max(each[0], default=-1) >= 0},
        )
        self._holes_ns = list(map(sub, series.starts_ns[1:], series.ends_ns))
        # A tick that came a little late leaves a sliver, which is no missing sample.
        touching = map(lt, self._holes_ns, repeat(jitter_ns))
        self._ends_ns = [
            *map(
                lambda end, start, touches: start if touches else end,
                series.ends_ns,
                series.starts_ns[1:],
                touching,
            ),
            *series.ends_ns[-1:],
        ]
        self._edges = set(compress(count(1), map(ne, self._ends_ns, series.starts_ns[1:])))
        for name in telling:
            if name in self._columns:
                values = self._columns[name][0]
                kinds = values if name == "status" else list(map(gt, values, repeat(UNKNOWN)))
                self._edges.update(compress(count(1), map(ne, kinds, kinds[1:])))

    def __len__(self) -> int:
        return len(self._starts_ns)

    def merged(self, samples: int) -> dict[str, Sequence[float]]:
        """At most this many samples a step. `partial` is 1 where a step had to take in an edge."""
        edges = sorted(self._edges)
        if samples > 1 and len(edges) > _MOST_PARTS // samples + len(self) // samples:
            edges = [edge for edge in edges if self._holes_ns[edge - 1] > samples * self._usual_ns()]
        bounds = [
            *(at for first, end in pairwise([0, *edges, len(self)]) for at in range(first, end, samples)),
            len(self),
        ]
        starts_ms = [self._starts_ns[at] // NS_PER_MS for at in bounds[:-1]]
        ends_ms = [self._ends_ns[at - 1] // NS_PER_MS for at in bounds[1:]]
        parts = list(map(slice, bounds, bounds[1:]))
        steps: dict[str, Sequence[float]] = {
            "wait": list(map(sub, starts_ms, [0, *ends_ms])),
            "span": list(map(sub, ends_ms, starts_ms)),
            "partial": list(self._partial(bounds)) if len(edges) < len(self._edges) else [],
        }
        for name, (values, reduce) in self._columns.items():
            steps[name] = values if samples == 1 else list(map(reduce, map(values.__getitem__, parts)))
        return steps

    def _usual_ns(self) -> int:
        return (self._ends_ns[-1] - self._starts_ns[0]) // len(self)

    def _partial(self, bounds: Sequence[int]) -> Iterator[int]:
        return (int(not self._edges.isdisjoint(range(first + 1, end))) for first, end in pairwise(bounds))
