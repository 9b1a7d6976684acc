"""Clocks that never step, and that keep counting while the machine is suspended."""

import select
import time

# Unlike CLOCK_MONOTONIC, CLOCK_BOOTTIME advances during a suspend, which must show as a gap.
STEADY = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)


def steady_ns() -> int:
    """Returns the time since boot, which all processes and containers of one host agree on."""
    return time.clock_gettime_ns(STEADY)


class Clock:
    """Gives Unix time, and sleeps until a given time.

    It reads the wall clock only once, so that a later step of that clock cannot reorder a recording.
    """

    def __init__(self, offset_ns: int | None = None) -> None:
        self._offset_ns = time.time_ns() - steady_ns() if offset_ns is None else offset_ns
        self._poller = select.poll()
        self._polled: list[int] = []

    def __reduce__(self) -> tuple[object, ...]:
        """Pickles only the offset, so that a copy in another process shows the same time."""
        return Clock, (self._offset_ns,)

    def now_ns(self) -> int:
        """Returns the current Unix time."""
        return time.clock_gettime_ns(STEADY) + self._offset_ns

    def from_steady_ns(self, reading_ns: int) -> int:
        """Converts a value of `steady_ns` to Unix time."""
        return reading_ns + self._offset_ns

    def wait(self, descriptors: list[int], until_ns: int) -> list[int]:
        """Sleeps until a descriptor is readable or the time has come. Returns the readable descriptors."""
        if descriptors != self._polled:  # Reuse the poll object, as the descriptors seldom change.
            self._poller = select.poll()
            self._polled = descriptors.copy()
            for descriptor in descriptors:
                self._poller.register(descriptor, select.POLLIN)
        left_ns = until_ns - self.now_ns()
        timeout_ms = left_ns / 1e6 if left_ns > 0 else 0
        readable = []
        for descriptor, _ in self._poller.poll(timeout_ms):
            readable.append(descriptor)
        return readable
