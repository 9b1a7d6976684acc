"""Gives each change the range of values that another order of tests could have led to."""

from collections.abc import Callable, Sequence
from math import inf

from ci_gpu.baseline.change import Change
from ci_gpu.baseline.order import Process, running

_Movable = Callable[[Process, str, Process], float]
_SET_UP_MARGIN = 1.5  # a warm-up's time strays far more than a test's


def with_order_of_memory(change: Change, before: Sequence[Process], now: Sequence[Process]) -> Change:
    """For a test's or a fixture's own memory."""
    base, new = change.sides()
    usual_bytes = base.memory_own_bytes
    own_bytes = new.memory_own_bytes
    if usual_bytes is None or own_bytes is None or usual_bytes == own_bytes:
        return change
    earlier = running(change.name, before)
    if not earlier or not running(change.name, now):  # its id has an address
        lost_bytes = (base.memory_kept_bytes or 0) - (new.memory_kept_bytes or 0)
        return change.explaining("memory_bytes", usual_bytes + lost_bytes)
    latest_bytes = max(process.steps[change.name].own_bytes for process in earlier)
    if own_bytes > usual_bytes:
        reach_bytes = latest_bytes + _most(Process.movable_own_bytes, change.name, before, now)
    else:
        reach_bytes = latest_bytes - _most(Process.movable_own_bytes, change.name, now, before)
    return change.explaining("memory_bytes", reach_bytes)


def with_order_of_time(change: Change, before: Sequence[Process], now: Sequence[Process]) -> Change:
    """For a test's time."""
    base, new = change.sides()
    usual_s = base.duration_s
    time_s = new.duration_s
    if usual_s is None or time_s is None or usual_s == time_s:
        return change
    latest_s = max(
        (each.steps[change.name].duration_s for each in running(change.name, before)), default=usual_s
    )
    if time_s > usual_s:
        moved_s = max(0, latest_s - usual_s) + _most_s(change.name, before, now)
    else:
        moved_s = min(0, latest_s - usual_s) - _most_s(change.name, now, before)
    return change.explaining("duration_s", usual_s + moved_s * _SET_UP_MARGIN)


def _most_s(name: str, before: Sequence[Process], now: Sequence[Process]) -> float:
    if running(name, before) and running(name, now):
        return _most(Process.movable_s, name, before, now)
    # Its turn is unknown, so any test may have paid for what it now pays for.
    return max((each.steps[each.slowest[0]].duration_s for each in before if each.slowest), default=inf)


def _most(movable: _Movable, name: str, before: Sequence[Process], now: Sequence[Process]) -> float:
    return max(
        movable(earlier, name, later) for earlier in running(name, before) for later in running(name, now)
    )
