"""Rations the driver calls that lock every GPU of the host, and so hold up the workload too."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

_T = TypeVar("_T")
CALLS_PER_S = 4
CALLS_PER_S_IN_TESTS = 20
_TIME_SHARE = 0.018  # under 2%, also over a few seconds
_REMEMBERED_DURATIONS = 5
_DEMAND_LASTS_S = 2.0


class _Spending(NamedTuple):
    """Calls that have been made, and still count against the budget."""

    until_s: float
    calls: int
    cost_s: float


class LockBudget:
    """Limits how many locking calls are made on a vendor's devices, and how much time they take.

    A call counts against the budget for a second. A slow call counts until it has shrunk to the allowed share
    of the time. A `kind` names calls that take about equally long.
    """

    def __init__(self, now_s: Callable[[], float]) -> None:
        self.in_tests = False
        self.is_lifted = False  # for a single look that a user has asked for
        self._now_s = now_s
        self._spent: list[_Spending] = []
        self._durations_s: dict[str, list[float]] = {}
        self._costs_s: dict[str, float] = {}  # by kind; one that was never timed is tried as if it were free
        self._refused_s = -math.inf

    @property
    def is_scarce(self) -> bool:
        """Whether a call has had to wait lately."""
        return self._now_s() - self._refused_s < _DEMAND_LASTS_S

    def allows(self, kind: str, calls: int = 1) -> bool:
        """Whether these calls may be made now. A refusal marks the budget as scarce for a while."""
        if self.is_lifted or self._has_room(kind, calls):
            return True
        self._refused_s = self._now_s()
        return False

    def has_spare(self, kind: str) -> bool:
        """Whether there is room for a call that can be done without, and must not keep another waiting."""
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
            # The median, since a busy host can hold up any one call.
            cost_s = sorted(durations_s)[(len(durations_s) - 1) // 2]
            self._costs_s[kind] = cost_s
            counts_for_s = max(1, calls / self._calls_per_s, cost_s / _TIME_SHARE)
            self._spent.append(_Spending(end_s + counts_for_s, calls, cost_s))

    @property
    def _calls_per_s(self) -> int:
        return CALLS_PER_S_IN_TESTS if self.in_tests else CALLS_PER_S

    def _has_room(self, kind: str, calls: int) -> bool:
        """Whether these calls fit beside those that still count, both in number and in time."""
        now_s = self._now_s()
        self._spent = [spending for spending in self._spent if spending.until_s > now_s]
        if not self._spent:
            return True  # however costly a call is, it gets a turn in the end
        cost_s = self._costs_s.get(kind, 0)
        for spending in self._spent:
            calls += spending.calls
            cost_s += spending.cost_s
        return calls <= self._calls_per_s and cost_s <= _TIME_SHARE
