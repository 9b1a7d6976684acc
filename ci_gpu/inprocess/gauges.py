"""Keeps a meter on each of the process's allocators, and reads them whenever something must not be missed."""

from __future__ import annotations

import gc
from contextlib import suppress
from typing import Any, Callable, Mapping

from .allocators import Allocator, AllocatorReading, TorchAllocator
from .block_owners import BlockOwners
from .frameworks import Frameworks
from .meter import NOISE_BYTES, MemorySpan, Meter, SpanUsage
from .real import calls
from .torch_hooks import TorchHooks

_FULL_COLLECTION = 2  # the generation that has all objects


class Gauges:
    """The meters of one process. No method raises: an allocator that cannot be read is left out."""

    def __init__(self, *, resets_peaks: bool) -> None:
        self.meters: dict[Allocator, Meter] = {}
        self.owners: dict[Allocator, BlockOwners] = {}
        self.has_lost_one = False
        self._resets_peaks = resets_peaks
        self._torch: dict[int, TorchAllocator] = {}  # by ordinal
        self._pid = calls.getpid()
        self._depth = 0  # of the open spans
        self._is_reading = False
        self._is_capturing = False
        self._before_collection: dict[Allocator, int] = {}  # live bytes
        self.frameworks = Frameworks(TorchHooks(self))
        gc.callbacks.append(self._on_collection)

    def read(self) -> None:
        """Gives each meter a reading, with the peak since the last."""
        if not self._may_read():
            return
        self._is_reading = True
        try:
            for allocator in self.frameworks.new_allocators():
                self._add_meter(allocator)
            for allocator, meter in list(self.meters.items()):
                self._read_one(allocator, meter)
        finally:
            self._is_reading = False

    def begin_test(self) -> None:
        """Begins a test's span at the latest reading."""
        self._depth = 1
        for meter in self.meters.values():
            meter.begin_test()

    def open_span(self) -> None:
        """Begins a span inside the running test."""
        self.read()
        self._depth += 1
        for meter in self.meters.values():
            meter.open_span()

    def close_span(self) -> dict[Allocator, SpanUsage]:
        """Ends the innermost span, and gives its usage of each allocator."""
        self.read()
        self._depth -= 1
        return {allocator: meter.close_span() for allocator, meter in self.meters.items() if meter.spans}

    def assign_new_blocks(self, test_name: str | None, usages: Mapping[Allocator, SpanUsage]) -> None:
        """Gives the blocks that have come to a test, or with None to the imports or a shared fixture."""
        if not self._may_read():
            return
        self._is_reading = True  # listing can set off a collection
        try:
            for allocator, meter in self.meters.items():
                kept_bytes = usages[allocator].kept_bytes if allocator in usages else 0
                self.owners[allocator].add_span(test_name, kept_bytes, meter.level.live_bytes)
        finally:
            self._is_reading = False

    def close(self) -> None:
        """Removes the callbacks. PyTorch's counters stay wrapped, as the job may still read them."""
        self.frameworks.stop_watching_imports()
        with suppress(ValueError):
            gc.callbacks.remove(self._on_collection)

    def _may_read(self) -> bool:
        """False while a reading is under way, and in a fork.

        Reading can set off a collection, and in a fork the allocator's lock may be held for ever.
        """
        return not self._is_reading and calls.getpid() == self._pid

    def _add_meter(self, allocator: Allocator) -> None:
        meter = Meter(AllocatorReading())
        self.meters[allocator] = meter
        self.owners[allocator] = BlockOwners(allocator.live_blocks)
        if isinstance(allocator, TorchAllocator):
            self._torch[allocator.ordinal] = allocator
        if self._depth:  # it started inside the open spans, so all that it has is theirs
            meter.begin_test()
            for _ in range(self._depth - 1):
                meter.open_span()

    def _read_one(self, allocator: Allocator, meter: Meter) -> None:
        try:
            if self._resets_peaks:
                meter.add(*allocator.read_and_reset())
            else:
                level = allocator.read()
                meter.add(level, level)
        except Exception:
            del self.meters[allocator]
            self.has_lost_one = True

    # What follows is called by `TorchHooks`, and by the garbage collector.

    def restore_peaks(self, ordinal: int, stats: Any) -> None:
        """Gives the job the peaks that ci-gpu has reset."""
        if ordinal in self._torch:
            self._torch[ordinal].restore_peaks(stats)

    def before_reset(self) -> None:
        """Takes the peaks that the job is about to reset."""
        self.read()

    def after_reset(self, ordinal: int, *, of_peaks: bool) -> None:
        """Goes on from the counters as the job has left them."""
        allocator = self._torch.get(ordinal)
        if allocator is None:
            return
        if of_peaks:
            allocator.forget_peaks()
        with suppress(Exception):
            self.meters[allocator].level = allocator.read()

    def before_capture(self) -> None:
        """Notes how much is cached before a CUDA graph gets its pool."""
        self.read()
        self._is_capturing = True

    def after_capture(self) -> Callable[[], None]:
        """Charges the free part of the new graph's pool to the running span, while the graph lives."""
        self._is_capturing = False
        cached_bytes = {meter: _cached_bytes(meter.level) for meter in self.meters.values()}
        # A shared pool lends its free part to this graph, so it must not count twice.
        earlier_pools = {span: span.pool_bytes for span in self._running_spans()}
        for span in earlier_pools:
            span.pool_bytes = 0
        self.read()
        pools: dict[MemorySpan, int] = {}
        for meter in self.meters.values():
            if meter.spans:
                span = meter.spans[-1]
                pools[span] = _cached_bytes(meter.level) - cached_bytes.get(meter, 0)
                span.pool_bytes = earlier_pools.get(span, 0) + pools[span]
                span.add_peak(meter.level.live_bytes, is_seen=True)

        def on_free() -> None:
            self.read()
            for span, size_bytes in pools.items():
                span.pool_bytes = max(0, span.pool_bytes - size_bytes)

        return on_free

    def _running_spans(self) -> list[MemorySpan]:
        return [meter.spans[-1] for meter in self.meters.values() if meter.spans]

    def _on_collection(self, phase: str, details: dict[str, int]) -> None:
        """Notes what a collection of garbage frees, since that may be what earlier tests left in cycles."""
        if self._is_capturing or not self._may_read():
            return
        try:
            if phase == "start":
                self._before_collection = {
                    allocator: allocator.read().live_bytes
                    for allocator, meter in self.meters.items()
                    if meter.garbage_bytes > NOISE_BYTES or self.owners[allocator].may_have_garbage
                }
            elif self._before_collection:
                self._after_collection(details)
        except Exception:
            return

    def _after_collection(self, details: dict[str, int]) -> None:
        for allocator, before_bytes in self._before_collection.items():
            meter = self.meters[allocator]
            if details["collected"] and allocator.read().live_bytes < before_bytes:
                self.read()
                freed_bytes = before_bytes - meter.level.live_bytes
                meter.add_collection(freed_bytes)
                self.owners[allocator].add_collection(freed_bytes)
            if details["generation"] == _FULL_COLLECTION:
                meter.garbage_bytes = 0
                self.owners[allocator].may_have_garbage.clear()
        self._before_collection = {}


def _cached_bytes(level: AllocatorReading) -> int:
    return level.reserved_bytes - level.live_bytes
