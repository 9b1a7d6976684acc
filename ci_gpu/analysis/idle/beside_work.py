"""Finds the periods in which a device was idle while the job's other devices worked."""

from collections.abc import Callable
from typing import NamedTuple

from ci_gpu.model.units import NS_PER_S
from ci_gpu.report.types import IdlePeriod

# Devices never start and stop in the same second, so a shorter wait says nothing about the job.
_LEAST_OTHERS_BUSY_NS = 5 * NS_PER_S


class _Start(NamedTuple):
    """The moment at which another device first worked while a device was idle."""

    time_ns: int
    earlier_busy_ns: int  # for how long any device had worked until then


class IdleBesideWork:
    """Follows each device's idleness in one run, and passes each finished period to `keep`.

    A period lasts from the first to the last moment at which another device worked. The idle time before and
    after that is the whole job's, and is a period of its own.
    """

    def __init__(self, keep: Callable[[IdlePeriod], None], tolerance_ns: int) -> None:
        self._keep = keep
        self._tolerance_ns = tolerance_ns  # a shorter hole is a late tick, and breaks no period
        self._starts: dict[str, _Start] = {}  # by the UUID of each device with a period under way
        self._busy_ns = 0
        self._busy_until_ns = 0
        self._known_until_ns = 0

    def add(self, start_ns: int, end_ns: int, idle_uuids: tuple[str, ...], *, is_any_busy: bool) -> None:
        """Adds the next span of time, in which no device changed its state."""
        if self._starts:
            follows_hole = start_ns - self._known_until_ns > self._tolerance_ns
            self.end_all_but(() if follows_hole else idle_uuids)
        self._known_until_ns = end_ns
        if not is_any_busy:
            return
        for uuid in idle_uuids:
            if uuid not in self._starts:
                self._starts[uuid] = _Start(start_ns, self._busy_ns)
        self._busy_ns += end_ns - start_ns
        self._busy_until_ns = end_ns

    def end_all_but(self, idle_uuids: tuple[str, ...]) -> None:
        """Ends the periods of the devices that are not in `idle_uuids`."""
        for uuid in self._starts.keys() - idle_uuids:
            start = self._starts.pop(uuid)
            others_busy_ns = self._busy_ns - start.earlier_busy_ns
            if others_busy_ns >= _LEAST_OTHERS_BUSY_NS:
                duration_ns = self._busy_until_ns - start.time_ns
                self._keep(IdlePeriod(start.time_ns, duration_ns, (uuid,), others_busy_ns))
