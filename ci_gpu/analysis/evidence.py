"""What the findings' rules and the verdict look at, and the questions that several of them ask."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ci_gpu.analysis.figures import lower_bound
from ci_gpu.analysis.observations import DeviceObservations, Observations
from ci_gpu.model.devices import Process
from ci_gpu.model.meters import known
from ci_gpu.model.records import Fault
from ci_gpu.model.units import format_size
from ci_gpu.report.coverage import is_known
from ci_gpu.report.names import count, describe_process, device_labels, listing, quoted
from ci_gpu.report.types import DeviceReport, MemoryUse, Report, Stretch, TestReport
from ci_gpu.settings.declarations import Settings
from ci_gpu.settings.thresholds import HEADROOM_SHARE, MEMORY_NOISE_BYTES, idle_use_bytes


class Statement(NamedTuple):
    """What a rule says when its finding holds."""

    message: str  # what was seen and what to do, in plain text with names in double quotes
    uuids: Sequence[str] = ()  # the devices that it is about, the worst first
    when: Stretch | None = None  # where it shows best; None if it is about the whole job


class Evidence(NamedTuple):
    """A report, with the settings and the observations from which its findings and verdict are drawn."""

    report: Report
    settings: Settings
    observed: Observations = Observations()
    may_name_neighbours: bool = True  # False for messages that are sent to a collector

    @property
    def devices(self) -> list[DeviceReport]:
        """The devices that are known to be the job's. Nothing is concluded from any other."""
        return [device for device in self.report.devices if not device.owner_is_unknown]

    @property
    def faults(self) -> list[Fault]:
        """The faults of the devices that are known to be the job's."""
        unknown_uuids = {device.uuid for device in self.report.devices if device.owner_is_unknown}
        return [fault for fault in self.report.faults if fault.uuid not in unknown_uuids]

    def observed_on(self, device: DeviceReport) -> DeviceObservations:
        """The observations of one device."""
        return self.observed.devices[device.uuid]

    def describe(self, processes: Sequence[Process], most: int = 3) -> str:
        """Lists processes by name, or only counts them where that could give a neighbour's name away."""
        if self.may_name_neighbours or all(process.owner == "job" for process in processes):
            return listing(list(map(describe_process, processes)), most)
        text = count(len(processes), "process", "processes")
        sizes_bytes = [process.memory_bytes for process in processes]
        if all(sizes_bytes):
            text += f" ({format_size(sum(known(sizes_bytes)))})"
        return text

    def name(self, *uuids: str) -> str:
        """Names devices, as "GPU 0 and GPU 1"."""
        labels = device_labels(self.report)
        return listing([labels.get(uuid, quoted(uuid)) for uuid in uuids])

    def likewise(self, uuids: Sequence[str]) -> str:
        """Names all devices but the first, as " (likewise GPU 1)", after the figures of the first alone."""
        return f" (likewise {self.name(*uuids[1:])})" if len(uuids) > 1 else ""

    def during(self, time_ns: int, uuid: str = "", *, using_memory: bool = False) -> str:
        """Says what ran at that time, as ' in test "a"' or ' in phase "b"'. It is empty if nothing is known.

        The heaviest tests on that device come first. With `using_memory`, only those that may have had
        memory there are named.
        """
        tests = [test for test in self.report.tests if test.was_running_at(time_ns)]
        if using_memory:
            tests = [test for test in tests if self._may_have_memory_on(test, uuid)]
        if tests:
            tests.sort(key=lambda test: (test.fullest_uuid != uuid, -lower_bound(test.memory_need_bytes)))
            return in_tests([test.id for test in tests])
        phase = self.report.phase_at(time_ns)
        return f" in phase {quoted(phase.name)}" if phase else ""

    def is_filled_by_packing(self, used_bytes: int, time_ns: int) -> bool:
        """Whether packed tests took that much only together, which is what packing is for."""
        packed = (test for test in self.report.tests if test.packing == "beside")
        running = [test for test in packed if test.was_running_at(time_ns)]
        if len(running) < 2:
            return False
        heaviest_bytes = max(known(test.memory_held_bytes for test in running), default=0)
        return heaviest_bytes * (1 + HEADROOM_SHARE) < used_bytes

    def _may_have_memory_on(self, test: TestReport, uuid: str) -> bool:
        size_bytes = test.memory_peak_bytes if test.memory_need_bytes is None else test.memory_need_bytes
        if size_bytes == 0:
            return False
        if not test.overlapped or len(self.report.devices) == 1:
            return True
        # Beside other tests, only its need tells which device it was on.
        return test.memory_need_bytes is not None and test.fullest_uuid == uuid


def moment(time_ns: int) -> Stretch:
    """One moment, as a statement's `when`."""
    return Stretch(time_ns, time_ns)


def in_tests(ids: Sequence[str]) -> str:
    """Names tests at the end of a clause, as ' in test "a"'. It is empty if there are none."""
    if not ids:
        return ""
    noun = "test" if len(ids) == 1 else "tests"
    return f" in {noun} {listing(list(map(quoted, ids)), most=2)}"


def uuids_of(devices: Iterable[DeviceReport]) -> list[str]:
    """The devices' UUIDs, in the same order."""
    return [device.uuid for device in devices]


def largest_first(processes: Iterable[Process]) -> list[Process]:
    """Sorts processes by their memory. Those whose memory is unknown come last."""
    return sorted(processes, key=lambda process: -lower_bound(process.memory_bytes))


def shows_use(device: DeviceReport) -> bool:
    """Whether the device worked, or had more memory taken than when idle and than before the job."""
    if device.utilization_peak:
        return True
    if device.memory_peak_bytes is None:
        return False
    unused_bytes: float = idle_use_bytes(device)
    if device.before_job:
        unused_bytes = max(unused_bytes, device.before_job.used_bytes)
    # Any rise above the lowest tick is use too. Without a tick, the device may have been empty.
    lowest_bytes = device.memory_used_bytes.min if device.memory_used_bytes else 0
    return device.memory_peak_bytes > min(unused_bytes, lowest_bytes) + MEMORY_NOISE_BYTES


def usable_bytes(device: DeviceReport) -> int | None:
    """The device's total memory, less what its driver is known to reserve."""
    if device.memory_total_bytes is None:
        return None
    if device.memory_reserved_bytes is None:
        return device.memory_total_bytes
    return device.memory_total_bytes - device.memory_reserved_bytes


def was_read_enough(device: DeviceReport) -> bool:
    """Whether its utilization and its memory are both known well enough to argue from a lack of use."""
    return is_known(device, "utilization") and is_known(device, "memory")


def taken_before_job(device: DeviceReport) -> MemoryUse | None:
    """What was used of the device before the job began, if that is known and more than its idle use."""
    if device.before_job and device.before_job.used_bytes > idle_use_bytes(device):
        return device.before_job
    return None
