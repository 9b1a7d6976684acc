"""Reads the counters of PyTorch's and JAX's allocators through one interface."""

from __future__ import annotations

from typing import Callable, NamedTuple

from .saved_peaks import SavedPeaks, Stats


class AllocatorReading(NamedTuple):
    """One reading of an allocator's counters. A peak is the highest value since the last reset."""

    live_bytes: int = 0  # the size of all live tensors, without the allocator's rounding
    peak_bytes: int = 0
    reserved_bytes: int = 0  # live memory plus the allocator's cache
    reserved_peak_bytes: int = 0
    allocations_bytes: int | None = 0  # the total ever allocated; None if it is not counted
    released_bytes: int | None = 0  # the total ever returned to the driver; None if it is not counted
    oom_count: int = 0  # the number of out-of-memory errors so far
    framework_peak_bytes: int = 0  # the peak as the framework reports it, with the allocator's rounding


class Allocator:
    """One framework's allocator on one device."""

    framework = ""

    def __init__(self, ordinal: int, read_stats: Callable[[], Stats]) -> None:
        self.ordinal = ordinal  # the device's index within this process, as in `cuda:0`
        self.uuid = ""
        self.pci_address = ""
        self.read_segments: Callable[[], list[Stats]] | None = None  # PyTorch's `memory_snapshot`
        self._read_stats = read_stats

    def read(self) -> AllocatorReading:
        """Reads the counters as they are now."""
        raise NotImplementedError

    def read_and_reset(self) -> tuple[AllocatorReading, AllocatorReading]:
        """Resets the peaks, if the framework can. Returns the readings before and after the reset."""
        reading = self.read()
        return reading, reading

    def live_blocks(self) -> list[tuple[int, int]]:
        """Lists the address and size of each live block. Raises if the framework cannot list them."""
        if self.read_segments is None:
            raise NotImplementedError
        return [
            (block["address"], block["requested_size"])
            for segment in self.read_segments()
            if segment["device"] == self.ordinal
            for block in segment["blocks"]
            if block["state"] == "active_allocated"
        ]


class JaxAllocator(Allocator):
    """JAX's allocator, whose peak cannot be reset and whose pool never shrinks."""

    framework = "jax"

    def read(self) -> AllocatorReading:
        """Reads the device's `memory_stats`."""
        stats = self._read_stats()
        peak_bytes = stats["peak_bytes_in_use"]
        pool_bytes = stats.get("pool_bytes") or peak_bytes
        # JAX counts allocations instead of summing their bytes. The count can stand in for the sum, because
        # callers only check whether the value has changed.
        allocations = stats.get("num_allocs") or None
        return AllocatorReading(stats["bytes_in_use"], peak_bytes, pool_bytes, pool_bytes, allocations)


class TorchAllocator(Allocator):
    """PyTorch's caching allocator.

    It saves each peak before ci-gpu resets it, so that the job can still be shown the true peaks.
    """

    framework = "torch"

    def __init__(
        self,
        ordinal: int,
        read_stats: Callable[[], Stats],
        reset_peaks: Callable[[], None],
        empty_cache: Callable[[], None] | None,
    ) -> None:
        super().__init__(ordinal, read_stats)
        self.empty_cache = empty_cache
        self._reset_peaks = reset_peaks
        self._saved_peaks = SavedPeaks()

    def read(self) -> AllocatorReading:
        """Reads PyTorch's nested statistics of the device."""
        return _torch_reading(self._read_stats())

    def read_and_reset(self) -> tuple[AllocatorReading, AllocatorReading]:
        """Reads the counters and resets their peaks, after saving the peaks for `restore_peaks`."""
        stats = self._read_stats()
        reading = _torch_reading(stats)
        if reading.peak_bytes == reading.live_bytes and reading.reserved_peak_bytes == reading.reserved_bytes:
            return reading, reading  # A reset would change nothing.
        self._saved_peaks.save(stats)
        self._reset_peaks()
        live_bytes, _, reserved_bytes, _, allocations_bytes, released_bytes, oom_count, _ = reading
        block_bytes = stats["allocated_bytes"]["all"]["current"]
        return reading, AllocatorReading(
            live_bytes,
            live_bytes,
            reserved_bytes,
            reserved_bytes,
            allocations_bytes,
            released_bytes,
            oom_count,
            block_bytes,
        )

    def restore_peaks(self, stats: Stats) -> None:
        """Changes PyTorch's stats into what they would be if ci-gpu had never reset them."""
        self._saved_peaks.restore(stats)

    def forget_peaks(self) -> None:
        """Discards the saved peaks. Call it when the job has reset the peaks itself."""
        self._saved_peaks = SavedPeaks()


def _torch_reading(stats: Stats) -> AllocatorReading:
    blocks = stats["allocated_bytes"]["all"]
    reserved = stats["reserved_bytes"]["all"]
    requested = stats.get("requested_bytes", {}).get("all", {})
    # Requested bytes are preferred, since a block's size depends on what earlier tests left in the cache.
    # cudaMallocAsync and old releases count only blocks.
    live = requested if requested.get("peak") else blocks
    has_totals = bool(blocks["allocated"]) or not blocks["peak"]  # cudaMallocAsync keeps no running totals
    return AllocatorReading(
        live_bytes=live["current"],
        peak_bytes=max(live["peak"], live["current"]),
        reserved_bytes=reserved["current"],
        reserved_peak_bytes=max(reserved["peak"], reserved["current"]),
        allocations_bytes=blocks["allocated"] if has_totals else None,
        released_bytes=reserved["freed"] if has_totals else None,
        oom_count=stats.get("num_ooms", 0),
        framework_peak_bytes=blocks["peak"],
    )
