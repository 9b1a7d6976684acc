"""Keeps each device's list of processes in step with its memory, as far as the lock budget allows."""

from collections.abc import Callable

from ci_gpu.devices.source import Deferred, Source
from ci_gpu.model.devices import Device, Process
from ci_gpu.model.records import Processes
from ci_gpu.model.units import MIB
from ci_gpu.sampler.probe.ownership import Ownership

LEAST_CONTEXT_BYTES = 32 * MIB  # with less in use, no process can have a context on the device
_MAX_PROCESSES = 256
_NO_SIZE = -1  # equals no size that was read, nor None

_ProcessList = tuple[Process, ...] | None  # None: it could not be read


class ProcessTracker:
    """Lists a device's processes whenever its memory has changed, and sends each new list.

    Listing can lock every GPU of the host, so devices may have to queue for it. While a device waits, the
    recording marks its last list as outdated.
    """

    def __init__(self, source: Source, ownership: Ownership, send: Callable[[Processes], None]) -> None:
        self._source = source
        self._ownership = ownership
        self._send = send
        self._overlapping_tests = 0
        # All of these are by UUID.
        self.listed_at_bytes: dict[str, int] = {}  # The used memory at which the latest list is valid.
        # The devices waiting to be listed, oldest first. The value says whether the device may be in use.
        self._queue: dict[str, bool] = {}
        self._latest: dict[str, Processes] = {}
        # The previous used memory and list, which `_is_confirmed` compares with the next.
        self._unconfirmed: dict[str, tuple[int, _ProcessList]] = {}

    def update(self, device: Device, used_bytes: int | None, time_ns: int) -> bool:
        """Lists a device's processes if its memory has changed. Returns whether it sent a record.

        Call it right after a read of memory, with the time of that read's record.
        """
        uuid = device.uuid
        if used_bytes == self.listed_at_bytes.get(uuid, _NO_SIZE):
            return False
        self.listed_at_bytes.pop(uuid, None)
        try:
            processes, after_bytes = self._read(device, used_bytes)
        except Deferred:
            if used_bytes is None and uuid in self._latest:  # nothing says that the last list is outdated
                return False
            return self._send_if_changed(Processes(time_ns, uuid, None, outdated=True))
        self._queue.pop(uuid, None)
        if used_bytes is None:
            return self._send_if_changed(Processes(time_ns, uuid, processes))
        if after_bytes is None:
            is_list_current = self._is_confirmed(uuid, used_bytes, processes)
            least_bytes = None
        else:
            is_list_current = after_bytes == used_bytes
            least_bytes = min(used_bytes, after_bytes)
        if is_list_current:
            self.listed_at_bytes[uuid] = used_bytes
        return self._send_if_changed(Processes(time_ns, uuid, processes, used_bytes=least_bytes))

    def follow_tests(self, overlapping_tests: int) -> None:
        """Invalidates the process lists if the count of overlapping tests has changed.

        Parallel tests can pass memory from one process to another while the total stays the same.
        """
        if overlapping_tests == self._overlapping_tests:
            return
        self._overlapping_tests = overlapping_tests
        for uuid, latest in self._latest.items():
            if latest.processes:
                self.listed_at_bytes.pop(uuid, None)
                # Store an impossible size, so that the next list is sent even if it is unchanged.
                self._latest[uuid] = latest._replace(used_bytes=_NO_SIZE)

    def forget(self, uuid: str, time_ns: int) -> None:
        """Records that a device's processes are unknown, because it does not answer."""
        self._queue.pop(uuid, None)
        self.listed_at_bytes.pop(uuid, None)
        self._send_if_changed(Processes(time_ns, uuid, None))

    def clear_queue(self) -> None:
        """Empties the queue, so that a device that is no longer read cannot block the others."""
        self._queue.clear()

    def _read(self, device: Device, used_bytes: int | None) -> tuple[_ProcessList, int | None]:
        """Returns a device's processes, and its used memory just after they were listed. Raises Deferred."""
        source = self._source
        if not source.host.lock_budget.is_lifted:
            if used_bytes == 0:
                return (), 0
            may_be_in_use = used_bytes is None or used_bytes >= LEAST_CONTEXT_BYTES
            self._wait_for_turn(device.uuid, may_be_in_use)
        listed = source.read_processes(device, used_bytes)
        if listed is None:
            return None, None
        after_bytes = None if used_bytes is None else source.read_memory(device)
        largest = sorted(listed, key=_largest_first)[:_MAX_PROCESSES]
        return tuple(map(self._ownership.describe, largest)), after_bytes

    def _is_confirmed(self, uuid: str, used_bytes: int, processes: _ProcessList) -> bool:
        """Whether the same list was read twice at the same memory usage, or no list is available.

        A tool lists processes in a separate run, so one list may reflect a later moment than the reading.
        """
        earlier = self._unconfirmed.get(uuid)
        self._unconfirmed[uuid] = (used_bytes, processes)
        return processes is None or earlier == (used_bytes, processes)

    def _wait_for_turn(self, uuid: str, may_be_in_use: bool) -> None:
        """Puts a device in the queue, and raises Deferred unless it may be listed now."""
        self._queue[uuid] = may_be_in_use
        if not may_be_in_use and uuid not in self._latest:
            raise Deferred  # At the first tick, let an idle device wait in case a later device is in use.
        in_use = [queued for queued, is_in_use in self._queue.items() if is_in_use]
        first = in_use[0] if in_use else next(iter(self._queue))
        if first != uuid and self._source.host.lock_budget.is_scarce:
            raise Deferred

    def _send_if_changed(self, record: Processes) -> bool:
        """Sends a record unless it differs from the last only in its time. Returns whether it was sent."""
        latest = self._latest.get(record.uuid)
        if latest and latest[1:] == record[1:]:
            return False
        self._latest[record.uuid] = record
        self._send(record)
        return True


def _largest_first(process: Process) -> tuple[int, int]:
    """Sorts processes by their memory. Those whose memory is unknown come last."""
    if process.memory_bytes is None:
        return 0, process.pid
    return -process.memory_bytes, process.pid
