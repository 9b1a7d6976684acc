"""Finds the tests that ran at many moments."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable

from ci_gpu.report.types import TestReport


def running_by_time(tests: Iterable[TestReport], times_ns: Iterable[int]) -> dict[int, list[TestReport]]:
    """Maps each time to the tests that ran at it, in their order. It saves a pass for each time."""
    running: dict[int, list[TestReport]] = {time_ns: [] for time_ns in times_ns}
    if not running:
        return running
    sorted_ns = sorted(running)
    for test in tests:
        first = bisect_left(sorted_ns, test.start_ns)
        for time_ns in sorted_ns[first : bisect_right(sorted_ns, test.end_ns)]:
            running[time_ns].append(test)
    return running
