"""Recommends a number of xdist workers for running a job's tests with `--pack`."""

from collections.abc import Collection
from math import ceil
from typing import NamedTuple

from ci_gpu.packing.feed import CONTEXT_BYTES, ExpectedUsage, with_headroom
from ci_gpu.settings.thresholds import MAX_XDIST_WORKERS

_WORTHWHILE_SHARE = 0.1  # Use the fewest workers whose time is within this fraction of the best.


class PackedEstimate(NamedTuple):
    """A number of workers, and a lower bound on the time that they need to run the tests."""

    worker_count: int
    duration_s: float


def worthwhile_workers(
    tests: Collection[ExpectedUsage], device_count: int, total_bytes: int | None
) -> PackedEstimate:
    """Returns the smallest worker count that is nearly as fast as the best count.

    `total_bytes` is the memory of one device.
    """
    if not total_bytes:  # If the device's memory is unknown, packed tests run one at a time.
        return PackedEstimate(1, sum(test.duration_s for test in tests))
    estimates = [
        PackedEstimate(count, _min_duration_s(tests, count, max(device_count, 1), total_bytes))
        for count in range(1, MAX_XDIST_WORKERS + 1)
    ]
    good_enough_s = min(estimate.duration_s for estimate in estimates) * (1 + _WORTHWHILE_SHARE)
    return next(estimate for estimate in estimates if estimate.duration_s <= good_enough_s)


def _min_duration_s(
    tests: Collection[ExpectedUsage], worker_count: int, device_count: int, total_bytes: int
) -> float:
    """Returns a lower bound on the duration of a packed run.

    Tests that must run alone add their full time. The time of the remaining tests is bounded by the number of
    workers, by the devices' memory and by the longest test.
    """
    other_contexts = ceil(worker_count / device_count) - 1
    room_bytes = total_bytes - other_contexts * CONTEXT_BYTES
    alone_s = 0.0
    shared_s = 0.0
    longest_s = 0.0
    byte_seconds = 0.0
    over_half_s = 0.0  # Two tests that each need over half a device cannot overlap on it.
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
