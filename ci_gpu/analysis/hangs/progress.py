"""Keeps the time of a job's latest sign of progress, on its devices or on its host.

Some activity proves nothing. A busy CPU may be an endless loop, and a device at a flat load may be a hung
collective. Such activity is kept apart, as a doubt that only the job's stacks can settle.

These count as progress:

- A device's memory, utilization or power changes.
- A test, a phase or a Python process starts or ends.
- A compiler runs, the disk or the network is busy, or the job's memory grows.
- The job's stacks move.

Without stacks, a hang is therefore found only if the job holds device memory and does no work. Work that is
out of sight, as behind a `docker run` that `--container` does not name, is a doubt too.
"""

import re
from itertools import compress
from operator import attrgetter

from ci_gpu.analysis.devices.owners import DeviceOwners
from ci_gpu.analysis.figures import exceeds, reaches
from ci_gpu.analysis.idle.cause import is_cpu_busy, is_transferring
from ci_gpu.model.devices import Device, Process
from ci_gpu.model.metrics import HostSample, Reading
from ci_gpu.model.records import Devices, Gap, Mark, MemoryReads, Processes, Record, Sample
from ci_gpu.model.units import MIB, NS_PER_S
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
_POWER_DRIFT_SHARE = 0.05  # without counters, a device whose power varies by more than this is at work

# Host work counts as progress only after this long, so that a watchdog's brief activity does not hide a hang.
_HOST_WORK_NS = 3 * NS_PER_S

# Matches process names, which the kernel truncates to 15 characters.
_COMPILERS = re.compile(
    r"cc1\w*|lto1.*|(.*-)?(gcc|g\+\+|cc|c\+\+|as|ld)(-\d+|\..*)?|clang.*|nvcc|cicc|ptxas|cudafe\+\+|nvlink|fatbinary"
    r"|hipcc|lld|llc|mold|rustc|icpx|ninja|make"
)
_utilization = attrgetter("utilization")


class _Streak:
    """Tells whether one kind of work on the host has gone on for long enough to count."""

    def __init__(self, least_ns: int) -> None:
        self._least_ns = least_ns
        self._start_ns = 0
        self._end_ns = 0

    def extend(self, host: HostSample) -> bool:
        """Adds a sample that shows the work, and returns whether the work now counts."""
        start_ns = host.start_ns
        if start_ns - self._end_ns > NS_PER_S:
            self._start_ns = start_ns
        self._end_ns = host.time_ns
        return host.time_ns - self._start_ns >= self._least_ns


class SignsOfProgress:
    """The signs of progress in one run.

    Unsampled time counts as progress, and neighbours' devices are ignored. The caller must keep `owners` up
    to date.
    """

    def __init__(self, interval_ns: int, stall_after_ns: int, owners: DeviceOwners) -> None:
        self.changed_ns = 0  # the time of the latest sign of progress
        self.doubted_ns = 0  # the time of the latest activity that may or may not be progress
        self.misses_work = False  # some of the job's work is out of sight, as under `docker run`
        self._owners = owners
        self._most_silence_ns = interval_ns * 5 // 2  # one late tick does not count as a gap
        least_work_ns = min(_HOST_WORK_NS, stall_after_ns // 4)
        self._sure_work = _Streak(least_work_ns)
        self._any_work = _Streak(least_work_ns)
        self._host_memory_bytes: int | None = None
        # The rest are by UUID.
        self._devices: dict[str, Device] = {}
        self._still: dict[str, Reading] = {}  # the reading at which the device last changed
        self._used_bytes: dict[str, int | None] = {}  # the latest, at a tick or between ticks
        self._read_ns: dict[str, int] = {}
        self._before_job_bytes: dict[str, int | None] = {}  # lowered whenever less is used
        self._processes: dict[str, tuple[Process, ...] | None] = {}

    @property
    def quiet_since_ns(self) -> int:
        """Since when the job has certainly done nothing."""
        return max(self.changed_ns, self.doubted_ns)

    def add(self, record: Record) -> None:
        """Processes the next record."""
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

    def note_change(self, time_ns: int) -> None:
        """Notes a sign of progress."""
        if time_ns > self.changed_ns:
            self.changed_ns = time_ns

    def is_loaded(self) -> bool:
        """Whether any of the job's devices shows load."""
        # Built-ins save a loop in Python at each sample of the host.
        utilizations = map(_utilization, self._still.values())
        loaded_uuids = compress(self._still.keys(), utilizations)
        return not self._owners.neighbours.issuperset(loaded_uuids)

    def holder_pids(self) -> frozenset[int]:
        """The job's processes that hold a device."""
        processes = [process for listed in self._processes.values() if listed for process in listed]
        return frozenset(process.pid for process in processes if process.owner == "job")

    def fullest(self, time_ns: int) -> Reading | None:
        """The reading of the device on which the job holds most. None unless all were read just now."""
        uuids = [uuid for uuid in self._devices if uuid not in self._owners.neighbours]
        if any(time_ns - self._read_ns.get(uuid, 0) > self._most_silence_ns for uuid in uuids):
            return None
        readings = [self._still[uuid] for uuid in uuids if uuid not in self._owners.unknown]
        return max(readings, key=self.held_bytes, default=None)

    def _add_devices(self, record: Devices) -> None:
        others = {uuid: device for uuid, device in self._devices.items() if device.vendor != record.vendor}
        self._devices = others | {device.uuid: device for device in record.devices}

    def _add_gap(self, gap: Gap) -> None:
        is_only_neighbours = bool(gap.uuids) and self._owners.neighbours.issuperset(gap.uuids)
        if not is_only_neighbours:
            self.note_change(gap.time_ns + gap.duration_ns)

    def _add_mark(self, mark: Mark) -> None:
        if mark.kind != "cancelled":
            self.note_change(mark.time_ns)
        if mark.kind == "began" and not self._before_job_bytes:
            self._before_job_bytes = dict(self._used_bytes)

    def _add_reads(self, reads: MemoryReads) -> None:
        if reads.used_bytes == self._used_bytes:
            return  # the usual case: nothing changed
        for uuid, size_bytes in reads.used_bytes.items():
            if size_bytes == self._used_bytes.get(uuid):
                continue
            self._used_bytes[uuid] = size_bytes
            if uuid not in self._owners.neighbours:
                self.note_change(reads.time_ns)

    def _add_host(self, host: HostSample) -> None:
        """Counts work on the host as progress, or as a doubt, once it has lasted long enough."""
        has_grown = self._has_host_memory_grown(host)
        self._host_memory_bytes = host.memory_bytes
        self.misses_work = host.misses_work
        is_sure = has_grown or is_transferring(host)
        if not is_sure:
            if not is_cpu_busy(host):
                return
            is_sure = bool(host.process and _COMPILERS.fullmatch(host.process))
        if is_sure and self._sure_work.extend(host):
            self.note_change(host.time_ns)
        # Beside a device that shows load, the CPU use may be a thread that waits for the device.
        if self._any_work.extend(host) and not self.is_loaded():
            self.doubted_ns = host.time_ns

    def _has_host_memory_grown(self, host: HostSample) -> bool:
        """Whether the job's host memory grew.

        That reveals a download even if the network figure is shared.
        """
        if not self._host_memory_bytes or not host.cpu_cores:
            return False
        return reaches(host.memory_bytes, self._host_memory_bytes + MIB)

    def _add_sample(self, sample: Sample) -> None:
        time_ns = sample.time_ns
        heard_since_ns = time_ns - self._most_silence_ns
        for reading in sample.readings:
            uuid = reading.uuid
            if uuid in self._owners.neighbours:
                continue
            follows_gap = self._read_ns.get(uuid, 0) < heard_since_ns
            if follows_gap or not self._stands_still(reading):
                self._still[uuid] = reading
                if time_ns > self.changed_ns:  # `note_change` in place, which saves a call for each reading
                    self.changed_ns = time_ns
                if self._before_job_bytes.get(uuid):
                    self._lower_use_before_job(reading)
            elif reading.utilization and not _has_counters(self._still[uuid]):
                self.doubted_ns = time_ns
            self._read_ns[uuid] = time_ns
            self._used_bytes[uuid] = reading.memory_used_bytes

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
        utilization = reading.utilization
        if utilization != still.utilization and not _are_both_full(reading, still):
            return False
        peak_bytes = reading.memory_peak_bytes
        if used_bytes is None or (peak_bytes and peak_bytes > used_bytes):
            return False
        if utilization == 0:
            return not reading.utilization_peak
        if utilization is None:  # work cannot be ruled out, unless the device is empty
            return not self.held_bytes(reading)
        return self._may_be_waiting(reading, still)

    def _may_be_waiting(self, reading: Reading, still: Reading) -> bool:
        """Whether a device that shows load may be only waiting, as in a hung collective."""
        if reading.throttle_reasons:
            return False
        if any(reaches(getattr(reading, name), level) for name, level in _WAITING_BELOW.items()):
            return False
        if _has_counters(reading):
            is_flat = self._is_sm_activity_flat(reading, still)
            return is_flat and reaches(reading.utilization, _FULL_PERCENT)
        if reading.power_w is None:  # with a slow driver, power is not read at every tick
            return True
        return self._is_power_flat(reading.power_w, still)

    def _is_sm_activity_flat(self, reading: Reading, still: Reading) -> bool:
        if still.sm_activity is None or reading.sm_activity is None:
            # Keep the first values as the reference for later ones.
            first = still._replace(sm_activity=reading.sm_activity, dram_activity=reading.dram_activity)
            self._still[still.uuid] = first
            return True
        return abs(reading.sm_activity - still.sm_activity) <= _SM_DRIFT_POINTS

    def _is_power_flat(self, power_w: float, still: Reading) -> bool:
        if still.power_w is None:  # keep the first value as the reference for later ones
            self._still[still.uuid] = still._replace(power_w=power_w)
            return True
        return abs(power_w - still.power_w) <= still.power_w * _POWER_DRIFT_SHARE

    def held_bytes(self, reading: Reading) -> int:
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


def _are_both_full(reading: Reading, still: Reading) -> bool:
    """Whether both readings show full load, on a device whose counters can reveal real work."""
    if reading.sm_activity is None:
        return False
    return reaches(reading.utilization, _FULL_PERCENT) and reaches(still.utilization, _FULL_PERCENT)


def _has_counters(reading: Reading) -> bool:
    """Whether the reading has the performance counters that tell work from waiting."""
    return reading.sm_activity is not None and reading.dram_activity is not None
