"""Widens each change's expected range by the amount that a different test order could explain.

`before` and `now` are the processes of the earlier run and of the new run. A decrease is handled like an
increase, with the two runs swapped.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from math import inf

from ci_gpu.baseline.comparing.change import Change
from ci_gpu.baseline.comparing.moves import Allowance, StepInTwoRuns
from ci_gpu.baseline.comparing.order import ProcessOrder, processes_that_ran

_Processes = Sequence[ProcessOrder]
_SET_UP_MARGIN = 1.5  # A safety factor, because warm-up time varies far more than test time.


def with_order_of_memory(change: Change, before: _Processes, now: _Processes) -> Change:
    """Returns the change, annotated with the own memory that a different test order could explain."""
    base, new = change.sides()
    usual_bytes = base.memory_own_bytes
    own_bytes = new.memory_own_bytes
    if usual_bytes is None or own_bytes is None or usual_bytes == own_bytes:
        return change
    name = change.name
    if not _is_in_both(name, before, now):
        # The position in the order is unknown, so allow only for memory that moved between kept and own.
        moved_bytes = _charged_bytes(base.memory_kept_bytes) - _charged_bytes(new.memory_kept_bytes)
        return change.explaining("memory_bytes", usual_bytes + moved_bytes)
    latest_bytes = max(process.steps[name].own_bytes for process in processes_that_ran(name, before))
    if change.rank is not None:  # The processes know only the heaviest rank's figure.
        latest_bytes = usual_bytes
    if own_bytes < usual_bytes:
        lowest_bytes = latest_bytes - _own_allowance(name, now, before).possible_bytes
        return change.explaining("memory_bytes", lowest_bytes)
    allowance = _own_allowance(name, before, now)
    change = change.explaining("memory_bytes", latest_bytes + allowance.possible_bytes)
    return change._replace(doubtful_bytes=allowance.possible_bytes - allowance.shown_bytes)


def with_order_of_time(change: Change, before: _Processes, now: _Processes) -> Change:
    """Returns the change, annotated with the duration that a different test order could explain."""
    base, new = change.sides()
    usual_s = base.duration_s
    time_s = new.duration_s
    if usual_s is None or time_s is None or usual_s == time_s:
        return change
    name = change.name
    earlier = processes_that_ran(name, before)
    latest_s = max((process.steps[name].duration_s for process in earlier), default=usual_s)
    if time_s > usual_s:
        moved_s = max(0, latest_s - usual_s) + _most_movable_s(name, before, now)
    else:
        moved_s = min(0, latest_s - usual_s) - _most_movable_s(name, now, before)
    return change.explaining("duration_s", usual_s + moved_s * _SET_UP_MARGIN)


def _is_in_both(name: str, before: _Processes, now: _Processes) -> bool:
    """Whether a process of each run has a step with this name.

    This is false for a test whose id contains an object address, because processes use the original ids.
    """
    return bool(processes_that_ran(name, before) and processes_that_ran(name, now))


def _charged_bytes(kept_bytes: int | None) -> int:
    """Returns the kept memory that was subtracted from own memory, which is 0 if it was not measured."""
    return 0 if kept_bytes is None else kept_bytes


def _most_movable_s(name: str, before: _Processes, now: _Processes) -> float:
    if _is_in_both(name, before, now):
        return max(earlier.movable_s(name, later) for earlier, later in _pairs(name, before, now))
    # The position in the order is unknown, so the test may have taken over the setup of any other test.
    longest_s = [process.steps[process.slowest[0]].duration_s for process in before if process.slowest]
    return max(longest_s, default=inf)


def _own_allowance(name: str, before: _Processes, now: _Processes) -> Allowance:
    allowances = [StepInTwoRuns(name, *pair).own_allowance() for pair in _pairs(name, before, now)]
    return Allowance(
        max(allowance.shown_bytes for allowance in allowances),
        max(allowance.possible_bytes for allowance in allowances),
    )


def _pairs(name: str, before: _Processes, now: _Processes) -> Iterator[tuple[ProcessOrder, ProcessOrder]]:
    """Yields all pairs of an earlier and a new process that ran a step."""
    return product(processes_that_ran(name, before), processes_that_ran(name, now))
