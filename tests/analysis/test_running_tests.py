"""Finding the tests that ran at many moments."""

from ci_gpu.analysis.running_tests import running_by_time
from tests.support.recordings import Recording, summarize


def test_a_test_runs_from_its_start_to_its_end_inclusive():
    recording = Recording().samples([0] * 6).test("a", 1, 3).test("b", 2, 4, pid=101)
    tests = summarize(recording.end().records).tests
    running = running_by_time(tests, [seconds * 10**9 for seconds in (5, 4, 3, 1, 0, 3)])
    ids = {time_ns // 10**9: [test.id for test in during] for time_ns, during in running.items()}
    assert ids == {0: [], 1: ["a"], 3: ["a", "b"], 4: ["b"], 5: []}
