"""What the rules look at, and the questions that several of them ask."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ci_gpu.model.devices import Process
from ci_gpu.model.records import Fault
from ci_gpu.model.units import format_size
from ci_gpu.report.names import count, describe_process, device_labels, listing, quoted
from ci_gpu.report.types import DeviceReport, Report, TestReport
from ci_gpu.settings import thresholds
from ci_gpu.settings.declarations import Settings

Found = Iterator[tuple[str, Sequence[str]]]
"""What a rule yields: a sentence, and the UUIDs of the devices that it is about."""


class Evidence(NamedTuple):
    """A report that has no findings yet, and the settings that shape them."""

    report: Report
    settings: Settings
    names_strangers: bool = True  # False for messages that are sent to a collector

    @property
    def devices(self) -> list[DeviceReport]:
        """Those that are known to be the job's. Nothing is concluded from any other."""
        return [device for device in self.report.devices if not device.owner_is_unknown]

    @property
    def faults(self) -> list[Fault]:
        """Those of the same devices."""
        unknown = {device.uuid for device in self.report.devices if device.owner_is_unknown}
        return [fault for fault in self.report.faults if fault.uuid not in unknown]

    def describe(self, processes: Sequence[Process], most: int = 3) -> str:
        """Lists processes. Any that may be a neighbour's is only counted, unless `names_strangers` is set."""
        if self.names_strangers or all(process.owner == "job" for process in processes):
            return listing(list(map(describe_process, processes)), most)
        sizes_bytes = [process.memory_bytes or 0 for process in processes]
        size = f" ({format_size(sum(sizes_bytes))})" if all(sizes_bytes) else ""
        return count(len(processes), "process", "processes") + size

    def name(self, *uuids: str) -> str:
        labels = device_labels(self.report)
        return listing([labels.get(uuid) or quoted(uuid) for uuid in uuids])

    def likewise(self, uuids: Sequence[str]) -> str:
        """For a sentence that gives the figures of the first device alone."""
        return f" (likewise {self.name(*uuids[1:])})" if len(uuids) > 1 else ""

    def during(self, time_ns: int, uuid: str = "", *, using_memory: bool = False) -> str:
        """The tests that were running, the device's heaviest first, else the phase, to end a clause."""
        tests = [test for test in self.report.tests if test.start_ns <= time_ns <= test.end_ns]
        if using_memory:
            tests = [test for test in tests if self._may_fill(test, uuid)]
        tests.sort(key=lambda test: (test.fullest_uuid != uuid, -(test.memory_need_bytes or 0)))
        if tests:
            ids = listing([quoted(test.id) for test in tests], most=2)
            return f" in test{'s' if len(tests) > 1 else ''} {ids}"
        phase = self.report.phase_at(time_ns)
        return f" in phase {quoted(phase.name)}" if phase else ""

    def is_filled_by_packing(self, used_bytes: int, time_ns: int) -> bool:
        """Whether packed tests took that much only together, which is what packing is for."""
        tests = [t for t in self.report.tests if t.packing == "beside" and t.start_ns <= time_ns <= t.end_ns]
        own_bytes = (t.memory_held_bytes for t in tests)
        most_bytes = max(filter(None, own_bytes), default=0)
        return len(tests) > 1 and most_bytes * (1 + thresholds.HEADROOM_SHARE) < used_bytes

    def _may_fill(self, test: TestReport, uuid: str) -> bool:
        """Whether it had memory on that device, as far as its fullest device shows."""
        is_placed = test.fullest_uuid == uuid and not (test.overlapped and test.memory_need_bytes is None)
        is_only_device = len(self.report.devices) == 1
        is_empty = test.memory_need_bytes == 0 or (
            test.memory_need_bytes is None and test.memory_peak_bytes == 0
        )
        return not is_empty and (is_placed or is_only_device or not test.overlapped)


def uuids_of(devices: Sequence[DeviceReport]) -> list[str]:
    return [d.uuid for d in devices]


def shows_use(device: DeviceReport) -> bool:
    """Whether it worked, or took memory beyond its idle use and what was there before the job."""
    before_bytes = device.before_job.used_bytes if device.before_job else 0
    lowest_bytes = device.memory_used_bytes.min if device.memory_used_bytes else 0
    peak_bytes = device.memory_peak_bytes or 0
    return (
        bool(device.utilization_peak)
        or peak_bytes > max(before_bytes, thresholds.idle_use_bytes(device)) + thresholds.MEMORY_NOISE_BYTES
        or peak_bytes > lowest_bytes + thresholds.MEMORY_NOISE_BYTES
    )


def usable_bytes(device: DeviceReport) -> int | None:
    total_bytes = device.memory_total_bytes
    return total_bytes and total_bytes - (device.memory_reserved_bytes or 0)
