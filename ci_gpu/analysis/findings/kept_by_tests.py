"""Finds the memory that tests kept, and tells a leak from a few cached models."""

from collections.abc import Iterator, Sequence
from math import inf
from typing import NamedTuple

from ci_gpu.model.meters import known
from ci_gpu.report.types import Report, TestReport
from ci_gpu.settings import thresholds


class Kept(NamedTuple):
    """Memory that one test took, and that its process never gave back."""

    test: TestReport
    size_bytes: int


class TestProcess(NamedTuple):
    """One process that ran tests."""

    tests: Sequence[TestReport]  # those that used a device, in order
    kept: Sequence[Kept]  # in the same order


def processes_of(report: Report) -> list[TestProcess]:
    """Each is judged by itself, since every worker loads a cached model once."""
    by_worker: dict[int | None, list[TestReport]] = {}
    for test in report.tests:
        if test.memory_need_bytes != 0 or test.memory_left_bytes:
            by_worker.setdefault(test.worker, []).append(test)
    leaked_bytes = {leak.test: leak.size_bytes for leak in report.leaks}
    processes = []
    for tests in by_worker.values():
        large = _large_by_counters(tests, leaked_bytes)
        kept = [*large, *_small_by_counters(tests, large), *_by_readings(tests)]
        processes.append(TestProcess(tests, sorted(kept, key=lambda each: each.test.start_ns)))
    return processes


def repeated_growth(process: TestProcess) -> Sequence[Kept]:
    """What it kept again and again. Empty if cached models, each loaded once, would look the same."""
    same = max(_same_amounts(process), key=total_bytes, default=[])
    beyond_caches = sorted(process.kept, key=lambda each: each.size_bytes)[: -thresholds.MOST_CACHED_MODELS]
    is_varied_leak = (
        len(beyond_caches) >= thresholds.MOST_CACHED_MODELS
        and total_bytes(beyond_caches) >= max(thresholds.LEFT_BEHIND_BYTES, total_bytes(same))
        and _is_most_of_the_tests(process, process.kept)
    )
    return process.kept if is_varied_leak else same


def total_bytes(kept: Sequence[Kept]) -> int:
    """The sum of their sizes."""
    return sum(each.size_bytes for each in kept)


def _same_amounts(process: TestProcess) -> Iterator[Sequence[Kept]]:
    """Each set of tests that kept one amount so often that it is a leak."""
    sets: list[list[Kept]] = []
    for each in sorted(process.kept, key=lambda each: each.size_bytes):
        if not sets or each.size_bytes > sets[-1][0].size_bytes * (1 + thresholds.SAME_AMOUNT_SHARE):
            sets.append([])
        sets[-1].append(each)
    for kept in sets:
        is_often = len(kept) > thresholds.MOST_CACHED_MODELS
        if is_often or (len(kept) >= thresholds.LEAST_LEAKS and _is_most_of_the_tests(process, kept)):
            yield kept


def _is_most_of_the_tests(process: TestProcess, kept: Sequence[Kept]) -> bool:
    """Of those from the first that kept memory on. A cached model is followed by tests that reuse it."""
    since_ns = min(each.test.start_ns for each in kept)
    return 2 * len(kept) > sum(test.start_ns >= since_ns for test in process.tests)


def _large_by_counters(tests: Sequence[TestReport], leaked_bytes: dict[str, int]) -> list[Kept]:
    """What outlasted the session and a collection of garbage."""
    return [
        Kept(test, leaked_bytes[test.id])
        for test in tests
        if test.id in leaked_bytes and test.memory_kept_bytes != 0
    ]


def _small_by_counters(tests: Sequence[TestReport], large: Sequence[Kept]) -> list[Kept]:
    """Amounts that are too small to follow one by one. They count if live memory rose with them."""
    small = [
        Kept(test, test.memory_kept_bytes)
        for test in tests
        if test.memory_kept_bytes and test.memory_kept_bytes <= thresholds.MEMORY_NOISE_BYTES
    ]
    if not small:
        return []
    first = small[0].test
    last = small[-1].test
    before_bytes = _inherited_bytes(first)
    later_bytes = known(_inherited_bytes(test) for test in tests if test.start_ns >= last.start_ns)
    if before_bytes is None or not later_bytes:
        return []
    large_between = [each for each in large if first.start_ns < each.test.start_ns < last.start_ns]
    rise_bytes = min(later_bytes) - before_bytes - total_bytes(large_between)
    return small if 2 * rise_bytes >= total_bytes(small) else []


def _by_readings(tests: Sequence[TestReport]) -> Iterator[Kept]:
    """What the driver shows of servers, or of a process without counters, unless a later test freed it."""
    lowest_later_bytes = inf
    for test in reversed(tests):
        left_bytes = test.memory_left_bytes or 0
        halfway_bytes = (test.memory_start_bytes or 0) + left_bytes // 2
        if left_bytes > thresholds.MEMORY_NOISE_BYTES and lowest_later_bytes >= halfway_bytes:
            yield Kept(test, left_bytes)
        if test.memory_end_bytes is not None:
            lowest_later_bytes = min(lowest_later_bytes, test.memory_end_bytes)


def _inherited_bytes(test: TestReport) -> int | None:
    """What earlier tests had left live, less the context: the framework's peak has it, and the need not."""
    if test.framework_peak_bytes is None or test.memory_need_bytes is None:
        return None
    return test.framework_peak_bytes - test.memory_need_bytes
