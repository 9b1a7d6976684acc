"""Reads the counters of PyTorch's and JAX's allocators, in one form for both."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple


class AllocatorReading(NamedTuple):
    """One reading of an allocator's counters. A peak is the highest since it was last reset."""

    live_bytes: int = 0  # what the tensors asked for, without the allocator's rounding
    peak_bytes: int = 0
    reserved_bytes: int = 0  # live memory and the cache
    reserved_peak_bytes: int = 0
    allocations_bytes: int | None = 0  # the sum of all allocations so far; None if it is not counted
    released_bytes: int | None = 0  # the sum of all that went back to the driver, likewise
    refusals: int = 0  # how often it has run out of memory
    framework_peak_bytes: int = 0  # as the framework's own function gives it


class Allocator:
    """One framework's allocator on one device."""

    framework = ""

    def __init__(self, ordinal: int, read_stats: Callable[[], Any]) -> None:
        self.ordinal = ordinal  # the process's own number for the device
        self.uuid = ""
        self.pci_address = ""
        self.read_segments: Callable[[], Any] | None = None  # PyTorch's `memory_snapshot`
        self._read_stats = read_stats

    def read(self) -> AllocatorReading:
        """Reads the counters as they are now."""
        raise NotImplementedError

    def read_and_reset(self) -> tuple[AllocatorReading, AllocatorReading]:
        """The counters before and after their peaks are reset, where the framework can reset them."""
        level = self.read()
        return level, level

    def live_blocks(self) -> list[tuple[int, int]]:
        """Lists the address and the size of each live block. Raises where the framework cannot."""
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
        # It counts allocations and not their bytes, which shows just as well whether there was one.
        allocations = stats.get("num_allocs") or None
        return AllocatorReading(stats["bytes_in_use"], peak_bytes, pool_bytes, pool_bytes, allocations)


class TorchAllocator(Allocator):
    """PyTorch's caching allocator. It remembers the peaks that ci-gpu resets, to show them to the job."""

    framework = "torch"

    def __init__(
        self,
        ordinal: int,
        read_stats: Callable[[], Any],
        reset_peaks: Callable[[], None],
        empty_cache: Callable[[], None],
    ) -> None:
        super().__init__(ordinal, read_stats)
        self.empty_cache = empty_cache
        self._reset_peaks = reset_peaks
        self._hidden_peaks: dict[Any, Any] = {}  # shaped like the stats, with a peak for each statistic

    def read(self) -> AllocatorReading:
        """Reads PyTorch's nested statistics of the device."""
        return _torch_level(self._read_stats())

    def read_and_reset(self) -> tuple[AllocatorReading, AllocatorReading]:
        """Reads the counters and resets their peaks, which it keeps for `restore_peaks`."""
        stats = self._read_stats()
        level = _torch_level(stats)
        if level.peak_bytes == level.live_bytes and level.reserved_peak_bytes == level.reserved_bytes:
            return level, level
        _keep_peaks(stats, self._hidden_peaks)
        self._reset_peaks()
        after_reset = level._replace(
            peak_bytes=level.live_bytes,
            reserved_peak_bytes=level.reserved_bytes,
            framework_peak_bytes=stats["allocated_bytes"]["all"]["current"],
        )
        return level, after_reset

    def restore_peaks(self, stats: dict[Any, Any]) -> None:
        """Changes PyTorch's stats into what they would be if ci-gpu had never reset them."""
        _restore_peaks(stats, self._hidden_peaks)

    def forget_peaks(self) -> None:
        """Drops the remembered peaks, since the job has reset them itself."""
        self._hidden_peaks = {}


def _torch_level(stats: dict[str, Any]) -> AllocatorReading:
    blocks = stats["allocated_bytes"]["all"]
    reserved = stats["reserved_bytes"]["all"]
    requested = stats.get("requested_bytes", {}).get("all", {})
    # Requested bytes are preferred, since a block's size depends on what earlier tests left in the cache.
    # cudaMallocAsync and old releases count only blocks.
    live = requested if requested.get("peak") else blocks
    has_sums = bool(blocks["allocated"]) or not blocks["peak"]  # cudaMallocAsync keeps none
    return AllocatorReading(
        live_bytes=live["current"],
        peak_bytes=max(live["peak"], live["current"]),
        reserved_bytes=reserved["current"],
        reserved_peak_bytes=max(reserved["peak"], reserved["current"]),
        allocations_bytes=blocks["allocated"] if has_sums else None,
        released_bytes=reserved["freed"] if has_sums else None,
        refusals=stats.get("num_ooms", 0),
        framework_peak_bytes=blocks["peak"],
    )


def _keep_peaks(stats: dict[Any, Any], peaks: dict[Any, Any]) -> None:
    """Raises each entry of `peaks` to the peak of the same statistic in `stats`."""
    for key, value in stats.items():
        if type(value) is not dict:
            continue
        if "peak" not in value:
            _keep_peaks(value, peaks.setdefault(key, {}))
        elif value["peak"] > peaks.get(key, 0):
            peaks[key] = value["peak"]


def _restore_peaks(stats: dict[Any, Any], peaks: dict[Any, Any]) -> None:
    """Raises each peak in `stats` to the one that `_keep_peaks` has kept."""
    for key in stats.keys() & peaks.keys():
        if "peak" in stats[key]:
            stats[key]["peak"] = max(stats[key]["peak"], peaks[key])
        else:
            _restore_peaks(stats[key], peaks[key])
