"""Detects a stall: the job holds device memory, and nothing changes.

It is cheap enough to run live in the sidecar. An endless loop on the CPU looks like work on the host, so it
does not count as a stall.
"""

import re
from operator import attrgetter

from ci_gpu.analysis.devices.owners import DeviceOwners
from ci_gpu.analysis.figures import exceeds, reaches
from ci_gpu.analysis.idle.cause import is_working
from ci_gpu.model.devices import Device, Process
from ci_gpu.model.meters import known
from ci_gpu.model.metrics import HostSample, Reading
from ci_gpu.model.records import Devices, Gap, Mark, MemoryReads, Processes, Record, RunStart, Sample
from ci_gpu.model.units import MIB, NS_PER_S
from ci_gpu.report.types import Stall
from ci_gpu.settings.thresholds import idle_use_bytes

# A hung collective shows full utilization, just as steady work does. With performance counters, a device
# counts as waiting only if every metric here is below its threshold, and its SM activity varies by no more
# than _SM_DRIFT_POINTS.
_WAITING_BELOW = {
    "sm_activity": 30,  # NCCL's kernels take up to 32 SMs
    "tensor_activity": 0.5,
    "dram_activity": 0.5,
    "pcie_bytes_per_s": 200 * MIB,  # a kernel that waits polls the host's memory
    "link_bytes_per_s": 50 * MIB,
}
_SM_DRIFT_POINTS = 1
_FULL_PERCENT = 99  # not 100, because a slice's utilization is fractional
# Without counters, a device counts as waiting only if its power varies by no more than the first share, and
# stays within the second share of its power limit.
_POWER_DRIFT_SHARE = 0.05
_POWER_LIMIT_SHARE = 0.5

# Host work counts as progress only after this long, so that a watchdog's brief activity does not hide a hang.
_HOST_WORK_NS = 3 * NS_PER_S

# Matches process names, which the kernel truncates to 15 characters.
_COMPILERS = re.compile(
    r"cc1\w*|lto1.*|(.*-)?(gcc|g\+\+|cc|c\+\+|as|ld)(-\d+|\..*)?|clang.*|nvcc|cicc|ptxas|cudafe\+\+|nvlink|fatbinary"
    r"|hipcc|lld|llc|mold|rustc|icpx|ninja|make"
)


class StallDetector:
    """Finds periods of at least `after_ns` in which no device changes while the job holds device memory.

    Unsampled time never counts as a stall, and neighbours' devices are ignored. The caller must keep `owners`
    up to date.
    """

    def __init__(self, after_ns: int, owners: DeviceOwners) -> None:
        self.longest: Stall | None = None
        self.latest: Stall | None = None
        self._after_ns = after_ns
        self._owners = owners
        self._begin_run(NS_PER_S)

    def _begin_run(self, interval_ns: int) -> None:
        self._most_silence_ns = interval_ns * 5 // 2  # one late tick does not count as a gap
        self._changed_ns = 0  # the time of the latest sign of progress
        self._host_work_start_ns = 0
        self._host_work_end_ns = 0
        self._host_memory_bytes: int | None = None
        # The rest are by UUID.
        self._devices: dict[str, Device] = {}
        self._still: dict[str, Reading] = {}  # the reading at which the device last changed
        self._used_bytes: dict[str, int | None] = {}  # the latest, at a tick or between ticks
        self._read_ns: dict[str, int] = {}
        self._before_job_bytes: dict[str, int | None] = {}  # lowered whenever less is used
        self._processes: dict[str, tuple[Process, ...] | None] = {}

    def add(self, record: Record) -> bool:
        """Processes the next record, and returns whether any stall has been detected so far."""
        if type(record) is MemoryReads:
            self._add_reads(record)
        elif type(record) is Sample:
            self._add_sample(record)
        elif type(record) is Mark:
            self._add_mark(record)
        elif type(record) is HostSample:
            self._add_host(record)
        elif type(record) is Processes:
            if not record.outdated:
                self._processes[record.uuid] = record.processes
        elif type(record) is Gap:
            self._add_gap(record)
        elif type(record) is Devices:
            self._add_devices(record)
        elif type(record) is RunStart:
            self._begin_run(record.interval_ns)
        return self.longest is not None

    def _note_change(self, time_ns: int) -> None:
        if time_ns > self._changed_ns:
            self._changed_ns = time_ns

    def _add_devices(self, record: Devices) -> None:
        others = {uuid: device for uuid, device in self._devices.items() if device.vendor != record.vendor}
        self._devices = others | {device.uuid: device for device in record.devices}

    def _add_gap(self, gap: Gap) -> None:
        is_only_neighbours = bool(gap.uuids) and self._owners.neighbours.issuperset(gap.uuids)
        if not is_only_neighbours:
            self._note_change(gap.time_ns + gap.duration_ns)

    def _add_mark(self, mark: Mark) -> None:
        if mark.kind != "cancelled":
            self._note_change(mark.time_ns)
        if mark.kind == "began" and not self._before_job_bytes:
            self._before_job_bytes = dict(self._used_bytes)

    def _add_reads(self, reads: MemoryReads) -> None:
        if reads.used_bytes.items() <= self._used_bytes.items():
            return  # the usual case: nothing changed
        changed_uuids = {uuid for uuid, _ in reads.used_bytes.items() - self._used_bytes.items()}
        self._used_bytes.update(reads.used_bytes)
        if changed_uuids - self._owners.neighbours:
            self._note_change(reads.time_ns)

    def _add_host(self, host: HostSample) -> None:
        """Counts work on the host as progress, once it has lasted long enough."""
        has_grown = self._has_host_memory_grown(host)
        self._host_memory_bytes = host.memory_bytes
        if not has_grown and not is_working(host):
            return
        if self._may_be_waiting_for_device(host):
            return
        if host.start_ns - self._host_work_end_ns > NS_PER_S:
            self._host_work_start_ns = host.start_ns
        self._host_work_end_ns = host.time_ns
        if host.time_ns - self._host_work_start_ns >= min(_HOST_WORK_NS, self._after_ns // 4):
            self._note_change(host.time_ns)

    def _has_host_memory_grown(self, host: HostSample) -> bool:
        """Whether the job's host memory grew.

        That reveals a download even if the network figure is shared.
        """
        if not self._host_memory_bytes or not host.cpu_cores:
            return False
        return reaches(host.memory_bytes, self._host_memory_bytes + MIB)

    def _may_be_waiting_for_device(self, host: HostSample) -> bool:
        """Whether the CPU use may be a thread spinning on a busy device. A compiler always counts as work."""
        if host.process and _COMPILERS.fullmatch(host.process):
            return False
        loaded_uuids = {uuid for uuid, reading in self._still.items() if reading.utilization}
        return bool(loaded_uuids - self._owners.neighbours)

    def _add_sample(self, sample: Sample) -> None:
        time_ns = sample.time_ns
        heard_since_ns = time_ns - self._most_silence_ns
        for reading in sample.readings:
            uuid = reading.uuid
            if uuid in self._owners.neighbours:
                continue
            if self._read_ns.get(uuid, 0) < heard_since_ns or not self._stands_still(reading):
                self._still[uuid] = reading
                if time_ns > self._changed_ns:
                    self._changed_ns = time_ns
                if self._before_job_bytes.get(uuid):
                    self._lower_use_before_job(reading)
            self._read_ns[uuid] = time_ns
            self._used_bytes[uuid] = reading.memory_used_bytes
        if time_ns - self._changed_ns >= self._after_ns:
            self._confirm(time_ns)

    def _lower_use_before_job(self, reading: Reading) -> None:
        """Caps the memory attributed to processes from before the job at the device's current usage."""
        used_bytes = reading.memory_used_bytes
        if used_bytes is not None and exceeds(self._before_job_bytes[reading.uuid], used_bytes):
            self._before_job_bytes[reading.uuid] = used_bytes

    def _stands_still(self, reading: Reading) -> bool:
        """Whether the reading shows that the device has done nothing since it last changed."""
        still = self._still.get(reading.uuid)
        used_bytes = reading.memory_used_bytes
        if still is None or used_bytes != still.memory_used_bytes:
            return False
        if reading.utilization != still.utilization and not _are_both_full(reading, still):
            return False
        if used_bytes is None or exceeds(reading.memory_peak_bytes, used_bytes):
            return False
        if reading.utilization is None:  # work cannot be ruled out, unless the device is empty
            return not self._held_bytes(reading)
        if reading.utilization == 0:
            return not reading.utilization_peak
        return self._is_spinning(reading, still)

    def _is_spinning(self, reading: Reading, still: Reading) -> bool:
        """Whether a device that shows load is only waiting, as in a hung collective."""
        if reading.throttle_reasons:
            return False
        if any(reaches(getattr(reading, name), level) for name, level in _WAITING_BELOW.items()):
            return False
        if reading.sm_activity is not None and reading.dram_activity is not None:
            is_flat = self._is_sm_activity_flat(reading.sm_activity, still)
            return is_flat and reaches(reading.utilization, _FULL_PERCENT)
        if reading.power_w is None:  # with a slow driver, power is not read at every tick
            return True
        return self._is_power_low_and_flat(reading.power_w, still)

    def _is_sm_activity_flat(self, sm_activity: float, still: Reading) -> bool:
        if still.sm_activity is None:  # keep the first value as the reference for later ones
            self._still[still.uuid] = still._replace(sm_activity=sm_activity)
            return True
        return abs(sm_activity - still.sm_activity) <= _SM_DRIFT_POINTS

    def _is_power_low_and_flat(self, power_w: float, still: Reading) -> bool:
        first_power_w = still.power_w
        if first_power_w is None:  # keep the first value as the reference for later ones
            first_power_w = power_w
            self._still[still.uuid] = still._replace(power_w=power_w)
        if power_w == 0:
            return False  # the card does not measure it
        if abs(power_w - first_power_w) > first_power_w * _POWER_DRIFT_SHARE:
            return False
        device = self._devices.get(still.uuid)
        limit_w = device.inventory.get("power_limit_w") if device else None
        if not limit_w:
            return True
        return power_w <= limit_w * _POWER_LIMIT_SHARE

    def _held_bytes(self, reading: Reading) -> int:
        """The memory that the job is known to hold on the device, or 0 if that is within the idle level."""
        device = self._devices.get(reading.uuid)
        if device is None or reading.memory_used_bytes is None:
            return 0
        processes = self._processes.get(reading.uuid)
        if processes and all(process.owner == "foreign" for process in processes):
            return 0
        held_bytes = reading.memory_used_bytes
        before_job_bytes = self._before_job_bytes.get(reading.uuid)
        if before_job_bytes is not None:
            held_bytes -= before_job_bytes
        return held_bytes if held_bytes > idle_use_bytes(device) else 0

    def _confirm(self, time_ns: int) -> None:
        """Records a stall that lasts until `time_ns`, if the readings prove that the quiet period is one."""
        uuids = [uuid for uuid in self._devices if uuid not in self._owners.neighbours]
        if any(time_ns - self._read_ns.get(uuid, 0) > self._most_silence_ns for uuid in uuids):
            return
        readings = [self._still[uuid] for uuid in uuids]
        if any(map(_may_be_steady_work, readings)):
            return
        jobs_readings = [reading for reading in readings if reading.uuid not in self._owners.unknown]
        fullest = max(filter(self._held_bytes, jobs_readings), key=self._held_bytes, default=None)
        if fullest is None:
            return
        if fullest.memory_used_bytes is None or fullest.utilization is None:
            return
        stall = Stall(self._changed_ns, time_ns, fullest.uuid, fullest.memory_used_bytes, fullest.utilization)
        self.latest = stall
        self.longest = max(known([self.longest, stall]), key=attrgetter("duration_ns"))


def _are_both_full(reading: Reading, still: Reading) -> bool:
    """Whether both readings show full load, on a device whose counters can reveal real work."""
    if reading.sm_activity is None:
        return False
    return reaches(reading.utilization, _FULL_PERCENT) and reaches(still.utilization, _FULL_PERCENT)


def _may_be_steady_work(reading: Reading) -> bool:
    """Whether the device shows load, with no power or counters to distinguish work from waiting."""
    if not reading.utilization:
        return False
    return reading.power_w is None and reading.sm_activity is None
