"""The formula of a test's own memory, its need and what its process held. Sizes are in GiB."""

import pytest

from ci_gpu.analysis.test_memory.estimate import MemoryEstimate, OutsideAllocator, estimate, with_estimates
from ci_gpu.model.records import Counters
from ci_gpu.model.units import GIB
from ci_gpu.report import types

# A test of 4 GiB, whose process has 10 GiB reserved and a context of 1 GiB.
COUNTERS = {"least_peak": 4, "most_peak": 4, "most_reserved": 10, "own": 4, "alone_peak": 4}
OUTSIDE = {"context": 1, "process": 1}
# What differs in the counters, and in the readings; then own, need, basis and held.
CASES = {
    "the cache is held, and not needed": ({}, {}, (4, 5, "exact", 11)),
    "a fixture that it asks for": ({"start": 3, "alone_peak": 7}, {}, (4, 8, "exact", 11)),
    "a fixture that an earlier test loaded": (
        {"alone_peak": 18, "set_up_reserved": 20},
        {},
        (4, 19, "exact", 21),
    ),
    "what another test keeps": ({"start": 3, "inherited": 3}, {}, (4, 5, "lower_bound", 11)),
    "the context was never read": ({}, {"context": 0}, (4, 4, "lower_bound", 11)),
    "another test's communicator": ({}, {"process": 3}, (4, 5, "lower_bound", 13)),
    "a subprocess of its own": ({}, {"temporary": 6, "tree_peak": 17}, (10, 11, "sampled", 17)),
    "a subprocess after its own peak": ({}, {"temporary": 6, "tree_peak": 7}, (10, 7, "sampled", 17)),
    "the server of its fixture": ({}, {"own_servers": 6}, (4, 11, "sampled", 17)),
    "another test's server": ({}, {"other_servers": 6}, (4, 5, "lower_bound", 17)),
    "no allocation": ({"own": 0, "is_used": False}, {}, (0, 0, "exact", 11)),
    "no allocation beside live tensors": (
        {"own": 0, "is_used": False, "start": 3},
        {},
        (0, 0, "lower_bound", 11),
    ),
    "an earlier peak hides its own": ({"own": None, "most_peak": 9}, {}, (None, None, None, 11)),
    "an old recording": ({"own": None, "alone_peak": None}, {}, (None, 5, "exact", 11)),
    "an old recording's bounds": (
        {"own": None, "alone_peak": None, "most_peak": 9},
        {},
        (None, 5, "lower_bound", 11),
    ),
}


def in_bytes(fields):
    return {
        name if name == "is_used" else f"{name}_bytes": size if name == "is_used" else size and size * GIB
        for name, size in fields.items()
    }


def figures(counters, outside, oom_need_bytes=None):
    counters = Counters(**in_bytes({"is_used": True} | COUNTERS | counters))
    found = estimate(None, counters, OutsideAllocator(**in_bytes(OUTSIDE | outside)), oom_need_bytes)
    own, need, held = (size and size / GIB for size in (found.own_bytes, found.need_bytes, found.held_bytes))
    return own, need, found.basis, held


@pytest.mark.parametrize(("counters", "outside", "expected"), CASES.values(), ids=CASES)
def test_the_figures(counters, outside, expected):
    assert figures(counters, outside) == expected


def test_a_test_that_ran_out_of_memory_needs_at_least_what_it_asked_for():
    assert figures({}, {}, oom_need_bytes=90 * GIB) == (4, 91, "lower_bound", 11)


def test_a_test_that_needs_nothing_still_has_its_own_memory():
    report = types.TestReport("a", "passed", 0, 1, *[None] * 7)
    assert with_estimates(report, [MemoryEstimate("GPU-0", 400, 0, 0, "exact")]).memory_own_bytes == 400
