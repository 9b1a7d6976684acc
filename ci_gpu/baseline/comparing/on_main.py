"""Lists each test's figures on main, for the HTML page's table of tests."""

from ci_gpu.baseline.comparing.change import Change
from ci_gpu.baseline.comparing.comparison import Comparison
from ci_gpu.report.compact_list import PackedList
from ci_gpu.report.types import TestOnMain


def tests_on_main(comparison: Comparison) -> PackedList[TestOnMain]:
    """The figures of every test that both runs have, whether or not they changed."""
    return PackedList(TestOnMain, (_on_main(test) for test in comparison.tests if test.is_in_both))


def _on_main(test: Change) -> TestOnMain:
    memory = test.move("memory_bytes")
    duration = test.move("duration_s")
    return TestOnMain(
        id=test.name,
        memory_bytes=round(memory.base) if memory else None,
        memory_growth_bytes=round(memory.new - memory.base) if memory else None,
        duration_s=duration.base if duration else None,
        duration_growth_s=duration.new - duration.base if duration else None,
        has_memory_changed=test.real_growth_of(memory, "memory_bytes") != 0,
        has_duration_changed=test.real_growth_of(duration, "duration_s") != 0,
    )
