"""The records that make up a recording. A figure that was not read is None, never 0.

They are named tuples because importing `dataclasses` and copying objects are both too slow for the sampling
path. A recording stores them by field name, so a new field needs a default for older recordings.
"""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from ci_gpu.model.devices import Device, Process
from ci_gpu.model.job import Job, JobStatus, Leftover, TimeLimit, TraceParent, WireOptions
from ci_gpu.model.metrics import HostSample, Reading
from ci_gpu.model.stacks import StackGroup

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
    "tests_wanted",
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
    "gpu_hang",
    "driver_too_old",
    "no_kernel_image",
    "no_device",
    "device_busy",
    "cuda_before_fork",
    "port_in_use",
    "shared_memory_full",
    "disk_full",
    "download",
    "collective_timeout",
    "peer_lost",  # another rank closed its connection
    "signal",  # a process crashed, as by SIGSEGV
    "child_failed",  # a launcher or a test reports that a process of its own failed
    "unrecognized",  # any other exception, a failed assertion included; or logs with no known error
]
# Where an error was seen: it failed a test, it ended a process, or it was found in a log after the job.
SeenIn = Literal["test", "exit", "log"]
# How a test ran under `--pack`. "beside": in parallel with other tests. "alone": with no other test running.
# "again": rerun alone, after running out of memory in parallel with other tests.
Packing = Literal["beside", "alone", "again"]
# What recorded a test. "command" is `ci-gpu test` under any other runner than Bazel.
Runner = Literal["pytest", "unittest", "bazel", "command"]
# Why a test's figures may be incomplete: it ran a subprocess, or it skipped a subtest.
UnseenWork = Literal["subprocess", "skipped_subtest"]
# What several looks at the job's stacks showed. "unknown": no movement was seen, but that proves nothing,
# because the looks were too few or some process that may be at work gave no stack.
StacksOutcome = Literal["still", "moving", "unknown"]
# What a host metric covers. A "shared" metric may include other jobs on the host.
Scope = Literal["cgroup_v2", "cgroup_v1", "process_tree", "namespace", "shared"]


# In every record, `time_ns` is Unix time: the wall clock at the run's start plus the monotonic time since.
# Each device's samples are in time order. Other records can be written up to 5 s out of order.


class RunStart(NamedTuple):
    """The start of a run: its job and its settings. It is the first record of the run's file."""

    time_ns: int
    run_id: str  # 32 random hex digits
    interval_ns: int  # the time between ticks
    job: Job
    parent: TraceParent | None = None
    wire: WireOptions = WireOptions()
    simulated: bool = False
    version: str = ""  # the version of ci-gpu that recorded the run
    stall_after_ns: int | None = None
    ignored_findings: tuple[str, ...] = ()
    time_limit: TimeLimit | None = None


class Devices(NamedTuple):
    """The job's devices from one vendor. The list is valid until that vendor's next `Devices` record."""

    time_ns: int
    vendor: str
    devices: tuple[Device, ...]
    # What selected these devices, such as the name of a mask variable. None means that they are all of the
    # host's devices, some of which may belong to another job.
    narrowed_by: str | None = None
    # Whether use of a device outside the mask would be detected. Also true if the mask excludes no device.
    watches_mask: bool = False


class OutsideMask(NamedTuple):
    """A process of the job holds memory on a device that the job's mask excludes."""

    time_ns: int
    uuid: str
    index: int  # type: ignore[assignment]  # hides tuple.index
    process: str  # the name of the process


class Sample(NamedTuple):
    """The readings of one vendor's devices at one tick. Each vendor has its own schedule."""

    time_ns: int
    readings: tuple[Reading, ...]
    duration_ns: int = 0  # the time until the last device's utilization and memory had been read

    def time_of(self, reading: Reading) -> int:
        """Returns the time at which one of this sample's readings was taken."""
        return reading.read_end_ns or self.time_ns


class MemoryReads(NamedTuple):
    """Consecutive reads of used memory between ticks that all returned the same values."""

    time_ns: int  # the time of the first read
    used_bytes: Mapping[str, int]  # by UUID
    repeats_ns: tuple[int, ...] = ()  # the times of the later reads
    duration_ns: int = 0  # the duration of the slowest read


class Processes(NamedTuple):
    """The processes on a device, valid until that device's next `Processes` record.

    It is written before a reading that has the same time.
    """

    time_ns: int
    uuid: str
    processes: tuple[Process, ...] | None  # None: the list could not be read
    outdated: bool = False  # the device's memory use has changed, but the list has not been read again yet
    used_bytes: int | None = None  # the device's used memory at the time that the list was read


class Gap(NamedTuple):
    """A period of ticks without a sample.

    A long gap is recorded in several pieces, so readers should merge adjacent gaps.
    """

    time_ns: int
    duration_ns: int
    reason: GapReason
    uuids: tuple[str, ...] = ()  # the affected devices; empty means all devices


class Fault(NamedTuple):
    """An error that a device or its driver reported."""

    time_ns: int  # a source leaves this 0, and the sampler fills it in
    uuid: str
    kind: Literal["xid", "ecc", "row_remap", "lost", "health", "recovery", "unresponsive"]
    blame: Blame
    message: str
    code: int | None = None  # the XID, or the number of new errors
    preexisting: bool = False  # the fault predates the job, and does not affect the job


class Counters(NamedTuple):
    """The counters of a framework's memory allocator on one device, for one test or shared fixture.

    "Live" memory is memory that tensors occupy. "Reserved" memory is live memory plus the allocator's cache.
    Sizes are live memory unless the field's name says "reserved".

    A `test_end` mark and a `Failure` use the fields as described here. Other kinds of `Mark` set only a few
    fields; see `Mark`.
    """

    framework: str = ""  # "torch" or "jax"; "vllm" for either if the process has loaded vLLM
    uuid: str = ""  # the device's UUID, as the framework reports it
    pci_address: str = ""  # the device's PCI address, as the framework reports it
    start_bytes: int = 0  # live memory when the test started
    end_bytes: int = 0  # live memory when the test ended

    # Lower and upper bounds on the peak of live memory during the test. They are equal if the allocator's
    # peak counter was reset for the test. Otherwise an earlier, higher peak can hide the test's peak.
    least_peak_bytes: int = 0
    most_peak_bytes: int | None = None

    # Bounds on reserved memory: throughout the test, it was at least the first and at most the second.
    least_reserved_bytes: int | None = None
    most_reserved_bytes: int | None = None
    end_reserved_bytes: int | None = None  # reserved memory when the test ended

    # Whether the test allocated memory on this device, or requested a shared fixture that did.
    is_used: bool = False
    # The part of `start_bytes` that is unrelated to the test: memory left by earlier tests, and by shared
    # fixtures that the test did not request.
    inherited_bytes: int = 0
    # The memory kept by the shared fixtures that were set up during the test.
    set_up_bytes: int = 0
    # The test's temporary memory: its peak, minus the higher of the live memory before and after it.
    # Shared fixtures are excluded. None if an earlier peak hides the test's peak.
    own_bytes: int | None = None
    # The memory that the test allocated and did not free. Shared fixtures are excluded.
    kept_bytes: int | None = None
    # The peak that the test would reach if it ran alone in a new process: the memory of imports, of the
    # shared fixtures that it requests and of the test itself, including the pools of CUDA graphs.
    alone_peak_bytes: int | None = None
    # The highest reserved memory during the set-up of any shared fixture that the test requests.
    set_up_reserved_bytes: int = 0
    # The tensors that the test left allocated, as (size in bytes, count). Empty if they were not listed.
    kept_tensors: tuple[tuple[int, ...], ...] = ()
    released_bytes: int = 0  # memory from before the test that the test freed, as a cache does on eviction


class Mark(NamedTuple):
    """An event in the job, such as the start of a phase or the end of a test.

    `kind` is one of:

    - `began`: the watched command is starting, so it did not cause anything that was read earlier.
      `ci-gpu watch` does not record this mark.
    - `cancelled`: the command has been asked to terminate, and SIGKILL may follow.
    - `phase`: the named phase starts.
    - `phase_end`: the named phase ends, and the phase that it interrupted resumes. If the phase was a
      command, `outcome` is the command's result.
    - `step`: a step of the CI system starts or, if `name` is empty, ends. A step counts as a phase while no
      other phase is active. Steps that run at the same time have a `joint_name`.
    - `test_start` and `test_end`: the named test starts or ends.
    - `fixture`: the named shared fixture has been set up, and has allocated memory. Its `counters` set only
      `own_bytes` and `kept_bytes`. Memory allocated while importing the tests is recorded as a fixture too.
    - `kept`: an update on an earlier test, sent when memory that the test did not free has since been freed.
      `name` is that earlier test. In its `counters`, `end_bytes` is how much of the memory is still live, and
      `own_bytes` is how much turned out to be garbage that only a reference cycle had kept alive.
    - `session_end`: a process has run its last test. In its `counters`, `end_bytes` is what is still live.
    - `workers_start`: xdist is about to start the workers of a packed run.
    - `tests_wanted`: the job has `--tests`, so it is expected to run some.
    """

    time_ns: int  # when the event happened
    kind: MarkKind  # what happened, as listed above
    name: str = ""  # the name of the phase, step, test or fixture
    process: str | None = None  # the `procfs.identity` of the process that runs the test
    outcome: str | None = None  # the result of a test or command that has ended, such as "passed"
    framework_peak_bytes: int | None = None  # the test's peak memory, as PyTorch itself reports it
    counters: tuple[Counters, ...] = ()  # one for each framework and device in use
    has_cache: bool = False  # whether the process has loaded a framework that caches freed memory
    sets_up_shared: bool = False  # whether a shared fixture was set up during the test
    # The periods in which the test's shared fixtures started subprocesses, as (first, last) in clock ticks
    # since boot. A subprocess that started in such a period belongs to a fixture, not to the test.
    fixture_ticks: tuple[tuple[int, ...], ...] = ()

    # The next three fields are set only on `test_start`, and only under `--pack`.
    packing: Packing | None = None  # whether the test runs in parallel with other tests
    booked_need_bytes: int | None = None  # the need in the test's history or marker, without headroom
    first_uuid: str | None = None  # the first device in the test's mask; None if it is the job's first

    left_torch_idle: bool = False  # whether PyTorch is loaded but has never allocated device memory
    unseen_work: UnseenWork | None = None  # why the test's figures may be incomplete
    shares_process: bool = False  # other threads ran tests beside it, so its memory is unknown

    # The next three fields are set only on `test_start`.
    rank: int | None = None  # the rank of the test's process, if a launcher such as torchrun gave it one
    # Identifies the runner's command, which xdist's workers share. It is "reruns" for a command that repeats
    # earlier tests, such as `pytest --last-failed`. None if the runner is unknown, as under `ci-gpu test`.
    session: str | None = None
    runner: Runner = "pytest"


class Failure(NamedTuple):
    """An error that failed a test, ended a process or was found in a log. Its text is never recorded."""

    time_ns: int
    failure: FailureKind
    test: str = ""
    process: str | None = None
    # The next four fields are parsed from the error's message. If a disk or /dev/shm was full, the total and
    # the free size are those of that file system.
    requested_bytes: int | None = None
    total_bytes: int | None = None
    free_bytes: int | None = None
    allowed_bytes: int | None = None  # a limit that the process set itself
    counters: Counters | None = None  # measured from the start of the test until the error
    fixture_ticks: tuple[tuple[int, ...], ...] = ()  # see `Mark.fixture_ticks`
    seen_in: SeenIn = "test"
    rank: int | None = None  # the rank that had the error
    may_be_caught: bool = False  # a log has the error's text, but no sign that the error ended a process
    ordinal: int | None = None  # the number of the device, within the mask of the failed process
    live_bytes: int | None = None  # the process's live memory, according to the message
    signal: int | None = None
    port: int | None = None
    http_status: int | None = None  # None for a download that broke off
    timeout_ms: int | None = None  # how long a collective waited
    missing_ranks: tuple[int, ...] = ()  # the ranks that a collective waited for, if the message names them
    # CUDA versions, as CUDA numbers them: 12080 is 12.8.
    driver_cuda_version: int | None = None
    build_cuda_version: int | None = None
    # Set if `process` did not fail itself, but collected the status of this child, which died of `signal`.
    child_pid: int | None = None
    is_in_failed_test: bool = False  # a log shows the error in a test that CTest or GoogleTest did not pass
    # The exception is a lost connection, or a check of another process, whose error may explain it.
    is_about_other_process: bool = False
    is_check_of_process: bool = False  # it even comes from that process's status
    checked_pid: int | None = None  # that process, if it is known to be a command that has just run
    is_ignored: bool = False  # a shell script or a makefile is seen to discard the failure
    is_guess: bool = False  # only circumstances link the error to the failure of its test or job
    # Those among the process and its ancestors whose parent is a Python program of the job.
    pids_under_python: tuple[int, ...] = ()
    survived_pids: tuple[int, ...] = ()  # the failed commands that the process had gone past


class PythonProcess(NamedTuple):
    """A Python process of the job has started, or was forked, with the start-up hook.

    The process sends another record if its rank changes, as when it joins a process group.
    """

    time_ns: int
    process: str  # its `procfs.identity`
    parent: str | None = None  # its parent's identity, if the parent is visible to the process
    rank: int | None = None  # None unless it is one of several ranks, or a child of one
    world_size: int | None = None  # the number of ranks
    test_process: str | None = None  # the identity of the process above it that runs tests
    test: str = ""  # the test that `test_process` was running at the time
    # The sidecar sets this if the process ended on an exception, and its parent went on with other work.
    has_script_gone_on: bool = False
    last_failed_pid: int | None = None  # at its exit: the child that it collected last, if that one failed
    is_tox: bool = False  # set only with `last_failed_pid`


class ChildMemory(NamedTuple):
    """What the framework of a test's subprocess holds, as the start-up hook reports it.

    The first record of a PyTorch process has no counters, and says that the process has started a GPU. In
    each of `counters`, `end_bytes` and `end_reserved_bytes` are what it holds now, `most_reserved_bytes` is
    the most since its previous record, and `least_peak_bytes` is its peak of live memory so far.
    """

    time_ns: int
    process: str  # the `procfs.identity` of the subprocess
    test_process: str  # the identity of the process that runs the test
    counters: tuple[Counters, ...] = ()  # one for each device on which it has allocated
    has_exited: bool = False  # whether this is its last record
    # It is too busy to read its counters before every answer, so it may take more than it has reported.
    may_skip: bool = False


class HostScopes(NamedTuple):
    """The scope of each host metric, valid until the next `HostScopes` record."""

    time_ns: int
    scopes: Mapping[str, Scope]  # by "cpu", "memory", "disk", "disk_wait" and "network"
    # Whether an out-of-memory kill would be detected and recorded as `OomKill`.
    counts_oom_kills: bool = False


class OomKill(NamedTuple):
    """The kernel has just killed a process in the job's cgroup, because host memory ran out."""

    time_ns: int


class Collected(NamedTuple):
    """A process knows how many tests its session will run."""

    time_ns: int
    process: str
    test_count: int
    session: str  # the same for all processes that share these tests, as xdist's workers do


class TestTimer(NamedTuple):
    """An event of pytest-timeout's timer for the test that a process is running."""

    time_ns: int
    process: str
    limit_ns: int
    # True: the timer has just failed the test. False: it has just been set, and will end the process.
    has_expired: bool


class Termination(NamedTuple):
    """ci-gpu is about to end processes of the job: all of them after a stall, or those that it left over."""

    time_ns: int
    reason: Literal["stall", "leftovers"]
    leftovers: tuple[Leftover, ...] = ()


class Stacks(NamedTuple):
    """The result of looking at the stacks of a job that was suspected to hang."""

    time_ns: int  # when the last look was taken
    since_ns: int  # since when the job had shown no progress
    outcome: StacksOutcome
    groups: tuple[StackGroup, ...] = ()  # where the processes were; empty if they moved
    ended_ranks: tuple[int, ...] = ()  # the ranks that had exited
    is_overdue: bool = False  # the job was suspected early, as its tests had taken far longer than on main


class Alert(NamedTuple):
    """A finding that was announced while the job ran, in case the job is killed before its summary."""

    time_ns: int
    code: str  # the finding's code
    message: str


class Task(NamedTuple):
    """The start or the end of one of the tasks that share a sampler, such as those of `srun` on one node."""

    time_ns: int
    pid: int
    exit_status: int | None = None  # None at the start


class Note(NamedTuple):
    """A warning for the user, who may or may not have been shown it already."""

    time_ns: int
    message: str


class End(NamedTuple):
    """The end of a run, and the last record of its file. It is missing if the sampler was killed."""

    time_ns: int
    reason: Literal["signal", "stop", "process_ended", "no_devices", "error"]
    exit_status: int | None = None
    job_status: JobStatus | None = None  # set by CI systems that do not provide an exit status


class Unknown(NamedTuple):
    """A placeholder for a record whose type was added in a later release. It is read but never written."""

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
    | PythonProcess
    | ChildMemory
    | HostSample
    | HostScopes
    | OomKill
    | Collected
    | TestTimer
    | Termination
    | Task
    | Stacks
    | Alert
    | Note
    | End
    | Unknown
)
"""Any record.

In a recording, a record's `type` is its class name in lower case. The exceptions are `run` for `RunStart`,
`memory` for `MemoryReads` and `host` for `HostSample`.
"""


def is_urgent(record: Record) -> bool:
    """Whether the sidecar may be killed soon after this record, which must therefore be sent at once."""
    return type(record) is Alert or is_cancel(record)


def is_cancel(record: Record) -> bool:
    """Whether the record says that the job's command has been asked to terminate."""
    return type(record) is Mark and record.kind == "cancelled"
