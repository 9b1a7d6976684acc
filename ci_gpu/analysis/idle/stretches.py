"""Adds up idle time by cause, and joins its parts into stretches."""

from collections.abc import Iterable
from heapq import heappush, heappushpop
from typing import NamedTuple, get_args

from ci_gpu.analysis.host.use import add_process, busiest
from ci_gpu.analysis.idle.cause import transfer_bytes_per_s
from ci_gpu.model.metrics import HostSample
from ci_gpu.model.units import NS_PER_S
from ci_gpu.report.types import IdleCause, IdleStretch, TestReport

_MOST_OF_A_CAUSE = 20
_MOST_BREAK_NS = 3 * NS_PER_S  # another cause for this long, as a link between compiles, ends no stretch...
_MOST_BREAKS_SHARE = 0.25  # ...while all such breaks are a small part of it
_IN_TEST_SHARE = 0.8


class Part(NamedTuple):
    """Idle time, a second or less."""

    start_ns: int
    end_ns: int
    idle_ns: int  # less than its length if a tick was late
    phase: str | None
    host: HostSample | None = None
    cause: IdleCause = "unknown"


class _Growing:
    """The stretch that is under way."""

    def __init__(self, first: Part) -> None:
        self.first = first
        self.end_ns = first.end_ns
        self.breaks_ns = self._sampled_ns = 0
        self._cpu_ns: dict[str, float] = {}
        self._bytes = 0.0  # times a billion
        self.add(first)

    def add(self, part: Part) -> None:
        self.end_ns = part.end_ns
        if part.host and part.cause not in ("waiting", "unknown"):
            self._sampled_ns += part.host.duration_ns
            add_process(self._cpu_ns, part.host)
            self._bytes += (transfer_bytes_per_s(part.host, part.cause) or 0) * part.host.duration_ns

    def stretch(self) -> IdleStretch:
        first = self.first
        process = busiest(self._cpu_ns)
        sampled_ns = self._sampled_ns or 1
        return IdleStretch(
            first.start_ns,
            self.end_ns - first.start_ns,
            first.cause,
            process,
            first.phase,
            cpu_cores=self._cpu_ns[process] / sampled_ns if process else None,
            bytes_per_s=round(self._bytes / sampled_ns) or None,
        )


class IdleStretches:
    """It keeps the longest of each cause."""

    def __init__(self) -> None:
        self.causes_ns: dict[str, int] = dict.fromkeys(get_args(IdleCause), 0)
        self._longest: dict[str, list[tuple[int, int, IdleStretch]]] = {cause: [] for cause in self.causes_ns}
        self._growing: _Growing | None = None
        self._break: list[Part] = []
        self._end_ns = self._count = 0

    def add(self, part: Part, touching_ns: int) -> None:
        self.causes_ns[part.cause] += part.idle_ns
        if self._growing and (
            part.start_ns - self._end_ns > touching_ns or part.phase != self._growing.first.phase
        ):
            self.end_stretch()
        self._end_ns = part.end_ns
        self._join(part)

    def end_stretch(self) -> None:
        while self._growing:
            self._split()

    def longest_first(self, tests: Iterable[TestReport]) -> tuple[IdleStretch, ...]:
        kept = [
            stretch
            for *_, stretch in sorted((e for heap in self._longest.values() for e in heap), reverse=True)
        ]
        if not kept:
            return ()
        least_ns = kept[-1].duration_ns * _IN_TEST_SHARE
        ids: list[set[str]] = [set() for _ in kept]
        for test in (test for test in tests if (test.duration_ns or 0) >= least_ns):
            start_ns = test.start_ns
            end_ns = test.end_ns
            for stretch, found in zip(kept, ids, strict=True):
                if stretch[0] < end_ns and start_ns < stretch[0] + stretch[1]:
                    shared_ns = min(end_ns, stretch.end_ns) - max(start_ns, stretch.start_ns)
                    if shared_ns >= stretch.duration_ns * _IN_TEST_SHARE:
                        found.add(test.id)
        return tuple(
            stretch._replace(test=min(found) if len(found) == 1 else None)
            for stretch, found in zip(kept, ids, strict=True)
        )

    def _join(self, part: Part) -> None:
        growing = self._growing
        if growing is None:
            self._growing = _Growing(part)
            return
        breaks_ns = growing.breaks_ns + (part.start_ns - self._break[0].start_ns if self._break else 0)
        if (
            part.cause == growing.first.cause
            and breaks_ns <= (part.end_ns - growing.first.start_ns) * _MOST_BREAKS_SHARE
        ):
            growing.breaks_ns = breaks_ns
            self._break = []
            growing.add(part)
            return
        self._break.append(part)
        if part.cause == growing.first.cause or part.end_ns - self._break[0].start_ns > _MOST_BREAK_NS:
            self._split()

    def _split(self) -> None:
        """The stretch ends, and what seemed a break in it begins the next."""
        assert self._growing
        stretch = self._growing.stretch()
        parts = self._break
        self._growing = None
        self._break = []
        self._count = self._count + 1
        heap = self._longest[stretch.cause]
        (heappush if len(heap) < _MOST_OF_A_CAUSE else heappushpop)(
            heap, (stretch.duration_ns, -self._count, stretch)
        )
        for part in parts:
            self._join(part)
