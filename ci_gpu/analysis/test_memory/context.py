"""Estimates a process's GPU memory outside its allocator: the CUDA context, and other libraries' own."""

from ci_gpu.analysis.devices.occupancy import Occupancy
from ci_gpu.analysis.test_memory.process_roles import ProcessRoles
from ci_gpu.model.records import Counters
from ci_gpu.settings.thresholds import EXACT_WITHIN_BYTES, MEMORY_NOISE_BYTES


class ContextEstimator:
    """Follows one process on one device.

    What lies outside the allocator is the driver's figure less the reserved bytes. The two are read at
    different moments, so a reading is held against all that the allocator may have had reserved then.
    """

    def __init__(self, process: str, uuid: str | None, roles: ProcessRoles) -> None:
        self.process = process
        self.uuid = uuid
        self.size_bytes: int | None = None
        self.is_settled = False  # the readings have left no room for doubt about the size
        self._roles = roles
        self._reserved_bytes = (0, 0)  # the least and the most since the latest reading began
        self._end_reserved_bytes: int | None = None  # as the latest test left it
        self._test_end_ns = 0
        self._read_ns = -1

    def add_test(self, counters: Counters, end_ns: int, now: Occupancy, read_ns: int) -> None:
        """Takes a test that has ended, and the device's latest reading, which began at `read_ns`."""
        if counters.least_reserved_bytes is not None and counters.most_reserved_bytes is not None:
            self._add(counters.least_reserved_bytes, counters.most_reserved_bytes, now, read_ns)
        self._end_reserved_bytes = counters.end_reserved_bytes
        self._test_end_ns = end_ns

    def add_reading(self, now: Occupancy, read_ns: int) -> None:
        """Takes a reading from a time at which the process runs no test."""
        if self._end_reserved_bytes is not None:
            self._add(self._end_reserved_bytes, self._end_reserved_bytes, now, read_ns)

    def _add(self, least_bytes: int, most_bytes: int, now: Occupancy, read_ns: int) -> None:
        """Takes a reading, and the range that has been reserved since the previous test ended."""
        if self.uuid is None:
            return
        read_ns = self._roles.time_of_sizes(now, self.uuid, self.process, read_ns)
        if read_ns < self._test_end_ns:
            least_bytes = min(least_bytes, self._reserved_bytes[0])
            most_bytes = max(most_bytes, self._reserved_bytes[1])
        self._reserved_bytes = (least_bytes, most_bytes)
        if read_ns <= self._read_ns:
            return
        own_bytes = self._roles.share(now, self.uuid, self.process, self._reserved_bytes).own_bytes
        # With less than that, the reading is from before its context was made, or after it was gone.
        if own_bytes is not None and own_bytes >= max(least_bytes, MEMORY_NOISE_BYTES):
            self._read_ns = read_ns
            self._narrow(own_bytes - most_bytes, own_bytes - least_bytes)

    def _narrow(self, least_bytes: int, most_bytes: int) -> None:
        """Moves the size into the range that one reading allows."""
        if least_bytes >= 0 and most_bytes - least_bytes <= EXACT_WITHIN_BYTES:
            self.size_bytes = least_bytes
            self.is_settled = True
        elif self.size_bytes is not None:
            self.is_settled |= abs(least_bytes - self.size_bytes) <= MEMORY_NOISE_BYTES
            self.size_bytes = min(max(self.size_bytes, least_bytes), most_bytes)
        elif least_bytes > MEMORY_NOISE_BYTES:  # so it was read at about the most that it reserved
            self.size_bytes = least_bytes
