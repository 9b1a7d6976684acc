"""What packing takes from a job's baseline."""

from collections.abc import Sequence

from ci_gpu.baseline.expectations import expectations
from ci_gpu.baseline.figures import Figures
from ci_gpu.baseline.history import Shard, builds
from ci_gpu.packing.feed import CONTEXT_BYTES, ExpectedUsage


def expected_tests(shards: Sequence[Shard]) -> dict[str, ExpectedUsage]:
    """Says what to book for each test and how long it takes, by its `stable_key`."""
    return {
        key: ExpectedUsage(test.packed_needs_bytes, test.duration_s)
        for key, test in expectations(shards).items()
    }


def suite_spreads_itself(shards: Sequence[Shard]) -> bool:
    """Whether the suite chose a GPU for each worker, in the latest run that had several workers."""
    for build in reversed(builds(shards)):
        for shard in build:
            ordinals_by_worker = _ordinals_by_worker(shard)
            if len(ordinals_by_worker) > 1:
                return _are_spread(list(ordinals_by_worker.values()))
    return False


def _are_spread(workers_ordinals: Sequence[set[int]]) -> bool:
    """Whether each worker kept to one device, and not all of them to the same."""
    if any(len(ordinals) > 1 for ordinals in workers_ordinals):
        return False
    return len(set().union(*workers_ordinals)) > 1


def _ordinals_by_worker(shard: Shard) -> dict[int, set[int]]:
    """Each worker's own numbers for the devices that its tests used."""
    by_worker: dict[int, set[int]] = {}
    for test in shard.tests.values():
        ordinal = _only_device_ordinal(test)
        if test.worker is not None and ordinal is not None:
            by_worker.setdefault(test.worker, set()).add(ordinal)
    return by_worker


def _only_device_ordinal(test: Figures) -> int | None:
    """The process's number for the device that a test used. None if it used several, or none is known."""
    held_bytes = test.held_bytes
    if not test.uses_gpu or not held_bytes:
        return None
    if not any(held_bytes):
        return None
    if sum(size_bytes > CONTEXT_BYTES for size_bytes in held_bytes) > 1:
        return None
    return held_bytes.index(max(held_bytes))
