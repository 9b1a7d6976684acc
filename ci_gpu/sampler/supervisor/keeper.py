"""Keeps one vendor's probe alive: replaces it with back-off, and tries what is set aside in a second."""

from collections.abc import Mapping

from ci_gpu.model.units import NS_PER_S
from ci_gpu.sampler.heartbeat import Heartbeat
from ci_gpu.sampler.protocol import Command, Done, Look, Opened, ProbePlan, Reopening, Skip, Tick
from ci_gpu.sampler.supervisor.probe_process import Event, Failure, ProbeProcess
from ci_gpu.sampler.supervisor.quarantine import Backoff, Quarantine, Quarantined
from ci_gpu.settings import timeouts

_MAX_ABANDONED = 2
_TICKS_TO_BE_HEALTHY = 3
_TRIAL_S = 10  # so that the call that hung is tried too
_POLL_DYING_NS = NS_PER_S // 50


class Supervisor:
    """One vendor's probes."""

    def __init__(self, plan: ProbePlan, environ: Mapping[str, str]) -> None:
        self.plan = plan
        self.quarantine = Quarantine()
        self.wanted = False  # whether a probe should be running
        self._environ = environ
        self._probe: ProbeProcess | None = None
        self._opened = Opened(())
        self._ticks = 0
        self._backoff = Backoff()
        self._trial: tuple[Quarantined, ProbeProcess] | None = None
        self._abandoned: list[ProbeProcess] = []
        self._skip: frozenset[str] = frozenset()

    @property
    def is_open(self) -> bool:
        return self._probe is not None and self._probe.opened

    @property
    def uuids(self) -> set[str]:
        """Of the devices that the latest probe found."""
        return {device.uuid for device in self._opened.devices}

    @property
    def last_beat_ns(self) -> int:
        return self._probe.last_beat_ns if self._probe else 0

    def is_whole_driver_failing(self, now_ns: int) -> bool:
        """While no probe is open."""
        if self._probe is None:
            return not self.quarantine.keys()
        return self.is_stuck(now_ns) and not self._probe.working_on[1]

    def is_stuck(self, now_ns: int) -> bool:
        return self._probe is not None and now_ns - self._probe.last_beat_ns > timeouts.CALL_S * NS_PER_S

    def send(self, command: Command) -> None:
        if self._probe and self._probe.opened:
            self._probe.send(command)

    @property
    def heartbeat(self) -> Heartbeat | None:
        return self._probe.heartbeat if self._probe else None

    def release(self, now_ns: int) -> None:
        """Lets go of the driver until `wanted` is set again."""
        self.wanted = False
        self._dismiss_probe(now_ns)
        self._dismiss_trial(now_ns)

    def holds_driver(self, now_ns: int) -> bool:
        self._abandoned = [probe for probe in self._abandoned if not probe.is_gone(now_ns)]
        return bool(self._probe or self._trial or self._abandoned)

    def descriptors(self) -> list[int]:
        if self._probe and not self._trial:
            return [self._probe.descriptor]
        return [probe.descriptor for probe in self._running()]

    def wake_times_ns(self, now_ns: int) -> list[int]:
        if self._probe and not self._has_failures():
            return [self._probe.deadline_ns]
        times = [probe.deadline_ns for probe in self._running()]
        if self._abandoned:
            dying = any(probe.is_being_signalled() for probe in self._abandoned)
            times.append(now_ns + (_POLL_DYING_NS if dying else NS_PER_S // 4))
        if self._may_start() and not self._probe:
            times.append(self._backoff.due_ns)
        elif trial := self._next_trial():
            times.append(trial[0])
        return times

    def step(self, readable: list[int], now_ns: int) -> list[Event]:
        """Returns what the main probe did."""
        if self._abandoned:
            self.holds_driver(now_ns)
        events = []
        for event in self._probe.events(readable, now_ns) if self._probe else ():
            events.append(self._on_event(event, now_ns))
        if self._probe and not self._has_failures():
            return events
        if self._trial:
            self._step_trial(readable, now_ns)
        try:
            self._start_what_is_due(now_ns)
        except OSError as error:
            events.append(self._on_event(Failure("crash", f"cannot start a probe: {error.strerror}"), now_ns))
        return events

    def _has_failures(self) -> bool:
        """Whether there is more to look after than the main probe."""
        return bool(self._abandoned or self._trial or self.quarantine)

    def _running(self) -> list[ProbeProcess]:
        return [probe for probe in (self._probe, self._trial and self._trial[1]) if probe]

    def _may_start(self) -> bool:
        return self.wanted and len(self._abandoned) < _MAX_ABANDONED

    def _next_trial(self) -> tuple[int, Quarantined] | None:
        if self._trial or not self.is_open or not self._opened.source or not self._may_start():
            return None
        return self.quarantine.next_trial(self._opened.source)

    def _start_what_is_due(self, now_ns: int) -> None:
        if not self._probe and self._may_start() and now_ns >= self._backoff.due_ns:
            self._skip = self.quarantine.keys()
            plan = self.plan._replace(sources=self.quarantine.order(self.plan.sources), set_aside=self._skip)
            hung = {f"#{d.index}" for d in self._opened.devices if d.uuid in self._skip and not d.parent_uuid}
            self._probe = ProbeProcess(plan, self._environ, hung)
            self._ticks = 0
        elif (trial := self._next_trial()) and now_ns >= trial[0]:
            entry = trial[1]
            plan = self.plan._replace(sources=(entry.source,), set_aside=self._skip - {entry.key})
            try:
                self._trial = entry, ProbeProcess(plan, self._environ)
            except OSError:  # no fault of the main probe's
                self.quarantine.failed_trial(entry, now_ns)

    def _on_event(self, event: Event, now_ns: int) -> Event:
        if isinstance(event, Tick):
            self._ticks += 1
            if self._ticks == _TICKS_TO_BE_HEALTHY and self._opened.source:
                self._backoff.reset()
                self.quarantine.release(Quarantined(self._opened.source, None))
        elif isinstance(event, Opened) and event.devices:
            self._opened = event
        elif isinstance(event, Opened | Failure):
            if isinstance(event, Failure):
                devices = self._opened.devices if self.is_open else ()
                if not self.quarantine.blame(event, devices, now_ns):
                    event = event._replace(key=None)
            self._dismiss_probe(now_ns)
            self._backoff.fail(now_ns)
        return event

    def _step_trial(self, readable: list[int], now_ns: int) -> None:
        assert self._trial is not None
        entry, probe = self._trial
        for event in probe.events(readable, now_ns):
            if isinstance(event, Opened) and event.devices:
                probe.send(Skip(frozenset(self.uuids - {entry.key}) if entry.key else self._skip))
                probe.send(Look(optional_s=_TRIAL_S))
            elif isinstance(event, Opened | Reopening | Failure | Done):
                self._dismiss_trial(now_ns)
                self._end_trial(entry, isinstance(event, Done), now_ns)
                return

    def _end_trial(self, entry: Quarantined, has_passed: bool, now_ns: int) -> None:
        if not has_passed:
            self.quarantine.failed_trial(entry, now_ns)
            return
        self.quarantine.release(entry)
        self._skip = self.quarantine.keys()
        self.send(Skip(self._skip))
        if entry.key not in self.uuids:  # only a new probe can take up a source or a device not yet opened
            self._dismiss_probe(now_ns)

    def _dismiss_probe(self, now_ns: int) -> None:
        if self._probe:
            self._abandon(self._probe, now_ns)
            self._probe = None

    def _dismiss_trial(self, now_ns: int) -> None:
        if self._trial:
            self._abandon(self._trial[1], now_ns)
            self._trial = None

    def _abandon(self, probe: ProbeProcess, now_ns: int) -> None:
        probe.dismiss(now_ns)
        self._abandoned.append(probe)
