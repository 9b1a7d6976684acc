"""Keeps one vendor's probe running, even if the driver hangs or crashes."""

from collections.abc import Mapping
from typing import NamedTuple

from ci_gpu.model.units import NS_PER_S
from ci_gpu.sampler.heartbeat import Heartbeat
from ci_gpu.sampler.protocol import (
    Command,
    CommandDone,
    LookOnce,
    Opened,
    ProbePlan,
    Reopening,
    SkipDevices,
    TickResult,
)
from ci_gpu.sampler.supervisor.launch import LaunchedProbe
from ci_gpu.sampler.supervisor.probe_process import ProbeEvent, ProbeFailure, ProbeProcess
from ci_gpu.sampler.supervisor.quarantine import Backoff, DueTrial, Quarantine, QuarantineEntry
from ci_gpu.settings import timeouts

_MAX_ABANDONED = 2  # No new probe is started while this many dismissed probes have not exited.
_TICKS_TO_BE_HEALTHY = 3
_TRIAL_S = 10  # Long enough for a trial to repeat whichever optional read hung.
_POLL_DYING_NS = NS_PER_S // 50
_POLL_UNKILLABLE_NS = NS_PER_S // 4


class _Trial(NamedTuple):
    """A second probe, which tests whether a quarantined device or source works again."""

    entry: QuarantineEntry
    probe: ProbeProcess


class ProbeSupervisor:
    """Runs one vendor's main probe, and replaces it after a delay if it hangs or crashes.

    The device or source that caused the failure is quarantined, and the next probe avoids it. It is retried
    periodically in a trial, which uses a second probe so that it cannot disturb the sampling. A dismissed
    probe counts as abandoned until its process has exited.
    """

    def __init__(
        self, plan: ProbePlan, environ: Mapping[str, str], launched: LaunchedProbe | None = None
    ) -> None:
        self.plan = plan
        self.quarantine = Quarantine()
        self.wanted = False  # whether a probe should be running
        # The main probe, while it ticks and nothing else needs service. Until that probe has more to report
        # than ticks, a caller may ask it for its events directly, which saves ten calls at each tick.
        self.healthy_probe: ProbeProcess | None = None
        self._environ = environ
        self._launched = launched  # a process that is ready to be the first probe
        self._probe: ProbeProcess | None = None
        self._opened = Opened(())  # The latest `Opened` message that listed devices.
        self._ticks = 0  # The number of ticks that the current main probe has sent.
        self._backoff = Backoff()
        self._trial: _Trial | None = None
        self._abandoned: list[ProbeProcess] = []
        self._skipped: frozenset[str] = frozenset()  # The devices that the main probe does not read.

    @property
    def is_open(self) -> bool:
        """Whether a probe is running and has opened its source."""
        return self._probe is not None and self._probe.is_open

    @property
    def uuids(self) -> set[str]:
        """The UUIDs of the devices that the latest probe found."""
        return {device.uuid for device in self._opened.devices}

    @property
    def heartbeat(self) -> Heartbeat | None:
        """The main probe's heartbeat, while there is such a probe."""
        return self._probe.heartbeat if self._probe else None

    def has_beaten_since(self, time_ns: int) -> bool:
        """Whether the main probe has made progress after this time, or is asleep until after it."""
        return self._probe is not None and self._probe.last_beat_ns > time_ns

    def is_stuck(self, now_ns: int) -> bool:
        """Whether the main probe has been in one call for longer than a read may take."""
        return self._probe is not None and now_ns - self._probe.last_beat_ns > timeouts.CALL_S * NS_PER_S

    def is_whole_driver_failing(self, now_ns: int) -> bool:
        """Whether the lack of an open probe is due to the driver as a whole, not to a single device."""
        if self._probe is None:
            return not self.quarantine.device_keys()
        _, device_key = self._probe.working_on
        return self.is_stuck(now_ns) and not device_key

    def send(self, command: Command) -> None:
        """Sends a command to the main probe. Without an open one, the command is dropped."""
        if self._probe and self._probe.is_open:
            self._probe.send(command)

    def release(self, now_ns: int) -> None:
        """Dismisses all probes, releasing the driver until `wanted` is set again."""
        self.wanted = False
        self._dismiss_probe(now_ns)
        self._dismiss_trial(now_ns)

    def holds_driver(self, now_ns: int) -> bool:
        """Whether any probe process still exists. It also sends due signals to abandoned probes."""
        self._reap_abandoned(now_ns)
        return bool(self._running_probes() or self._abandoned)

    def descriptors(self) -> list[int]:
        """Returns the descriptors on which the probes' messages arrive."""
        return [probe.descriptor for probe in self._running_probes()]

    def wake_times_ns(self, now_ns: int) -> list[int]:
        """Returns the times at which `step` has something to do, even if no message comes."""
        times_ns = [probe.deadline_ns for probe in self._running_probes()]
        if self._abandoned:
            is_dying = any(probe.has_signals_due() for probe in self._abandoned)
            times_ns.append(now_ns + (_POLL_DYING_NS if is_dying else _POLL_UNKILLABLE_NS))
        if self._needs_probe():
            times_ns.append(self._backoff.due_ns)
        elif trial := self._next_trial():
            times_ns.append(trial.due_ns)
        return times_ns

    def step(self, readable: list[int], now_ns: int) -> list[ProbeEvent]:
        """Services all probes, starts any probe that is due, and returns the main probe's events."""
        self._reap_abandoned(now_ns)
        events = self.act_on(self._probe.events(readable, now_ns), now_ns) if self._probe else []
        if self._trial:
            self._step_trial(self._trial, readable, now_ns)
        try:
            self._start_what_is_due(now_ns)
        except OSError as error:
            failure = ProbeFailure("crash", f"cannot start a probe: {error.strerror}")
            events.append(self._on_failure(failure, now_ns))
        if self.is_open and self._ticks >= _TICKS_TO_BE_HEALTHY and not self._has_failures():
            self.healthy_probe = self._probe
        return events

    def act_on(self, events: list[ProbeEvent], now_ns: int) -> list[ProbeEvent]:
        """Acts on events of the main probe, and returns them as the caller should see them."""
        self.healthy_probe = None
        return [self._on_event(event, now_ns) for event in events]

    def _has_failures(self) -> bool:
        """Whether there are abandoned probes, a trial or quarantine entries to service."""
        return bool(self._abandoned or self._trial or self.quarantine)

    def _running_probes(self) -> list[ProbeProcess]:
        probes = []
        if self._probe:
            probes.append(self._probe)
        if self._trial:
            probes.append(self._trial.probe)
        return probes

    def _reap_abandoned(self, now_ns: int) -> None:
        self._abandoned = [probe for probe in self._abandoned if not probe.is_gone(now_ns)]

    def _may_start_probe(self) -> bool:
        return self.wanted and len(self._abandoned) < _MAX_ABANDONED

    def _needs_probe(self) -> bool:
        return self._probe is None and self._may_start_probe()

    def _next_trial(self) -> DueTrial | None:
        """Returns the next trial, if any. Trials run one at a time, and only while the main probe is open."""
        if self._trial or not self._may_start_probe():
            return None
        if not self.is_open or self._opened.source is None:
            return None
        return self.quarantine.next_trial(self._opened.source)

    def _start_what_is_due(self, now_ns: int) -> None:
        if self._needs_probe() and now_ns >= self._backoff.due_ns:
            self._start_probe()
            return
        trial = self._next_trial()
        if trial and now_ns >= trial.due_ns:
            self._start_trial(trial.entry, now_ns)

    def _start_probe(self) -> None:
        self._skipped = self.quarantine.device_keys()
        plan = self.plan._replace(sources=self.quarantine.order(self.plan.sources), set_aside=self._skipped)
        # During discovery, a whole device is identified by its index rather than its UUID.
        whole_devices = [device for device in self._opened.devices if not device.parent_uuid]
        hung_before = {f"#{device.index}" for device in whole_devices if device.uuid in self._skipped}
        launched = self._launched if self._launched else LaunchedProbe(self._environ)
        self._launched = None
        self._probe = ProbeProcess(plan, launched, hung_before)
        self._ticks = 0

    def _start_trial(self, entry: QuarantineEntry, now_ns: int) -> None:
        plan = self.plan._replace(sources=(entry.source,), set_aside=self._skipped - {entry.device_key})
        try:
            self._trial = _Trial(entry, ProbeProcess(plan, LaunchedProbe(self._environ)))
        except OSError:  # This is not a failure of the main probe, so just retry later.
            self.quarantine.postpone_trial(entry, now_ns)

    def _on_event(self, event: ProbeEvent, now_ns: int) -> ProbeEvent:
        if isinstance(event, TickResult):
            self._ticks += 1
            if self._ticks == _TICKS_TO_BE_HEALTHY:
                self._note_healthy_probe()
        elif isinstance(event, ProbeFailure):
            return self._on_failure(event, now_ns)
        elif isinstance(event, Opened):
            if event.devices:
                self._opened = event
            else:
                self._replace_probe(now_ns)
        return event

    def _note_healthy_probe(self) -> None:
        if self._opened.source:
            self._backoff.reset()
            self.quarantine.release(QuarantineEntry(self._opened.source, device_key=None))

    def _on_failure(self, failure: ProbeFailure, now_ns: int) -> ProbeFailure:
        """Replaces the main probe, and returns the failure.

        The returned `device_key` is cleared unless that device was quarantined.
        """
        devices = self._opened.devices if self.is_open else ()
        is_device_set_aside = self.quarantine.blame(failure, devices, now_ns)
        self._replace_probe(now_ns)
        return failure if is_device_set_aside else failure._replace(device_key="")

    def _replace_probe(self, now_ns: int) -> None:
        self._dismiss_probe(now_ns)
        self._backoff.fail(now_ns)

    def _step_trial(self, trial: _Trial, readable: list[int], now_ns: int) -> None:
        for event in trial.probe.events(readable, now_ns):
            if isinstance(event, Opened) and event.devices:
                trial.probe.send(SkipDevices(self._skipped_in_trial(trial.entry)))
                trial.probe.send(LookOnce(optional_s=_TRIAL_S))
            elif isinstance(event, CommandDone):
                self._dismiss_trial(now_ns)
                self._end_quarantine(trial.entry, now_ns)
                return
            elif isinstance(event, Opened | Reopening | ProbeFailure):
                self._dismiss_trial(now_ns)
                self.quarantine.postpone_trial(trial.entry, now_ns)
                return

    def _skipped_in_trial(self, entry: QuarantineEntry) -> frozenset[str]:
        """Returns the devices that a trial skips.

        A device's trial reads only that device, and a source's trial reads the same devices as the main
        probe.
        """
        if entry.device_key is None:
            return self._skipped
        return frozenset(self.uuids - {entry.device_key})

    def _end_quarantine(self, entry: QuarantineEntry, now_ns: int) -> None:
        self.quarantine.release(entry)
        self._skipped = self.quarantine.device_keys()
        self.send(SkipDevices(self._skipped))
        # Restart the main probe if it must switch source, or read a device that it has never opened.
        if entry.device_key not in self.uuids:
            self._dismiss_probe(now_ns)

    def _dismiss_probe(self, now_ns: int) -> None:
        if self._probe:
            self._abandon(self._probe, now_ns)
            self._probe = None
            self.healthy_probe = None

    def _dismiss_trial(self, now_ns: int) -> None:
        if self._trial:
            self._abandon(self._trial.probe, now_ns)
            self._trial = None

    def _abandon(self, probe: ProbeProcess, now_ns: int) -> None:
        probe.dismiss(now_ns)
        self._abandoned.append(probe)
