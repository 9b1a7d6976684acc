"""Runs with very many tests are compared in little memory, with the same result."""

import tracemalloc

from ci_gpu.baseline.figures import Figures, by_name
from ci_gpu.baseline.many_tests import CompressedTests


def test_compressed_tests_are_merged_and_ordered_as_plain_ones():
    named = [("b", Figures(1, 2.0)), ("a", Figures(held_bytes=(3, 4))), ("b", Figures(5, 0.5))]
    tests = CompressedTests(named)
    assert list(tests.items()) == list(by_name(named).items())
    assert (tests["b"].memory_peak_bytes, tests["b"].duration_s) == (5, 2.5)
    assert (len(tests), "a" in tests, "c" in tests, tests.get("c")) == (2, True, False, None)


def test_tests_take_next_to_no_memory_until_one_is_read():
    count = 5000
    named = ((f"tests/test_a.py::test_b[{turn}]", Figures(turn << 20, turn=turn)) for turn in range(count))
    tracemalloc.start()
    tests = CompressedTests(named)
    used_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert used_bytes < 50 * count
    assert len(tests) == count
