"""Evidence that the replay collects for the findings and the verdict, and that is not part of the Report."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from ci_gpu.analysis.replay.progress import SessionProgress, TimedOutTest
from ci_gpu.model.devices import Process
from ci_gpu.model.metrics import HostSample
from ci_gpu.model.python_processes import PythonProcesses
from ci_gpu.model.records import Failure
from ci_gpu.report.types import Stretch


class Uncached(NamedTuple):
    """A device's peak memory use, excluding the frameworks' caches."""

    least_bytes: int  # a lower bound on the peak
    time_ns: int  # when the peak was reached
    torch_reserved_bytes: int  # the most that PyTorch's counters account for, its cache included

    def higher(self, other: "Uncached | None") -> "Uncached":
        """Combines two peaks, keeping the higher of each size."""
        if other is None:
            return self
        sure = self if self.least_bytes > other.least_bytes else other
        return sure._replace(torch_reserved_bytes=max(self.torch_reserved_bytes, other.torch_reserved_bytes))


class Holding(NamedTuple):
    """The memory that one kind of holder had when an error occurred."""

    # "own" is the failed process, if it has no counters. "ended" are the job's processes that were gone at
    # its end, for an error from a log, which does not say which process failed.
    holder: Literal["earlier", "worker", "neighbour", "subprocess", "job", "unknown", "own", "ended"]
    size_bytes: int
    tests: tuple[str, ...] = ()
    processes: tuple[Process, ...] = ()


class FailureReport(NamedTuple):
    """An error, and the state of its device."""

    error: Failure
    uuid: str | None
    used_bytes: int | None  # the higher of the readings just before and just after the error
    holdings: tuple[Holding, ...]  # the largest first


class DeviceObservations(NamedTuple):
    """The evidence about one device."""

    is_used_by_job: bool = False  # as shown by a process list or a framework's counters
    has_only_known_owners: bool = False  # the owner of every process seen on the device is known
    uncached: Uncached | None = None  # None if no framework's counters show the size of the cache
    # The highest level reached in one large step and still held at the next tick.
    memory_plateau_bytes: int | None = None
    left_peak_ns: int | None = None  # when used memory last fell from near its peak; None if it stayed there
    reserving_frameworks: tuple[str, ...] = ()  # the job's frameworks that preallocate memory
    spills_to_host: bool = False  # the device is an APU, which uses system memory when its own is full
    throttled_period: Stretch | None = None  # from the first throttled reading to the last
    shared_period: Stretch | None = None  # from the first neighbour's arrival until the last had left


class Bottleneck(NamedTuple):
    """The time in which one host resource slowed the job, with mean figures over that time."""

    duration_ns: int
    longest: Stretch  # the longest continuous stretch of that time
    utilization: float | None  # of the busiest device
    host: HostSample


class TightestMemory(NamedTuple):
    """The moment at which the host had the least memory free, while the job held most of what was used."""

    time_ns: int
    held_bytes: int  # the memory held by the job
    free_bytes: int
    limit_bytes: int

    @property
    def free_share(self) -> float:
        """The share of the limit that was free."""
        return self.free_bytes / self.limit_bytes


class HostObservations(NamedTuple):
    """The evidence about the host."""

    tightest_memory: TightestMemory | None = None
    quota_bottleneck: Bottleneck | None = None
    loader_bottleneck: Bottleneck | None = None
    oom_kills_ns: tuple[int, ...] = ()  # when the kernel killed a process of the job's cgroup


class Observations(NamedTuple):
    """All the evidence that goes with one Report. Its times and UUIDs are the Report's."""

    devices: Mapping[str, DeviceObservations] = {}  # by UUID
    host: HostObservations = HostObservations()
    failures: tuple[FailureReport, ...] = ()  # in the order of their times
    lacks_wanted_tests: bool = False  # the job has `--tests`, and no test has started
    skipped_tests: int = 0
    unmeasured_tests: int = 0  # tests that ran, but whose need is unknown
    python_processes: PythonProcesses = PythonProcesses()  # empty without the start-up hook
    sessions: tuple[SessionProgress, ...] = ()
    timed_out_tests: tuple[TimedOutTest, ...] = ()
