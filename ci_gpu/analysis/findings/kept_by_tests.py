"""Finds the memory that tests kept, and distinguishes a leak from a few cached models."""

from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from math import inf
from operator import attrgetter
from typing import NamedTuple

from ci_gpu.analysis.figures import exceeds, lower_bound
from ci_gpu.model.meters import known
from ci_gpu.model.units import GIB
from ci_gpu.report.compact_list import Sublist
from ci_gpu.report.types import Report, TestReport
from ci_gpu.settings.thresholds import MEMORY_NOISE_BYTES

# Less is not reported, since a process's first test creates a context of nearly this size.
LEFT_BEHIND_BYTES = GIB
# The same amount kept repeatedly is a leak if more than _MOST_CACHED_MODELS tests keep it. It is also a leak
# if at least _LEAST_LEAKS tests keep it, and they are the majority of the tests.
_MOST_CACHED_MODELS = 4
_LEAST_LEAKS = 3
_SAME_AMOUNT_SHARE = 0.02  # two amounts this close count as one

_size_bytes = attrgetter("size_bytes")


class KeptByTest(NamedTuple):
    """Memory that one test allocated, and that its process never freed."""

    test: TestReport
    size_bytes: int


class TestProcess(NamedTuple):
    """One process that ran tests."""

    tests: Sequence[TestReport]  # the tests that may have used a device, in order
    kept: Sequence[KeptByTest]  # in the same order


def processes_of(report: Report) -> list[TestProcess]:
    """Groups the tests and their kept memory by process, since each worker loads its own cached models."""
    indexes_by_worker: dict[int | None, array[int]] = defaultdict(lambda: array("l"))
    gpu_indexes_by_worker: dict[int | None, array[int]] = defaultdict(lambda: array("l"))
    for index, test in enumerate(report.tests):
        indexes_by_worker[test.worker].append(index)
        # A test whose need is unknown may have used a device too.
        if test.memory_need_bytes != 0 or test.memory_left_bytes:
            gpu_indexes_by_worker[test.worker].append(index)
    processes = []
    for worker, indexes in indexes_by_worker.items():
        tests = Sublist(report.tests, indexes)
        leaked_bytes = {leak.test: leak.size_bytes for leak in report.leaks if leak.worker == worker}
        kept = [*_by_counters(tests, leaked_bytes), *_by_readings(tests)]
        kept.sort(key=attrgetter("test.start_ns"))
        gpu_tests = Sublist(report.tests, gpu_indexes_by_worker[worker])
        if gpu_tests:
            processes.append(TestProcess(gpu_tests, kept))
    return processes


def may_have_kept(report: Report) -> bool:
    """Whether any test may have kept memory. This quick check lets callers skip `processes_of`."""
    if report.leaks:
        return True
    return any(exceeds(test.memory_left_bytes, MEMORY_NOISE_BYTES) for test in report.tests)


def repeated_growth(process: TestProcess) -> Sequence[KeptByTest]:
    """The memory that the process leaked test after test. Empty if cached models could explain it."""
    same_amounts = max(_leaks_of_one_amount(process), key=total_bytes, default=[])
    beyond_caches = sorted(process.kept, key=_size_bytes)[:-_MOST_CACHED_MODELS]
    if len(beyond_caches) < _MOST_CACHED_MODELS:
        return same_amounts
    # Many different amounts are also a leak, if their sum is large even without the largest few, which may be
    # cached models.
    if total_bytes(beyond_caches) < max(LEFT_BEHIND_BYTES, total_bytes(same_amounts)):
        return same_amounts
    return process.kept if _is_most_of_the_tests(process, process.kept) else same_amounts


def total_bytes(kept: Sequence[KeptByTest]) -> int:
    """The sum of what those tests kept."""
    return sum(map(_size_bytes, kept))


def _leaks_of_one_amount(process: TestProcess) -> Iterator[Sequence[KeptByTest]]:
    """Yields each group of tests that kept the same amount often enough to count as a leak."""
    groups: list[list[KeptByTest]] = []
    group_limit_bytes = -inf
    for kept in sorted(process.kept, key=_size_bytes):
        if kept.size_bytes > group_limit_bytes:
            groups.append([])
            group_limit_bytes = kept.size_bytes * (1 + _SAME_AMOUNT_SHARE)
        groups[-1].append(kept)
    for group in groups:
        if len(group) < _LEAST_LEAKS:
            continue
        if len(group) > _MOST_CACHED_MODELS or _is_most_of_the_tests(process, group):
            yield group


def _is_most_of_the_tests(process: TestProcess, group: Sequence[KeptByTest]) -> bool:
    """Whether the group is the majority of the tests from its first test on.

    That indicates a leak, because the tests after a cached model only reuse the model, and keep nothing.
    """
    since_ns = min(kept.test.start_ns for kept in group)
    later_count = len(process.tests) - bisect_left(process.tests, since_ns, key=attrgetter("start_ns"))
    return 2 * len(group) > later_count


def _by_counters(tests: Sequence[TestReport], leaked_bytes: Mapping[str, int]) -> list[KeptByTest]:
    """The amounts that the counters show were still live after the session and a garbage collection."""
    if not leaked_bytes:
        return []
    return [
        KeptByTest(test, leaked_bytes[test.id])
        for test in tests
        if test.id in leaked_bytes and test.memory_kept_bytes != 0
    ]


def _by_readings(tests: Sequence[TestReport]) -> Iterator[KeptByTest]:
    """Yields the memory that only the driver saw each test leave behind, such as a server's.

    What was freed during a later test does not count.
    """
    lowest_later_bytes: int | None = None
    for test in reversed(tests):
        left_bytes = test.memory_left_bytes
        if left_bytes is not None and lowest_later_bytes is not None:
            left_bytes = min(left_bytes, lowest_later_bytes - lower_bound(test.memory_start_bytes))
        if left_bytes is not None and left_bytes > MEMORY_NOISE_BYTES:
            yield KeptByTest(test, left_bytes)
        levels_bytes = known([lowest_later_bytes, test.memory_start_bytes, test.memory_end_bytes])
        lowest_later_bytes = min(levels_bytes, default=None)
