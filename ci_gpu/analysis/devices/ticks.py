"""Counts a device's ticks: how many were due, how many gave a sample, and the time that they span."""

from collections.abc import Sequence

from ci_gpu.model.metrics import Reading


class TickCounter:
    """Counts one device's ticks across all runs. Times are in Report time."""

    def __init__(self) -> None:
        self.ticks = 0  # ticks that were due
        self.samples = 0  # ticks that gave utilization or used memory
        self.since_first_sample_ns = 0
        self.expected_ns = 0  # the time in which the device should have been sampled
        self.begin_run()

    @property
    def coverage(self) -> float:
        """The share of the ticks that gave a sample."""
        return self.samples / self.ticks if self.ticks else 0.0

    def begin_run(self) -> None:
        """Resets the per-run state."""
        self._first_tick_ns: int | None = None  # the time of the first reading or gap
        self._first_reading_ns: int | None = None
        self._last_reading_ns = 0
        self._reading_count = 0

    def add_readings(self, times_ns: Sequence[int], readings: Sequence[Reading]) -> None:
        """Adds the next readings. There must be at least one."""
        self.add_tick(times_ns[0])
        if self._first_reading_ns is None:
            self._first_reading_ns = times_ns[0]
        self._last_reading_ns = times_ns[-1]
        self._reading_count += len(readings)
        without_utilization = [reading for reading in readings if reading.utilization is None]
        empty_count = sum(reading.memory_used_bytes is None for reading in without_utilization)
        self.samples += len(readings) - empty_count

    def add_tick(self, time_ns: int) -> None:
        """Records that a tick was due at that time, whether or not it gave a reading."""
        if self._first_tick_ns is None:
            self._first_tick_ns = time_ns

    def end_run(self, expected_from_ns: int, counted_until_ns: int, end_ns: int, interval_ns: int) -> None:
        """Adds the run to the totals.

        The device should have been sampled from `expected_from_ns`. The time before `counted_until_ns` may
        already have been counted for an earlier run.
        """
        self.ticks += self._ticks_due(end_ns, interval_ns)
        if self._first_reading_ns is None:
            self.expected_ns += max(0, end_ns - max(expected_from_ns, counted_until_ns))
        else:
            self.since_first_sample_ns += end_ns - self._first_reading_ns
            self.expected_ns += end_ns - min(expected_from_ns, self._first_reading_ns)

    def _ticks_due(self, end_ns: int, interval_ns: int) -> int:
        if self._first_tick_ns is None:
            return 0
        # Round, so that a tick due just before the end is not counted as missed: nobody waited for it.
        until_end = round((end_ns - self._first_tick_ns) / interval_ns)
        if self._first_reading_ns is None:
            return until_end
        until_last_reading = round((self._last_reading_ns - self._first_tick_ns) / interval_ns) + 1
        return max(until_end, until_last_reading, self._reading_count)
