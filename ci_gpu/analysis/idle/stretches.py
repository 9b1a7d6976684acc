"""Adds up idle time by cause, and joins its parts into stretches."""

from collections.abc import Iterable
from heapq import heappop, heappush
from itertools import chain
from typing import NamedTuple, get_args

from ci_gpu.analysis.figures import reaches
from ci_gpu.analysis.host.use import CpuTimes
from ci_gpu.analysis.idle.cause import transfer_bytes_per_s
from ci_gpu.model.metrics import HostSample
from ci_gpu.model.units import NS_PER_S
from ci_gpu.report.types import IdleCause, IdleStretch, TestReport

_MOST_STRETCHES_OF_A_CAUSE = 20
# A short break with a different cause, such as a link step between two compiles, does not end a stretch. Each
# break may last _MOST_BREAK_NS, and all breaks together may be _MOST_BREAKS_SHARE of the stretch.
_MOST_BREAK_NS = 3 * NS_PER_S
_MOST_BREAKS_SHARE = 0.25
_IN_TEST_SHARE = 0.8  # a stretch is attributed to a test that ran for this share of it


class IdlePart(NamedTuple):
    """A short piece of idle time: about a second, or one tick."""

    start_ns: int
    end_ns: int
    idle_ns: int  # less than its length if a tick was late
    phase: str | None
    host: HostSample | None = None
    cause: IdleCause = "unknown"


class _RankedStretch(NamedTuple):
    """A heap entry. A longer stretch ranks higher, and on a tie the earlier stretch does."""

    duration_ns: int
    negated_number: int
    stretch: IdleStretch


class _OpenStretch:
    """The stretch that is under way."""

    def __init__(self, first: IdlePart) -> None:
        self.first = first
        self.breaks_ns = 0
        self._end_ns = first.end_ns
        self._sampled_ns = 0
        self._cpu_times = CpuTimes()
        self._transfer_sum = 0.0  # the sum of rate * duration
        self.add(first)

    def add(self, part: IdlePart) -> None:
        self._end_ns = part.end_ns
        if part.host is None or part.cause in ("waiting", "unknown"):
            return
        self._sampled_ns += part.host.duration_ns
        self._cpu_times.add(part.host)
        bytes_per_s = transfer_bytes_per_s(part.host, part.cause)
        if bytes_per_s is not None:
            self._transfer_sum += bytes_per_s * part.host.duration_ns

    def report(self) -> IdleStretch:
        process = self._cpu_times.busiest()
        sampled_ns = max(self._sampled_ns, 1)
        is_transfer = self.first.cause in ("disk", "network")
        return IdleStretch(
            start_ns=self.first.start_ns,
            duration_ns=self._end_ns - self.first.start_ns,
            cause=self.first.cause,
            process=process,
            phase=self.first.phase,
            cpu_cores=self._cpu_times.ns_by_name[process] / sampled_ns if process else None,
            bytes_per_s=round(self._transfer_sum / sampled_ns) if is_transfer else None,
        )


class IdleStretches:
    """The idle time of all runs: the total and the longest stretches for each cause."""

    def __init__(self) -> None:
        self.causes_ns: dict[str, int] = dict.fromkeys(get_args(IdleCause), 0)
        self._longest: dict[str, list[_RankedStretch]] = {cause: [] for cause in self.causes_ns}  # heaps
        self._stretch_count = 0
        self._open: _OpenStretch | None = None
        # The parts with other causes since the open stretch was last extended.
        self._break: list[IdlePart] = []
        self._latest_end_ns = 0

    def add(self, part: IdlePart, merge_tolerance_ns: int) -> None:
        """Adds the next part. It can extend a stretch that ended at most `merge_tolerance_ns` earlier."""
        self.causes_ns[part.cause] += part.idle_ns
        if self._open:
            is_apart = part.start_ns - self._latest_end_ns > merge_tolerance_ns
            if is_apart or part.phase != self._open.first.phase:
                self.end_stretch()
        self._latest_end_ns = part.end_ns
        self._join(part)

    def end_stretch(self) -> None:
        """Ends the open stretch. The parts of an unfinished break become stretches of their own."""
        while self._open:
            self._split(self._open)

    def longest_first(self, tests: Iterable[TestReport]) -> tuple[IdleStretch, ...]:
        """The kept stretches, longest first. A stretch that lies within exactly one test names that test."""
        ranked = sorted(chain.from_iterable(self._longest.values()), reverse=True)
        stretches = [entry.stretch for entry in ranked]
        if not stretches:
            return ()
        test_ids: list[set[str]] = [set() for _ in stretches]
        least_test_ns = stretches[-1].duration_ns * _IN_TEST_SHARE
        for test in tests:
            if not reaches(test.duration_ns, least_test_ns):
                continue
            start_ns = test.start_ns
            end_ns = test.end_ns
            for stretch, ids in zip(stretches, test_ids, strict=True):
                # The first comparison is cheap, and rules out half of all pairs.
                if stretch.start_ns < end_ns and _lies_in(stretch, start_ns, end_ns):
                    ids.add(test.id)
        return tuple(
            stretch._replace(test=ids.pop()) if len(ids) == 1 else stretch
            for stretch, ids in zip(stretches, test_ids, strict=True)
        )

    def _join(self, part: IdlePart) -> None:
        """Adds a part to the open stretch or to a break in it, or begins a stretch with it."""
        stretch = self._open
        if stretch is None:
            self._open = _OpenStretch(part)
        elif part.cause == stretch.first.cause:
            self._resume(stretch, part)
        else:
            self._break.append(part)
            if part.end_ns - self._break[0].start_ns > _MOST_BREAK_NS:
                self._split(stretch)

    def _resume(self, stretch: _OpenStretch, part: IdlePart) -> None:
        """Extends the stretch with a part, or ends the stretch if breaks make up too much of it."""
        breaks_ns = stretch.breaks_ns
        if self._break:
            breaks_ns += part.start_ns - self._break[0].start_ns
        if breaks_ns > (part.end_ns - stretch.first.start_ns) * _MOST_BREAKS_SHARE:
            self._break.append(part)
            self._split(stretch)
            return
        stretch.breaks_ns = breaks_ns
        stretch.add(part)
        self._break = []

    def _split(self, stretch: _OpenStretch) -> None:
        """Ends the open stretch, and starts the next stretch from the parts of its unfinished break."""
        self._keep(stretch.report())
        parts = self._break
        self._open = None
        self._break = []
        for part in parts:
            self._join(part)

    def _keep(self, stretch: IdleStretch) -> None:
        self._stretch_count += 1
        heap = self._longest[stretch.cause]
        heappush(heap, _RankedStretch(stretch.duration_ns, -self._stretch_count, stretch))
        if len(heap) > _MOST_STRETCHES_OF_A_CAUSE:
            heappop(heap)


def _lies_in(stretch: IdleStretch, start_ns: int, end_ns: int) -> bool:
    """Whether most of the stretch lies between those times."""
    stretch_end_ns = stretch.end_ns
    if start_ns >= stretch_end_ns:
        return False
    shared_ns = min(end_ns, stretch_end_ns) - max(start_ns, stretch.start_ns)
    return shared_ns >= stretch.duration_ns * _IN_TEST_SHARE
