"""Tells a test's own memory on one device from that of shared fixtures and of other tests.

The allocator is read at each boundary: where a test begins or ends, where a shared fixture is set up or torn
down, and where a collection of garbage has freed memory. The peak between two readings belongs to whoever
ran in between. A test's own memory is then

    its highest peak - the higher of the live memory before it and after it

with whatever shared fixtures took or freed meanwhile left out of all three.
"""

from __future__ import annotations

from typing import Collection, Hashable, NamedTuple

from .allocators import AllocatorReading

NOISE_BYTES = 1 << 20


class SpanUsage(NamedTuple):
    """The memory of a test, or of a shared fixture's set-up."""

    own_bytes: int | None  # at its peak, and freed again; None if the counters do not settle it
    kept_bytes: int  # still live at its end
    has_allocated: bool = True
    graph_bytes: int = 0  # what the private pools of its CUDA graphs add to its peak
    pool_bytes: int = 0  # the free part of those pools, for the graphs that outlive it
    reserved_peak_bytes: int = 0  # live memory and the cache


class MemorySpan:
    """Follows live memory during one test or shared fixture, without what the spans inside it took."""

    def __init__(self, start_bytes: int) -> None:
        self.start_bytes = start_bytes
        self.nested_bytes = 0
        self.pool_bytes = 0  # reserved by its live CUDA graphs, beyond their live tensors
        self.has_allocated = False
        self.reserved_peak_bytes = 0
        self.collected_bytes = 0  # freed by collections, and possibly the garbage of earlier tests
        self._lowest_bytes = start_bytes
        self._peaks = {0: start_bytes}  # by `collected_bytes` at the time
        self._unseen_peak_bytes = 0  # a peak up to this may have hidden below an earlier one
        self._peak_with_graphs_bytes = 0

    def add_peak(self, peak_bytes: int, *, is_seen: bool) -> None:
        """Takes the peak since the last reading. Unless it `is_seen`, it is only an upper limit."""
        peak_bytes -= self.nested_bytes
        if not is_seen:
            self._unseen_peak_bytes = max(self._unseen_peak_bytes, peak_bytes)
            return
        self._peaks[self.collected_bytes] = max(peak_bytes, self._peaks.get(self.collected_bytes, peak_bytes))
        self._peak_with_graphs_bytes = max(self._peak_with_graphs_bytes, peak_bytes + self.pool_bytes)

    def add_collection(self, freed_bytes: int, live_bytes: int) -> None:
        """Takes what a collection of garbage has just freed, and what is live after it."""
        self.collected_bytes += freed_bytes
        self._lowest_bytes = min(self._lowest_bytes, live_bytes - self.nested_bytes)

    def usage(self, live_bytes: int) -> SpanUsage:
        """Returns the span's figures, given the live memory at its end."""
        end_bytes = live_bytes - self.nested_bytes
        peak_bytes = max(self._peaks.values())
        if end_bytes > self.start_bytes - NOISE_BYTES:
            own_bytes = peak_bytes - max(self.start_bytes, end_bytes)
            kept_bytes = end_bytes - self._lowest_bytes
        else:
            # Others' memory went. What a collection freed was in the way only until that collection.
            kept_bytes = max(0, end_bytes - (self.start_bytes - self.collected_bytes))
            rises_bytes = [peak - (self.start_bytes - collected) for collected, peak in self._peaks.items()]
            own_bytes = max(rises_bytes) - kept_bytes
        is_settled = self._unseen_peak_bytes <= peak_bytes
        graph_bytes = max(0, self._peak_with_graphs_bytes - peak_bytes)
        return SpanUsage(
            max(0, own_bytes) if is_settled else None,
            max(0, kept_bytes),
            self.has_allocated,
            graph_bytes,
            self.pool_bytes,
            self.reserved_peak_bytes,
        )


class SharedFixture(NamedTuple):
    """A fixture that outlasts a test, and has taken memory."""

    name: str
    usage: SpanUsage


class Meter:
    """Follows one allocator through a session's tests."""

    def __init__(self, level: AllocatorReading) -> None:
        """`level` is the allocator's reading before the first test, or all zeros if it started later."""
        self.level = level
        self.imported_bytes = level.live_bytes  # taken as the tests were collected
        self.garbage_bytes = 0  # the most that tests can have left since the last full collection
        self.spans: list[MemorySpan] = []  # the running test's, then those of the fixtures inside it
        self.fixtures: dict[Hashable, SharedFixture] = {}  # in the order of their set-ups
        # The rest describes the running test.
        self.start = level
        self.highest = level
        self.least_reserved_bytes = level.reserved_bytes
        self.refusals = 0

    def begin_test(self) -> None:
        """Starts a test's span at the latest reading."""
        level = self.level
        self.imported_bytes = min(self.imported_bytes, level.live_bytes)
        self.start = level
        self.highest = AllocatorReading(0, level.live_bytes, 0, level.reserved_bytes)
        self.least_reserved_bytes = level.reserved_bytes
        self.refusals = 0
        self.spans = [MemorySpan(level.live_bytes)]

    def add(self, level: AllocatorReading, after_reset: AllocatorReading) -> None:
        """Takes a reading. `after_reset` is the same reading once its peaks have been reset, if they were."""
        earlier = self.level
        self.level = after_reset
        if not self.spans:
            return
        counts_allocations = level.allocations_bytes is not None
        is_quiet = counts_allocations and level.allocations_bytes == earlier.allocations_bytes
        is_new_peak = level.peak_bytes > earlier.peak_bytes
        span = self.spans[-1]
        if is_new_peak or (counts_allocations and not is_quiet):
            span.has_allocated = True
        seen_bytes = level.peak_bytes if is_new_peak else max(earlier.live_bytes, level.live_bytes)
        span.add_peak(seen_bytes, is_seen=True)
        if not is_quiet:
            span.add_peak(level.peak_bytes, is_seen=False)
        self._add_extremes(earlier, level, seen_bytes)

    def _add_extremes(self, earlier: AllocatorReading, level: AllocatorReading, peak_bytes: int) -> None:
        """Updates the running test's lowest and highest reserved memory, and its highest peak."""
        least_bytes = 0
        most_bytes = level.reserved_peak_bytes
        if level.released_bytes is not None and earlier.released_bytes is not None:
            released_bytes = level.released_bytes - earlier.released_bytes
            least_bytes = max(0, earlier.reserved_bytes - released_bytes)
            most_bytes = min(most_bytes, level.reserved_bytes + released_bytes)
        self.least_reserved_bytes = min(self.least_reserved_bytes, least_bytes)
        span = self.spans[-1]
        span.reserved_peak_bytes = max(span.reserved_peak_bytes, most_bytes)
        self.refusals += max(0, level.refusals - earlier.refusals)
        self.highest = AllocatorReading(
            peak_bytes=max(self.highest.peak_bytes, peak_bytes),
            reserved_peak_bytes=max(self.highest.reserved_peak_bytes, most_bytes),
            framework_peak_bytes=max(self.highest.framework_peak_bytes, level.framework_peak_bytes),
        )

    def add_collection(self, freed_bytes: int) -> None:
        """Notes that a collection of garbage freed so much, just before the latest reading."""
        freed_bytes = min(freed_bytes, self.garbage_bytes)
        self.garbage_bytes -= freed_bytes
        if self.spans:
            self.spans[-1].add_collection(freed_bytes, self.level.live_bytes)

    def open_span(self) -> None:
        """Begins a shared fixture's set-up or teardown."""
        self.spans.append(MemorySpan(self.level.live_bytes))

    def close_span(self) -> SpanUsage:
        """Ends the innermost span at the latest reading."""
        span = self.spans.pop()
        usage = span.usage(self.level.live_bytes)
        if self.spans:
            self.spans[-1].nested_bytes += self.level.live_bytes - span.start_bytes
        self.garbage_bytes += usage.kept_bytes
        return usage

    def asked_bytes(self, fixture_names: Collection[str]) -> int:
        """The live memory with which a test that asks for these fixtures would begin on its own."""
        return self.imported_bytes + sum(usage.kept_bytes for usage in self.usages_of(fixture_names))

    def usages_of(self, fixture_names: Collection[str]) -> list[SpanUsage]:
        """What the set-ups of those of these shared fixtures took that have taken any memory."""
        return [fixture.usage for fixture in self.fixtures.values() if fixture.name in fixture_names]

    def alone_peak_bytes(self, test: SpanUsage, fixture_names: Collection[str]) -> int:
        """The peak of a test in a process of its own, which sets up the fixtures that it asks for."""
        live_bytes = self.imported_bytes
        peak_bytes = live_bytes
        for usage in (*self.usages_of(fixture_names), test):
            live_bytes += usage.kept_bytes
            own_bytes = 0 if usage.own_bytes is None else usage.own_bytes  # the result is then a lower bound
            peak_bytes = max(peak_bytes, live_bytes + own_bytes + usage.graph_bytes)
            live_bytes += usage.pool_bytes
        return peak_bytes
