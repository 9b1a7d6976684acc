"""The input to the findings and the verdict, with helpers that several of their rules share."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ci_gpu.analysis.figures import lower_bound
from ci_gpu.analysis.observations import DeviceObservations, Observations
from ci_gpu.model.devices import Process
from ci_gpu.model.meters import known
from ci_gpu.model.phrasing import count, listing, quoted
from ci_gpu.model.records import Fault
from ci_gpu.model.units import format_size
from ci_gpu.report.coverage import is_known
from ci_gpu.report.names import describe_process, device_labels
from ci_gpu.report.types import DeviceReport, MemoryUse, Report, Stretch, TestReport
from ci_gpu.settings.declarations import Settings
from ci_gpu.settings.thresholds import HEADROOM_SHARE, MEMORY_NOISE_BYTES, idle_use_bytes


class Statement(NamedTuple):
    """The output of a rule whose finding applies."""

    message: str  # what was seen and what to do, in plain text with names in double quotes
    uuids: Sequence[str] = ()  # the devices that it is about, the worst first
    when: Stretch | None = None  # the time that shows the problem best; None if it concerns the whole job
    tests: Sequence[str] = ()  # the ids of the tests that it is about, the most involved first


class Evidence(NamedTuple):
    """A report, with the settings and the observations from which its findings and verdict are drawn."""

    report: Report
    settings: Settings
    observed: Observations = Observations()
    may_name_neighbours: bool = True  # False for messages that are sent to a collector

    @property
    def devices(self) -> list[DeviceReport]:
        """The devices that are known to belong to the job. No conclusion is drawn from other devices."""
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
        """Lists processes by name, or only counts them if that could reveal a neighbour's process name."""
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
        """Names all devices but the first, as " (likewise GPU 1)", to follow the first device's figures."""
        return f" (likewise {self.name(*uuids[1:])})" if len(uuids) > 1 else ""

    def tests_at(self, time_ns: int, uuid: str = "", *, using_memory: bool = False) -> list[str]:
        """The ids of the tests that were running at a time.

        Tests on the device `uuid` come first, ordered by need. With `using_memory`, only tests that may have
        held memory on that device are listed.
        """
        tests = [test for test in self.report.tests if test.was_running_at(time_ns)]
        if using_memory:
            tests = [test for test in tests if self._may_have_memory_on(test, uuid)]
        tests.sort(key=lambda test: (test.fullest_uuid != uuid, -lower_bound(test.memory_need_bytes)))
        return [test.id for test in tests]

    def during(self, time_ns: int, uuid: str = "", *, using_memory: bool = False) -> str:
        """Names `tests_at` a time as ' in test "a"', or else the phase as ' in phase "b"', or else is ""."""
        if ids := self.tests_at(time_ns, uuid, using_memory=using_memory):
            return in_tests(ids)
        phase = self.report.phase_at(time_ns)
        return f" in phase {quoted(phase.name)}" if phase else ""

    def is_filled_by_packing(self, used_bytes: int, time_ns: int) -> bool:
        """Whether `used_bytes` was reached only because packed tests ran in parallel, as packing intends."""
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
        # For a test that ran in parallel with others, only its measured need shows which device it used.
        return test.memory_need_bytes is not None and test.fullest_uuid == uuid


def moment(time_ns: int) -> Stretch:
    """A zero-length Stretch, for use as a Statement's `when`."""
    return Stretch(time_ns, time_ns)


def in_tests(ids: Sequence[str]) -> str:
    """Names tests at the end of a clause, as ' in test "a"'. It is empty if there are none."""
    ids = list(dict.fromkeys(ids))  # a test that runs on several ranks is named once
    if not ids:
        return ""
    noun = "test" if len(ids) == 1 else "tests"
    return f" in {noun} {listing(list(map(quoted, ids)), most=2)}"


def uuids_of(devices: Iterable[DeviceReport]) -> list[str]:
    """The devices' UUIDs, in the same order."""
    return [device.uuid for device in devices]


def largest_first(processes: Iterable[Process]) -> list[Process]:
    """Sorts processes by memory, the largest first. Processes of unknown size come last."""
    return sorted(processes, key=lambda process: -lower_bound(process.memory_bytes))


def shows_use(device: DeviceReport) -> bool:
    """Whether the device showed any utilization, or memory use above its unused level."""
    if device.utilization_peak:
        return True
    if device.memory_peak_bytes is None:
        return False
    unused_bytes: float = idle_use_bytes(device)
    if device.before_job:
        unused_bytes = max(unused_bytes, device.before_job.used_bytes)
    # A rise above the lowest sample also counts as use. With no sample, assume that the device was empty.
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
    """Whether utilization and memory were sampled well enough to conclude that the device was unused."""
    return is_known(device, "utilization") and is_known(device, "memory")


def taken_before_job(device: DeviceReport) -> MemoryUse | None:
    """The device's memory use before the job began, or None unless it is known and above the idle level."""
    if device.before_job and device.before_job.used_bytes > idle_use_bytes(device):
        return device.before_job
    return None
