"""Rations the calls that lock every GPU of the host, against the workload too."""

import math
from collections.abc import Callable
from typing import TypeVar

_T = TypeVar("_T")
CALLS_PER_S = 4
CALLS_PER_S_IN_TESTS = 20
_TIME_SHARE = 0.018  # under 2%, also over a few seconds
_REMEMBERED_DURATIONS = 5
_DEMAND_LASTS_S = 2.0


class LockBudget:
    """One for all of a vendor's devices. A call counts for a second, or as long as it takes to pay off."""

    def __init__(self, now_s: Callable[[], float]) -> None:
        self.in_tests = False
        self.is_lifted = False  # for a single look that a user has asked for
        self._now_s = now_s
        self._spent: list[tuple[float, int, float]] = []  # until when it counts, its calls, its seconds
        self._durations_s: dict[str, list[float]] = {}
        self._costs_s: dict[str, float] = {}
        self._refused_s = -math.inf

    @property
    def is_scarce(self) -> bool:
        """Whether a call has had to wait lately."""
        return self._now_s() - self._refused_s < _DEMAND_LASTS_S

    def allows(self, kind: str, calls: int = 1) -> bool:
        if self.is_lifted or self._has_room(kind, calls):
            return True
        self._refused_s = self._now_s()
        return False

    def has_spare(self, kind: str) -> bool:
        """For a call that can be done without, and must not keep another waiting."""
        is_too_dear = self.in_tests and self._costs_s.get(kind, 0) > _TIME_SHARE / 4
        return not self.is_scarce and not is_too_dear and self._has_room(kind, 1)

    def spend(self, kind: str, calls: int, function: Callable[..., _T], *arguments: object) -> _T:
        """Runs the function, which makes that many calls."""
        start_s = self._now_s()
        try:
            return function(*arguments)
        finally:
            end_s = self._now_s()
            durations_s = self._durations_s.setdefault(kind, [])
            durations_s.append(end_s - start_s)
            del durations_s[:-_REMEMBERED_DURATIONS]
            # The median, since a busy host can hold up any one call.
            cost_s = self._costs_s[kind] = sorted(durations_s)[(len(durations_s) - 1) // 2]
            self._spent.append((end_s + max(1, calls / self._limit, cost_s / _TIME_SHARE), calls, cost_s))

    @property
    def _limit(self) -> int:
        return CALLS_PER_S_IN_TESTS if self.in_tests else CALLS_PER_S

    def _has_room(self, kind: str, calls: int) -> bool:
        now_s = self._now_s()
        cost_s = self._costs_s.get(kind, 0)
        counting = []
        for entry in self._spent:
            if entry[0] > now_s:
                counting.append(entry)
                calls = calls + entry[1]
                cost_s = cost_s + entry[2]
        self._spent = counting
        return not counting or (calls <= self._limit and cost_s <= _TIME_SHARE)
