"""Works out when ticks are due."""

from ci_gpu.model.units import NS_PER_MS

_LEAST_TOLERANCE_NS = 50 * NS_PER_MS


class TickSchedule:
    """Schedules ticks at fixed times, without drift. A tick that is too late is skipped."""

    def __init__(self, any_tick_ns: int, interval_ns: int, now_ns: int) -> None:
        self.interval_ns = interval_ns
        # A tick may be a quarter of the interval late, or at short intervals up to half of it.
        self.tolerance_ns = max(interval_ns // 4, min(interval_ns // 2, _LEAST_TOLERANCE_NS))
        self.next_tick_ns = any_tick_ns
        self.skip_late_ticks(now_ns)

    def skip_late_ticks(self, now_ns: int) -> bool:
        """Skips the ticks that are too late to take. Returns whether there were any."""
        overdue_ns = now_ns - self.next_tick_ns - self.tolerance_ns
        if overdue_ns <= 0:
            return False
        late_ticks = overdue_ns // self.interval_ns + 1
        self.next_tick_ns += late_ticks * self.interval_ns
        return True

    def take_tick(self) -> int:
        """Returns the time of the tick that is due, and moves on to the next."""
        tick_ns = self.next_tick_ns
        self.next_tick_ns += self.interval_ns
        return tick_ns
