"""Estimates a process's GPU memory outside its allocator: the CUDA context and other libraries' memory."""

from ci_gpu.analysis.devices.occupancy import Occupancy
from ci_gpu.analysis.test_memory.process_roles import ProcessRoles
from ci_gpu.model.records import Counters
from ci_gpu.settings.thresholds import EXACT_WITHIN_BYTES, MEMORY_NOISE_BYTES


class ContextEstimator:
    """Estimates the memory that one process holds outside its allocator on one device.

    That memory is the driver's figure for the process minus the allocator's reserved bytes. The two are read
    at different moments, so each reading is compared with the whole range that the allocator may have had
    reserved at the time, and yields a range of possible sizes.
    """

    def __init__(self, process: str, uuid: str | None, roles: ProcessRoles) -> None:
        self.process = process
        self.uuid = uuid
        self.size_bytes: int | None = None
        self.is_settled = False  # the readings have determined `size_bytes` closely enough
        self._roles = roles
        self._reserved_bytes = (0, 0)  # the (minimum, maximum) reserved since the latest reading began
        self._end_reserved_bytes: int | None = None  # reserved at the end of the latest test
        self._test_end_ns = 0
        self._read_ns = -1  # the time of the latest reading that was used

    def add_test(self, counters: Counters, end_ns: int, now: Occupancy, read_ns: int) -> None:
        """Updates the estimate at the end of a test, from the latest reading, which began at `read_ns`."""
        if counters.least_reserved_bytes is not None and counters.most_reserved_bytes is not None:
            self._add(counters.least_reserved_bytes, counters.most_reserved_bytes, now, read_ns)
        self._end_reserved_bytes = counters.end_reserved_bytes
        self._test_end_ns = end_ns

    def add_reading(self, now: Occupancy, read_ns: int) -> None:
        """Updates the estimate from a reading made while the process was not running a test."""
        if self._end_reserved_bytes is not None:
            self._add(self._end_reserved_bytes, self._end_reserved_bytes, now, read_ns)

    def _add(self, least_bytes: int, most_bytes: int, now: Occupancy, read_ns: int) -> None:
        """Updates the estimate from a reading and the range reserved since the previous test ended."""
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
        # Ignore a smaller figure: it was read before the context was created, or after it was destroyed.
        if own_bytes is not None and own_bytes >= max(least_bytes, MEMORY_NOISE_BYTES):
            self._read_ns = read_ns
            self._narrow(own_bytes - most_bytes, own_bytes - least_bytes)

    def _narrow(self, least_bytes: int, most_bytes: int) -> None:
        """Updates `size_bytes` to lie within the range that one reading allows."""
        if least_bytes >= 0 and most_bytes - least_bytes <= EXACT_WITHIN_BYTES:
            self.size_bytes = least_bytes
            self.is_settled = True
        elif self.size_bytes is not None:
            self.is_settled |= abs(least_bytes - self.size_bytes) <= MEMORY_NOISE_BYTES
            self.size_bytes = min(max(self.size_bytes, least_bytes), most_bytes)
        # The reading was probably made near the allocator's reserved peak.
        elif least_bytes > MEMORY_NOISE_BYTES:
            self.size_bytes = least_bytes
