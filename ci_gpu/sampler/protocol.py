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
    """What a probe is told so that it can tell the job's processes from others."""

    watched_pid: int | None = None
    watched_start_ticks: int | None = None
    in_jobs_container: bool = False  # the sidecar runs inside the job's container


class ProbePlan(NamedTuple):
    """What a probe is to sample, and how. It is the first thing that a probe is sent."""

    vendor: str
    sources: tuple[str, ...]  # to try, in order
    sysroot: str
    interval_s: float
    named_devices: tuple[str, ...]  # from --devices
    ignore_masks: bool
    hints: OwnershipHints
    clock: Clock
    is_only_vendor: bool = False  # if not, a named device that it lacks may be another's
    has_no_card: bool = False  # the bus shows another vendor's and none of its own, so a failure is final
    only_looks: bool = False  # it serves snapshots, and takes no ticks
    container: Container | None = None
    set_aside: frozenset[str] = frozenset()  # devices that hung or crashed an earlier probe


class StartTicks(NamedTuple):
    """Command: take a sample at each tick from now on."""

    any_tick_ns: int | None  # one time on the schedule, past or future; None: the first tick is now


class Pace(NamedTuple):
    """Command: read memory this often between ticks."""

    peak_interval_ns: int | None = None  # None: only at ticks
    in_tests: bool = False  # while tests run, processes may be listed more often


class SkipDevices(NamedTuple):
    """Command: leave these devices alone, and read all the others."""

    uuids: frozenset[str]


class LookOnce(NamedTuple):
    """Command: take one whole sample now, and then send `CommandDone`."""

    optional_s: float  # the most time for sensors and inventory


class FinishTicks(NamedTuple):
    """Command: take no more ticks, read health once more, and then send `CommandDone`."""

    reads_memory: bool  # whether to read memory once more too


Command = StartTicks | Pace | SkipDevices | LookOnce | FinishTicks


class Attempt(NamedTuple):
    """The outcome of trying to open one source."""

    source: str
    problem: str | None  # None: it worked
    absent: bool = False  # it is not on this machine, so trying again is of no use


class Opened(NamedTuple):
    """The source and the devices that a probe has found. It answers the plan, and follows `Reopening`."""

    attempts: tuple[Attempt, ...]
    source: str | None = None  # None: none worked
    devices: tuple[Device, ...] = ()
    narrowed_by: str | None = None  # what left the host's other devices out
    watches_mask: bool = False  # work outside the mask would be noticed, or there is no device outside it

    @property
    def is_final(self) -> bool:
        """Whether a probe that found no device for the job would find the same again."""
        return self.source is not None or all(attempt.absent for attempt in self.attempts)


class TickResult(NamedTuple):
    """One tick's sample. It lacks the devices that gave no answer, or for which there was no time."""

    tick_ns: int  # when the tick was due
    why_late: GapReason  # for any ticks that were skipped before it
    why_missing: GapReason  # for any devices that it lacks
    sample: Sample

    def pack(self) -> tuple[object, ...]:
        """Converts it to plain tuples. Pickling the classes would take a good part of a tick's time."""
        time_ns, readings, duration_ns = self.sample
        rows = tuple(map(tuple, readings))
        return self.tick_ns, self.why_late, self.why_missing, time_ns, rows, duration_ns

    @classmethod
    def unpack(cls, packed: tuple[Any, ...]) -> "TickResult":
        """Rebuilds it from what `pack` returned."""
        tick_ns, why_late, why_missing, time_ns, rows, duration_ns = packed
        readings = tuple(map(tuple.__new__, repeat(Reading), rows))  # three times as fast as Reading(*row)
        return cls(tick_ns, why_late, why_missing, Sample(time_ns, readings, duration_ns))


class Inventories(NamedTuple):
    """The devices' inventories, with what there was no time to ask for before `Opened`."""

    by_uuid: Mapping[str, Inventory]


class ProbeWarning(NamedTuple):
    """A warning for the user."""

    message: str


class CommandDone(NamedTuple):
    """Says that everything which a `LookOnce` or `FinishTicks` asked for has been sent."""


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
