"""Rate-limits the driver calls that lock every GPU on the host, and so can stall the workload."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

_T = TypeVar("_T")
CALLS_PER_S = 4
CALLS_PER_S_IN_TESTS = 20
# The fraction of time that locking calls may take. It leaves a margin, so that even a few seconds stay under
# 2%.
_TIME_SHARE = 0.018
_REMEMBERED_DURATIONS = 5  # a call's cost is the median of this many recent durations
_SCARCE_FOR_S = 2.0  # how long the budget counts as scarce after a call is refused


class _Spending(NamedTuple):
    """Calls that have been made, and still count against the budget."""

    until_s: float  # when these calls stop counting
    calls: int
    cost_s: float


class LockBudget:
    """Limits how many locking calls are made on a vendor's devices, and how much time they take.

    A call counts against the budget for at least a second. A slow call counts for longer: until its duration
    is no more than the allowed fraction of the elapsed time. A `kind` is a label for calls that take about
    equally long.
    """

    def __init__(self, now_s: Callable[[], float]) -> None:
        self.in_tests = False  # True while the job runs tests, when more calls are allowed
        self.is_lifted = False  # True while the limits are suspended, as for a snapshot
        self._now_s = now_s
        self._spent: list[_Spending] = []
        self._durations_s: dict[str, list[float]] = {}
        # The estimated duration of each kind of call. A kind that has not been timed yet is assumed to be
        # free.
        self._costs_s: dict[str, float] = {}
        self._refused_s = -math.inf  # when a call was last refused

    @property
    def is_scarce(self) -> bool:
        """Whether a call has been refused recently."""
        return self._now_s() - self._refused_s < _SCARCE_FOR_S

    def allows(self, kind: str, calls: int = 1) -> bool:
        """Whether these calls may be made now. A refusal marks the budget as scarce for a while."""
        if self.is_lifted or self._has_room(kind, calls):
            return True
        self._refused_s = self._now_s()
        return False

    def has_spare(self, kind: str) -> bool:
        """Whether there is room for an optional call, which must not delay a necessary call."""
        if self.is_scarce:
            return False
        if self.in_tests and self._costs_s.get(kind, 0) > _TIME_SHARE / 4:
            return False
        return self._has_room(kind, 1)

    def spend(self, kind: str, calls: int, function: Callable[..., _T], *arguments: object) -> _T:
        """Runs a function that makes `calls` locking calls, and charges them to the budget."""
        start_s = self._now_s()
        try:
            return function(*arguments)
        finally:
            end_s = self._now_s()
            durations_s = self._durations_s.setdefault(kind, [])
            durations_s.append(end_s - start_s)
            del durations_s[:-_REMEMBERED_DURATIONS]
            # Use the median, since a busy host can delay any single call.
            cost_s = sorted(durations_s)[(len(durations_s) - 1) // 2]
            self._costs_s[kind] = cost_s
            counts_for_s = max(1, calls / self._calls_per_s, cost_s / _TIME_SHARE)
            self._spent.append(_Spending(end_s + counts_for_s, calls, cost_s))

    @property
    def _calls_per_s(self) -> int:
        return CALLS_PER_S_IN_TESTS if self.in_tests else CALLS_PER_S

    def _has_room(self, kind: str, calls: int) -> bool:
        """Whether these calls, added to the recent ones, stay within both the call and time limits."""
        now_s = self._now_s()
        self._spent = [spending for spending in self._spent if spending.until_s > now_s]
        if not self._spent:
            return True  # so that even a call that exceeds the whole budget runs eventually
        cost_s = self._costs_s.get(kind, 0)
        for spending in self._spent:
            calls += spending.calls
            cost_s += spending.cost_s
        return calls <= self._calls_per_s and cost_s <= _TIME_SHARE
