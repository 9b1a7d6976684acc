"""Keeps each device's list of processes in step with its memory, as far as the lock budget allows."""

from collections.abc import Callable

from ci_gpu.devices.source import Deferred, Source
from ci_gpu.model.devices import Device, Process
from ci_gpu.model.records import Processes
from ci_gpu.model.units import MIB
from ci_gpu.sampler.probe.ownership import Ownership

_MAX_PROCESSES = 256
_LEAST_CONTEXT_BYTES = 32 * MIB
_UNLISTED = -1


class ProcessTracker:
    """A list is read when memory has changed. Until then the recording says that the last is outdated."""

    def __init__(self, source: Source, ownership: Ownership, send: Callable[[Processes], None]) -> None:
        self.listed_at_bytes: dict[str, int | None] = {}  # the use for which each device's list holds
        self.waiting: dict[str, bool] = {}  # oldest first; whether it has memory enough for a context
        self._source = source
        self._ownership = ownership
        self._send = send
        self._overlapping_tests = 0
        self._latest: dict[str, Processes] = {}
        self._unconfirmed: dict[str, tuple[int | None, tuple[Process, ...] | None]] = {}

    def update(self, device: Device, used_bytes: int | None, time_ns: int) -> bool:
        """Call it right after a reading, with the time of its record. Returns whether it sent a record."""
        uuid = device.uuid
        if used_bytes is not None and used_bytes == self.listed_at_bytes.get(uuid):
            return False
        self.listed_at_bytes[uuid] = _UNLISTED
        try:
            processes, steady_bytes = self._read(device, used_bytes)
        except Deferred:
            is_unchanged = used_bytes is None and uuid in self._latest  # as far as anyone can tell
            return not is_unchanged and self._tell(Processes(time_ns, uuid, None, outdated=True))
        self.waiting.pop(uuid, None)
        if steady_bytes == used_bytes or (
            steady_bytes is None and self._is_confirmed(uuid, used_bytes, processes)
        ):
            self.listed_at_bytes[uuid] = used_bytes
        least_bytes = None if None in (processes, steady_bytes) else min(used_bytes or 0, steady_bytes or 0)
        return self._tell(Processes(time_ns, uuid, processes, used_bytes=least_bytes))

    def follow_tests(self, overlapping_tests: int) -> None:
        """Tests that run side by side can hand memory over while its total stays the same."""
        if overlapping_tests != self._overlapping_tests:
            self._overlapping_tests = overlapping_tests
            for uuid, latest in self._latest.items():
                if latest.processes:
                    self.listed_at_bytes[uuid] = _UNLISTED
                    # So that the next is sent in any case.
                    self._latest[uuid] = latest._replace(used_bytes=_UNLISTED)

    def forget(self, uuid: str, time_ns: int) -> None:
        """For a device that does not answer."""
        self.waiting.pop(uuid, None)
        self.listed_at_bytes.pop(uuid, None)
        self._tell(Processes(time_ns, uuid, None))

    def _read(self, device: Device, used_bytes: int | None) -> tuple[tuple[Process, ...] | None, int | None]:
        """The processes, and the device's use once they are read."""
        source = self._source
        if not source.host.lock_budget.is_lifted:
            if used_bytes == 0:
                return (), 0
            self._take_turn(device.uuid, used_bytes is None or used_bytes >= _LEAST_CONTEXT_BYTES)
        listed = source.read_processes(device, used_bytes)
        if listed is None:
            return None, None
        largest = sorted(listed, key=lambda process: (-(process.memory_bytes or 0), process.pid))[
            :_MAX_PROCESSES
        ]
        after_bytes = source.read_memory(device) if used_bytes is not None else None
        return tuple(map(self._ownership.describe, largest)), after_bytes

    def _is_confirmed(self, uuid: str, used_bytes: int | None, processes: tuple[Process, ...] | None) -> bool:
        """A tool's list may be of a later moment than its reading, so it holds once both have come twice."""
        earlier = self._unconfirmed.get(uuid)
        self._unconfirmed[uuid] = (used_bytes, processes)
        return processes is None or earlier == (used_bytes, processes)

    def _take_turn(self, uuid: str, is_in_use: bool) -> None:
        """Those in use go first, and at the first tick the others wait, in case a later one is in use."""
        self.waiting[uuid] = is_in_use
        first = next((other for other, in_use in self.waiting.items() if in_use), next(iter(self.waiting)))
        is_early = not is_in_use and uuid not in self._latest
        if is_early or (first != uuid and self._source.host.lock_budget.is_scarce):
            raise Deferred

    def _tell(self, record: Processes) -> bool:
        latest = self._latest.get(record.uuid)
        if latest and latest[2:] == record[2:]:
            return False
        self._latest[record.uuid] = record
        self._send(record)
        return True
