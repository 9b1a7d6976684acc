"""Decides which of a host's devices belong to the job, when no container, mask or setting specifies that.

It is cheap enough to run live in the sidecar.
"""

from collections import Counter
from collections.abc import Collection

from ci_gpu.analysis.devices.framework_devices import uuid_for
from ci_gpu.analysis.figures import exceeds
from ci_gpu.model.devices import Device, Process
from ci_gpu.model.records import (
    Counters,
    Devices,
    Failure,
    Fault,
    Gap,
    Mark,
    MemoryReads,
    Processes,
    Record,
    RunStart,
    Sample,
)
from ci_gpu.settings.thresholds import idle_use_bytes, is_neighbour


class DeviceOwners:
    """Classifies one host's devices as the job's, a neighbour's or unknown, from the records so far.

    If the host has one device, or shows no sign of a neighbour, all devices belong to the job. Otherwise a
    device belongs to the job if the job was given it or used it. A device belongs to a neighbour if only
    foreign processes used it, and the job used a different device. The owner of every other device is
    unknown. All the sets in this class hold device UUIDs.
    """

    def __init__(self) -> None:
        self.neighbours: frozenset[str] = frozenset()
        self.unknown: frozenset[str] = frozenset()
        self.used_by_job: set[str] = set()
        self.devices: dict[str, Device] = {}
        self.hardware_faults: Counter[str] = Counter()
        self._given: set[str] = set()  # assigned to the job by a container, a mask or a setting
        self._used_by_foreign: set[str] = set()
        self._used_by_unknown: set[str] = set()
        self._used_by_possible_neighbour: set[str] = set()
        self._taken_before_job: set[str] = set()
        self._unlisted: set[str] = set()  # devices whose latest process list could not be read
        self._unread: set[str] = set()  # devices with no reading yet in this run
        # The time of this run's first reading, for devices that it found in use.
        self._taken_at_ns: dict[str, int] = {}
        self._is_in_container = False

    def add(self, record: Record) -> None:
        """Processes the next record, and updates `neighbours` and `unknown`."""
        if type(record) is Sample:
            if self._unread or self._unlisted:  # otherwise a sample adds no information
                self._add_sample(record)
        elif type(record) is Mark:
            self._add_mark(record)
        elif type(record) is Processes:
            self._add_list(record)
        elif type(record) is Devices:
            self._add_devices(record)
        elif type(record) is Failure:
            self._add_failure(record)
        elif type(record) is Fault:
            self._add_fault(record)
        elif type(record) is RunStart:
            self._begin_run(record)

    def is_in_doubt(self, uuid: str) -> bool:
        """Whether the device belongs, or may belong, to a neighbour."""
        return uuid in self.unknown or uuid in self.neighbours

    def has_only_known_owners(self, uuid: str) -> bool:
        """Whether the owner of every process seen on the device is known."""
        return uuid not in self._used_by_unknown

    def _begin_run(self, run: RunStart) -> None:
        self._is_in_container = "container.id" in run.job.resource
        self._unread = set(self.devices)
        self._unlisted = set()
        self._taken_at_ns = {}

    def _add_devices(self, record: Devices) -> None:
        for device in record.devices:
            if device.uuid not in self.devices:
                self._unread.add(device.uuid)
            self.devices[device.uuid] = device
            if record.narrowed_by:
                self._given.add(device.uuid)
        self._decide()

    def _add_sample(self, sample: Sample) -> None:
        for reading in sample.readings:
            device = self.devices.get(reading.uuid)
            if device is None:
                continue
            if exceeds(reading.memory_used_bytes, idle_use_bytes(device)):
                if device.uuid in self._unread:
                    self._taken_at_ns[device.uuid] = sample.time_ns
                if device.uuid in self._unlisted:
                    self._note(self._used_by_unknown, device.uuid)
            self._unread.discard(device.uuid)

    def _add_mark(self, mark: Mark) -> None:
        if mark.kind == "began":
            self._begin_job(mark.time_ns)
        for counters in mark.counters:
            if counters.is_used:
                self._add_counters(counters)

    def _begin_job(self, time_ns: int) -> None:
        if self._is_in_container:
            return  # a container cannot see who holds the memory, and its devices belong to the job
        for uuid, taken_at_ns in self._taken_at_ns.items():
            if taken_at_ns <= time_ns:
                self._note(self._taken_before_job, uuid)

    def _add_failure(self, failure: Failure) -> None:
        if failure.counters:
            self._add_counters(failure.counters)

    def _add_fault(self, fault: Fault) -> None:
        if fault.blame == "hardware":
            self.hardware_faults[fault.uuid] += 1

    def _add_counters(self, counters: Counters) -> None:
        if len(self.used_by_job) >= len(self.devices):
            return  # all devices are known to be used, so skip the look-up for each test
        uuid = uuid_for(counters, self.devices)
        if uuid:
            self._note(self.used_by_job, uuid)

    def _add_list(self, listed: Processes) -> None:
        if listed.outdated:
            return
        if listed.processes is None:
            self._unlisted.add(listed.uuid)
            return
        self._unlisted.discard(listed.uuid)
        for process in listed.processes:
            if process.owner == "job":
                self._note(self.used_by_job, listed.uuid)
            elif process.owner == "unknown":
                self._note(self._used_by_unknown, listed.uuid)
                if self._may_be_neighbour(process):
                    self._note(self._used_by_possible_neighbour, listed.uuid)
            elif is_neighbour(process):
                self._note(self._used_by_foreign, listed.uuid)

    def _may_be_neighbour(self, process: Process) -> bool:
        """Whether a process of unknown owner may be a neighbour's.

        That requires that the process was inspected, and would have carried a sign of the job if it were the
        job's.
        """
        if self._is_in_container or not process.lineage:
            return False
        # A container that the job starts inherits no sign of the job, so its processes prove nothing
        # unless another job is there. They are recognized by having a different pid inside the container.
        own_pid, _, _ = process.lineage[0].partition(":")
        if own_pid != str(process.pid) and not process.is_contested:
            return False
        return is_neighbour(process._replace(owner="foreign"))

    def _note(self, uuids: set[str], uuid: str) -> None:
        """Adds a device to one of the sets, and reclassifies the devices if the set changed."""
        if uuid not in uuids:
            uuids.add(uuid)
            self._decide()

    def _decide(self) -> None:
        """Works out `neighbours` and `unknown` from the other sets."""
        unclaimed = self._unclaimed()
        self.neighbours = frozenset()
        if self.used_by_job:
            self.neighbours = frozenset((unclaimed & self._used_by_foreign) - self._used_by_unknown)
        self.unknown = frozenset(unclaimed - self.neighbours)

    def _unclaimed(self) -> set[str]:
        """The devices that the job neither was given nor used. Empty if there is no sign of a neighbour."""
        if len(self.devices) < 2:
            return set()
        not_given = self.devices.keys() - self._given
        unclaimed = not_given - self.used_by_job
        surely_shared = not_given & self._used_by_foreign
        perhaps_shared = unclaimed & (self._taken_before_job | self._used_by_possible_neighbour)
        return unclaimed if surely_shared or perhaps_shared else set()


def without_devices(record: Record, uuids: Collection[str]) -> Record | None:
    """Removes these devices from a record. Returns None if the record concerns only these devices."""
    if not uuids:
        return record
    if type(record) is Sample:
        readings = tuple(reading for reading in record.readings if reading.uuid not in uuids)
        return record._replace(readings=readings) if readings else None
    if type(record) is MemoryReads:
        used_bytes = {uuid: size for uuid, size in record.used_bytes.items() if uuid not in uuids}
        return record._replace(used_bytes=used_bytes) if used_bytes else None
    if type(record) is Devices:
        devices = tuple(device for device in record.devices if device.uuid not in uuids)
        return record._replace(devices=devices)
    if type(record) is Gap and record.uuids:
        other_uuids = tuple(uuid for uuid in record.uuids if uuid not in uuids)
        return record._replace(uuids=other_uuids) if other_uuids else None
    if isinstance(record, Processes | Fault):
        return None if record.uuid in uuids else record
    return record
