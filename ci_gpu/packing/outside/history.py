"""What packing takes from a job's baseline."""

from collections.abc import Mapping, Sequence

from ci_gpu.baseline.expectations import Expectation, expectations
from ci_gpu.baseline.figures import Figures
from ci_gpu.baseline.history import Shard, builds
from ci_gpu.packing.feed import CONTEXT_BYTES, ExpectedUsage
from ci_gpu.settings.thresholds import MOST_CONTEXT_BYTES

_MOST_HELD_PER_NEED = 2  # a test that starts with an empty cache holds less, unless its framework reserves


def expected_tests(shards: Sequence[Shard]) -> dict[str, ExpectedUsage]:
    """Says what to book for each test and how long it takes, by its `stable_key`."""
    return expected_usages(expectations(shards), shards)


def expected_usages(tests: Mapping[str, Expectation], shards: Sequence[Shard]) -> dict[str, ExpectedUsage]:
    """Says what to book for each of these tests, whose expectations come from these shards."""
    trusts_needs = not _holds_far_more_than_it_needs(shards)
    usages = {}
    for key, test in tests.items():
        needs_bytes = _without_earlier_cache(test) if trusts_needs else test.packed_needs_bytes
        usages[key] = ExpectedUsage(needs_bytes, test.duration_s)
    return usages


def _without_earlier_cache(test: Expectation) -> Sequence[int] | None:
    """What a test held, or only its need where what it held had the cache of earlier tests in it.

    Packing empties the cache after each test. Booking it too would make every test as large as the largest
    one before it, and no two would run side by side.
    """
    held_bytes = test.packed_needs_bytes
    if held_bytes is None or test.need_bytes is None:
        return held_bytes
    if test.held_basis != "used_cache":
        return held_bytes
    most_bytes = max(test.need_bytes, MOST_CONTEXT_BYTES)
    return tuple(min(size_bytes, most_bytes) for size_bytes in held_bytes)


def _holds_far_more_than_it_needs(shards: Sequence[Shard]) -> bool:
    """Whether the latest run without packing shows that a need is too little to book for this suite.

    Its first test on a GPU had no earlier test's cache. If even that held far more than its need, the
    framework reserves memory, as JAX does, or the suite fragments it.
    """
    for shard in reversed(shards):
        if first := _first_test_with_cache_kept(shard):
            need_bytes, held_bytes = first
            return held_bytes > _MOST_HELD_PER_NEED * max(need_bytes, MOST_CONTEXT_BYTES)
    return False


def _first_test_with_cache_kept(shard: Shard) -> tuple[int, int] | None:
    """The need and the held bytes of an unpacked shard's first test on a GPU, if any test has both."""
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
