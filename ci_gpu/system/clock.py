"""Time that neither steps nor stops."""

import select
import time

# Unlike CLOCK_MONOTONIC, it counts a suspend, which must show as a gap.
STEADY = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)


def steady_ns() -> int:
    """Comparable between the processes and containers of one host."""
    return time.clock_gettime_ns(STEADY)


class Clock:
    """Unix time that reads the wall clock once, so that a later step cannot reorder a recording."""

    def __init__(self, offset_ns: int | None = None) -> None:
        self._offset_ns = time.time_ns() - steady_ns() if offset_ns is None else offset_ns
        self._poller = select.poll()
        self._polled: list[int] = []

    def __reduce__(self) -> tuple[object, ...]:
        """A copy in another process shows the same time."""
        return Clock, (self._offset_ns,)

    def now_ns(self) -> int:
        return time.clock_gettime_ns(STEADY) + self._offset_ns

    def from_steady_ns(self, reading_ns: int) -> int:
        return reading_ns + self._offset_ns

    def wait(self, descriptors: list[int], until_ns: int) -> list[int]:
        """Returns the descriptors that can be read, as soon as there is one or the time has come."""
        if descriptors != self._polled:
            self._poller, self._polled = select.poll(), descriptors.copy()
            for descriptor in descriptors:
                self._poller.register(descriptor, select.POLLIN)
        left_ns = until_ns - self.now_ns()
        readable = []
        for descriptor, _ in self._poller.poll(left_ns / 1e6 if left_ns > 0 else 0):
            readable.append(descriptor)
        return readable
