"""Finds the memory that tests kept, and tells a leak from a few cached models."""

from collections.abc import Iterator, Mapping, Sequence
from math import inf
from operator import attrgetter
from typing import NamedTuple

from ci_gpu.analysis.figures import lower_bound
from ci_gpu.model.meters import known
from ci_gpu.model.units import GIB
from ci_gpu.report.types import Report, TestReport
from ci_gpu.settings.thresholds import MEMORY_NOISE_BYTES

LEFT_BEHIND_BYTES = GIB  # less is not worth a word: a process's first test makes a context of nearly that
# One amount is a leak if it is kept more often than a suite has cached models. It is one too if it is kept
# `_LEAST_LEAKS` times, and by most tests.
_MOST_CACHED_MODELS = 4
_LEAST_LEAKS = 3
_SAME_AMOUNT_SHARE = 0.02  # two amounts this close count as one

_size_bytes = attrgetter("size_bytes")


class KeptByTest(NamedTuple):
    """Memory that one test took, and that its process never gave back."""

    test: TestReport
    size_bytes: int


class TestProcess(NamedTuple):
    """One process that ran tests."""

    tests: Sequence[TestReport]  # those that may have used a device, in order
    kept: Sequence[KeptByTest]  # in the same order


def processes_of(report: Report) -> list[TestProcess]:
    """Sorts the tests by process, with what each kept. Every worker loads a cached model once."""
    tests_by_worker: dict[int | None, list[TestReport]] = {}
    for test in report.tests:
        tests_by_worker.setdefault(test.worker, []).append(test)
    leaked_bytes = {leak.test: leak.size_bytes for leak in report.leaks}
    processes = []
    for tests in tests_by_worker.values():
        kept = [*_by_counters(tests, leaked_bytes), *_by_readings(tests)]
        kept.sort(key=attrgetter("test.start_ns"))
        users = [test for test in tests if test.memory_need_bytes != 0 or test.memory_left_bytes]
        if users:
            processes.append(TestProcess(users, kept))
    return processes


def repeated_growth(process: TestProcess) -> Sequence[KeptByTest]:
    """What the process kept again and again. It is empty if cached models would look the same."""
    same_amounts = max(_leaks_of_one_amount(process), key=total_bytes, default=[])
    beyond_caches = sorted(process.kept, key=_size_bytes)[:-_MOST_CACHED_MODELS]
    if len(beyond_caches) < _MOST_CACHED_MODELS:
        return same_amounts
    # Many different amounts are a leak too, if they add up even without the largest, which may be models.
    if total_bytes(beyond_caches) < max(LEFT_BEHIND_BYTES, total_bytes(same_amounts)):
        return same_amounts
    return process.kept if _is_most_of_the_tests(process, process.kept) else same_amounts


def total_bytes(kept: Sequence[KeptByTest]) -> int:
    """The sum of what those tests kept."""
    return sum(map(_size_bytes, kept))


def _leaks_of_one_amount(process: TestProcess) -> Iterator[Sequence[KeptByTest]]:
    """Each group of tests that kept one amount so often that it is a leak."""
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
    """Whether most tests, from the group's first on, are in it. Those after a cached model only reuse it."""
    since_ns = min(kept.test.start_ns for kept in group)
    later_count = sum(test.start_ns >= since_ns for test in process.tests)
    return 2 * len(group) > later_count


def _by_counters(tests: Sequence[TestReport], leaked_bytes: Mapping[str, int]) -> list[KeptByTest]:
    """The amounts that the counters show to have outlasted the session, and a collection of garbage."""
    return [
        KeptByTest(test, leaked_bytes[test.id])
        for test in tests
        if test.id in leaked_bytes and test.memory_kept_bytes != 0
    ]


def _by_readings(tests: Sequence[TestReport]) -> Iterator[KeptByTest]:
    """The amounts that only the driver shows, as of servers, as far as they stayed through later tests."""
    later_levels_bytes: list[int] = []  # only the lowest
    for test in reversed(tests):
        if test.memory_left_bytes is not None:
            start_bytes = lower_bound(test.memory_start_bytes)
            left_bytes = min([test.memory_left_bytes, *(level - start_bytes for level in later_levels_bytes)])
            if left_bytes > MEMORY_NOISE_BYTES:
                yield KeptByTest(test, left_bytes)
        levels_bytes = known([*later_levels_bytes, test.memory_start_bytes, test.memory_end_bytes])
        later_levels_bytes = sorted(levels_bytes)[:1]
