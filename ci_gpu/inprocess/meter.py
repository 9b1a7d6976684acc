"""Separates a test's own memory on one device from the memory of shared fixtures and of other tests.

A span is the duration of a test, or of a shared fixture's set-up or teardown. A fixture's span is nested in
the span of the test that triggers it. The allocator is read wherever a span begins or ends, and after a
garbage collection has freed memory. The peak between two readings belongs to the innermost span. A test's
own memory is then

    its highest peak - max(live memory before the test, live memory after the test)

where all three figures exclude what shared fixtures allocated or freed during the test.

Own memory does not depend on the order of tests, with two known exceptions. The first test that uses a cached
model gets the peak of loading it. And the first test that multiplies matrices keeps cuBLAS's workspace, so
its own memory can be about 32 MiB lower.
"""

from __future__ import annotations

from typing import Collection, Hashable, NamedTuple, Sequence

from .allocators import AllocatorReading

NOISE_BYTES = 1 << 20  # changes in live memory of up to 1 MiB are treated as noise


class SpanUsage(NamedTuple):
    """The memory of a test, or of a shared fixture's set-up."""

    # The most memory that the span had allocated at once and freed again. None if its peak is unknown.
    own_bytes: int | None
    kept_bytes: int  # memory that the span allocated and that was still live at its end
    has_allocated: bool = True
    graph_bytes: int = 0  # how much the private pools of the span's CUDA graphs add to its peak
    pool_bytes: int = 0  # the free part of those pools, for the graphs that outlive the span
    reserved_peak_bytes: int = 0  # the peak of live memory plus the allocator's cache
    fall_bytes: int = 0  # how far live memory fell during the span, apart from garbage

    @property
    def has_memory(self) -> bool:
        """Whether the span is known to have had any memory of its own, kept or freed again."""
        return bool(self.kept_bytes or self.own_bytes)


class MemorySpan:
    """Tracks live memory during one test or shared fixture, excluding the spans nested in it."""

    def __init__(self, start_bytes: int) -> None:
        self.start_bytes = start_bytes
        self.nested_bytes = 0  # the net change in live memory during the nested spans
        self.pool_bytes = 0  # what the span's live CUDA graphs reserve beyond their live tensors
        self.has_allocated = False
        self.reserved_peak_bytes = 0
        self.collected_bytes = 0  # what garbage collections freed, which earlier tests may have left
        self._lowest_bytes = start_bytes  # the lowest live memory, at the start or after a collection
        # The peak between each two garbage collections, keyed by `collected_bytes` at the time.
        self._peaks_by_collected = {0: start_bytes}
        # The span may have had a peak as high as this, hidden by an earlier peak that was not reset.
        self._peak_limit_bytes = 0
        self._peak_with_graphs_bytes = 0

    def add_peak(self, peak_bytes: int, *, is_exact: bool) -> None:
        """Records the peak since the last reading. If not `is_exact`, the value is only an upper bound."""
        peak_bytes -= self.nested_bytes
        if not is_exact:
            self._peak_limit_bytes = max(self._peak_limit_bytes, peak_bytes)
            return
        self._peaks_by_collected[self.collected_bytes] = max(
            peak_bytes, self._peaks_by_collected.get(self.collected_bytes, peak_bytes)
        )
        self._peak_with_graphs_bytes = max(self._peak_with_graphs_bytes, peak_bytes + self.pool_bytes)

    def add_collection(self, freed_bytes: int, live_bytes: int) -> None:
        """Records how much a garbage collection has just freed, and the live memory after it."""
        self.collected_bytes += freed_bytes
        self._lowest_bytes = min(self._lowest_bytes, live_bytes - self.nested_bytes)

    def usage(self, live_bytes: int) -> SpanUsage:
        """Returns the span's figures, given the live memory at its end."""
        end_bytes = live_bytes - self.nested_bytes
        peak_bytes = max(self._peaks_by_collected.values())
        if end_bytes > self.start_bytes - NOISE_BYTES:
            own_bytes = peak_bytes - max(self.start_bytes, end_bytes)
            kept_bytes = end_bytes - self._lowest_bytes
        else:
            # Live memory fell, so memory from before the span was freed. Measure each peak from the start
            # level minus what garbage collections had freed by the time of that peak.
            kept_bytes = max(0, end_bytes - (self.start_bytes - self.collected_bytes))
            rises_bytes = [
                peak - (self.start_bytes - collected) for collected, peak in self._peaks_by_collected.items()
            ]
            own_bytes = max(rises_bytes) - kept_bytes
        is_peak_known = self._peak_limit_bytes <= peak_bytes
        graph_bytes = max(0, self._peak_with_graphs_bytes - peak_bytes)
        return SpanUsage(
            max(0, own_bytes) if is_peak_known else None,
            max(0, kept_bytes),
            self.has_allocated,
            graph_bytes,
            self.pool_bytes,
            self.reserved_peak_bytes,
            max(0, self.start_bytes - self.collected_bytes - end_bytes),
        )


class SharedFixture(NamedTuple):
    """A fixture that outlasts a test, and whose set-up allocated memory."""

    name: str
    usage: SpanUsage


class Meter:
    """Tracks one allocator's memory through all the tests of a session."""

    def __init__(self, reading: AllocatorReading) -> None:
        """`reading` is the allocator's reading before the first test, or all zeros if it started later."""
        self.latest = reading  # the most recent reading
        self.imported_bytes = reading.live_bytes  # memory allocated while the tests were imported
        # An upper bound on the garbage that tests have left since the last full garbage collection.
        self.garbage_bytes = 0
        self.spans: list[MemorySpan] = []  # the running test's span, followed by its nested spans
        self.fixtures: dict[Hashable, SharedFixture] = {}  # in the order in which they were set up
        # The remaining fields describe the running test.
        self.start = reading  # the reading at the test's start
        self.peak_bytes = reading.peak_bytes  # the highest that live memory is known to have been
        self.reserved_peak_bytes = reading.reserved_peak_bytes
        self.framework_peak_bytes = reading.framework_peak_bytes
        self.least_reserved_bytes = reading.reserved_bytes
        self.oom_count = 0
        self._steady_usage: SpanUsage | None = None  # from the fast path of `add_last`

    def begin_test(self) -> None:
        """Starts a test's span at the latest reading."""
        reading = self.latest
        self.imported_bytes = min(self.imported_bytes, reading.live_bytes)
        self.start = reading
        self.peak_bytes = reading.live_bytes
        self.reserved_peak_bytes = reading.reserved_bytes
        self.framework_peak_bytes = 0
        self.least_reserved_bytes = reading.reserved_bytes
        self.oom_count = 0
        self._steady_usage = None
        self.spans = [MemorySpan(reading.live_bytes)]

    def add(self, reading: AllocatorReading, after_reset: AllocatorReading) -> None:
        """Records a reading. `after_reset` is the reading after its peaks were reset, or else the same."""
        previous = self.latest
        self.latest = after_reset
        if not self.spans:
            return
        counts_allocations = reading.allocations_bytes is not None
        allocated_nothing = counts_allocations and reading.allocations_bytes == previous.allocations_bytes
        is_new_peak = reading.peak_bytes > previous.peak_bytes
        span = self.spans[-1]
        if is_new_peak or (counts_allocations and not allocated_nothing):
            span.has_allocated = True
        known_peak_bytes = reading.peak_bytes if is_new_peak else max(previous.live_bytes, reading.live_bytes)
        span.add_peak(known_peak_bytes, is_exact=True)
        if not allocated_nothing:
            span.add_peak(reading.peak_bytes, is_exact=False)
        self._add_extremes(previous, reading, known_peak_bytes)

    def add_last(self, reading: AllocatorReading, after_reset: AllocatorReading) -> None:
        """Records the reading that ends the innermost span. `close_span` must follow.

        The fast path is for a steady test, which frees all that it allocates, or allocates nothing. It saves
        the bookkeeping of reserved memory, nested spans and garbage, none of which has changed.
        """
        if not self._is_steady(reading):
            self.add(reading, after_reset)
            return
        self.latest = after_reset
        self.framework_peak_bytes = reading.framework_peak_bytes
        has_allocated = reading.allocations_bytes != self.start.allocations_bytes
        own_bytes: int | None = 0
        if reading.peak_bytes > self.start.peak_bytes:
            has_allocated = True
            self.peak_bytes = reading.peak_bytes
            own_bytes = reading.peak_bytes - reading.live_bytes
        elif has_allocated and reading.peak_bytes > reading.live_bytes:
            own_bytes = None  # An earlier peak hides the test's.
        self._steady_usage = SpanUsage(
            own_bytes, 0, has_allocated, reserved_peak_bytes=reading.reserved_bytes
        )

    def _is_steady(self, reading: AllocatorReading) -> bool:
        """Whether this is the running test's first reading, and the test has changed only the peak."""
        start = self.start
        if self.latest is not start or len(self.spans) != 1:
            return False
        if reading.released_bytes is None or reading.allocations_bytes is None:
            return False
        if reading.released_bytes != start.released_bytes or reading.oom_count != start.oom_count:
            return False
        return reading.live_bytes == start.live_bytes and reading.reserved_bytes == start.reserved_bytes

    def _add_extremes(self, previous: AllocatorReading, reading: AllocatorReading, peak_bytes: int) -> None:
        """Updates the running test's lowest and highest reserved memory, and its highest peak."""
        least_bytes = 0
        most_bytes = reading.reserved_peak_bytes
        if reading.released_bytes is not None and previous.released_bytes is not None:
            # Reserved memory falls only when it is released to the driver, so the amount released limits
            # how low and how high it can have been between the two readings.
            released_bytes = reading.released_bytes - previous.released_bytes
            least_bytes = max(0, previous.reserved_bytes - released_bytes)
            most_bytes = min(most_bytes, reading.reserved_bytes + released_bytes)
        self.least_reserved_bytes = min(self.least_reserved_bytes, least_bytes)
        span = self.spans[-1]
        span.reserved_peak_bytes = max(span.reserved_peak_bytes, most_bytes)
        self.oom_count += max(0, reading.oom_count - previous.oom_count)
        self.peak_bytes = max(self.peak_bytes, peak_bytes)
        self.reserved_peak_bytes = max(self.reserved_peak_bytes, most_bytes)
        self.framework_peak_bytes = max(self.framework_peak_bytes, reading.framework_peak_bytes)

    def add_collection(self, freed_bytes: int) -> None:
        """Records that a garbage collection freed `freed_bytes` just before the latest reading."""
        freed_bytes = min(freed_bytes, self.garbage_bytes)
        self.garbage_bytes -= freed_bytes
        if self.spans:
            self.spans[-1].add_collection(freed_bytes, self.latest.live_bytes)

    def open_span(self) -> None:
        """Begins a shared fixture's set-up or teardown."""
        self.spans.append(MemorySpan(self.latest.live_bytes))

    def close_span(self) -> SpanUsage:
        """Ends the innermost span at the latest reading."""
        span = self.spans.pop()
        if self._steady_usage is not None:
            return self._steady_usage
        usage = span.usage(self.latest.live_bytes)
        if self.spans:
            self.spans[-1].nested_bytes += self.latest.live_bytes - span.start_bytes
        self.garbage_bytes += usage.kept_bytes
        return usage

    def isolated_baseline_bytes(self, fixture_names: Collection[str]) -> int:
        """The live memory with which a test that requests these fixtures would start in a fresh process."""
        return self.imported_bytes + sum(usage.kept_bytes for usage in self.fixture_usages(fixture_names))

    def fixture_usages(self, fixture_names: Collection[str]) -> list[SpanUsage]:
        """Returns the usage of each named shared fixture whose set-up allocated memory."""
        return [fixture.usage for fixture in self.fixtures.values() if fixture.name in fixture_names]

    def alone_peak_bytes(self, test: SpanUsage, fixtures: Sequence[SpanUsage]) -> int:
        """The peak that a test would reach in a fresh process, including the set-up of its fixtures."""
        live_bytes = self.imported_bytes
        peak_bytes = live_bytes
        for usage in (*fixtures, test):
            live_bytes += usage.kept_bytes
            # If the peak is unknown, leave it out. The result is then a lower bound.
            own_bytes = 0 if usage.own_bytes is None else usage.own_bytes
            peak_bytes = max(peak_bytes, live_bytes + own_bytes + usage.graph_bytes)
            live_bytes += usage.pool_bytes
        return peak_bytes
