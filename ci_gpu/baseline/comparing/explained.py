"""Gives each change the range of values that another order of tests could have led to.

`before` and `now` are the processes of the earlier and of the new run. A fall is explained as a rise is, with
the two runs swapped.
"""

from collections.abc import Callable, Sequence
from itertools import product
from math import inf

from ci_gpu.baseline.comparing.change import Change
from ci_gpu.baseline.comparing.order import ProcessOrder, running

_Processes = Sequence[ProcessOrder]
_SET_UP_MARGIN = 1.5  # a warm-up's time strays far more than a test's


def with_order_of_memory(change: Change, before: _Processes, now: _Processes) -> Change:
    """Returns the change with how far the order can have moved a test's or a fixture's own memory."""
    base, new = change.sides()
    usual_bytes = base.memory_own_bytes
    own_bytes = new.memory_own_bytes
    if usual_bytes is None or own_bytes is None or usual_bytes == own_bytes:
        return change
    name = change.name
    if not _is_in_both(name, before, now):
        # Its turn is unknown, so all there is to go by is memory that has moved from kept to own, or back.
        moved_bytes = _charged_bytes(base.memory_kept_bytes) - _charged_bytes(new.memory_kept_bytes)
        return change.explaining("memory_bytes", usual_bytes + moved_bytes)
    latest_bytes = max(process.steps[name].own_bytes for process in running(name, before))
    if own_bytes > usual_bytes:
        reach_bytes = latest_bytes + _most(ProcessOrder.movable_own_bytes, name, before, now)
    else:
        reach_bytes = latest_bytes - _most(ProcessOrder.movable_own_bytes, name, now, before)
    return change.explaining("memory_bytes", reach_bytes)


def with_order_of_time(change: Change, before: _Processes, now: _Processes) -> Change:
    """Returns the change with how far the order can have moved a test's time."""
    base, new = change.sides()
    usual_s = base.duration_s
    time_s = new.duration_s
    if usual_s is None or time_s is None or usual_s == time_s:
        return change
    name = change.name
    latest_s = max((process.steps[name].duration_s for process in running(name, before)), default=usual_s)
    if time_s > usual_s:
        moved_s = max(0, latest_s - usual_s) + _most_movable_s(name, before, now)
    else:
        moved_s = min(0, latest_s - usual_s) - _most_movable_s(name, now, before)
    return change.explaining("duration_s", usual_s + moved_s * _SET_UP_MARGIN)


def _is_in_both(name: str, before: _Processes, now: _Processes) -> bool:
    """It is not if its id has an address, since processes go by the ids as they were."""
    return bool(running(name, before) and running(name, now))


def _charged_bytes(kept_bytes: int | None) -> int:
    """Memory that was not measured as kept has not been taken off the own memory either."""
    return 0 if kept_bytes is None else kept_bytes


def _most_movable_s(name: str, before: _Processes, now: _Processes) -> float:
    if _is_in_both(name, before, now):
        return _most(ProcessOrder.movable_s, name, before, now)
    # Its turn is unknown, so any test may have paid for what it now pays for.
    longest_s = [process.steps[process.slowest[0]].duration_s for process in before if process.slowest]
    return max(longest_s, default=inf)


def _most(
    movable: Callable[[ProcessOrder, str, ProcessOrder], float],
    name: str,
    before: _Processes,
    now: _Processes,
) -> float:
    """The most that can move to a step, over all pairs of processes that ran it."""
    pairs = product(running(name, before), running(name, now))
    return max(movable(earlier, name, later) for earlier, later in pairs)
