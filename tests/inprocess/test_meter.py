"""A test's own memory, from made-up sequences of what an allocator goes through."""

import itertools

import pytest

from ci_gpu.inprocess.allocators import AllocatorReading
from ci_gpu.inprocess.meter import Meter
from ci_gpu.model.units import GIB


def measure(steps, *, live=0, garbage=0, earlier_peak=0, resets=True, unit=GIB):
    """The own and the kept GiB of a test.

    A step is GiB to allocate or free, `(` or `)` around a shared fixture, or `gc` and the GiB that it frees.
    """
    peak, allocated = max(live, earlier_peak), 1

    def read():
        nonlocal peak
        level = AllocatorReading(live * unit, peak * unit, allocations_bytes=allocated * unit)
        peak = live if resets else peak
        return level, level._replace(peak_bytes=peak * unit)

    meter = Meter(read()[1])
    meter.garbage_bytes = garbage * unit
    meter.begin_test()
    for step in steps.split():
        if step in "()":
            meter.add(*read())
            (meter.open_span if step == "(" else meter.close_span)()
        elif step.startswith("gc"):
            live -= int(step[2:])
            meter.add(*read())
            meter.add_collection(int(step[2:]) * unit)
        else:
            live += int(step)
            peak, allocated = max(peak, live), allocated + max(0, int(step))
    meter.add(*read())
    usage = meter.close_span()
    return None if usage.own_bytes is None else usage.own_bytes / unit, usage.kept_bytes / unit


CASES = {
    "nothing": ("", {"live": 5}, (0, 0)),
    "two at once, then one": ("1 2 -3 2 -2", {}, (3, 0)),
    "after a larger test": ("2 -2", {"earlier_peak": 30}, (2, 0)),
    "beside what others keep": ("2 -2", {"live": 9}, (2, 0)),
    "it loads a cached model": ("6 2 -2", {}, (2, 6)),
    "it sets a fixture up, whose own peak is higher": ("( 20 -14 ) 2 -2", {}, (2, 0)),
    "it is the only test of its fixture": ("( 6 ) 2 -2 ( -6 )", {}, (2, 0)),
    "it loads a cached model, and tears a fixture down": ("4 2 -2 ( -6 )", {"live": 6}, (2, 4)),
    "a fixture changes its parameter": ("( -6 ) ( 3 ) 2 -2", {"live": 6}, (2, 0)),
    "it asks for a fixture in mid-test": ("1 ( 6 ) 2 -3", {}, (3, 0)),
    "it frees what another kept": ("2 -2 -9", {"live": 9}, (2, 0)),
    "earlier garbage goes first": ("gc8 2 -2", {"live": 8, "garbage": 8}, (2, 0)),
    "earlier garbage goes before its peak": ("1 gc8 2 -3", {"live": 8, "garbage": 8}, (3, 0)),
    "earlier garbage goes after its peak": ("3 -3 gc8", {"live": 8, "garbage": 8}, (3, 0)),
    "it collects first, and leaves as much garbage": ("gc4 4 2 -2", {"live": 4, "garbage": 4}, (2, 4)),
    "it collects its own garbage beside a cached model": ("4 2 -2 gc4", {"live": 6, "garbage": 6}, (6, 0)),
    "it frees a speck of another's": ("-1", {"live": 1, "unit": 400}, (0, 0)),
    "no reset, and a new peak": ("8 -8", {"earlier_peak": 5, "resets": False}, (8, 0)),
    "no reset, and an earlier peak hides it": ("2 -2", {"earlier_peak": 5, "resets": False}, (None, 0)),
    "no reset, and no allocation": ("", {"earlier_peak": 5, "resets": False}, (0, 0)),
}


@pytest.mark.parametrize(("steps", "before", "expected"), CASES.values(), ids=CASES)
def test_own_and_kept_memory(steps, before, expected):
    assert measure(steps, **before) == expected


@pytest.mark.parametrize("resets", [True, False])
def test_the_fast_path_for_steady_tests_changes_no_figure(resets):
    choices = {
        "live_bytes": (1, 2, 3),
        "peak_bytes": (0, 5, 9),
        "reserved_bytes": (10, 12),
        "allocations_bytes": (20, 30, None),
        "released_bytes": (0, 4, None),
        "oom_count": (0, 1),
    }
    start = AllocatorReading(2, 2 if resets else 5, 10, 10 if resets else 14, 20, 0, 0, 3)

    def figures(add, reading, earlier_reading):
        meter = Meter(start)
        meter.begin_test()
        if earlier_reading:
            meter.add(earlier_reading, start._replace())
        add(meter, reading, reading._replace(peak_bytes=reading.live_bytes) if resets else reading)
        usage = meter.close_span()
        public = {name: value for name, value in vars(meter).items() if name != "_steady_usage"}
        return (usage, public), meter._steady_usage is not None

    fast_count = 0
    for values in itertools.product(*choices.values()):
        reading = start._replace(**dict(zip(choices, values, strict=True)), framework_peak_bytes=11)
        reading = reading._replace(
            peak_bytes=max(reading.peak_bytes, reading.live_bytes, start.peak_bytes),
            reserved_peak_bytes=max(reading.reserved_bytes, start.reserved_peak_bytes),
        )
        for earlier_reading in (None, start._replace(peak_bytes=10)):
            found, is_fast = figures(Meter.add_last, reading, earlier_reading)
            assert found == figures(Meter.add, reading, earlier_reading)[0]
            fast_count += is_fast
    assert fast_count == 6
