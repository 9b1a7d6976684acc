"""The Report's types for devices."""

from collections.abc import Mapping
from typing import NamedTuple

from ci_gpu.model.devices import Inventory, Process
from ci_gpu.model.meters import MetricStats
from ci_gpu.model.records import GapReason, Stacks
from ci_gpu.report.series import Series
from ci_gpu.report.types.basics import Internal, Stretch


class Point(NamedTuple):
    """One point of a device's timeline, which aggregates one or more samples."""

    start_ns: int
    end_ns: int
    utilization_known_ns: int  # how much of the point's time has a utilization reading
    memory_known_ns: int  # how much of the point's time has a memory reading
    utilization_mean: float | None
    memory_peak_bytes: int | None


class MemoryUse(NamedTuple):
    """A device's used memory at one moment, and the processes known to hold that memory."""

    used_bytes: int
    processes: tuple[Process, ...] = ()


class Stall(NamedTuple):
    """A time in which the job showed no progress."""

    start_ns: int
    end_ns: int
    uuid: str  # the device on which the job held the most memory
    memory_used_bytes: int  # that device's used memory
    utilization: float | None  # that device's utilization
    stacks: Internal[Stacks | None] = None  # those that were taken during the stall

    @property
    def duration_ns(self) -> int:
        """How long nothing changed."""
        return self.end_ns - self.start_ns

    @property
    def when(self) -> Stretch:
        """The stall's time span."""
        return Stretch(self.start_ns, self.end_ns)


class DeviceReport(NamedTuple):
    """One device's totals."""

    uuid: str  # if two hosts report the same UUID, the later host's device gets `<uuid>@<host>`
    index: int  # type: ignore[assignment]  # hides tuple.index
    name: str
    vendor: str
    source: str  # the library, tool or files through which the device was read
    host: str | None
    samples: int  # the number of ticks that read utilization or used memory
    coverage: float | None  # `samples` divided by `ticks`, from 0 to 1
    busy_ns: int
    idle_ns: int
    unknown_ns: int  # time without a utilization reading; busy, idle and unknown add up to the duration
    memory_known_ns: int  # time covered by memory readings
    since_first_sample_ns: int  # time from each run's first sample to that run's end, summed over the runs
    # How long the device should have been sampled. Unlike `since_first_sample_ns`, this includes the wait for
    # a first sample that came late.
    expected_ns: int
    utilization: MetricStats | None
    utilization_peak: float | None  # the highest utilization, including the driver's samples between ticks
    memory_used_bytes: MetricStats | None
    memory_used_percent: MetricStats | None
    gauges: Mapping[str, MetricStats | None]  # by name in `metrics.GAUGES`; the JSON has a key per gauge
    memory_peak_bytes: int | None  # the highest used memory, including readings between ticks
    memory_total_bytes: int | None
    energy_j: float | None
    throttled_ns: int | None  # time spent throttled for any reason, excluding idle time
    throttled_ns_by_reason: Mapping[str, int]
    statuses: tuple[str, ...]  # the reasons why readings were missing, such as "lost"
    parent_uuid: str | None  # the physical card, if this device is a MIG slice or another partition
    memory_pool: str | None  # devices in the same pool report the same memory, so never sum them
    inventory: Inventory  # static facts, such as the driver version
    owner_is_unknown: bool = False  # the host is shared, and this device may belong to another job
    ticks: int | None = None  # the number of ticks that were due, whether or not they gave a sample
    memory_peak_time_ns: int | None = None
    memory_reserved_bytes: int | None = None  # memory reserved by the driver, which is neither used nor free
    longest_idle: Stretch | None = None
    has_counters: bool = False  # a framework's allocator counters distinguished cache from live memory

    # These fields come from process lists, which can name other users' processes, so the JSON omits them.
    owners_known_ns: Internal[int] = 0  # how long the owner of every process on the device was known
    before_job: Internal[MemoryUse | None] = None  # the highest usage read just before a watched command
    left_by_job: Internal[MemoryUse | None] = None  # how much usage grew between that command's start and end
    foreign_processes: Internal[tuple[Process, ...]] = ()  # processes on the device that are not the job's

    # These fields are used only to draw charts.
    timeline: Internal[tuple[Point, ...]] = ()  # aggregated points, for sparklines
    series: Internal[Series | None] = None  # every sample, for the HTML page

    @property
    def utilization_known_ns(self) -> int:
        """How long the device's utilization was known."""
        return self.busy_ns + self.idle_ns


class LeftOutDevice(NamedTuple):
    """A neighbour's device, which was sampled but is excluded from the report's figures."""

    uuid: str
    index: int  # type: ignore[assignment]  # hides tuple.index
    name: str
    host: str | None
    hardware_faults: int  # the number of hardware faults seen on the device


class OutsideDevice(NamedTuple):
    """A device that the job used although the job's mask excludes it. The device was not sampled.

    `index` and `process` are None if only a framework reported the device.
    """

    uuid: str
    index: int | None = None  # type: ignore[assignment]  # hides tuple.index
    process: str | None = None  # the name of the job's process that used the device


class GapReport(NamedTuple):
    """A period without samples. The JSON repeats the gap for each device in `uuids`."""

    start_ns: int
    duration_ns: int
    reason: GapReason
    uuids: tuple[str, ...]  # the affected devices; empty means every device

    @property
    def end_ns(self) -> int:
        """When it ended."""
        return self.start_ns + self.duration_ns

    def covers(self, uuid: str) -> bool:
        """Whether the gap affects the given device."""
        return not self.uuids or uuid in self.uuids
