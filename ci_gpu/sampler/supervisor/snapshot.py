"""The job's devices right now, without a recording: for `devices`, `doctor`, the gates and the API."""

from collections.abc import Mapping
from typing import NamedTuple

from ci_gpu.ci.containers import inspect_container, wanted_container
from ci_gpu.ci.tokens import without_tokens
from ci_gpu.model.devices import Device, Health, Process
from ci_gpu.model.errors import UserError
from ci_gpu.model.metrics import Reading
from ci_gpu.model.records import Fault, Processes
from ci_gpu.model.units import NS_PER_S
from ci_gpu.recording.locks import wait_until
from ci_gpu.sampler import protocol
from ci_gpu.sampler.supervisor.faults import FaultDetector
from ci_gpu.sampler.supervisor.keeper import Supervisor
from ci_gpu.sampler.supervisor.plans import (
    NO_DRIVER,
    explain_failure,
    explain_no_devices,
    is_final,
    plan_probes,
)
from ci_gpu.sampler.supervisor.probe_process import Event, Failure
from ci_gpu.settings import timeouts
from ci_gpu.settings.declarations import Settings
from ci_gpu.system.clock import Clock

_FAILURES_PER_LOOK = 2  # a second try gets past a device that is then set aside
_SLICE_WINDOW_NS = NS_PER_S // 8  # a slice's utilization takes two reads, over 100 ms apart


class DeviceState(NamedTuple):
    """One device at one look."""

    device: Device
    reading: Reading | None  # None: it did not answer
    processes: tuple[Process, ...] | None
    faults: tuple[Fault, ...]  # since the first look, and standing ones
    needs_reset: bool = False  # by the driver's word

    @property
    def has_figures(self) -> bool:
        reading = self.reading
        return reading is not None and (reading.utilization, reading.memory_used_bytes) != (None, None)


class VendorState(NamedTuple):
    """Which of a vendor's sources were tried, and what narrowed its devices."""

    vendor: str
    attempts: tuple[protocol.Attempt, ...]
    narrowed_by: str | None


class Snapshot(NamedTuple):
    """All of the job's devices at one look."""

    devices: tuple[DeviceState, ...]
    vendors: tuple[VendorState, ...]
    problems: tuple[str, ...]  # never empty when there is no device
    complete: bool  # False: a vendor failed, so the job may have devices that are not listed


class _VendorReader:
    """One vendor's part of each look."""

    def __init__(self, supervisor: Supervisor, optional_s: float) -> None:
        self._optional_s = optional_s
        self._detector = FaultDetector()
        self._warnings: list[str] = []  # of the opening, which hold for every look
        self.supervisor = supervisor
        supervisor.wanted = True
        self.opened = protocol.Opened(())
        self.processes: dict[str, tuple[Process, ...] | None] = {}
        self.faults: list[Fault] = []
        self._ask_again_ns: int | None = None
        self.begin_look()

    def begin_look(self, *, reads: bool = True) -> None:
        self._reads = reads
        self.readings: dict[str, Reading] = {}
        self.done = self._asked = False
        self._failures = 0
        self.problems = list(self._warnings)
        if not self.supervisor.wanted:
            self._on_opened(self.opened, 0)

    def step(self, readable: list[int], now_ns: int) -> None:
        for event in self.supervisor.step(readable, now_ns):
            self._on_event(event, now_ns)
        self._asked = self._asked and self.supervisor.is_open
        is_due = now_ns >= (self._ask_again_ns or 0)
        self.done |= self.supervisor.is_open and not self._reads
        if is_due and not self.done and not self._asked and self.supervisor.is_open:
            self.supervisor.send(protocol.Look(self._optional_s))
            self._asked = True

    def wake_times_ns(self, now_ns: int) -> list[int]:
        again = [self._ask_again_ns] if self._ask_again_ns and self._ask_again_ns > now_ns else []
        return self.supervisor.wake_times_ns(now_ns) + again

    def _on_event(self, event: Event, now_ns: int) -> None:
        self._asked &= not isinstance(event, protocol.Done | protocol.Opened | protocol.Reopening | Failure)
        if isinstance(event, protocol.Tick):
            self.readings = {reading.uuid: reading for reading in event.sample.readings}
        elif isinstance(event, Processes):
            self.processes[event.uuid] = event.processes
        elif isinstance(event, Fault | Health):
            self.faults += [event] if isinstance(event, Fault) else self._detector.in_health(event)
        elif isinstance(event, protocol.Inventories):
            devices = (d._replace(inventory=event.by_uuid[d.uuid]) for d in self.opened.devices)
            self.opened = self.opened._replace(devices=tuple(devices))
        elif isinstance(event, protocol.Warned):
            self.problems.append(event.message)
            self._warnings += [] if self._asked else [event.message]
        elif isinstance(event, protocol.Done):
            self.done = self._ask_again_ns is not None or not self._has_slice_warming_up()
            self._ask_again_ns = self._ask_again_ns if self.done else now_ns + _SLICE_WINDOW_NS
        elif isinstance(event, protocol.Opened):
            self._on_opened(event, now_ns)
        elif isinstance(event, Failure):
            self.problems.append(explain_failure(self.supervisor.plan.vendor, event).rpartition("; ")[0])
            self._failures += 1
            # By then a source that crashes as it opens is set aside, and the next deserves a try.
            has_next_source = not self.opened.devices and len(self.supervisor.plan.sources) > 1
            self.done = self._failures >= _FAILURES_PER_LOOK + has_next_source

    def _has_slice_warming_up(self) -> bool:
        readings = (self.readings.get(device.uuid) for device in self.opened.devices if device.parent_uuid)
        return any(reading and reading.utilization is None and not reading.status for reading in readings)

    def _on_opened(self, opened: protocol.Opened, now_ns: int) -> None:
        self.opened = opened
        self._warnings.clear()
        if not opened.devices:
            self.problems.append(explain_no_devices(self.supervisor.plan.vendor, opened))
            self.done = True
            if is_final(opened):
                self.supervisor.release(now_ns)

    def is_complete(self) -> bool:
        undiscovered = self.supervisor.quarantine.keys() - {device.uuid for device in self.opened.devices}
        if not self.opened.devices:
            return not self.supervisor.wanted or self.supervisor.plan.has_no_card
        return not self.supervisor.wanted or not undiscovered

    def states(self) -> list[DeviceState]:
        return [
            DeviceState(
                device,
                self.readings.get(device.uuid),
                self.processes.get(device.uuid) if device.uuid in self.readings else None,
                tuple(dict.fromkeys(fault for fault in self.faults if fault.uuid == device.uuid)),
                self._detector.needs_reset(device.uuid),
            )
            for device in self.opened.devices
        ]


class SnapshotReader:
    """Keeps the probes open between looks, in a `with` block. Raises UserError for a bad setting."""

    def __init__(self, settings: Settings, environ: Mapping[str, str], *, optional_s: float = 30) -> None:
        """`optional_s` is the most time that a look gives to sensors and inventory."""
        self._clock = Clock()
        plans = plan_probes(settings, environ, protocol.JobSigns(), self._clock, _refuse)
        if plans and (wanted := wanted_container(settings, environ)):
            container = inspect_container(wanted, environ, settings.sysroot)
            if container is None:
                raise UserError(f"there is no container {wanted}")
            plans = [plan._replace(container=container) for plan in plans]
        self._vendors = [
            _VendorReader(Supervisor(plan._replace(only_looks=True), without_tokens(environ)), optional_s)
            for plan in plans
        ]

    def list_devices(self, timeout_s: float) -> Snapshot:
        """Without their figures."""
        return self._wait(timeout_s, reads=False)

    def look(self, timeout_s: float = 65) -> Snapshot:
        return self._wait(timeout_s, reads=True)

    def _wait(self, timeout_s: float, *, reads: bool) -> Snapshot:
        deadline_ns = self._clock.now_ns() + round(timeout_s * NS_PER_S)
        for vendor in self._vendors:
            vendor.begin_look(reads=reads)
        wake_ns = 0
        while waiting := [vendor for vendor in self._vendors if not vendor.done]:
            descriptors = [fd for vendor in waiting for fd in vendor.supervisor.descriptors()]
            readable = self._clock.wait(descriptors, wake_ns)
            now_ns = self._clock.now_ns()
            for vendor in waiting:
                vendor.step(readable, now_ns)
                if not vendor.done and now_ns >= deadline_ns:
                    vendor.problems.append(f"{vendor.supervisor.plan.vendor}: the driver has not answered")
                    vendor.done = True
            times_ns = [t for v in waiting if not v.done for t in v.wake_times_ns(now_ns)]
            wake_ns = min([deadline_ns, *times_ns])
        return self._snapshot()

    def _snapshot(self) -> Snapshot:
        devices = tuple(state for vendor in self._vendors for state in vendor.states())
        # A vendor with nothing here is worth a word only when no other has anything.
        notable = [vendor for vendor in self._vendors if vendor.supervisor.wanted or not devices]
        problems = tuple(dict.fromkeys(problem for vendor in notable for problem in vendor.problems))
        return Snapshot(
            devices,
            tuple(
                VendorState(v.supervisor.plan.vendor, v.opened.attempts, v.opened.narrowed_by)
                for v in self._vendors
            ),
            problems if self._vendors else (NO_DRIVER,),
            all(vendor.is_complete() for vendor in self._vendors),
        )

    def __enter__(self) -> "SnapshotReader":
        return self

    def __exit__(self, *_: object) -> None:
        supervisors = [vendor.supervisor for vendor in self._vendors]
        for supervisor in supervisors:
            supervisor.release(self._clock.now_ns())
        wait_until(
            lambda: not sum(s.holds_driver(self._clock.now_ns()) for s in supervisors),
            timeouts.SNAPSHOT_EXIT_S,
        )


def _refuse(message: str) -> None:
    raise UserError(message)
