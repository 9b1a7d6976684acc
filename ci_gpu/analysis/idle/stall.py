"""Notices that memory is held and nothing changes. Light enough to run live in the sidecar."""

import re

from ci_gpu.analysis.devices.owners import DeviceOwners
from ci_gpu.analysis.idle.cause import is_working
from ci_gpu.model.devices import Device, Process
from ci_gpu.model.metrics import HostSample, Reading
from ci_gpu.model.records import Devices, Gap, Mark, MemoryReads, Processes, Record, RunStart, Sample
from ci_gpu.model.units import MIB, NS_PER_S
from ci_gpu.report.types import Stall
from ci_gpu.settings.thresholds import (
    STALL_POWER_DRIFT_SHARE,
    STALL_POWER_LIMIT_SHARE,
    STALL_SM_DRIFT,
    STALL_WORK_FOR_NS,
    WAITING_BELOW,
    idle_use_bytes,
)

# By the first 15 characters, which is all that the kernel keeps.
_COMPILERS = re.compile(
    r"cc1\w*|lto1.*|(.*-)?(gcc|g\+\+|cc|c\+\+|as|ld)(-\d+|\..*)?|clang.*|nvcc|cicc|ptxas|cudafe\+\+|nvlink|fatbinary"
    r"|hipcc|lld|llc|mold|rustc|icpx|ninja|make"
)
_FULL_PERCENT = 99  # a slice's utilization has decimals


class StallDetector:
    """A stall is every device standing still while the job holds memory on one. Unknown time is no stall.

    A neighbour's device does not count. The caller keeps `owners` up to date.
    """

    def __init__(self, after_ns: int, owners: DeviceOwners) -> None:
        self._owners = owners
        self.longest: Stall | None = None
        self.latest: Stall | None = None
        self._after_ns = after_ns
        self._start_run(NS_PER_S)

    def _start_run(self, interval_ns: int) -> None:
        self._silence_ns = interval_ns * 5 // 2  # one late tick is no gap
        self._changed_ns = self._working_since_ns = self._worked_ns = self._host_bytes = 0
        self._devices: dict[str, Device] = {}
        self._still: dict[str, Reading] = {}  # each device's reading when it last changed
        self._used_bytes: dict[str, int | None] = {}  # the latest, at a tick or between ticks
        self._seen_ns: dict[str, int] = {}
        self._not_the_jobs_bytes: dict[str, int] = {}
        self._processes: dict[str, tuple[Process, ...] | None] = {}

    def add(self, record: Record) -> bool:
        """True once a stall has been seen."""
        if type(record) is MemoryReads:
            self._add_reads(record)
        elif type(record) is Sample:
            self._add_sample(record)
        elif type(record) is Mark:
            self._add_mark(record)
        elif type(record) is HostSample:
            self._add_host(record)
        elif type(record) is Processes:
            self._processes |= {} if record.outdated else {record.uuid: record.processes}
        elif type(record) is Gap:
            self._add_gap(record)
        elif type(record) is Devices:
            self._devices = {u: d for u, d in self._devices.items() if d.vendor != record.vendor}
            self._devices |= {device.uuid: device for device in record.devices}
        elif type(record) is RunStart:
            self._start_run(record.interval_ns)
        return self.longest is not None

    def _add_gap(self, gap: Gap) -> None:
        if not gap.uuids or not self._owners.neighbours.issuperset(gap.uuids):
            self._changed_ns = max(self._changed_ns, gap.time_ns + gap.duration_ns)

    def _add_mark(self, mark: Mark) -> None:
        if mark.kind != "cancelled":
            self._changed_ns = max(self._changed_ns, mark.time_ns)
        if mark.kind == "began" and not self._not_the_jobs_bytes:
            self._not_the_jobs_bytes = {uuid: used or 0 for uuid, used in self._used_bytes.items()}

    def _add_host(self, host: HostSample) -> None:
        """Work on the host is progress. But a thread spins while it waits for a loaded device."""
        earlier_bytes = self._host_bytes
        self._host_bytes = host.memory_bytes or 0
        # Memory that grows shows a download where the network's figure may be a neighbour's.
        if not is_working(host) and not (
            earlier_bytes and host.cpu_cores and self._host_bytes - earlier_bytes >= MIB
        ):
            return
        loaded = {uuid for uuid, reading in self._still.items() if reading.utilization}
        if not _COMPILERS.fullmatch(host.process or "") and loaded - self._owners.neighbours:
            return
        if host.start_ns - self._worked_ns > NS_PER_S:
            self._working_since_ns = host.start_ns
        self._worked_ns = host.time_ns
        if host.time_ns - self._working_since_ns >= min(STALL_WORK_FOR_NS, self._after_ns // 4):
            self._changed_ns = max(self._changed_ns, host.time_ns)

    def _add_reads(self, reads: MemoryReads) -> None:
        if not reads.used_bytes.items() <= self._used_bytes.items():
            changed = {uuid for uuid, _ in reads.used_bytes.items() - self._used_bytes.items()}
            self._used_bytes.update(reads.used_bytes)
            if changed - self._owners.neighbours:
                self._changed_ns = max(self._changed_ns, reads.time_ns)

    def _add_sample(self, sample: Sample) -> None:
        time_ns, readings, _ = sample
        for reading in readings:
            uuid = reading.uuid
            if uuid in self._owners.neighbours:
                continue
            if time_ns - self._seen_ns.get(uuid, 0) > self._silence_ns or not self._stands_still(reading):
                self._still[uuid] = reading
                if time_ns > self._changed_ns:
                    self._changed_ns = time_ns
                used_bytes = reading.memory_used_bytes
                if used_bytes is not None and used_bytes < self._not_the_jobs_bytes.get(uuid, 0):
                    self._not_the_jobs_bytes[uuid] = used_bytes
            self._seen_ns[uuid] = time_ns
            self._used_bytes[uuid] = reading.memory_used_bytes
        if time_ns - self._changed_ns >= self._after_ns:
            self._confirm(time_ns)

    def _stands_still(self, reading: Reading) -> bool:
        still = self._still.get(reading.uuid)
        utilization = reading.utilization
        used_bytes = reading.memory_used_bytes
        if not still or used_bytes != still.memory_used_bytes:
            return False
        if utilization != still.utilization and (
            reading.sm_activity is None or min(utilization or 0, still.utilization or 0) < _FULL_PERCENT
        ):
            return False
        if used_bytes is None or (reading.memory_peak_bytes or 0) > used_bytes:
            return False
        if utilization is None:  # work cannot be ruled out, unless the device is empty
            return not self._held_bytes(reading)
        return self._spins(reading, still) if utilization else not reading.utilization_peak

    def _spins(self, reading: Reading, still: Reading) -> bool:
        """A hung collective shows full load, as steady work does, but flat counters or a low, flat power."""
        if reading.throttle_reasons or any(
            (getattr(reading, name) or 0) >= most for name, most in WAITING_BELOW.items()
        ):
            return False
        if reading.sm_activity is not None and reading.dram_activity is not None:
            if still.sm_activity is None:
                still = self._still[reading.uuid] = still._replace(sm_activity=reading.sm_activity)
            is_flat = abs(reading.sm_activity - (still.sm_activity or 0)) <= STALL_SM_DRIFT
            return is_flat and (reading.utilization or 0) >= _FULL_PERCENT
        if reading.power_w is None:  # a slow driver has no time for it at every tick
            return True
        if still.power_w is None:
            still = self._still[reading.uuid] = still._replace(power_w=reading.power_w)
        if not reading.power_w or not still.power_w:
            return False
        device = self._devices.get(reading.uuid)
        limit_w = device.inventory.get("power_limit_w") if device else None
        flat = abs(reading.power_w - still.power_w) <= still.power_w * STALL_POWER_DRIFT_SHARE
        return flat and not (limit_w and reading.power_w > limit_w * STALL_POWER_LIMIT_SHARE)

    def _held_bytes(self, reading: Reading) -> int:
        device = self._devices.get(reading.uuid)
        processes = self._processes.get(reading.uuid)
        if device is None or (processes and all(process.owner == "foreign" for process in processes)):
            return 0
        held_bytes = (reading.memory_used_bytes or 0) - self._not_the_jobs_bytes.get(reading.uuid, 0)
        return held_bytes if held_bytes > idle_use_bytes(device) else 0

    def _confirm(self, time_ns: int) -> None:
        uuids = [uuid for uuid in self._devices if uuid not in self._owners.neighbours]
        if not uuids or any(time_ns - self._seen_ns.get(uuid, 0) > self._silence_ns for uuid in uuids):
            return
        loaded = [self._still[uuid] for uuid in uuids if self._still[uuid].utilization]
        if any(each.power_w is None and each.sm_activity is None for each in loaded):
            return  # it may be steady work
        own = [self._still[uuid] for uuid in uuids if uuid not in self._owners.unknown]
        held = max(own, key=self._held_bytes, default=None)
        if held and self._held_bytes(held):
            self.latest = Stall(self._changed_ns, time_ns, held)
            if not self.longest or self.latest.duration_ns > self.longest.duration_ns:
                self.longest = self.latest
