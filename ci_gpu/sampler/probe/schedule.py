"""When ticks are due."""

from ci_gpu.model.units import NS_PER_S


class Schedule:
    """Ticks at fixed times. One that is too late is skipped, not made up."""

    def __init__(self, any_tick_ns: int, interval_ns: int, now_ns: int) -> None:
        self.interval_ns = interval_ns
        self.tolerance_ns = max(interval_ns // 4, min(interval_ns // 2, NS_PER_S // 20))
        self.next_tick_ns = any_tick_ns
        self.skip_late_ticks(now_ns)

    def skip_late_ticks(self, now_ns: int) -> bool:
        overdue_ns = now_ns - self.next_tick_ns - self.tolerance_ns
        if overdue_ns > 0:
            self.next_tick_ns += (overdue_ns // self.interval_ns + 1) * self.interval_ns
        return overdue_ns > 0

    def take_tick(self) -> int:
        self.next_tick_ns += self.interval_ns
        return self.next_tick_ns - self.interval_ns
