"""Estimates how many xdist workers are worth having when a job's tests are packed."""

from collections.abc import Collection
from math import ceil
from typing import NamedTuple

from ci_gpu.packing.feed import CONTEXT_BYTES, ExpectedUsage, with_headroom
from ci_gpu.settings.thresholds import MAX_XDIST_WORKERS

_WORTHWHILE_SHARE = 0.1  # more workers are not worth having unless they save this much


class PackedEstimate(NamedTuple):
    """A number of workers, and the least time in which they could run the tests."""

    worker_count: int
    duration_s: float


def worthwhile_workers(
    tests: Collection[ExpectedUsage], device_count: int, total_bytes: int | None
) -> PackedEstimate:
    """The fewest workers that are about as fast as any number. `total_bytes` is the memory of one device."""
    if not total_bytes:  # where a device's memory is unknown, packed tests take turns
        return PackedEstimate(1, sum(test.duration_s for test in tests))
    estimates = [
        PackedEstimate(count, _least_duration_s(tests, count, max(device_count, 1), total_bytes))
        for count in range(1, MAX_XDIST_WORKERS + 1)
    ]
    good_enough_s = min(estimate.duration_s for estimate in estimates) * (1 + _WORTHWHILE_SHARE)
    return next(estimate for estimate in estimates if estimate.duration_s <= good_enough_s)


def _least_duration_s(
    tests: Collection[ExpectedUsage], worker_count: int, device_count: int, total_bytes: int
) -> float:
    """A lower bound on the packed time: that of the tests that run alone, and then that of the others."""
    other_contexts = ceil(worker_count / device_count) - 1
    room_bytes = total_bytes - other_contexts * CONTEXT_BYTES
    alone_s = 0.0
    shared_s = 0.0
    longest_s = 0.0
    byte_seconds = 0.0
    over_half_s = 0.0  # no two needs of over half a device can share one
    for test in tests:
        needs_bytes = test.needs_bytes
        if needs_bytes is None or with_headroom(max(needs_bytes)) > room_bytes:
            alone_s += test.duration_s
            continue
        shared_s += test.duration_s
        longest_s = max(longest_s, test.duration_s)
        byte_seconds += with_headroom(sum(needs_bytes)) * test.duration_s
        over_half_count = sum(with_headroom(need_bytes) * 2 > total_bytes for need_bytes in needs_bytes)
        over_half_s += over_half_count * test.duration_s
    by_workers_s = shared_s / worker_count
    by_memory_s = max(byte_seconds / total_bytes, over_half_s) / device_count
    return alone_s + max(by_workers_s, by_memory_s, longest_s)
