"""The values that the stages pass along. A figure that was not read is None, never 0.

These are named tuples because the sampling path can afford neither to import `dataclasses` nor to
copy objects. A recording stores them by field name, so a new field needs a default.
"""

import re
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple, TypedDict

from ci_gpu.inprocess.constants import DIED as DIED
from ci_gpu.inprocess.constants import TEST_PROCESS_VARIABLE as TEST_PROCESS_VARIABLE
from ci_gpu.metrics import HostSample, Reading

Attributes = Mapping[str, str | int | bool]
Warn = Callable[[str], None]
"""Gives the user one warning, in one line that holds no secret."""

GapReason = Literal["timeout", "slow_driver", "crash", "driver_error", "paused", "starting", "suspended"]
Owner = Literal["job", "foreign", "unknown"]
Blame = Literal["hardware", "application", "unknown"]
RecoveryAction = Literal["none", "reset", "reboot", "drain_and_reset", "other"]
MarkKind = Literal[
    "began",
    "cancelled",
    "phase",
    "phase_end",
    "step",
    "test_start",
    "test_end",
    "fixture",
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
JobStatus = Literal["success", "failure", "cancelled"]
Scope = Literal["cgroup_v2", "cgroup_v1", "process_tree", "namespace", "shared"]

JOB_VARIABLES = ("RUNNER_TRACKING_ID", "BUILDKITE_JOB_ID")  # each job's processes have their own value
MASK_VARIABLES = (
    r"[A-Z_]+_VISIBLE_(DEVICES|MODULES)|CUDA_DEVICE_ORDER|ZE_AFFINITY_MASK|ZE_FLAT_DEVICE_HIERARCHY"
    r"|TPU_VISIBLE_CHIPS|TPU_RUNTIME_METRICS_PORTS|NEURON_RT_VISIBLE_CORES|NEURON_LOGICAL_NC_CONFIG"
)


class UserError(Exception):
    """Bad input or a broken environment. The message names the cause and is shown without a traceback."""


class Inventory(TypedDict, total=False):
    """What does not change during a job. A key that the vendor does not give is left out."""

    driver_version: str
    runtime_version: str
    compute_capability: str
    gfx_target: str
    architecture: str
    cores: int
    brand: str
    card_index: int
    chip_index: int
    pci_address: str  # 0000:3b:00.0
    numa_node: int
    cpu_affinity: str  # 0-15,32-47
    partition: bool
    vgpu: bool
    sriov_function: bool
    parent: str  # the UUID or PCI address of the device that this one is a part of
    power_limit_w: float
    default_power_limit_w: float
    fan_percent: int
    compute_mode: str
    display_active: bool
    roce_address: str
    roce_netmask: str
    roce_gateway: str
    unified_memory: bool  # its memory is the host's, and the figures cover all that it can map
    # The sampler adds these two.
    reports_faults: bool  # its source gives error counts, alarms or the driver's events
    metric_sources: dict[str, str]  # by metric: the source that filled in for the device's own


class Device(NamedTuple):
    """A GPU or another accelerator, or a part of one."""

    uuid: str
    index: int  # type: ignore[assignment]  # hides tuple.index
    name: str
    vendor: str
    source: str
    parent_uuid: str | None = None  # set on a MIG slice or another partition
    memory_pool: str | None = None  # devices with the same value report the same memory: never sum them
    aliases: tuple[str, ...] = ()  # what else a container runtime may call it: "/dev/nvidia3", "1:0"
    mask_variable: str | None = None  # the variable that selects it for a child of the job...
    mask_value: str | None = None  # ...and its entry there
    inventory: Inventory = {}


class Health(NamedTuple):
    """What a device says of its own state. A source gives it piece by piece, and changes become faults."""

    uuid: str
    uncorrected_errors: int | None = None  # ECC counts, since the driver was loaded
    corrected_errors: int | None = None
    remap_pending: bool | None = None
    remap_failed: bool | None = None
    recovery_action: RecoveryAction | None = None
    alarm: str | None = None  # empty: it says that it is well
    is_lost: bool | None = None  # asking for any of the above showed that


class Process(NamedTuple):
    """A process that uses a device. A source fills in what the driver says, and the probe the rest."""

    pid: int
    memory_bytes: int | None = None
    name: str | None = None
    user: str | None = None
    owner: Owner = "unknown"
    lineage: tuple[str, ...] = ()  # `procfs.identity` of itself, each ancestor, and its test process


class Container(NamedTuple):
    """What a container runtime gave to the job's container, seen from the host."""

    id: str
    name: str
    requests: Mapping[str, tuple[str, ...]]  # by vendor: UUIDs, host numbers or aliases, or ("all",)
    device_nodes: tuple[str, ...]  # host paths; ("all",) for a privileged container
    masks: Mapping[str, str]  # CUDA_VISIBLE_DEVICES and its kin, as set inside
    pid: int = 0  # of its first process, if it has started


class Job(NamedTuple):
    """The CI job that a run belongs to."""

    host: str
    system: str | None = None
    id: str | None = None
    name: str | None = None
    url: str | None = None
    resource: Attributes = {}  # cicd.*, vcs.*, host.*, container.*
    span_attributes: Attributes = {}  # on every span, such as buildkite.*
    signature: tuple[str, ...] = ()  # `ci.identity.job_signature`
    key: str | None = None  # these three are as in `ci.system.Description`
    shard: str | None = None
    attempt: int | None = None


class TraceParent(NamedTuple):
    """The span under which a run's spans go."""

    trace_id: str
    span_id: str
    origin: str  # the variable or rule that gave it
    link_only: bool = False  # ci-gpu has a trace of its own, which links to this span
    trace_state: str | None = None


class WireOptions(NamedTuple):
    """What shapes the spans. It is recorded, so that a batch is the same whenever it is built."""

    exporting: bool = False  # whether the run had anywhere to send to
    batch_interval_ns: int = 30_000_000_000
    export_interval_ns: int | None = None
    trace_budget_bytes: int | None = None
    metrics: bool = False
    test_spans: bool = False
    resource: Attributes = {}  # from OTEL_RESOURCE_ATTRIBUTES and OTEL_SERVICE_NAME
    only_metrics: bool = False  # it had somewhere to send those, and nowhere to send spans
    named_spans: bool = False


class Delivery(NamedTuple):
    """How far the export has come, in batches. A lost one is neither sent nor unsent: `last_error` tells."""

    sent: int = 0  # as spans, unless the run sends only metrics
    unsent: int = 0
    rejected_spans: int = 0  # the receiver took the request and dropped these
    last_error: str | None = None
    metrics_sent: int | None = None  # None: the run has no metrics
    metrics_unsent: int | None = None

    @property
    def is_owing(self) -> bool:
        return bool(self.unsent or self.metrics_unsent)


# The records of a recording. `time_ns` is Unix time: the wall clock at the run's start plus monotonic
# time since. Each device's samples are in order; other records can be up to 5 s behind their neighbours.


class Run(NamedTuple):
    """The first record of a segment."""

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
    """One tick of one vendor. Each vendor has its own schedule."""

    time_ns: int
    readings: tuple[Reading, ...]
    duration_ns: int = 0  # until the last device's utilization and memory had been read

    def time_of(self, reading: Reading) -> int:
        return reading.read_end_ns or self.time_ns


class MemoryReads(NamedTuple):
    """Reads between ticks that all gave the same used memory: at `time_ns`, and again at `repeats_ns`."""

    time_ns: int
    used_bytes: Mapping[str, int]  # by UUID
    repeats_ns: tuple[int, ...] = ()
    duration_ns: int = 0  # the longest that any of them took


class Processes(NamedTuple):
    """A device's processes until the next such record. It precedes the reading that has the same time."""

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
    torn_down_bytes: int = 0  # once taken by those that it tore down
    own_bytes: int | None = None  # its peak, less what was live before and after it
    kept_bytes: int | None = None  # what it allocated and left live
    alone_peak_bytes: int | None = None  # in a process of its own, with its fixtures and CUDA graphs


class Mark(NamedTuple):
    """A moment that the job names.

    `began`: the watched command starts now, so nothing read earlier is its doing. Absent under `watch`.
    `cancelled`: the command has been told to end, and SIGKILL may follow.
    `phase_end`: the named phase ends, and the one that it interrupted goes on. A command's has its outcome.
    `step`: a step of the CI system begins, or with no name one ends. It is a phase while no other is on.
    `fixture`: a shared fixture has been set up, and has taken memory.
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
    packing: Packing | None = None  # these three are at the start of a test under `--pack`
    booked_need_bytes: int | None = None  # from its history or its marker, without headroom
    first_uuid: str | None = None  # the first device in its mask, if that is not the job's first
    left_torch_idle: bool = False  # PyTorch is loaded, and has never allocated on a device


class Failure(NamedTuple):
    """An error of a known kind that a test did not catch. Its text is never recorded."""

    time_ns: int
    failure: FailureKind
    test: str = ""
    process: str | None = None
    requested_bytes: int | None = None  # these four are the error's own figures
    total_bytes: int | None = None
    free_bytes: int | None = None
    allowed_bytes: int | None = None  # a limit that the process set itself
    counters: Counters | None = None  # from the test's start until the error
    fixture_ticks: tuple[tuple[int, ...], ...] = ()  # as a Mark's


class HostScopes(NamedTuple):
    """Whose use the host's metrics are, from now on. "shared" may include a neighbour's."""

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
    """The last record of a segment. A killed sampler writes none."""

    time_ns: int
    reason: Literal["signal", "stop", "process_ended", "no_devices", "error"]
    exit_status: int | None = None
    job_status: JobStatus | None = None  # from a CI system that gives no exit status


class Unknown(NamedTuple):
    """Stands for a record of a type that a later release added. It is never written."""

    time_ns: int


Record = (
    Run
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
"""A record's `type` in a recording is the name of its class in lower case, but `memory` and `host`."""


def is_mask(narrowed_by: str | None) -> bool:
    """Whether a vendor's variable chose the devices. Unlike a container, it does not keep the job to them."""
    return bool(narrowed_by and re.fullmatch(MASK_VARIABLES, narrowed_by))


def is_cancel(record: Record) -> bool:
    return type(record) is Mark and record.kind == "cancelled"
