"""How many workers a plan says are worth having."""

import pytest

from ci_gpu.model.units import GIB
from ci_gpu.packing.feed import ExpectedUsage
from ci_gpu.packing.plan.workers import worthwhile_workers


@pytest.mark.parametrize(
    ("need_gib", "device_count", "total_bytes", "wanted"),
    [
        (2, 1, 80 * GIB, (4, 10)),
        (60, 1, 80 * GIB, (1, 40)),
        (60, 2, 80 * GIB, (2, 20)),
        (2, 1, None, (1, 40)),
    ],
    ids=["small tests", "large tests", "large tests on two devices", "a device of unknown size"],
)
def test_of_four_equal_tests_as_many_run_at_once_as_fit(need_gib, device_count, total_bytes, wanted):
    test = ExpectedUsage(needs_bytes=(need_gib * GIB,), duration_s=10)
    assert worthwhile_workers([test] * 4, device_count, total_bytes) == wanted
