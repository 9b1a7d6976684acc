"""Gathers one vendor's part of a snapshot from its probe."""

from ci_gpu.model.devices import Health, Process
from ci_gpu.model.metrics import Reading
from ci_gpu.model.records import Fault, Processes
from ci_gpu.model.units import NS_PER_S
from ci_gpu.sampler.protocol import (
    CommandDone,
    Inventories,
    LookOnce,
    Opened,
    ProbeWarning,
    Reopening,
    TickResult,
)
from ci_gpu.sampler.supervisor.explanations import explain_failure, explain_no_devices
from ci_gpu.sampler.supervisor.faults import FaultDetector
from ci_gpu.sampler.supervisor.probe_process import ProbeEvent, ProbeFailure
from ci_gpu.sampler.supervisor.probe_supervisor import ProbeSupervisor

_FAILURES_PER_LOOK = 2  # A second attempt can succeed once the failing device is quarantined.
_SLICE_WINDOW_NS = NS_PER_S // 8  # a slice's utilization takes two reads, over 100 ms apart


class VendorReader:
    """Requests a snapshot (a "look") from one vendor's probe, and collects the results.

    Call `begin_look`, and then `step` until `is_done`.
    """

    def __init__(self, supervisor: ProbeSupervisor, optional_s: float) -> None:
        self.supervisor = supervisor
        self.name = supervisor.plan.vendor
        self.opened = Opened(())
        self.processes: dict[str, tuple[Process, ...] | None] = {}  # by UUID
        self.faults: list[Fault] = []
        self.fault_detector = FaultDetector()
        self._optional_s = optional_s
        self._opening_warnings: list[str] = []  # Warnings from opening the source, which every look repeats.
        self._has_read_twice = False  # The second read for slice utilization is done only once.
        self._ask_after_ns = 0
        # The remaining fields are reset for each look.
        self.readings: dict[str, Reading] = {}  # by UUID
        self.problems: list[str] = []
        self.is_done = False
        self._reads_figures = True
        self._awaits_answer = False
        self._failure_count = 0
        supervisor.wanted = True

    def begin_look(self, *, reads_figures: bool) -> None:
        """Starts a new look. Without `reads_figures`, it is done as soon as the devices are listed."""
        self.readings = {}
        self.problems = list(self._opening_warnings)
        self.is_done = False
        self._reads_figures = reads_figures
        self._awaits_answer = False
        self._failure_count = 0
        if not self.supervisor.wanted:  # an earlier look has shown that the vendor has nothing for the job
            self._on_opened(self.opened, now_ns=0)

    def step(self, readable: list[int], now_ns: int) -> None:
        """Handles the probe's new messages, and requests a look once the probe is ready."""
        for event in self.supervisor.step(readable, now_ns):
            self._on_event(event, now_ns)
        if not self.supervisor.is_open:
            self._awaits_answer = False
        elif not self._reads_figures:
            self.is_done = True
        elif self._should_ask(now_ns):
            self.supervisor.send(LookOnce(self._optional_s))
            self._awaits_answer = True

    def wake_times_ns(self, now_ns: int) -> list[int]:
        """Returns the times at which `step` has something to do, even if no message comes."""
        times_ns = self.supervisor.wake_times_ns(now_ns)
        if self._ask_after_ns > now_ns:
            times_ns.append(self._ask_after_ns)
        return times_ns

    def give_up(self) -> None:
        """Ends a look whose time has run out."""
        self.problems.append(f"{self.name}: the driver has not answered")
        self.is_done = True

    def has_listed_all(self) -> bool:
        """Whether it is certain that the job has no further device of this vendor."""
        if not self.supervisor.wanted:
            return True
        if not self.opened.devices:
            return self.supervisor.plan.has_no_card
        # The list is incomplete if a device was quarantined during discovery.
        return self.supervisor.quarantine.device_keys() <= {device.uuid for device in self.opened.devices}

    def _should_ask(self, now_ns: int) -> bool:
        if self.is_done or self._awaits_answer:
            return False
        return now_ns >= self._ask_after_ns

    def _on_event(self, event: ProbeEvent, now_ns: int) -> None:
        if isinstance(event, CommandDone | Opened | Reopening | ProbeFailure):
            self._awaits_answer = False
        match event:
            case TickResult():
                self.readings = {reading.uuid: reading for reading in event.sample.readings}
            case Processes():
                self.processes[event.uuid] = event.processes
            case Fault():
                self.faults.append(event)
            case Health():
                self.faults += self.fault_detector.in_health(event)
            case Inventories():
                self._on_inventories(event)
            case ProbeWarning():
                self._on_warning(event.message)
            case CommandDone():
                self._on_answer(now_ns)
            case Opened():
                self._on_opened(event, now_ns)
            case ProbeFailure():
                self._on_failure(event)

    def _on_inventories(self, inventories: Inventories) -> None:
        devices = [
            device._replace(inventory=inventories.by_uuid[device.uuid]) for device in self.opened.devices
        ]
        self.opened = self.opened._replace(devices=tuple(devices))

    def _on_warning(self, message: str) -> None:
        self.problems.append(message)
        if not self._awaits_answer:
            self._opening_warnings.append(message)

    def _on_answer(self, now_ns: int) -> None:
        needs_second_read = not self._has_read_twice and self._lacks_a_slices_utilization()
        self.is_done = not needs_second_read
        if needs_second_read:
            self._has_read_twice = True
            self._ask_after_ns = now_ns + _SLICE_WINDOW_NS

    def _lacks_a_slices_utilization(self) -> bool:
        slice_uuids = {device.uuid for device in self.opened.devices if device.parent_uuid}
        readings = [reading for uuid, reading in self.readings.items() if uuid in slice_uuids]
        return any(reading.utilization is None and reading.status is None for reading in readings)

    def _on_opened(self, opened: Opened, now_ns: int) -> None:
        self.opened = opened
        self._opening_warnings.clear()
        if opened.devices:
            return
        self.problems.append(explain_no_devices(self.name, opened))
        self.is_done = True
        if opened.is_final:
            self.supervisor.release(now_ns)

    def _on_failure(self, failure: ProbeFailure) -> None:
        self.problems.append(explain_failure(self.name, failure))
        self._failure_count += 1
        allowed_failures = _FAILURES_PER_LOOK
        if not self.opened.devices and len(self.supervisor.plan.sources) > 1:
            # A source that crashes on opening is quarantined after two failures, so allow the next source a
            # try.
            allowed_failures += 1
        self.is_done = self._failure_count >= allowed_failures
