"""The records that a recording is made of. A figure that was not read is None, never 0.

These are named tuples because the sampling path can afford neither to import `dataclasses` nor to
copy objects. A recording stores them by field name, so a new field needs a default.
"""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from ci_gpu.model.devices import Device, Process
from ci_gpu.model.job import Job, JobStatus, TraceParent, WireOptions
from ci_gpu.model.metrics import HostSample, Reading

GapReason = Literal["timeout", "slow_driver", "crash", "driver_error", "paused", "starting", "suspended"]
Blame = Literal["hardware", "application", "unknown"]
MarkKind = Literal[
    "began",
    "cancelled",
    "phase",
    "phase_end",
    "step",
    "test_start",
    "test_end",
    "fixture",
    "kept",
    "session_end",
    "workers_start",
]
FailureKind = Literal[
    "out_of_memory",
    "cublas_allocation",  # a lack of memory, or the after-effect of a bad kernel
    "host_out_of_memory",
    "killed",  # a subprocess got SIGKILL
    "illegal_access",
    "device_assert",
    "ecc_error",
    "kernel_resources",
]
Packing = Literal["beside", "alone", "again"]  # again: alone, having been refused memory beside others
# What a test did, or left undone, that its figures may not cover.
UnseenWork = Literal["subprocess", "skipped_subtest"]
Scope = Literal["cgroup_v2", "cgroup_v1", "process_tree", "namespace", "shared"]


# The records of a recording. `time_ns` is Unix time: the wall clock at the run's start plus monotonic
# time since. Each device's samples are in order; other records can be up to 5 s behind their neighbours.


class RunStart(NamedTuple):
    """The start of a run: its job and its settings. It is the first record of the run's file."""

    time_ns: int
    run_id: str  # 32 random hex digits
    interval_ns: int
    job: Job
    parent: TraceParent | None = None
    wire: WireOptions = WireOptions()
    simulated: bool = False
    version: str = ""
    stall_after_ns: int | None = None
    ignored_findings: tuple[str, ...] = ()


class Devices(NamedTuple):
    """The job's devices of one vendor, from now on."""

    time_ns: int
    vendor: str
    devices: tuple[Device, ...]
    narrowed_by: str | None = None  # None: all of the host's devices, which may include a neighbour's
    watches_mask: bool = False  # work outside the mask would be noticed, or there is no device outside it


class OutsideMask(NamedTuple):
    """A process of the job has memory on a device that the job's mask leaves out."""

    time_ns: int
    uuid: str
    index: int  # type: ignore[assignment]  # hides tuple.index
    process: str  # its name


class Sample(NamedTuple):
    """The readings of one vendor's devices at one tick. Each vendor has its own schedule."""

    time_ns: int
    readings: tuple[Reading, ...]
    duration_ns: int = 0  # until the last device's utilization and memory had been read

    def time_of(self, reading: Reading) -> int:
        """When one of the sample's readings was taken."""
        return reading.read_end_ns or self.time_ns


class MemoryReads(NamedTuple):
    """Reads between ticks that all gave the same used memory: at `time_ns`, and again at `repeats_ns`."""

    time_ns: int
    used_bytes: Mapping[str, int]  # by UUID
    repeats_ns: tuple[int, ...] = ()
    duration_ns: int = 0  # the longest that any of them took


class Processes(NamedTuple):
    """The processes on a device, until the next such record. It comes before a reading of the same time."""

    time_ns: int
    uuid: str
    processes: tuple[Process, ...] | None  # None: the list could not be read
    outdated: bool = False  # memory has changed, and the list has to wait for its turn
    used_bytes: int | None = None  # the device's, while the list was read


class Gap(NamedTuple):
    """Ticks without a sample. A long gap is recorded piece by piece: join those that touch."""

    time_ns: int
    duration_ns: int
    reason: GapReason
    uuids: tuple[str, ...] = ()  # empty: every device


class Fault(NamedTuple):
    """An error that a device or its driver reported."""

    time_ns: int  # a source gives 0, and the sampler sets it
    uuid: str
    kind: Literal["xid", "ecc", "row_remap", "lost", "health", "recovery", "unresponsive"]
    blame: Blame
    message: str
    code: int | None = None  # the XID, or the number of new errors
    preexisting: bool = False  # it was there before the job, and does not harm it


class Counters(NamedTuple):
    """What a framework's allocator on one device says of one test or shared fixture.

    A size is of live tensors, unless it is reserved. The peak is a range only where it was not reset.
    """

    framework: str = ""  # "torch", "jax", or "vllm" for either of them beside vLLM
    uuid: str = ""  # the device, as the framework names it
    pci_address: str = ""
    start_bytes: int = 0
    end_bytes: int = 0
    least_peak_bytes: int = 0
    most_peak_bytes: int | None = None
    least_reserved_bytes: int | None = None  # live blocks and the cache
    most_reserved_bytes: int | None = None
    end_reserved_bytes: int | None = None
    is_used: bool = False  # the test allocated, or asked for a shared fixture that had
    inherited_bytes: int = 0  # at its start, from earlier tests and from fixtures that it did not ask for
    set_up_bytes: int = 0  # taken by the shared fixtures that it set up
    own_bytes: int | None = None  # its peak, less what was live before and after it
    kept_bytes: int | None = None  # what it allocated and left live
    alone_peak_bytes: int | None = None  # in a process of its own, with its fixtures and CUDA graphs
    set_up_reserved_bytes: int = 0  # the most reserved while a shared fixture that it asks for was set up


class Mark(NamedTuple):
    """A moment that the job names.

    `began`: the watched command starts now, so nothing read earlier is its doing. Absent under `watch`.
    `cancelled`: the command has been told to end, and SIGKILL may follow.
    `phase_end`: the named phase ends, and the one that it interrupted goes on. A command's has its outcome.
    `step`: a step of the CI system begins, or with no name one ends. It is a phase while no other is on.
    `fixture`: a shared fixture has been set up, and has taken memory.
    `kept`: of what the named test kept, only `end_bytes` is still live, and `own_bytes` was garbage.
    `session_end`: a process has run its last test.
    `workers_start`: xdist begins to start the workers of a packed run.
    """

    time_ns: int
    kind: MarkKind
    name: str = ""
    process: str | None = None  # `procfs.identity` of the process that runs the test
    outcome: str | None = None
    framework_peak_bytes: int | None = None  # PyTorch's own figure for the test
    counters: tuple[Counters, ...] = ()
    has_cache: bool = False  # the process has loaded a framework that keeps freed memory
    sets_up_shared: bool = False  # the test set up a fixture that outlasts it
    # From when to when, in ticks since boot, the shared fixtures that the test asks for started processes.
    fixture_ticks: tuple[tuple[int, ...], ...] = ()
    # The next three are set at the start of a test under `--pack`.
    packing: Packing | None = None
    booked_need_bytes: int | None = None  # from its history or its marker, without headroom
    first_uuid: str | None = None  # the first device in its mask, if that is not the job's first
    left_torch_idle: bool = False  # PyTorch is loaded, and has never allocated on a device
    unseen_work: UnseenWork | None = None


class Failure(NamedTuple):
    """An error of a known kind that a test did not catch. Its text is never recorded."""

    time_ns: int
    failure: FailureKind
    test: str = ""
    process: str | None = None
    # The next four are the figures in the error's message.
    requested_bytes: int | None = None
    total_bytes: int | None = None
    free_bytes: int | None = None
    allowed_bytes: int | None = None  # a limit that the process set itself
    counters: Counters | None = None  # from the test's start until the error
    fixture_ticks: tuple[tuple[int, ...], ...] = ()  # see `Mark.fixture_ticks`


class HostScopes(NamedTuple):
    """Says how each of the host's metrics is measured from now on. A "shared" one may include a neighbour."""

    time_ns: int
    scopes: Mapping[str, Scope]  # by "cpu", "memory", "disk", "disk_wait" and "network"
    counts_oom_kills: bool = False


class OomKill(NamedTuple):
    """The kernel has just killed a process of the job's cgroup, for lack of the host's memory."""

    time_ns: int


class Note(NamedTuple):
    """A warning that the user was, or should be, given."""

    time_ns: int
    message: str


class End(NamedTuple):
    """The end of a run, and the last record of its file. A sampler that was killed writes none."""

    time_ns: int
    reason: Literal["signal", "stop", "process_ended", "no_devices", "error"]
    exit_status: int | None = None
    job_status: JobStatus | None = None  # from a CI system that gives no exit status


class Unknown(NamedTuple):
    """Stands for a record of a type that a later release added. It is never written."""

    time_ns: int


Record = (
    RunStart
    | Devices
    | OutsideMask
    | Sample
    | MemoryReads
    | Processes
    | Gap
    | Fault
    | Mark
    | Failure
    | HostSample
    | HostScopes
    | OomKill
    | Note
    | End
    | Unknown
)
"""A record's `type` in a recording is the name of its class in lower case, but `run`, `memory` and `host`."""


def is_cancel(record: Record) -> bool:
    """Whether the record says that the job's command has been told to end."""
    return type(record) is Mark and record.kind == "cancelled"
