"""What packing takes from a job's baseline."""

from collections.abc import Sequence

from ci_gpu.baseline.expectations import expectations
from ci_gpu.baseline.history import Shard, builds
from ci_gpu.packing.feed import CONTEXT_BYTES, Expected


def expected_tests(shards: Sequence[Shard]) -> dict[str, Expected]:
    """What to book for each test and how long it takes, by its `stable_key`."""
    return {
        key: Expected(test.packed_needs_bytes, test.duration_s) for key, test in expectations(shards).items()
    }


def suite_spreads_itself(shards: Sequence[Shard]) -> bool:
    """Whether the suite chose a GPU for each worker, in the latest run that had several workers."""
    for build in reversed(builds(shards)):
        for shard in build:
            by_worker = _device_numbers_by_worker(shard)
            if len(by_worker) > 1:
                keep_to_one = all(len(numbers) == 1 for numbers in by_worker.values())
                return keep_to_one and len(set().union(*by_worker.values())) > 1
    return False


def _device_numbers_by_worker(shard: Shard) -> dict[int, set[int]]:
    """Each worker's own numbers for the devices that its tests used. A test of several does not count."""
    by_worker: dict[int, set[int]] = {}
    for test in shard.tests.values():
        held_bytes = test.held_bytes or ()
        uses_several = sum(size_bytes > CONTEXT_BYTES for size_bytes in held_bytes) > 1
        if test.worker is not None and test.uses_gpu and any(held_bytes) and not uses_several:
            by_worker.setdefault(test.worker, set()).add(held_bytes.index(max(held_bytes)))
    return by_worker
