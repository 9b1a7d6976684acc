"""A failure lasts unless a true rerun replaces it."""

import pytest

from ci_gpu.inprocess.constants import DIED, RERUNS
from ci_gpu.report.outcomes import lasting_failures
from tests.support.recordings import Recording, summarize


def attempt(start_s, outcome, pid, **start_fields):
    return start_s, outcome, f"{pid}:1", start_fields


# Each case has its attempts, which take a second each, and the processes whose failures last.
CASES = {
    "another rank's later pass": (
        [attempt(1, "failed", 11, rank=1), attempt(3, "passed", 10, rank=0)],
        [11],
    ),
    "failures on two ranks": (
        [attempt(1, "failed", 11, rank=1), attempt(1.5, "error", 10, rank=0)],
        [11, 10],
    ),
    "a later command's pass": (
        [attempt(1, "failed", 10, session="a"), attempt(3, "passed", 11, session="b")],
        [10],
    ),
    "a later command's pass after a crash": (
        [attempt(1, DIED, 10, session="a"), attempt(3, "passed", 11, session="b")],
        [10],
    ),
    "one command that has the test twice": (
        [attempt(1, "failed", 10, session="a"), attempt(3, "passed", 10, session="a")],
        [10],
    ),
    "a rerun that passed": (
        [attempt(1, "rerun", 10, session="a"), attempt(3, "passed", 10, session="a")],
        [],
    ),
    "a rerun in a new worker": (
        [attempt(1, DIED, 10, session="a"), attempt(3, "passed", 11, session="a")],
        [],
    ),
    "an unknown runner's later pass": ([attempt(1, "failed", 10), attempt(3, "passed", 11)], []),
    "a command for reruns": (
        [attempt(1, "failed", 10, session="a"), attempt(3, "passed", 11, session=RERUNS)],
        [],
    ),
    "one that fails again": (
        [attempt(1, "failed", 10, session="a"), attempt(3, "failed", 11, session=RERUNS)],
        [11],
    ),
    "one that skips the test": (
        [attempt(1, "failed", 10, session="a"), attempt(3, "skipped", 11, session=RERUNS)],
        [10],
    ),
    "a pass at the same time": ([attempt(1, "failed", 10), attempt(1.5, "passed", 11)], [10]),
    "a packed test's second attempt": (
        [
            attempt(1, "rerun", 10, session="a", packing="beside"),
            attempt(3, "passed", 10, session="a", packing="again"),
        ],
        [],
    ),
    "a packed test without one": ([attempt(1, "rerun", 10, session="a", packing="beside")], [10]),
}


@pytest.mark.parametrize(("attempts", "pids"), CASES.values(), ids=CASES)
def test_which_failures_last(attempts, pids):
    run = Recording().samples([50] * 6, 4)
    for start_s, outcome, process, start_fields in attempts:
        run.mark(start_s, "test_start", "t", process=process, **start_fields)
        run.mark(start_s + 1, "test_end", "t", process=process, outcome=outcome)
    lasting = lasting_failures(summarize(run.end().records).tests)
    assert [test.process for test in lasting] == [f"{pid}:1" for pid in pids]
    assert all(test.has_failed for test in lasting)
