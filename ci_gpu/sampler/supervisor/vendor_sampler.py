"""Turns one vendor's probe messages, and its failures to answer, into records."""

from collections.abc import Callable, Iterable

from ci_gpu.model.devices import Device, Health
from ci_gpu.model.errors import Warn
from ci_gpu.model.records import Fault, Gap, GapReason, Record
from ci_gpu.model.units import NS_PER_S
from ci_gpu.sampler.heartbeat import Heartbeat
from ci_gpu.sampler.protocol import (
    CommandDone,
    FinishTicks,
    FollowTasks,
    Inventories,
    Opened,
    Pace,
    ProbeWarning,
    StartTicks,
    TickResult,
)
from ci_gpu.sampler.supervisor.device_list import DeviceList
from ci_gpu.sampler.supervisor.explanations import explain_failure, explain_no_devices, explain_retry
from ci_gpu.sampler.supervisor.faults import FaultDetector
from ci_gpu.sampler.supervisor.gaps import GapTracker
from ci_gpu.sampler.supervisor.probe_process import Overslept, ProbeEvent, ProbeFailure
from ci_gpu.sampler.supervisor.probe_supervisor import ProbeSupervisor
from ci_gpu.settings import timeouts

_LEAST_LAST_GAP_NS = NS_PER_S // 10  # A tick that was due this close to the end does not count as missed.


class VendorSampler:
    """Records one vendor's devices, samples, gaps and faults.

    A running probe keeps the tick schedule. While no probe is running, this class records gaps.
    """

    def __init__(
        self,
        supervisor: ProbeSupervisor,
        start_ns: int,
        emit: Callable[[Record], None],
        emit_gap: Callable[["VendorSampler", Gap], None],
        warn: Warn,
    ) -> None:
        self.supervisor = supervisor
        self.why_empty: str | None = None  # Set once it is certain that the job has no device of this vendor.
        self.has_answered = False  # Whether the probe has sent a sample or has failed.
        self._vendor = supervisor.plan.vendor
        self._emit = emit
        self._warn = warn
        interval_ns = round(supervisor.plan.interval_s * NS_PER_S)
        self._gaps = GapTracker(start_ns, interval_ns, lambda gap: emit_gap(self, gap))
        self._list = DeviceList(self._vendor, emit)
        self._faults = FaultDetector()
        self._pace = Pace()
        self._tasks = FollowTasks()
        self._why_down: GapReason | None = "starting"  # Why no ticks arrive, or None while they do.
        self._has_overslept = False
        self._last_read_ns: int | None = None  # When the last read was requested, while it is pending.

    @property
    def devices(self) -> tuple[Device, ...]:
        """The job's devices of this vendor, as last recorded."""
        return self._list.devices

    @property
    def is_on_last_read(self) -> bool:
        """Whether the probe has yet to finish what `ask_last_read` asked for."""
        return self._last_read_ns is not None and self.supervisor.is_open

    def set_pace(self, pace: Pace) -> None:
        """Sets how often memory is read between ticks, for this probe and for later ones."""
        if pace != self._pace:
            self._pace = pace
            self.supervisor.send(pace)

    def follow_tasks(self, tasks: FollowTasks) -> None:
        """Names the running tasks, to this probe and to later ones."""
        self._tasks = tasks
        self.supervisor.send(tasks)

    def ask_last_read(self, now_ns: int, *, reads_memory: bool) -> None:
        """Stops the ticks, and asks the probe to read health once more."""
        self.supervisor.wanted = False
        if self.supervisor.is_open and self.devices:
            self._last_read_ns = now_ns
            self.supervisor.send(FinishTicks(reads_memory))

    def hold(self, reason: GapReason, now_ns: int) -> None:
        """Releases the driver until `resume`. The time in between is recorded as a gap with this reason."""
        if reason != self._why_down:
            self._go_down(reason, now_ns)
        self._last_read_ns = None
        self._faults.restart_silences()
        self.supervisor.release(now_ns)

    def resume(self) -> None:
        """Lets a probe start, unless the job is known to have no device of this vendor."""
        self.supervisor.wanted = self.why_empty is None

    def finish(self, now_ns: int) -> None:
        """Records the last gaps, and dismisses the probe."""
        if self.why_empty is None:
            if self._why_down:
                self._gaps.explain_until(now_ns, self._why_down)
            else:
                self._gaps.explain_until(now_ns, self._why_no_last_tick(now_ns), least_ns=_LEAST_LAST_GAP_NS)
            self._gaps.end_partial_gaps(now_ns)
        self.supervisor.release(now_ns)

    def wake_times_ns(self, now_ns: int) -> list[int]:
        """Returns the times at which `receive` has something to do, even if no message comes."""
        times_ns = self.supervisor.wake_times_ns(now_ns)
        if not self.supervisor.is_open and self.why_empty is None:
            times_ns.append(self._gaps.next_piece_ns)
        return times_ns

    def receive(self, readable: list[int], now_ns: int) -> None:
        """Records what the probe has sent, or the next piece of a gap if there is no open probe."""
        if probe := self.supervisor.healthy_probe:
            events = probe.events(readable, now_ns)
            if len(events) == 1 and type(events[0]) is TickResult:
                self._on_tick(events[0], probe.heartbeat, now_ns)
                return
            events = self.supervisor.act_on(events, now_ns)
        else:
            events = self.supervisor.step(readable, now_ns)
        for event in events:
            self._on_event(event, now_ns)
        if not self.supervisor.is_open and self.why_empty is None:
            self._record_outage(now_ns)

    def _why_no_last_tick(self, now_ns: int) -> GapReason:
        """Returns the gap reason for the time after the latest tick, if the probe was running at the end."""
        if self._last_read_ns is None:
            return "suspended"
        # The last read did not finish. If the heartbeat continued after the end, the probe was slow, not
        # hung.
        return "slow_driver" if self.supervisor.has_beaten_since(now_ns + _LEAST_LAST_GAP_NS) else "timeout"

    def _on_event(self, event: ProbeEvent, now_ns: int) -> None:
        match event:
            case TickResult():
                self._on_tick(event, self.supervisor.heartbeat, now_ns)
            case Fault():
                self._record_faults([event], now_ns)
            case Health():
                self._record_faults(self._faults.in_health(event), now_ns)
            case Opened():
                self._on_opened(event, now_ns)
            case Inventories():
                self._list.add_inventories(event.by_uuid, self._record_time_ns(now_ns))
            case ProbeFailure(was_terminated=True):  # The sidecar's own signal is about to follow.
                self._go_down(event.reason, now_ns)
            case ProbeFailure():
                message = f"{explain_failure(self._vendor, event)}; {explain_retry(event)}"
                self._on_failure(event.reason, message, now_ns)
            case ProbeWarning():
                self._warn(event.message)
            case Overslept():
                self._has_overslept = True
                self._faults.restart_silences()
            case CommandDone():
                self._last_read_ns = None
            case _ if isinstance(event, Record):
                self._emit(event)

    def _on_tick(self, tick: TickResult, heartbeat: Heartbeat | None, now_ns: int) -> None:
        readings = tick.sample.readings
        missing = self._missing_by_reason(tick) if len(readings) < len(self._list.devices) else {}
        why_late = tick.why_late if self._why_down is None else self._why_down
        if self._has_overslept and self._is_late(tick):
            why_late = "suspended"
            self._has_overslept = False
        self._why_down = None
        self.has_answered = True
        self._gaps.add_tick(tick.tick_ns, why_late, missing)
        if readings:
            self._emit(tick.sample)
        if heartbeat:
            heartbeat.count_recorded_tick()
        if faults := self._faults.in_readings(readings, now_ns):
            self._record_faults(faults, now_ns)
        if "timeout" in missing:
            self._note_silent_devices(missing["timeout"], tick.tick_ns, now_ns)

    def _is_late(self, tick: TickResult) -> bool:
        expected_ns = self._gaps.next_tick_ns
        return expected_ns is None or tick.tick_ns > expected_ns

    def _missing_by_reason(self, tick: TickResult) -> dict[GapReason, list[str]]:
        """Returns the UUIDs of the devices missing from a tick, grouped by gap reason."""
        answered_uuids = {reading.uuid for reading in tick.sample.readings}
        missing: dict[GapReason, list[str]] = {}
        for device in self.devices:
            if device.uuid not in answered_uuids:
                missing.setdefault(self._why_missing(device.uuid, tick), []).append(device.uuid)
        return missing

    def _why_missing(self, uuid: str, tick: TickResult) -> GapReason:
        if reason := self.supervisor.quarantine.reason(uuid):
            return reason
        if uuid not in self.supervisor.uuids:  # the latest probe did not find it
            return "timeout"
        return tick.why_missing

    def _on_opened(self, opened: Opened, now_ns: int) -> None:
        if opened.devices:
            self._list.add_opened(opened, self._record_time_ns(now_ns))
            self.supervisor.send(self._pace)
            if self._tasks.pids:
                self.supervisor.send(self._tasks)
            self.supervisor.send(StartTicks(self._gaps.next_tick_ns))
            return
        explanation = explain_no_devices(self._vendor, opened)
        if opened.is_final and not self.has_answered:
            self.why_empty = explanation
            self.supervisor.release(now_ns)
        else:
            self._on_failure("driver_error", f"{explanation}; trying again", now_ns)

    def _on_failure(self, reason: GapReason, message: str, now_ns: int) -> None:
        self._go_down(reason, now_ns)
        self.has_answered = True
        self._warn(message)
        if reason == "timeout":  # the silence began with the call that hung
            self._note_silence_without_probe(now_ns - round(timeouts.CALL_S * NS_PER_S), now_ns)
        elif reason != "crash":
            self._note_silence_without_probe(now_ns, now_ns)

    def _go_down(self, reason: GapReason, now_ns: int) -> None:
        """Sets the reason why ticks have stopped, after recording any due gap under the previous reason."""
        if self._why_down and now_ns >= self._gaps.next_piece_ns:
            self._gaps.explain_until(now_ns, self._why_down)
        self._why_down = reason

    def _record_outage(self, now_ns: int) -> None:
        """Records the next piece of the gap, if that is due, while no probe is open."""
        # The probe is reopening because devices changed or a better source is back.
        if self._why_down is None:
            self._why_down = "starting"
        if now_ns < self._gaps.next_piece_ns:
            return
        self._gaps.explain_until(now_ns, self._why_down)
        if self._why_down in ("timeout", "driver_error"):
            self._note_silence_without_probe(now_ns, now_ns)

    def _note_silence_without_probe(self, since_ns: int, now_ns: int) -> None:
        """Determines which devices are the cause of there being no open probe, and marks those as silent."""
        supervisor = self.supervisor
        if supervisor.is_whole_driver_failing(now_ns):
            uuids = [device.uuid for device in self.devices]
        elif supervisor.is_stuck(now_ns):
            uuids = [device.uuid for device in self.devices if self._faults.is_failing(device.uuid)]
        else:
            uuids = []
        self._note_silent_devices([*uuids, *supervisor.quarantine.device_keys()], since_ns, now_ns)

    def _note_silent_devices(self, uuids: list[str], since_ns: int, now_ns: int) -> None:
        """Records a fault for devices that have been silent for too long.

        A quarantined device is known to fail by itself, and gets its own fault. The others share one fault.
        """
        set_aside = self.supervisor.quarantine.device_keys()
        groups = [[uuid] for uuid in uuids if uuid in set_aside]
        groups.append([uuid for uuid in uuids if uuid not in set_aside])
        for group in groups:
            self._record_faults(self._faults.in_silence(group, since_ns, now_ns), now_ns)

    def _record_faults(self, faults: Iterable[Fault], now_ns: int) -> None:
        for fault in faults:
            if self._faults.note(fault):
                self._emit(fault._replace(time_ns=self._record_time_ns(now_ns)))

    def _record_time_ns(self, now_ns: int) -> int:
        """Returns the time for a new record.

        Results of the last read use the time of the request, so that they fall within the run.
        """
        return now_ns if self._last_read_ns is None else self._last_read_ns
