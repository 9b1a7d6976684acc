"""The Report: the results of a recording, used by the formats, the gates, the API and the fleet.

Field names are also the keys of the JSON report, except that `_ns` fields become `_s` keys, in seconds. Times
are measured from the start of the first run, excluding the time between runs. Utilization is a percentage. A
figure that was not read is None.

The Report's parts are declared in this folder's modules, and are imported from here.
"""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from ci_gpu.model.job import Delivery
from ci_gpu.model.records import Fault
from ci_gpu.model.stacks import StackGroup
from ci_gpu.report.types.basics import Internal, Stretch
from ci_gpu.report.types.conclusions import Cause, ChangeReport, ChangesReport, Finding, TestOnMain, Verdict
from ci_gpu.report.types.devices import (
    DeviceReport,
    GapReport,
    LeftOutDevice,
    MemoryUse,
    OutsideDevice,
    Point,
    Stall,
)
from ci_gpu.report.types.host import HostReport, IdleCause, IdlePeriod, IdleStretch
from ci_gpu.report.types.job import JobReport, PhaseReport, RunReport
from ci_gpu.report.types.tests import (
    TEST_FIGURES,
    FixtureReport,
    KeptTensors,
    Leak,
    NeedBasis,
    OutgrownReport,
    PackingReport,
    StartUp,
    TestReport,
)

__all__ = [
    "TEST_FIGURES",
    "Cause",
    "ChangeReport",
    "ChangesReport",
    "DeviceReport",
    "Finding",
    "FixtureReport",
    "GapReport",
    "HostReport",
    "IdleCause",
    "IdlePeriod",
    "IdleStretch",
    "Internal",
    "JobReport",
    "KeptTensors",
    "Leak",
    "LeftOutDevice",
    "MemoryUse",
    "NeedBasis",
    "OutgrownReport",
    "OutsideDevice",
    "PackingReport",
    "PhaseReport",
    "Point",
    "Report",
    "RunReport",
    "Stall",
    "StartUp",
    "Stretch",
    "TestOnMain",
    "TestReport",
    "Verdict",
]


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
