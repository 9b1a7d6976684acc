"""Derives from a job's baseline how much memory to book for each test."""

from collections.abc import Mapping, Sequence

from ci_gpu.baseline.expectations import Expectation, expectations
from ci_gpu.baseline.figures import Figures
from ci_gpu.baseline.history import Shard, builds
from ci_gpu.packing.feed import CONTEXT_BYTES, ExpectedUsage
from ci_gpu.settings.thresholds import MOST_CONTEXT_BYTES

# A test that starts with an empty cache holds less than this multiple of its need, unless its framework
# preallocates memory.
_MAX_HELD_TO_NEED_RATIO = 2


def expected_tests(shards: Sequence[Shard]) -> dict[str, ExpectedUsage]:
    """Returns the memory to book for each test and its expected duration, keyed by `stable_key`."""
    return expected_usages(expectations(shards), shards)


def expected_usages(tests: Mapping[str, Expectation], shards: Sequence[Shard]) -> dict[str, ExpectedUsage]:
    """Returns the expected usage of each of these tests. `shards` are the runs that `tests` is based on."""
    trusts_needs = not _holds_far_more_than_it_needs(shards)
    usages = {}
    for key, test in tests.items():
        needs_bytes = _without_earlier_cache(test) if trusts_needs else test.packed_needs_bytes
        usages[key] = ExpectedUsage(needs_bytes, test.duration_s)
    return usages


def _without_earlier_cache(test: Expectation) -> Sequence[int] | None:
    """Returns the memory that a test held, capped at its need if that included earlier tests' cache.

    Packing empties the cache after each test. Booking the cache too would make every test as large as the
    largest test before it, and no two tests would run in parallel.
    """
    held_bytes = test.packed_needs_bytes
    if held_bytes is None or test.need_bytes is None:
        return held_bytes
    if test.held_basis != "used_cache":
        return held_bytes
    limit_bytes = max(test.need_bytes, MOST_CONTEXT_BYTES)
    return tuple(min(size_bytes, limit_bytes) for size_bytes in held_bytes)


def _holds_far_more_than_it_needs(shards: Sequence[Shard]) -> bool:
    """Whether the latest unpacked run shows that this suite's tests hold far more than their needs.

    That run's first GPU test inherited no cache. If even that test held far more than its need, then either
    the framework preallocates memory, as JAX does, or the suite fragments it. Booking only the need would
    then be too little.
    """
    for shard in reversed(shards):
        if first := _first_test_with_cache_kept(shard):
            need_bytes, held_bytes = first
            return held_bytes > _MAX_HELD_TO_NEED_RATIO * max(need_bytes, MOST_CONTEXT_BYTES)
    return False


def _first_test_with_cache_kept(shard: Shard) -> tuple[int, int] | None:
    """Returns the need and the held memory of an unpacked shard's first GPU test for which both are known."""
    by_turn = {}
    for test in shard.tests.values():
        if test.held_basis != "used_cache" or test.turn is None:
            continue
        if test.memory_need_bytes and test.held_bytes:
            by_turn[test.turn] = (test.memory_need_bytes, max(test.held_bytes))
    return by_turn[min(by_turn)] if by_turn else None


def suite_spreads_itself(shards: Sequence[Shard]) -> bool:
    """Whether the suite chose a GPU for each worker, in the latest run that had several workers."""
    for build in reversed(builds(shards)):
        for shard in build:
            ordinals_by_worker = _ordinals_by_worker(shard)
            if len(ordinals_by_worker) > 1:
                return _are_spread(list(ordinals_by_worker.values()))
    return False


def _are_spread(workers_ordinals: Sequence[set[int]]) -> bool:
    """Whether each worker used only one device, and the workers did not all use the same device."""
    if any(len(ordinals) > 1 for ordinals in workers_ordinals):
        return False
    return len(set().union(*workers_ordinals)) > 1


def _ordinals_by_worker(shard: Shard) -> dict[int, set[int]]:
    """Returns the ordinals of the devices that each worker's tests used."""
    by_worker: dict[int, set[int]] = {}
    for test in shard.tests.values():
        ordinal = _only_device_ordinal(test)
        if test.worker is not None and ordinal is not None:
            by_worker.setdefault(test.worker, set()).add(ordinal)
    return by_worker


def _only_device_ordinal(test: Figures) -> int | None:
    """Returns the ordinal of the one device that a test used. None if it used several, or none is known."""
    held_bytes = test.held_bytes
    if not test.uses_gpu or not held_bytes:
        return None
    if not any(held_bytes):
        return None
    if sum(size_bytes > CONTEXT_BYTES for size_bytes in held_bytes) > 1:
        return None
    return held_bytes.index(max(held_bytes))
