"""One vendor's sampling: turns its probe's messages, and its silences, into records."""

from collections.abc import Callable, Iterable, Mapping

from ci_gpu.model.devices import Device, Health, Inventory
from ci_gpu.model.errors import Warn
from ci_gpu.model.records import Devices, Fault, Gap, GapReason, Record
from ci_gpu.model.units import NS_PER_S
from ci_gpu.sampler.protocol import Done, Finish, Inventories, Opened, Pace, Start, Tick, Warned
from ci_gpu.sampler.supervisor.faults import FaultDetector
from ci_gpu.sampler.supervisor.gaps import Gaps
from ci_gpu.sampler.supervisor.keeper import Supervisor
from ci_gpu.sampler.supervisor.plans import explain_failure, explain_no_devices, is_final
from ci_gpu.sampler.supervisor.probe_process import Event, Failure, Overslept
from ci_gpu.settings import timeouts

_LEAST_LAST_GAP_NS = NS_PER_S // 10  # a tick that fell due just before the end was not missed


class VendorSampler:
    """The sidecar's side of one vendor. The probe keeps the schedule while it runs."""

    def __init__(
        self,
        supervisor: Supervisor,
        start_ns: int,
        emit: Callable[[Record], None],
        emit_gap: Callable[["VendorSampler", Gap], None],
        warn: Warn,
    ) -> None:
        self.supervisor = supervisor
        self.devices: tuple[Device, ...] = ()
        self.why_empty: str | None = None  # set once it is certain that this vendor has nothing for the job
        self.has_answered = False  # with a sample or a failure
        self._emit = emit
        self._warn = warn
        interval_ns = round(supervisor.plan.interval_s * NS_PER_S)
        self._gaps = Gaps(start_ns, interval_ns, lambda gap: emit_gap(self, gap))
        self._faults = FaultDetector()
        self._pace = Pace()
        self._why_down: GapReason | None = "starting"  # None: ticks are coming
        self._has_overslept = False
        self._last_read_ns: int | None = None  # while one is awaited: when it was asked for
        self._narrowed_by: str | None = None
        self._watches_mask = False

    @property
    def is_on_last_read(self) -> bool:
        return self._last_read_ns is not None and self.supervisor.is_open

    def set_pace(self, pace: Pace) -> None:
        if pace != self._pace:
            self._pace = pace
            self.supervisor.send(pace)

    def ask_last_read(self, now_ns: int, *, reads_memory: bool) -> None:
        self.supervisor.wanted = False
        if self.supervisor.is_open and self.devices:
            self._last_read_ns = now_ns
            self.supervisor.send(Finish(reads_memory))

    def hold(self, reason: GapReason, now_ns: int) -> None:
        """Lets go of the driver until `resume`."""
        if reason != self._why_down:
            self._go_down(reason, now_ns)
        self._last_read_ns = None
        self._faults.restart_silences()
        self.supervisor.release(now_ns)

    def resume(self) -> None:
        self.supervisor.wanted = self.why_empty is None

    def finish(self, now_ns: int) -> None:
        if self.why_empty is None:
            is_working = self.supervisor.last_beat_ns > now_ns + _LEAST_LAST_GAP_NS
            why_unfinished: GapReason = "slow_driver" if is_working else "timeout"
            reason = self._why_down or (why_unfinished if self._last_read_ns else "suspended")
            self._gaps.explain_until(now_ns, reason, least_ns=1 if self._why_down else _LEAST_LAST_GAP_NS)
            self._gaps.end_partial_gaps(now_ns)
        self.supervisor.release(now_ns)

    def wake_times_ns(self, now_ns: int) -> list[int]:
        times = self.supervisor.wake_times_ns(now_ns)
        if not self.supervisor.is_open and self.why_empty is None:
            times.append(self._gaps.next_piece_ns)
        return times

    def receive(self, readable: list[int], now_ns: int) -> None:
        for event in self.supervisor.step(readable, now_ns):
            self._on_event(event, now_ns)
        if not self.supervisor.is_open and self.why_empty is None:
            self._why_down = self._why_down or "starting"  # the devices changed, or a better source works
            if now_ns >= self._gaps.next_piece_ns:
                self._explain_outage(self._why_down, now_ns)

    def _on_event(self, event: Event, now_ns: int) -> None:
        if isinstance(event, Tick):
            self._on_tick(event, now_ns)
        elif isinstance(event, Fault | Health):
            self._record_faults(
                [event] if isinstance(event, Fault) else self._faults.in_health(event), now_ns
            )
        elif isinstance(event, Opened):
            self._on_opened(event, now_ns)
        elif isinstance(event, Inventories):
            self._list_devices(self.devices, event.by_uuid, self._narrowed_by, now_ns)
        elif isinstance(event, Failure):
            self._on_failure(event.reason, explain_failure(self.supervisor.plan.vendor, event), now_ns)
        elif isinstance(event, Warned):
            self._warn(event.message)
        elif isinstance(event, Overslept):
            self._has_overslept = True
            self._faults.restart_silences()
        elif isinstance(event, Done):
            self._last_read_ns = None
        elif isinstance(event, Record):
            self._emit(event)

    def _on_tick(self, tick: Tick, now_ns: int) -> None:
        readings = tick.sample.readings
        missing = self._missing(tick)
        why_late = self._why_down or tick.why_late
        if self._has_overslept and tick.tick_ns > (self._gaps.next_tick_ns or 0):
            why_late = "suspended"
            self._has_overslept = False
        self._why_down = None
        self.has_answered = True
        self._gaps.add_tick(tick.tick_ns, why_late, missing)
        if readings:
            self._emit(tick.sample)
        if heartbeat := self.supervisor.heartbeat:
            heartbeat.count_recorded_tick()  # which lets the probe take the next
        if faults := self._faults.in_readings(readings, now_ns):
            self._record_faults(faults, now_ns)
        if "timeout" in missing:
            self._record_missing(missing["timeout"], tick.tick_ns, now_ns)

    def _missing(self, tick: Tick) -> dict[GapReason, list[str]]:
        missing: dict[GapReason, list[str]] = {}
        if len(tick.sample.readings) < len(self.devices):
            answered = {reading.uuid for reading in tick.sample.readings}
            for uuid in (device.uuid for device in self.devices if device.uuid not in answered):
                unlisted: GapReason | None = None if uuid in self.supervisor.uuids else "timeout"
                reason = self.supervisor.quarantine.reason(uuid) or unlisted or tick.why_missing
                missing.setdefault(reason, []).append(uuid)
        return missing

    def _on_opened(self, opened: Opened, now_ns: int) -> None:
        vendor = self.supervisor.plan.vendor
        if opened.devices:
            self._watches_mask = opened.watches_mask
            earlier = {d.uuid: d.inventory for d in self.devices if d.source == opened.source}
            devices = [d._replace(inventory=earlier.get(d.uuid, {}) | d.inventory) for d in opened.devices]
            self._list_devices((*devices, *_vanished(self.devices, opened)), {}, opened.narrowed_by, now_ns)
            self.supervisor.send(self._pace)
            self.supervisor.send(Start(self._gaps.next_tick_ns))
        elif is_final(opened) and not self.has_answered:
            self.why_empty = explain_no_devices(vendor, opened)
            self.supervisor.release(now_ns)
        else:
            self._on_failure("driver_error", explain_no_devices(vendor, opened) + "; trying again", now_ns)

    def _list_devices(
        self, devices: Iterable[Device], added: Mapping[str, Inventory], narrowed_by: str | None, now_ns: int
    ) -> None:
        listed = tuple(d._replace(inventory=d.inventory | added.get(d.uuid, {})) for d in devices)
        if (listed, narrowed_by) != (self.devices, self._narrowed_by):
            self.devices = listed
            self._narrowed_by = narrowed_by
            time_ns = self._last_read_ns or now_ns
            self._emit(Devices(time_ns, self.supervisor.plan.vendor, listed, narrowed_by, self._watches_mask))

    def _on_failure(self, reason: GapReason, message: str, now_ns: int) -> None:
        self._go_down(reason, now_ns)
        self.has_answered = True
        self._warn(message)
        if reason != "crash":
            since_ns = now_ns - round(timeouts.CALL_S * NS_PER_S) * (reason == "timeout")
            self._record_silences(since_ns, now_ns)

    def _go_down(self, reason: GapReason, now_ns: int) -> None:
        if self._why_down and now_ns >= self._gaps.next_piece_ns:
            self._gaps.explain_until(now_ns, self._why_down)
        self._why_down = reason

    def _explain_outage(self, reason: GapReason, now_ns: int) -> None:
        self._gaps.explain_until(now_ns, reason)
        if reason in ("timeout", "driver_error"):
            self._record_silences(now_ns, now_ns)

    def _record_silences(self, since_ns: int, now_ns: int) -> None:
        """While no probe is open. Devices that are neither set aside nor failing only wait for the next."""
        supervisor = self.supervisor
        uuids = [device.uuid for device in self.devices]
        if not supervisor.is_whole_driver_failing(now_ns):
            uuids = [uuid for uuid in uuids if supervisor.is_stuck(now_ns) and self._faults.is_failing(uuid)]
        self._record_missing([*uuids, *supervisor.quarantine.keys()], since_ns, now_ns)

    def _record_missing(self, uuids: list[str], since_ns: int, now_ns: int) -> None:
        set_aside = self.supervisor.quarantine.keys()
        for group in (*([u] for u in uuids if u in set_aside), [u for u in uuids if u not in set_aside]):
            self._record_faults(self._faults.in_silence(group, since_ns, now_ns), now_ns)

    def _record_faults(self, faults: Iterable[Fault], now_ns: int) -> None:
        for fault in faults:
            if self._faults.note(fault):
                self._emit(fault._replace(time_ns=self._last_read_ns or now_ns))


def _vanished(before: tuple[Device, ...], opened: Opened) -> list[Device]:
    """A whole device that a new probe no longer finds is still the job's, and has a gap from now on."""
    found = {name for device in opened.devices for name in (device.uuid, device.parent_uuid)}
    return [d for d in before if d.source == opened.source and not d.parent_uuid and d.uuid not in found]
