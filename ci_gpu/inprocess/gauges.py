"""Keeps a `Meter` for each of the process's allocators, and feeds it readings.

A reading is taken wherever a span begins or ends, before the job resets a counter, around the capture of a
CUDA graph, and after a garbage collection has freed memory. `meter.py` explains spans.
"""

from __future__ import annotations

import gc
from contextlib import suppress
from typing import Callable, Mapping

from .allocators import Allocator, AllocatorReading, TorchAllocator
from .block_owners import BlockOwners
from .frameworks import Frameworks
from .meter import NOISE_BYTES, MemorySpan, Meter, SpanUsage
from .real import calls
from .saved_peaks import Stats
from .torch_hooks import TorchHooks

_OLDEST_GENERATION = 2  # collecting this generation is a full garbage collection
_NO_USAGE = SpanUsage(own_bytes=0, kept_bytes=0)


class Gauges:
    """All the meters of one process. No method raises: an allocator that cannot be read is dropped."""

    def __init__(self, *, resets_peaks: bool) -> None:
        self.meters: dict[Allocator, Meter] = {}
        self.owners: dict[Allocator, BlockOwners] = {}
        self.has_unreadable_allocator = False
        self._resets_peaks = resets_peaks
        self._torch_allocators: dict[int, TorchAllocator] = {}  # by ordinal
        self._pid = calls.getpid()
        self._open_span_count = 0
        self._is_reading = False
        self._is_capturing = False
        self._live_bytes_before_gc: dict[Allocator, int] = {}
        self.frameworks = Frameworks(TorchHooks(self))
        gc.callbacks.append(self._on_collection)

    def read(self, *, ends_span: bool = False) -> None:
        """Reads each allocator, including any that has just come into use, and updates its meter."""
        if not self._may_read():
            return
        self._is_reading = True
        try:
            for allocator in self.frameworks.new_allocators():
                self._add_meter(allocator)
            for allocator, meter in list(self.meters.items()):
                self._read_one(allocator, meter.add_last if ends_span else meter.add)
        finally:
            self._is_reading = False

    def begin_test(self) -> None:
        """Begins a test's span at the latest reading."""
        self._open_span_count = 1
        for meter in self.meters.values():
            meter.begin_test()

    def open_span(self) -> None:
        """Begins a nested span, for a shared fixture's set-up or teardown during the running test."""
        self.read()
        self._open_span_count += 1
        for meter in self.meters.values():
            meter.open_span()

    def close_span(self) -> dict[Allocator, SpanUsage]:
        """Ends the innermost span, and returns the span's memory usage for each allocator."""
        self.read(ends_span=True)
        self._open_span_count -= 1
        return {allocator: meter.close_span() for allocator, meter in self.meters.items() if meter.spans}

    def may_have_new_blocks(self, usages: Mapping[Allocator, SpanUsage]) -> bool:
        """Whether the span that has just ended is a reason to call `assign_new_blocks`."""
        for allocator, usage in usages.items():
            live_bytes = self.meters[allocator].latest.live_bytes
            if self.owners[allocator].may_have_new_blocks(usage.kept_bytes, live_bytes, usage.own_bytes):
                return True
            if usage.fall_bytes:
                return True
        return False

    def assign_new_blocks(
        self, test_name: str | None, usages: Mapping[Allocator, SpanUsage]
    ) -> dict[Allocator, list[int]]:
        """Records the named test as the owner of all new blocks, and returns their sizes.

        `test_name` is None if the blocks belong to imports or to a shared fixture.
        """
        sizes_bytes: dict[Allocator, list[int]] = {allocator: [] for allocator in self.meters}
        if not self._may_read():
            return sizes_bytes
        self._is_reading = True  # Listing blocks can trigger a garbage collection.
        try:
            for allocator, meter in self.meters.items():
                usage = usages.get(allocator, _NO_USAGE)
                sizes_bytes[allocator] = self.owners[allocator].add_span(
                    test_name, usage.kept_bytes, meter.latest.live_bytes, usage.own_bytes
                )
        finally:
            self._is_reading = False
        return sizes_bytes

    def close(self) -> None:
        """Removes the callbacks. PyTorch's counters stay wrapped, as the job may still read them."""
        self.frameworks.stop_watching_imports()
        with suppress(ValueError):
            gc.callbacks.remove(self._on_collection)

    def _may_read(self) -> bool:
        """Whether it is safe to read the allocators.

        It is unsafe during another reading, which can trigger a garbage collection and so call back into this
        class. It is also unsafe in a forked child, where the allocator's lock may never be released.
        """
        return not self._is_reading and calls.getpid() == self._pid

    def _add_meter(self, allocator: Allocator) -> None:
        meter = Meter(AllocatorReading())
        self.meters[allocator] = meter
        self.owners[allocator] = BlockOwners(allocator.live_blocks)
        if isinstance(allocator, TorchAllocator):
            self._torch_allocators[allocator.ordinal] = allocator
        # The allocator came into use during the open spans, so all of its memory belongs to them.
        if self._open_span_count:
            meter.begin_test()
            for _ in range(self._open_span_count - 1):
                meter.open_span()

    def _read_one(
        self, allocator: Allocator, add: Callable[[AllocatorReading, AllocatorReading], None]
    ) -> None:
        try:
            if self._resets_peaks:
                add(*allocator.read_and_reset())
            else:
                reading = allocator.read()
                add(reading, reading)
        except Exception:
            del self.meters[allocator]
            self.has_unreadable_allocator = True

    # The methods below are called by `TorchHooks` and by the garbage collector.

    def restore_peaks(self, ordinal: int, stats: Stats) -> None:
        """Puts the peaks that ci-gpu has reset back into the statistics that the job is about to receive."""
        if ordinal in self._torch_allocators:
            self._torch_allocators[ordinal].restore_peaks(stats)

    def before_reset(self) -> None:
        """Reads the counters before the job resets them, so that no peak is lost."""
        self.read()

    def after_reset(self, ordinal: int, *, of_peaks: bool) -> None:
        """Makes the counters that the job has just reset the meter's latest reading."""
        allocator = self._torch_allocators.get(ordinal)
        if allocator is None:
            return
        if of_peaks:
            allocator.forget_peaks()
        with suppress(Exception):
            self.meters[allocator].latest = allocator.read()

    def before_capture(self) -> None:
        """Records how much memory is cached before a CUDA graph allocates its private pool."""
        self.read()
        self._is_capturing = True

    def after_capture(self) -> Callable[[], None]:
        """Charges the free part of the new graph's pool to the running span.

        Returns a function that removes the charge again, to be called when the graph is freed.
        """
        self._is_capturing = False
        cached_bytes = {meter: _cached_bytes(meter.latest) for meter in self.meters.values()}
        # Graphs can share a pool, and the new graph may have used the pool's free part. Leave earlier pools
        # out during this reading, so that the same memory is not counted twice.
        earlier_pool_bytes = {span: span.pool_bytes for span in self._running_spans()}
        for span in earlier_pool_bytes:
            span.pool_bytes = 0
        self.read()
        new_pool_bytes: dict[MemorySpan, int] = {}
        for meter in self.meters.values():
            if meter.spans:
                span = meter.spans[-1]
                new_pool_bytes[span] = _cached_bytes(meter.latest) - cached_bytes.get(meter, 0)
                span.pool_bytes = earlier_pool_bytes.get(span, 0) + new_pool_bytes[span]
                span.add_peak(meter.latest.live_bytes, is_exact=True)

        def on_free() -> None:
            self.read()
            for span, size_bytes in new_pool_bytes.items():
                span.pool_bytes = max(0, span.pool_bytes - size_bytes)

        return on_free

    def _running_spans(self) -> list[MemorySpan]:
        return [meter.spans[-1] for meter in self.meters.values() if meter.spans]

    def _on_collection(self, phase: str, details: dict[str, int]) -> None:
        """Measures what a garbage collection frees, which may be reference cycles left by earlier tests."""
        if self._is_capturing or not self._may_read():
            return
        try:
            if phase == "start":
                self._live_bytes_before_gc = {
                    allocator: allocator.read().live_bytes
                    for allocator, meter in self.meters.items()
                    if meter.garbage_bytes > NOISE_BYTES or self.owners[allocator].may_have_garbage
                }
            elif self._live_bytes_before_gc:
                self._after_collection(details)
        except Exception:
            return

    def _after_collection(self, details: dict[str, int]) -> None:
        for allocator, before_bytes in self._live_bytes_before_gc.items():
            meter = self.meters[allocator]
            if details["collected"] and allocator.read().live_bytes < before_bytes:
                self.read()
                freed_bytes = before_bytes - meter.latest.live_bytes
                meter.add_collection(freed_bytes)
                self.owners[allocator].add_collection(freed_bytes)
            if details["generation"] == _OLDEST_GENERATION:
                meter.garbage_bytes = 0
                self.owners[allocator].may_have_garbage.clear()
        self._live_bytes_before_gc = {}


def _cached_bytes(reading: AllocatorReading) -> int:
    return reading.reserved_bytes - reading.live_bytes
