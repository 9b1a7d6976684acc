"""The Report: the results of a recording, used by the formats, the gates, the API and the fleet.

Field names are also the keys of the JSON report, except that `_ns` fields become `_s` keys, in seconds. Times
are measured from the start of the first run, excluding the time between runs. Utilization is a percentage. A
figure that was not read is None.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated, Literal, NamedTuple, TypeVar

from ci_gpu.model.devices import Inventory, Process
from ci_gpu.model.findings import Level
from ci_gpu.model.job import Delivery, JobStatus, Leftover, TimeLimit
from ci_gpu.model.meters import MetricStats
from ci_gpu.model.records import Fault, GapReason, Packing, Runner, Stacks, UnseenWork
from ci_gpu.model.stacks import StackGroup
from ci_gpu.report.figures import TestFigure, declared_figures
from ci_gpu.report.series import Series

_T = TypeVar("_T")
Internal = Annotated[_T, "internal"]
"""Marks a field that is omitted from the JSON. In a report read from JSON, the field has its default."""

# How certain a test's memory need is.
NeedBasis = Literal["exact", "lower_bound", "sampled"]
# Why a job failed.
Cause = Literal[
    "out_of_memory", "host_out_of_memory", "node_fault", "stall", "timeout", "crash", "environment", "other"
]
# What the job was doing while its devices were idle.
IdleCause = Literal["cpu", "disk", "network", "waiting", "unknown"]


class Stretch(NamedTuple):
    """A span of time. A single moment starts and ends at the same time."""

    start_ns: int
    end_ns: int

    @property
    def duration_ns(self) -> int:
        """How long it lasted."""
        return self.end_ns - self.start_ns

    @property
    def middle_ns(self) -> int:
        """The time halfway through it."""
        return (self.start_ns + self.end_ns) // 2


class Point(NamedTuple):
    """One point of a device's timeline, which aggregates one or more samples."""

    start_ns: int
    end_ns: int
    utilization_known_ns: int  # how much of the point's time has a utilization reading
    memory_known_ns: int  # how much of the point's time has a memory reading
    utilization_mean: float | None
    utilization_max: float | None
    memory_peak_bytes: int | None
    gauge_maxima: tuple[float | None, ...]  # each gauge's maximum, in the order of `metrics.GAUGES`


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


class PhaseReport(NamedTuple):
    """One phase, or one part of a phase that was interrupted."""

    name: str
    start_ns: int
    duration_ns: int | None  # None only if another tool removed it from the JSON
    utilization_mean: float | None
    memory_peak_bytes: int | None  # the highest used memory on any single device
    cpu_cores_mean: float | None = None
    host_memory_peak_bytes: int | None = None
    disk_bytes_per_s: int | None = None
    network_bytes_per_s: int | None = None
    samples: int | None = None  # the number of samples taken during the phase
    utilization_max: float | None = None
    shared_by: tuple[str, ...] | None = None  # the CI steps seen to overlap, and the phases open meanwhile
    host_memory_is_lower_bound: Internal[bool] = False

    @property
    def end_ns(self) -> int:
        """The phase's end time, or its start time if the duration is unknown."""
        return self.start_ns if self.duration_ns is None else self.start_ns + self.duration_ns


class TestReport(NamedTuple):
    """One attempt of one test, on one rank. Its fields are plain values, so that a `PackedList` can hold it.

    A `TestFigure` in a field's annotation declares the field's span attribute and how the HTML page shows it.
    The field does not have to be listed anywhere else.
    """

    id: str
    outcome: str | None  # "passed", "failed", "error", "skipped", "xfailed", "xpassed" or "rerun"
    start_ns: int
    duration_ns: int | None  # None only if another tool removed it from the JSON
    # The mean utilization of the job's whole devices while the test ran.
    utilization_mean: Annotated[float | None, TestFigure("%", "gpu.utilization.mean", scope="devices")]
    # The highest used memory that the driver reported during the test. A very short test may have none.
    memory_peak_bytes: Annotated[
        int | None, TestFigure("B", "gpu.memory.peak", "Peak", always_has_column=True)
    ]
    # Whether the peak, start and end memory cover only the test's process, or the whole device.
    memory_basis: Literal["process", "device"] | None
    # The used memory that the driver reported before the test.
    memory_start_bytes: Annotated[
        int | None, TestFigure("B", "gpu.memory.start", "Used at\u00a0start", always_has_column=True)
    ]
    # The used memory that the driver reported after the test.
    memory_end_bytes: Annotated[
        int | None, TestFigure("B", "gpu.memory.end", "At end", always_has_column=True)
    ]
    # PyTorch's `max_memory_allocated` for this test.
    framework_peak_bytes: Annotated[int | None, TestFigure("B", "gpu.memory.framework_peak", "PyTorch peak")]
    # The device on which the test allocated the most or, failing that, the device with the highest reading.
    # The peak, start and end memory refer to this device.
    uuid: str | None
    # The test's peak allocation, above the memory that was live before and after the test.
    memory_own_bytes: Annotated[int | None, TestFigure("B", "gpu.memory.own", "Own memory")] = None
    # Memory that the test allocated and did not free, such as a cached model.
    memory_kept_bytes: Annotated[int | None, TestFigure("B")] = None
    # All memory held by the test's process, including the cache. This much is known to be enough.
    memory_held_bytes: Annotated[int | None, TestFigure("B", "gpu.memory.held")] = None
    # The minimum memory that the test requires when run alone, on the device where it requires the most.
    memory_need_bytes: Annotated[
        int | None, TestFigure("B", "gpu.memory.need", "Need", readout="need", always_has_column=True)
    ] = None
    memory_need_basis: NeedBasis | None = None  # how certain `memory_need_bytes` is
    # The next four fields are the whole job's host usage while the test ran.
    cpu_cores_mean: Annotated[
        float | None, TestFigure("cores", "host.cpu.mean_millicores", "CPU", scope="host")
    ] = None
    host_memory_peak_bytes: Annotated[
        int | None, TestFigure("B", "host.memory.peak_bytes", "Host memory", scope="host")
    ] = None
    disk_bytes_per_s: Annotated[int | None, TestFigure("B/s", "host.disk.bytes_per_s", scope="host")] = None
    network_bytes_per_s: Annotated[
        int | None, TestFigure("B/s", "host.network.bytes_per_s", scope="host")
    ] = None
    # The test's need and held memory on each device, by UUID. None if the test used only the device `uuid`.
    memory_needs_bytes: Mapping[str, int] | None = None
    memory_held_by_uuid: Mapping[str, int] | None = None
    worker: int | None = None  # the index of the test's process among the job's test processes, from 0
    unseen_work: UnseenWork | None = None  # work that the memory figures may miss, such as a subprocess
    # The rank of the test's process, if a launcher such as torchrun gave it one.
    rank: Annotated[int | None, TestFigure("", "ci.gpu.test.rank")] = None

    # These fields are set only for a test that ran under `--pack`.
    # "beside": in parallel with other tests. "alone": by itself. "again": rerun by itself after an
    # out-of-memory error.
    packing: Packing | None = None
    booked_need_bytes: int | None = None  # the need booked from history or a marker, without headroom
    first_uuid: str | None = None  # the test's `cuda:0`, if that differs from the job's first device

    # The remaining fields are omitted from the JSON, which repeats each key for up to a million tests.
    # The number of samples taken during the test.
    samples: Annotated[Internal[int], TestFigure("samples", "gpu.sample.count")] = 0
    # An upper bound on the need. It is set when the need is unknown because an earlier peak in the same
    # process hides the test's peak.
    most_need_bytes: Internal[int | None] = None
    utilization_max: Annotated[
        Internal[float | None], TestFigure("%", "gpu.utilization.max", scope="devices")
    ] = None
    memory_peak_time_ns: Internal[int | None] = None
    # False if the test was still running when its process or the recording ended.
    finished: Internal[bool] = True
    died: Internal[bool] = False  # the test is unfinished because its process was seen to exit
    host_memory_is_lower_bound: Internal[bool] = False
    overlapped: Internal[bool] = False  # another test ran at the same time, as under xdist
    # Growth in used memory that the test certainly caused, and that remained after the test.
    memory_left_bytes: Internal[int | None] = None
    # Of several devices that hold the test's memory, those on which the test itself allocated, most first.
    own_uuids: Internal[tuple[str, ...]] = ()
    process: Internal[str | None] = None  # the `procfs.identity` of the test's process
    session: Internal[str | None] = None  # the runner's command, as in `Mark.session`
    runner: Internal[Runner] = "pytest"

    @property
    def end_ns(self) -> int:
        """The test's end time, or its start time if the duration is unknown."""
        return self.start_ns if self.duration_ns is None else self.start_ns + self.duration_ns

    @property
    def has_failed(self) -> bool:
        """Whether the test failed, had an error, or died with its process."""
        return self.died or self.outcome in ("failed", "error")

    @property
    def fullest_uuid(self) -> str | None:
        """The UUID of the device on which the test needs the most memory."""
        needs = self.memory_needs_bytes
        return max(needs, key=needs.__getitem__) if needs else self.uuid

    def was_running_at(self, time_ns: int) -> bool:
        """Whether the time lies between the test's start and end, inclusive."""
        return self.start_ns <= time_ns <= self.end_ns


TEST_FIGURES = declared_figures(TestReport)


class FixtureReport(NamedTuple):
    """The memory used to set up a shared fixture in one process.

    Importing the tests is reported as a fixture named `(imports)`.
    """

    id: str
    worker: int  # the index of the process, as in `TestReport.worker`
    uuid: str | None  # the device on which the set-up used the most memory
    memory_own_bytes: int | None  # the set-up's peak allocation, above what was live before and after
    memory_kept_bytes: int  # memory that the set-up allocated and did not free


class StartUp(NamedTuple):
    """The time from a process's start to its first test, which goes to imports and collection."""

    worker: int  # the index of the process, as in `TestReport.worker`
    rank: int | None
    start_ns: int
    duration_ns: int


class HostReport(NamedTuple):
    """The job's own use of its host. A total is None unless it was read for most of the time."""

    cpu_cores: MetricStats | None
    cpu_quota_cores: float | None  # the job's CPU limit
    cpu_throttled_ns: int | None  # time for which the CPU quota throttled the job
    busiest_process: str | None  # the name of the process that used the most CPU time
    memory_peak_bytes: int | None  # peak RAM use, excluding the page cache
    memory_limit_bytes: int | None
    oom_kills: int | None  # the number of OOM kills in the job's cgroup, which other jobs may share
    disk_read_bytes: int | None
    disk_written_bytes: int | None
    network_received_bytes: int | None
    network_sent_bytes: int | None
    # Bytes received and sent on a shared network, including neighbours' traffic.
    shared_network_bytes: int | None
    scopes: Mapping[str, str]  # how each resource was measured, such as {"cpu": "cgroup_v2"}
    sampled_ns: int  # the total time covered by host samples
    misses_work: bool = False  # some of the job's work may be unmeasured, such as work behind `docker run`
    # The job had no cgroup of its own, so each figure of its RAM is a lower bound, also in phases and tests.
    memory_is_lower_bound: bool = False
    # The host's memory was short, and such a lower bound does not show whether the job held it.
    has_unexplained_shortage: bool = False
    series: Internal[Series | None] = None  # every sample, used only to draw charts


class IdleStretch(NamedTuple):
    """A part of an idle period that has one cause, and lies in one phase."""

    start_ns: int
    duration_ns: int
    cause: IdleCause
    process: str | None = None  # the busiest process; None if the cause is "waiting" or "unknown"
    phase: str | None = None
    test: str | None = None  # the test that ran for most of the stretch, if exactly one did
    cpu_cores: float | None = None  # the CPU usage of `process`
    bytes_per_s: int | None = None  # the transfer rate, if the cause is "disk" or "network"

    @property
    def end_ns(self) -> int:
        """When it ended."""
        return self.start_ns + self.duration_ns


class IdlePeriod(NamedTuple):
    """A time in which some of the job's devices were idle without a break."""

    start_ns: int
    duration_ns: int
    uuids: tuple[str, ...]  # the idle devices
    others_busy_ns: int | None = None  # for how long other devices worked meanwhile; None if that is unknown
    unknown_uuids: tuple[str, ...] = ()  # in a period in which no device worked: those that were not read
    # The time for each IdleCause. None if the host was not sampled, or if its use served other devices' work.
    causes_ns: Mapping[str, int] | None = None
    parts: tuple[IdleStretch, ...] = ()  # the longest parts that have one cause, in order of time
    phase: str | None = None  # the phase that covers most of the period
    test: str | None = None  # the test that ran for most of the period, if exactly one did

    @property
    def end_ns(self) -> int:
        """When it ended."""
        return self.start_ns + self.duration_ns


class Leak(NamedTuple):
    """Memory that a test did not free, and that its process still held after the last test."""

    test: str
    uuid: str | None
    size_bytes: int
    worker: int | None = None  # the index of the process, as in `TestReport.worker`


class KeptTensors(NamedTuple):
    """The tensors that a test or a shared fixture left allocated, by which a cached model is recognized."""

    id: str
    worker: int  # the index of the process, as in `TestReport.worker`
    sizes_bytes: tuple[int, ...]  # on all devices; empty if the tensors were not listed
    counts: tuple[int, ...]  # the number of tensors of each of those sizes
    released_bytes: int  # memory from before the test that the test freed, as a cache does on eviction


class Verdict(NamedTuple):
    """Why the job failed."""

    cause: Cause
    retry: bool  # whether the job would probably pass on another node
    message: str  # plain text, with names in double quotes
    tests: tuple[str, ...] = ()  # the ids of the tests involved
    uuids: tuple[str, ...] = ()  # the devices involved
    kind: str | None = None  # the variety of the cause, such as "driver_too_old"
    ranks: tuple[int, ...] | None = None  # the ranks to blame; None if they are unknown
    when: Stretch | None = None  # when the failure happened; None if that is unknown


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


class JobReport(NamedTuple):
    """Which CI job a run belongs to."""

    id: str | None = None
    name: str | None = None
    url: str | None = None
    host: str | None = None
    start: str | None = None  # the start time, in ISO 8601
    key: str | None = None  # matches runs of the same job across builds; None in the first release's reports
    build_id: str | None = None
    shard: str | None = None  # which shard of a split test suite the job ran
    attempt: int | None = None
    revision: str | None = None  # the commit that was built
    head_revision: str | None = None  # the head commit of the pull request, if there is one


class RunReport(NamedTuple):
    """One run of a sampler."""

    run_id: str | None
    job: JobReport
    start_ns: int
    duration_ns: int
    interval_ns: int  # the sampling interval
    exit_status: int | None
    job_status: JobStatus | None = None  # the job's result, from a CI system that gives no exit status
    end_reason: str | None = None  # why the sampler stopped; None if it was killed or is still running
    exporting: bool = False  # the run had a destination to export to
    has_devices: bool = True  # the sampler found at least one device
    cancelled_ns: int | None = None  # when the run's command was asked to terminate
    ignored_findings: tuple[str, ...] = ()  # the finding codes that the user asked to ignore
    # The phase of the first `ci-gpu run` that joined this run's sampler, and whose command failed.
    failed_phase: Internal[str | None] = None
    time_limit: TimeLimit | None = None
    terminated_ns: int | None = None  # when ci-gpu began to end the job, which hung
    ended_leftovers: tuple[Leftover, ...] = ()  # the processes that ci-gpu ended after the job

    @property
    def deadline_ns(self) -> int | None:
        """When the time limit is reached."""
        return self.start_ns + self.time_limit.left_ns if self.time_limit else None

    @property
    def has_failed(self) -> bool:
        """Whether the run's command or job is known to have failed or been cancelled."""
        if self.exit_status or self.terminated_ns is not None:
            return True
        return self.job_status in ("failure", "cancelled", "timed_out")

    @property
    def was_cancelled(self) -> bool:
        """Whether the run's command was asked to terminate, or the CI system reported a cancellation."""
        return self.cancelled_ns is not None or self.job_status in ("cancelled", "timed_out")


class Finding(NamedTuple):
    """Something that the job's owner should act on."""

    code: str
    message: str  # plain text, with names in double quotes
    level: Level
    uuids: tuple[str, ...]  # the devices that the finding is about
    when: Stretch | None = None  # the period that shows the problem best; None means the whole job
    tests: tuple[str, ...] = ()  # the ids of the tests that the finding is about


class ChangeReport(NamedTuple):
    """A figure that differs from the baseline by more than normal noise."""

    kind: Literal["job", "phase", "test", "fixture"]
    name: str
    metric: Literal["memory_bytes", "duration_s"]
    base: float  # the baseline's value, in the unit of `metric`
    new: float  # this run's value, in the unit of `metric`
    rank: int | None = None  # set if the change is that of one rank of a test


class TestOnMain(NamedTuple):
    """A test's figures on main, and by how much they grew. Figures that cannot be compared are None."""

    id: str
    memory_bytes: int | None  # own memory, or else the need, or else the peak
    memory_growth_bytes: int | None
    duration_s: float | None
    duration_growth_s: float | None
    has_memory_changed: bool  # the growth or decrease is more than normal noise
    has_duration_changed: bool


class ChangesReport(NamedTuple):
    """The changes in a run against its baseline. The lists may be truncated, but the counts are complete."""

    baseline_runs: int  # the number of baseline runs compared against
    problem: str | None = None  # why the comparison is incomplete or impossible
    changes: tuple[ChangeReport, ...] = ()  # increases come first, then larger changes before smaller
    change_count: int = 0
    new_tests: tuple[str, ...] = ()
    new_test_count: int = 0
    vanished_tests: tuple[str, ...] = ()  # tests that are in the baseline but not in this run
    vanished_test_count: int = 0
    shards: str | None = None  # text such as "1 of 3 shards", if some shards are missing
    are_times_compared: bool = True  # False if the baseline has too few runs to compare durations
    tests: Internal[Sequence[TestOnMain]] = ()  # every test that main has too, only for the HTML page


class OutgrownReport(NamedTuple):
    """A packed test that needed more than its history or its marker said."""

    id: str
    booked_bytes: int  # the need that packing booked for the test
    need_bytes: int  # the need that was measured


class PackingReport(NamedTuple):
    """The tests that ran under `--pack`. The lists may be truncated, but the counts are complete."""

    test_count: int
    alone_count: int  # the number of tests that ran alone, excluding reruns
    duration_ns: int  # the time from the workers' start until the last worker ended
    # The tests' total duration when run serially, according to the baseline. Tests without a serial timing
    # are left out, and the value is None if no test has one.
    in_a_row_ns: int | None
    is_estimate: bool  # `in_a_row_ns` is a lower bound: some tests have no serial time, or have got quicker
    passed_only_alone: tuple[str, ...]  # tests that ran out of memory in parallel, then passed alone
    passed_only_alone_count: int
    outgrown: tuple[OutgrownReport, ...]  # tests that needed more memory than was booked
    outgrown_count: int


class Report(NamedTuple):
    """The results of one or more runs. Time in which runs overlap is counted once."""

    simulated: bool
    state: Literal["ended", "running", "killed"]  # the state of the recording's samplers
    duration_ns: int
    exit_status: int | None  # the status of the first failed run, or of the last run if none failed
    # The mask, setting or container that selected the devices. None means that all of the host's devices were
    # sampled, so some may be a neighbour's.
    narrowed_by: str | None
    job: JobReport  # the job of the first run
    utilization_mean: float | None
    memory_peak_bytes: int | None  # the highest used memory on any single device
    energy_j: float | None
    runs: tuple[RunReport, ...]
    devices: tuple[DeviceReport, ...]
    gaps: tuple[GapReport, ...]
    gaps_left_out: int  # the number of further gaps that `gaps` does not list
    faults: tuple[Fault, ...]
    faults_left_out: int  # the number of further faults that `faults` does not list
    phases: tuple[PhaseReport, ...]
    tests: Sequence[TestReport]  # sorted by start time
    unfinished_tests: tuple[str, ...]  # the ids of the tests that never ended
    fixtures: tuple[FixtureReport, ...] = ()
    start_ups: tuple[StartUp, ...] = ()  # one for each process that ran pytest or unittest
    verdict: Verdict | None = None
    host: HostReport | None = None  # None if the host was not sampled
    idle_causes_ns: Mapping[str, int] | None = None  # the total idle time for each IdleCause
    idle_stretches: tuple[IdleStretch, ...] = ()  # those in which all devices were idle, longest first
    idle_periods: tuple[IdlePeriod, ...] = ()  # the longest periods, longest first
    shorter_idle_periods: Internal[tuple[IdlePeriod, ...]] = ()  # the others, used only to draw charts
    baseline: ChangesReport | None = None  # the comparison with the baseline, if one was requested
    packing: PackingReport | None = None
    xdist_workers: int | None = None  # how many xdist workers would fit on one device
    findings: tuple[Finding, ...] = ()
    delivery: Delivery = Delivery()  # the progress of the export
    warnings: tuple[str, ...] = ()  # the sampler's warnings
    damaged_lines: int = 0  # the number of lines in the recording that could not be read
    left_out_devices: tuple[LeftOutDevice, ...] = ()
    devices_outside_mask: tuple[OutsideDevice, ...] = ()
    has_unwatched_mask: bool = False  # the job could have used a device outside its mask unnoticed
    samples: int | None = None  # the number of samples; a sample is one tick of one vendor's devices
    utilization_max: float | None = None  # the highest utilization in any sample
    xdist_advice: str | None = None  # a sentence that explains `xdist_workers`
    stall: Stall | None = None  # the longest stall
    latest_stall: Stall | None = None
    # The longest time without progress that may have been steady work, since no stacks show otherwise.
    possible_stall: Stall | None = None
    stacks: tuple[StackGroup, ...] = ()  # where the job's processes were when it last stood still
    ignored_findings: tuple[Finding, ...] = ()  # findings that apply, but that the user asked to hide
    leaks: tuple[Leak, ...] = ()  # leaks are detected only from a framework's allocator counters
    kept_tensors: tuple[KeptTensors, ...] = ()
    is_packed: bool = False  # tests ran under `--pack`
    workers_starts_ns: tuple[int, ...] = ()  # the times at which xdist began launching packed workers
    was_refused_memory: bool = False  # a test had a device out-of-memory error, even if it passed later
    # A `ci-gpu run` that joined the job's existing sampler had its command fail.
    has_failed_command: bool = False
    has_killed_run: bool = False  # a sampler was killed, even if another is still running
    is_cut_at_limit: bool = False  # the recording is too long, and only its beginning was read
    lists_faults: bool = True  # False if another tool removed `faults` from the JSON, so faults are unknown

    @property
    def was_terminated(self) -> bool:
        """Whether ci-gpu ended the job because it hung."""
        return any(run.terminated_ns is not None for run in self.runs)

    def phase_at(self, time_ns: int) -> PhaseReport | None:
        """The phase that was active at the given time, if any."""
        for phase in reversed(self.phases):
            if phase.start_ns <= time_ns < phase.end_ns:
                return phase
        return None
