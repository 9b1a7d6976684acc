"""Reads the job's devices right now, without a recording: for `devices`, `doctor`, the gates and the API."""

from collections.abc import Mapping
from typing import NamedTuple

from ci_gpu.ci.containers import inspect_container, wanted_container
from ci_gpu.ci.tokens import without_tokens
from ci_gpu.devices.vendors import find_sources
from ci_gpu.model.devices import Container, Device, Process
from ci_gpu.model.errors import UserError
from ci_gpu.model.metrics import Reading
from ci_gpu.model.records import Fault
from ci_gpu.model.units import NS_PER_S
from ci_gpu.recording.locks import wait_until
from ci_gpu.sampler.protocol import Attempt, OwnershipHints
from ci_gpu.sampler.supervisor.explanations import NO_DRIVER
from ci_gpu.sampler.supervisor.plans import plan_probes
from ci_gpu.sampler.supervisor.probe_supervisor import ProbeSupervisor
from ci_gpu.sampler.supervisor.vendor_reader import VendorReader
from ci_gpu.settings import timeouts
from ci_gpu.settings.declarations import Settings
from ci_gpu.system.clock import Clock


class DeviceState(NamedTuple):
    """The state of one device in a snapshot."""

    device: Device
    reading: Reading | None  # None: it did not answer
    processes: tuple[Process, ...] | None  # None: they are unknown
    faults: tuple[Fault, ...]  # Faults that already existed, or that occurred since the first snapshot.
    needs_reset: bool = False  # as reported by the driver

    @property
    def has_figures(self) -> bool:
        """Whether the device reported its utilization or its used memory."""
        if self.reading is None:
            return False
        return self.reading.utilization is not None or self.reading.memory_used_bytes is not None


class VendorState(NamedTuple):
    """Which of a vendor's sources were tried, and what narrowed its devices."""

    vendor: str
    attempts: tuple[Attempt, ...]
    narrowed_by: str | None


class Snapshot(NamedTuple):
    """The state of all the job's devices at one moment."""

    devices: tuple[DeviceState, ...]
    vendors: tuple[VendorState, ...]
    problems: tuple[str, ...]  # never empty when there is no device
    complete: bool  # False: a vendor failed, so the job may have devices that are not listed


class SnapshotReader:
    """Takes snapshots. Use it in a `with` block, during which it keeps the probes open."""

    def __init__(self, settings: Settings, environ: Mapping[str, str], *, optional_s: float = 30) -> None:
        """Raises UserError for a bad setting.

        `optional_s` limits the time that a snapshot spends on sensors and inventory.
        """
        self._clock = Clock()
        sources_by_vendor = find_sources(settings.sources, environ, settings.sysroot)
        plans = plan_probes(settings, sources_by_vendor, OwnershipHints(), self._clock, _raise_user_error)
        container = _find_container(settings, environ) if plans else None
        self._vendors = []
        for plan in plans:
            plan = plan._replace(only_looks=True, container=container)
            self._vendors.append(VendorReader(ProbeSupervisor(plan, without_tokens(environ)), optional_s))

    def __enter__(self) -> "SnapshotReader":
        return self

    def __exit__(self, *_: object) -> None:
        for vendor in self._vendors:
            vendor.supervisor.release(self._clock.now_ns())
        wait_until(self._have_probes_ended, timeouts.SNAPSHOT_EXIT_S)

    def list_devices(self, timeout_s: float) -> Snapshot:
        """Lists the job's devices, without reading their metrics."""
        return self._take_snapshot(timeout_s, reads_figures=False)

    def look(self, timeout_s: float = 65) -> Snapshot:
        """Reads the job's devices once. A vendor that has not answered in time is named in `problems`."""
        return self._take_snapshot(timeout_s, reads_figures=True)

    def _take_snapshot(self, timeout_s: float, *, reads_figures: bool) -> Snapshot:
        deadline_ns = self._clock.now_ns() + round(timeout_s * NS_PER_S)
        for vendor in self._vendors:
            vendor.begin_look(reads_figures=reads_figures)
        self._wait_for_vendors(deadline_ns)
        devices = tuple(
            _device_state(vendor, device) for vendor in self._vendors for device in vendor.opened.devices
        )
        return Snapshot(
            devices=devices,
            vendors=tuple(map(_vendor_state, self._vendors)),
            problems=self._problems(has_devices=bool(devices)),
            complete=all(vendor.has_listed_all() for vendor in self._vendors),
        )

    def _wait_for_vendors(self, deadline_ns: int) -> None:
        wake_ns = 0
        while waiting := [vendor for vendor in self._vendors if not vendor.is_done]:
            descriptors = [descriptor for vendor in waiting for descriptor in vendor.supervisor.descriptors()]
            readable = self._clock.wait(descriptors, wake_ns)
            now_ns = self._clock.now_ns()
            wake_times_ns = [deadline_ns]
            for vendor in waiting:
                vendor.step(readable, now_ns)
                if vendor.is_done:
                    continue
                if now_ns >= deadline_ns:
                    vendor.give_up()
                else:
                    wake_times_ns += vendor.wake_times_ns(now_ns)
            wake_ns = min(wake_times_ns)

    def _problems(self, *, has_devices: bool) -> tuple[str, ...]:
        if not self._vendors:
            return (NO_DRIVER,)
        vendors = self._vendors
        if has_devices:  # If any vendor has devices, omit the messages of vendors that have none.
            vendors = [vendor for vendor in vendors if vendor.supervisor.wanted]
        return tuple(dict.fromkeys(problem for vendor in vendors for problem in vendor.problems))

    def _have_probes_ended(self) -> bool:
        # Build the whole list, because `holds_driver` also sends each vendor's due signals.
        answers = [vendor.supervisor.holds_driver(self._clock.now_ns()) for vendor in self._vendors]
        return not any(answers)


def _device_state(vendor: VendorReader, device: Device) -> DeviceState:
    reading = vendor.readings.get(device.uuid)
    faults = [fault for fault in vendor.faults if fault.uuid == device.uuid]
    return DeviceState(
        device=device,
        reading=reading,
        processes=None if reading is None else vendor.processes.get(device.uuid),
        faults=tuple(dict.fromkeys(faults)),
        needs_reset=vendor.fault_detector.needs_reset(device.uuid),
    )


def _vendor_state(vendor: VendorReader) -> VendorState:
    return VendorState(vendor.name, vendor.opened.attempts, vendor.opened.narrowed_by)


def _find_container(settings: Settings, environ: Mapping[str, str]) -> Container | None:
    """Returns the job's container, if it has one. Raises UserError if that does not exist."""
    wanted = wanted_container(settings, environ)
    if not wanted:
        return None
    container = inspect_container(wanted, environ, settings.sysroot)
    if container is None:
        raise UserError(f"there is no container {wanted}")
    return container


def _raise_user_error(message: str) -> None:
    raise UserError(message)
