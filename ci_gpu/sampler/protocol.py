"""The messages between the sidecar and a probe.

The sidecar sends a `ProbePlan`, and then one `Command` at a time. The probe sends lists of `Message`s.
"""

from collections.abc import Mapping
from itertools import repeat
from typing import Any, NamedTuple

from ci_gpu.model.devices import Container, Device, Health, Inventory
from ci_gpu.model.metrics import Reading
from ci_gpu.model.records import GapReason, Record, Sample
from ci_gpu.system.clock import Clock


class OwnershipHints(NamedTuple):
    """Information that helps a probe distinguish the job's processes from other processes."""

    watched_pid: int | None = None
    watched_start_ticks: int | None = None
    in_jobs_container: bool = False  # the sidecar runs inside the job's container


class ProbePlan(NamedTuple):
    """What a probe should sample, and how. It is the first message that a probe receives."""

    vendor: str
    sources: tuple[str, ...]  # to try, in order
    sysroot: str
    interval_s: float
    named_devices: tuple[str, ...]  # from --devices
    ignore_masks: bool
    hints: OwnershipHints
    clock: Clock
    is_only_vendor: bool = False  # If False, a named device that is not found may belong to another vendor.
    # Whether the PCI bus has no card of this vendor, but may have another vendor's. A failure to open a
    # source is then not retried.
    has_no_card: bool = False
    only_looks: bool = False  # Whether the probe only serves snapshots, and takes no ticks.
    container: Container | None = None
    set_aside: frozenset[str] = frozenset()  # devices that hung or crashed an earlier probe


class StartTicks(NamedTuple):
    """Command: take a sample at each tick from now on."""

    any_tick_ns: int | None  # Any past or future tick time, to align the schedule with. None starts it now.


class Pace(NamedTuple):
    """Command: read memory this often between ticks."""

    peak_interval_ns: int | None = None  # None: only at ticks
    in_tests: bool = False  # while tests run, processes may be listed more often


class SkipDevices(NamedTuple):
    """Command: stop reading these devices, and read all the others."""

    uuids: frozenset[str]


class FollowTasks(NamedTuple):
    """Command: the job's processes are now those below these tasks, which share the sampler."""

    pids: frozenset[int] = frozenset()


class LookOnce(NamedTuple):
    """Command: take one whole sample now, and then send `CommandDone`."""

    optional_s: float  # The time limit for reading sensors and inventory.


class FinishTicks(NamedTuple):
    """Command: take no more ticks, read health once more, and then send `CommandDone`."""

    reads_memory: bool  # whether to read memory once more too


Command = StartTicks | Pace | SkipDevices | FollowTasks | LookOnce | FinishTicks


class Attempt(NamedTuple):
    """The outcome of trying to open one source."""

    source: str
    problem: str | None  # None: it worked
    absent: bool = False  # The source is not on this machine, so retrying is pointless.


class Opened(NamedTuple):
    """The source and devices that a probe found. It is sent after the plan, and after each `Reopening`."""

    attempts: tuple[Attempt, ...]
    source: str | None = None  # None if no source worked.
    devices: tuple[Device, ...] = ()
    narrowed_by: str | None = None  # The mask or setting that excluded the host's other devices.
    # Whether use of a device outside the mask would be detected. Also true if no device is outside it.
    watches_mask: bool = False

    @property
    def is_final(self) -> bool:
        """Whether retrying would give the same result, given that no device was found for the job."""
        return self.source is not None or all(attempt.absent for attempt in self.attempts)


ReadingRow = tuple[Any, ...]  # the fields of a `Reading`
# How a probe sends a `TickResult`, since making and pickling the classes would add much to a tick's cost: the
# first three fields, and then the sample's time, readings and duration.
PackedTick = tuple[int, GapReason, GapReason, int, list[ReadingRow], int]


class TickResult(NamedTuple):
    """One tick's sample. It omits devices that did not answer, or that there was no time to read."""

    tick_ns: int  # when the tick was due
    why_late: GapReason  # The gap reason for any ticks that were skipped before this tick.
    why_missing: GapReason  # The gap reason for any devices that the sample omits.
    sample: Sample

    @classmethod
    def unpack(cls, packed: PackedTick) -> "TickResult":
        """Builds it from what the probe has sent."""
        tick_ns, why_late, why_missing, time_ns, rows, duration_ns = packed
        # `tuple.__new__` is three times as fast as the classes' own constructors.
        readings = tuple(map(tuple.__new__, repeat(Reading), rows))
        sample = tuple.__new__(Sample, (time_ns, readings, duration_ns))
        return tuple.__new__(cls, (tick_ns, why_late, why_missing, sample))


class Inventories(NamedTuple):
    """The devices' inventories, including details that there was no time to read before `Opened`."""

    by_uuid: Mapping[str, Inventory]


class ProbeWarning(NamedTuple):
    """A warning for the user."""

    message: str


class CommandDone(NamedTuple):
    """Reports that all results of a `LookOnce` or `FinishTicks` have been sent."""


class Reopening(NamedTuple):
    """Says that the devices have changed, and that the probe is opening its source again."""


class SourceFailed(NamedTuple):
    """Says that the source has failed as a whole. The probe then only waits to be dismissed."""

    source: str
    problem: str


Message = (
    Opened
    | TickResult
    | Record
    | Health
    | Inventories
    | ProbeWarning
    | CommandDone
    | Reopening
    | SourceFailed
)
