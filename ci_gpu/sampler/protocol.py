"""What a sampler and its probes say to each other.

The sampler sends the plan, and then one command at a time. The probe sends lists of messages.
"""

from collections.abc import Mapping
from itertools import repeat
from typing import Any, NamedTuple

from ci_gpu.model.devices import Container, Device, Health, Inventory
from ci_gpu.model.metrics import Reading
from ci_gpu.model.records import GapReason, Record, Sample
from ci_gpu.system.clock import Clock


class JobSigns(NamedTuple):
    """How to tell the job's processes from others."""

    watched_pid: int | None = None
    watched_start_ticks: int | None = None
    own_container: bool = False  # the sidecar runs inside the job's container


class ProbePlan(NamedTuple):
    """A probe's first message."""

    vendor: str
    sources: tuple[str, ...]  # to try, in order
    sysroot: str
    interval_s: float
    named_devices: tuple[str, ...]
    ignore_masks: bool
    signs: JobSigns
    clock: Clock
    is_only_vendor: bool = False  # if not, a named device that it lacks may be another's
    has_no_card: bool = False  # the bus shows another vendor's and none of its own, so a failure is final
    only_looks: bool = False
    container: Container | None = None
    set_aside: frozenset[str] = frozenset()


class Start(NamedTuple):
    """Command: sample at each tick from now on."""

    any_tick_ns: int | None  # None: the first is now


class Pace(NamedTuple):
    """Command: how to read between ticks."""

    peak_interval_ns: int | None = None
    in_tests: bool = False


class Skip(NamedTuple):
    """Command: leave these devices alone, and no others."""

    uuids: frozenset[str]


class Look(NamedTuple):
    """Command: one whole reading now, then `Done`."""

    optional_s: float  # the time for sensors and inventory


class Finish(NamedTuple):
    """Command: take no more ticks, read health once more, then `Done`."""

    reads_memory: bool


Command = Start | Pace | Skip | Look | Finish


class Attempt(NamedTuple):
    """How the opening of one source went."""

    source: str
    problem: str | None  # None: it worked
    absent: bool = False


class Opened(NamedTuple):
    """The answer to the plan, and the next message after `Reopening`."""

    attempts: tuple[Attempt, ...]
    source: str | None = None  # None: none worked
    devices: tuple[Device, ...] = ()
    narrowed_by: str | None = None
    watches_mask: bool = False  # as in `Devices`


class Tick(NamedTuple):
    """One tick's sample, which lacks the devices that gave no answer or for which there was no time."""

    tick_ns: int
    why_late: GapReason  # for the ticks that were skipped before it
    why_missing: GapReason
    sample: Sample

    def pack(self) -> tuple[object, ...]:
        """As plain tuples: pickling their classes took a good part of a tick's time."""
        time_ns, readings, duration_ns = self.sample
        return *self[:3], time_ns, tuple(map(tuple, readings)), duration_ns

    @classmethod
    def unpack(cls, packed: tuple[Any, ...]) -> "Tick":
        tick_ns, why_late, why_missing, time_ns, rows, duration_ns = packed
        readings = tuple(map(tuple.__new__, repeat(Reading), rows))
        return cls(tick_ns, why_late, why_missing, Sample(time_ns, readings, duration_ns))


class Inventories(NamedTuple):
    """What there was no time to ask for before `Opened`."""

    by_uuid: Mapping[str, Inventory]


class Warned(NamedTuple):
    message: str


class Done(NamedTuple):
    """The end of what a `Look` or `Finish` gave."""


class Reopening(NamedTuple):
    """The devices changed."""


class Broken(NamedTuple):
    """The source failed as a whole."""

    source: str
    problem: str


Message = Opened | Tick | Record | Health | Inventories | Warned | Done | Reopening | Broken
