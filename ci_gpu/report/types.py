"""The Report: the results of a recording, for the formats, the gates, the API and the fleet.

Its fields are the keys of the JSON report, where a time in `_ns` is one in `_s`. Times count from the start
of the first run, and leave out the time between runs. A figure that was not read is None.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated, Literal, NamedTuple, TypeVar

from ci_gpu.model.devices import Inventory, Process
from ci_gpu.model.findings import Level
from ci_gpu.model.job import Delivery, JobStatus
from ci_gpu.model.meters import MetricStats
from ci_gpu.model.records import Fault, GapReason, Packing, UnseenWork
from ci_gpu.report.figures import TestFigure, declared_figures
from ci_gpu.report.series import Series

_T = TypeVar("_T")
Internal = Annotated[_T, "internal"]
"""Marks a field that is left out of the JSON. A report that was read from JSON has the field's default."""

NeedBasis = Literal["exact", "lower_bound", "sampled"]
Cause = Literal["out_of_memory", "host_out_of_memory", "node_fault", "stall", "other"]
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
    """One point of a device's timeline, which sums up one or more samples.

    Where a known time is less than the point's length, the rest is unknown.
    """

    start_ns: int
    end_ns: int
    utilization_known_ns: int
    memory_known_ns: int
    utilization_mean: float | None
    utilization_max: float | None
    memory_peak_bytes: int | None
    gauge_maxima: tuple[float | None, ...]  # in the order of `metrics.GAUGES`


class MemoryUse(NamedTuple):
    """A device's used memory at one moment, and the processes that were known to have it."""

    used_bytes: int
    processes: tuple[Process, ...] = ()


class Stall(NamedTuple):
    """A time in which the job held memory and nothing changed."""

    start_ns: int
    end_ns: int
    uuid: str  # the device on which the job held the most, and which the next two figures are of
    memory_used_bytes: int
    utilization: float

    @property
    def duration_ns(self) -> int:
        """How long nothing changed."""
        return self.end_ns - self.start_ns

    @property
    def when(self) -> Stretch:
        """Its span of time."""
        return Stretch(self.start_ns, self.end_ns)


class DeviceReport(NamedTuple):
    """One device's totals."""

    uuid: str  # where two hosts have the same UUID, the later one's is `<uuid>@<host>`
    index: int  # type: ignore[assignment]  # hides tuple.index
    name: str
    vendor: str
    source: str
    host: str | None
    samples: int  # ticks that gave utilization or used memory
    coverage: float | None  # their share of all ticks
    busy_ns: int
    idle_ns: int
    unknown_ns: int
    memory_known_ns: int
    since_first_sample_ns: int  # from the first sample of each run to its end
    expected_ns: int  # the same, or from when the job began if the first sample was late
    utilization: MetricStats | None
    utilization_peak: float | None  # includes the driver's own samples between ticks
    memory_used_bytes: MetricStats | None
    memory_used_percent: MetricStats | None
    gauges: Mapping[str, MetricStats | None]  # `metrics.GAUGES`; each is a key of its own in the JSON
    memory_peak_bytes: int | None  # includes reads between ticks
    memory_total_bytes: int | None
    energy_j: float | None
    throttled_ns: int | None  # for any reason, while not idle
    throttled_ns_by_reason: Mapping[str, int]
    statuses: tuple[str, ...]
    parent_uuid: str | None
    memory_pool: str | None
    inventory: Inventory
    owner_is_unknown: bool = False  # the host has a neighbour, and nothing shows whose this device is
    ticks: int | None = None  # all that fell due, with or without a sample
    memory_peak_time_ns: int | None = None
    memory_reserved_bytes: int | None = None  # the driver's own: neither used nor free
    longest_idle: Stretch | None = None
    has_counters: bool = False  # a framework's counters told its cache from live memory here
    # The next four come from its lists of processes, which name other people's and stay out of the JSON.
    owners_known_ns: Internal[int] = 0  # for how long it was known whose each process is
    before_job: Internal[MemoryUse | None] = None  # the fullest just before a watched command began
    left_by_job: Internal[MemoryUse | None] = None  # the growth from then until the command had ended
    foreign_processes: Internal[tuple[Process, ...]] = ()
    # The last two are only for drawing.
    timeline: Internal[tuple[Point, ...]] = ()
    series: Internal[Series | None] = None

    @property
    def utilization_known_ns(self) -> int:
        """For how long its utilization was read."""
        return self.busy_ns + self.idle_ns


class LeftOutDevice(NamedTuple):
    """A neighbour's device, which was sampled and has no part in the report."""

    uuid: str
    index: int  # type: ignore[assignment]  # hides tuple.index
    name: str
    host: str | None
    hardware_faults: int


class OutsideDevice(NamedTuple):
    """A device that the job used though its mask leaves it out. It was not sampled.

    Its index and the process are None where only a framework named it.
    """

    uuid: str
    index: int | None = None  # type: ignore[assignment]  # hides tuple.index
    process: str | None = None


class PhaseReport(NamedTuple):
    """One phase, or one part of a phase that was interrupted."""

    name: str
    start_ns: int
    duration_ns: int | None  # unknown only where another tool has dropped it from the JSON
    utilization_mean: float | None
    memory_peak_bytes: int | None  # the highest on any one device
    cpu_cores_mean: float | None = None
    host_memory_peak_bytes: int | None = None
    disk_bytes_per_s: int | None = None
    network_bytes_per_s: int | None = None
    samples: int | None = None  # how many fell in it
    utilization_max: float | None = None

    @property
    def end_ns(self) -> int:
        """When it ended, or when it started if its duration is unknown."""
        return self.start_ns if self.duration_ns is None else self.start_ns + self.duration_ns


class TestReport(NamedTuple):
    """One run of one test. Its fields are plain values, so that a `PackedList` can hold it.

    A `TestFigure` in a field's annotation declares its attribute on the test's span and its place on the
    HTML page. Nothing else has to list the field.
    """

    id: str
    outcome: str | None
    start_ns: int
    duration_ns: int | None  # unknown only where another tool has dropped it from the JSON
    utilization_mean: Annotated[float | None, TestFigure("%", "gpu.utilization.mean", scope="devices")]
    memory_peak_bytes: Annotated[
        int | None, TestFigure("B", "gpu.memory.peak", "Peak", always_has_column=True)
    ]
    memory_basis: Literal["process", "device"] | None
    memory_start_bytes: Annotated[
        int | None, TestFigure("B", "gpu.memory.start", "Used at\u00a0start", always_has_column=True)
    ]
    memory_end_bytes: Annotated[
        int | None, TestFigure("B", "gpu.memory.end", "At end", always_has_column=True)
    ]
    framework_peak_bytes: Annotated[int | None, TestFigure("B", "gpu.memory.framework_peak", "PyTorch peak")]
    uuid: str | None  # where it allocated the most, else read the highest; of the peak, the start and the end
    # Its peak above what was live before and after it.
    memory_own_bytes: Annotated[int | None, TestFigure("B", "gpu.memory.own", "Own memory")] = None
    # What it allocated and left live, such as a cached model.
    memory_kept_bytes: Annotated[int | None, TestFigure("B")] = None
    # By its process, with the cache: known to be enough.
    memory_held_bytes: Annotated[int | None, TestFigure("B", "gpu.memory.held")] = None
    # The least that it takes of its fullest device on its own.
    memory_need_bytes: Annotated[
        int | None, TestFigure("B", "gpu.memory.need", "Need", readout="need", always_has_column=True)
    ] = None
    memory_need_basis: NeedBasis | None = None
    # The whole job's use of the host while the test ran.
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
    # Its need and what it held on each device, by UUID. None if it is all on `uuid`.
    memory_needs_bytes: Mapping[str, int] | None = None
    memory_held_by_uuid: Mapping[str, int] | None = None
    worker: int | None = None  # counts the job's processes that ran tests, from 0
    unseen_work: UnseenWork | None = None  # what its figures may not cover
    # For a test that ran under `--pack`.
    packing: Packing | None = None
    booked_need_bytes: int | None = None  # from its history or its marker, without headroom
    first_uuid: str | None = None  # the first device in its mask, if that is not the job's first
    # The rest stay out of the JSON, where each key is repeated for up to a million tests.
    samples: Annotated[Internal[int], TestFigure("samples", "gpu.sample.count")] = 0
    most_need_bytes: Internal[int | None] = None  # where an earlier peak of its process hides its need
    utilization_max: Annotated[
        Internal[float | None], TestFigure("%", "gpu.utilization.max", scope="devices")
    ] = None
    memory_peak_time_ns: Internal[int | None] = None
    finished: Internal[bool] = True  # False: it was still running when its process or the recording ended
    died: Internal[bool] = False  # it is unfinished because its process was seen to end
    overlapped: Internal[bool] = False  # with another test, as under xdist
    memory_left_bytes: Internal[int | None] = None  # growth that is surely its own, and outlasted it

    @property
    def end_ns(self) -> int:
        """When it ended, or when it started if its duration is unknown."""
        return self.start_ns if self.duration_ns is None else self.start_ns + self.duration_ns

    @property
    def has_failed(self) -> bool:
        """Whether it failed, had an error, or ended with its process."""
        return self.died or self.outcome in ("failed", "error")

    @property
    def fullest_uuid(self) -> str | None:
        """The device of which it needs the most."""
        needs = self.memory_needs_bytes
        return max(needs, key=needs.__getitem__) if needs else self.uuid

    def was_running_at(self, time_ns: int) -> bool:
        """Whether the time lies between its start and its end, both included."""
        return self.start_ns <= time_ns <= self.end_ns


TEST_FIGURES = declared_figures(TestReport)


class FixtureReport(NamedTuple):
    """What a shared fixture's set-up took in one process. Importing the tests counts as one, `(imports)`."""

    id: str
    worker: int
    uuid: str | None  # the device of which it took the most
    memory_own_bytes: int | None  # its peak above what was live before and after it
    memory_kept_bytes: int  # what it allocated and left live


class HostReport(NamedTuple):
    """The job's own use of its host. A total is None unless it was read for most of the time."""

    cpu_cores: MetricStats | None
    cpu_quota_cores: float | None
    cpu_throttled_ns: int | None
    busiest_process: str | None
    memory_peak_bytes: int | None  # without page cache
    memory_limit_bytes: int | None
    oom_kills: int | None  # in the job's cgroup, which others may share
    disk_read_bytes: int | None
    disk_written_bytes: int | None
    network_received_bytes: int | None
    network_sent_bytes: int | None
    shared_network_bytes: int | None  # both ways, with any neighbour's
    scopes: Mapping[str, str]  # by metric: whose use it counts
    sampled_ns: int
    misses_work: bool = False  # some of the job's work may be out of sight, as behind `docker run`
    series: Internal[Series | None] = None  # only for drawing


class IdleStretch(NamedTuple):
    """A time in which all of the job's devices were idle for one cause, in one phase."""

    start_ns: int
    duration_ns: int
    cause: IdleCause
    process: str | None = None  # the busiest, unless the job was waiting or the cause is unknown
    phase: str | None = None
    test: str | None = None  # the only one that ran for most of it
    cpu_cores: float | None = None  # that process's
    bytes_per_s: int | None = None  # of the disk or the network, where that is the cause

    @property
    def end_ns(self) -> int:
        """When it ended."""
        return self.start_ns + self.duration_ns


class Leak(NamedTuple):
    """Live memory that a test left, and that its process still had after the last test."""

    test: str
    uuid: str | None
    size_bytes: int


class Verdict(NamedTuple):
    """Why the job failed."""

    cause: Cause
    retry: bool  # another node would likely pass
    message: str  # plain text, with names in double quotes
    tests: tuple[str, ...] = ()
    uuids: tuple[str, ...] = ()


class GapReport(NamedTuple):
    """A time without samples. The JSON has one for each of its `uuids`."""

    start_ns: int
    duration_ns: int
    reason: GapReason
    uuids: tuple[str, ...]  # empty: every device

    @property
    def end_ns(self) -> int:
        """When it ended."""
        return self.start_ns + self.duration_ns

    def covers(self, uuid: str) -> bool:
        """Whether that device went without samples in it."""
        return not self.uuids or uuid in self.uuids


class JobReport(NamedTuple):
    """Which CI job a run belongs to."""

    id: str | None = None
    name: str | None = None
    url: str | None = None
    host: str | None = None
    start: str | None = None  # ISO 8601
    key: str | None = None  # what runs are compared by; None in a report of the first release
    build_id: str | None = None
    shard: str | None = None
    attempt: int | None = None
    revision: str | None = None
    head_revision: str | None = None  # of a pull request


class RunReport(NamedTuple):
    """One run of a sampler."""

    run_id: str | None
    job: JobReport
    start_ns: int
    duration_ns: int
    interval_ns: int
    exit_status: int | None
    job_status: JobStatus | None = None  # from a CI system that gives no exit status
    end_reason: str | None = None  # why its sampler stopped; None if that was killed, or still runs
    exporting: bool = False  # it had somewhere to send its samples
    has_devices: bool = True  # it found a device to sample
    cancelled_ns: int | None = None  # when its command was told to end
    ignored_findings: tuple[str, ...] = ()  # the codes that it was told to ignore

    @property
    def has_failed(self) -> bool:
        """Whether its command or its job is known to have failed, or to have been cancelled."""
        return bool(self.exit_status) or self.job_status in ("failure", "cancelled")

    @property
    def was_cancelled(self) -> bool:
        """Whether its command was told to end, or the CI system called the job cancelled."""
        return self.cancelled_ns is not None or self.job_status == "cancelled"


class Finding(NamedTuple):
    """Something that the job's owner should act on."""

    code: str
    message: str  # plain text, with names in double quotes
    level: Level
    uuids: tuple[str, ...]
    when: Stretch | None = None  # where it shows best; None if it is about the whole job


class ChangeReport(NamedTuple):
    """A figure that has moved beyond its noise."""

    kind: Literal["job", "phase", "test", "fixture"]
    name: str
    metric: Literal["memory_bytes", "duration_s"]
    base: float
    new: float


class ChangesReport(NamedTuple):
    """What changed in a run against its baseline. The lists are cut short, and the counts are not."""

    baseline_runs: int
    problem: str | None = None  # why nothing, or not everything, could be compared
    changes: tuple[ChangeReport, ...] = ()  # growth first, and the largest first
    change_count: int = 0
    new_tests: tuple[str, ...] = ()
    new_test_count: int = 0
    vanished_tests: tuple[str, ...] = ()
    vanished_test_count: int = 0
    shards: str | None = None  # as "1 of 3 shards", if some are lacking
    are_times_compared: bool = True


class OutgrownReport(NamedTuple):
    """A packed test that needed more than its history or its marker said."""

    id: str
    booked_bytes: int
    need_bytes: int


class PackingReport(NamedTuple):
    """The tests that ran under `--pack`. The lists are cut short, and the counts are not."""

    test_count: int
    alone_count: int  # without those that were run again
    duration_ns: int  # from the workers' start to the last one's end
    in_a_row_ns: int | None  # of those that the baseline has timed in a row; None if it has timed none
    is_estimate: bool  # it lacks such a time for some, so `in_a_row_ns` is too low
    passed_only_alone: tuple[str, ...]
    passed_only_alone_count: int
    outgrown: tuple[OutgrownReport, ...]
    outgrown_count: int


class Report(NamedTuple):
    """The results of one or more runs. Time in which they overlap counts once."""

    simulated: bool
    state: Literal["ended", "running", "killed"]
    duration_ns: int
    exit_status: int | None  # the first failure's, else the last run's
    narrowed_by: str | None  # what chose the devices; None if any of them may be a neighbour's
    job: JobReport  # the first run's
    utilization_mean: float | None
    memory_peak_bytes: int | None  # the highest on any one device
    energy_j: float | None
    runs: tuple[RunReport, ...]
    devices: tuple[DeviceReport, ...]
    gaps: tuple[GapReport, ...]
    gaps_left_out: int
    faults: tuple[Fault, ...]
    faults_left_out: int
    phases: tuple[PhaseReport, ...]
    tests: Sequence[TestReport]  # in the order of their starts
    unfinished_tests: tuple[str, ...]
    fixtures: tuple[FixtureReport, ...] = ()
    verdict: Verdict | None = None
    host: HostReport | None = None
    idle_causes_ns: Mapping[str, int] | None = None  # by IdleCause
    idle_stretches: tuple[IdleStretch, ...] = ()  # the longest first
    baseline: ChangesReport | None = None
    packing: PackingReport | None = None
    xdist_workers: int | None = None  # how many fit on a device
    findings: tuple[Finding, ...] = ()
    delivery: Delivery = Delivery()
    warnings: tuple[str, ...] = ()
    damaged_lines: int = 0
    left_out_devices: tuple[LeftOutDevice, ...] = ()
    devices_outside_mask: tuple[OutsideDevice, ...] = ()
    has_unwatched_mask: bool = False  # work outside the mask could have gone unnoticed
    samples: int | None = None  # each is one tick of one vendor's devices
    utilization_max: float | None = None  # the highest in any sample
    xdist_advice: str | None = None  # a sentence that explains `xdist_workers`
    stall: Stall | None = None  # the longest
    latest_stall: Stall | None = None
    ignored_findings: tuple[Finding, ...] = ()  # those that hold, and that the user asked not to be shown
    leaks: tuple[Leak, ...] = ()  # only where a framework's counters show them
    is_packed: bool = False  # tests ran under `--pack`
    workers_starts_ns: tuple[int, ...] = ()  # each time that xdist began to start packed workers
    was_refused_memory: bool = False  # a test ran out of a device's memory, even if it passed later
    has_failed_command: bool = False  # the command failed in a `run` that had joined the job's sampler
    has_killed_run: bool = False  # a sampler was killed, even if another is still running
    is_cut_at_limit: bool = False  # the recording is too long, and only its beginning was read
    lists_faults: bool = True  # False if another tool has dropped `faults` from the JSON

    def phase_at(self, time_ns: int) -> PhaseReport | None:
        """The phase that was on at that time, if any."""
        for phase in reversed(self.phases):
            if phase.start_ns <= time_ns < phase.end_ns:
                return phase
        return None
