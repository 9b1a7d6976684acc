"""Paces the calls that are too slow to make at each tick."""

import math
from collections.abc import Callable


class Pacer:
    """Decides when a call is due: immediately the first time, and then once per period."""

    def __init__(self, period_s: float, now_s: Callable[[], float]) -> None:
        self._period_s = period_s
        self._now_s = now_s
        self._last_s = -math.inf

    def take_turn(self) -> bool:
        """Returns whether the call is due, and if so begins a new period."""
        now_s = self._now_s()
        if now_s - self._last_s < self._period_s:
            return False
        self._last_s = now_s
        return True
