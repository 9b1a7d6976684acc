"""Watches and ends one probe process. Nothing here waits for the probe."""

import contextlib
import os
import signal
from collections.abc import Collection
from typing import NamedTuple

from ci_gpu.model.records import GapReason
from ci_gpu.model.units import NS_PER_S
from ci_gpu.sampler.protocol import (
    Command,
    FinishTicks,
    Message,
    Opened,
    ProbePlan,
    Reopening,
    SourceFailed,
    TickResult,
)
from ci_gpu.sampler.supervisor.launch import LaunchedProbe, close_all
from ci_gpu.settings import timeouts
from ci_gpu.system import procfs
from ci_gpu.system.spawn import MessageReader, has_exited, send_message

_CALL_NS = round(timeouts.CALL_S * NS_PER_S)
_OVERSLEPT_NS = NS_PER_S // 2  # A sidecar that wakes this much later than planned was frozen.
_SIGNAL_STEP_NS = round(timeouts.PROBE_SIGNAL_STEP_S * NS_PER_S)


class ProbeFailure(NamedTuple):
    """Reports that a probe has hung, crashed or lost its source, and must be replaced."""

    reason: GapReason
    problem: str
    source: str = ""  # The source that the probe was calling, if any.
    device_key: str = ""  # The device that it was reading, if any: a UUID, or `#<number>` during discovery.
    was_terminated: bool = False  # by SIGTERM, which Slurm sends to every process of a job that it ends


class Overslept(NamedTuple):
    """Reports that the sidecar itself was frozen for a while. The probe may have been frozen too."""


ProbeEvent = Message | Overslept | ProbeFailure


class ProbeProcess:
    """The sidecar's handle on a probe.

    The probe's deadline applies to a single driver call, and is extended by each heartbeat.
    """

    def __init__(self, plan: ProbePlan, launched: LaunchedProbe, hung_before: Collection[str] = ()) -> None:
        """Sends the probe its plan.

        Devices in `hung_before` get the short timeout of a read even while the source is being opened.
        """
        self.is_open = False  # whether it has sent `Opened`
        self._hung_before = hung_before
        self._clock = plan.clock
        self.pid = launched.pid
        self.descriptor = launched.messages
        self.heartbeat = launched.heartbeat
        self._commands = launched.commands
        self._held_descriptors = [launched.messages, launched.lifeline]
        self._messages = MessageReader(self.descriptor)
        self._due_signals: list[tuple[int, int]] = []  # (time, signal) pairs to send after dismissal
        self._is_reaped = False
        self._expected_wake_ns = 0  # When the sidecar next expects to call `events`.
        self._grace_until_ns = 0
        self.heartbeat.beat()
        self.send(plan)

    @property
    def last_beat_ns(self) -> int:
        """When the probe last made progress. While it sleeps, this is the end of its sleep."""
        return self._clock.from_steady_ns(self.heartbeat.beat_steady_ns)

    @property
    def deadline_ns(self) -> int:
        """When the probe counts as hung, unless it beats again."""
        # Fast path: for an open probe, avoid calling `_timeout_s` and `last_beat_ns`.
        timeout_ns = _CALL_NS if self.is_open else round(self._timeout_s * NS_PER_S)
        last_beat_ns = self._clock.from_steady_ns(self.heartbeat.beat_steady_ns)
        return max(last_beat_ns + timeout_ns, self._grace_until_ns)

    @property
    def _timeout_s(self) -> float:
        _, device_key = self.working_on
        if self.is_open or device_key in self._hung_before:
            return timeouts.CALL_S
        return timeouts.CALL_WHILE_OPENING_S

    @property
    def working_on(self) -> tuple[str, str]:
        """The source that the probe is calling, and the key of the device. Either may be empty."""
        source, _, device_key = self.heartbeat.key.partition("\t")
        return source, device_key

    def send(self, command: Command | ProbePlan) -> None:
        """Sends the probe a command. It never blocks or fails."""
        if isinstance(command, FinishTicks):
            self.heartbeat.announce_end()
        if self.last_beat_ns > self._clock.now_ns():
            self.heartbeat.beat()  # The command wakes the probe, so measure its deadline from now.
        # Ignore errors here. `events` detects a dead probe by end-of-file, and a stuck probe by its deadline.
        with contextlib.suppress(OSError):
            send_message(self._commands, command)

    def events(self, readable: list[int], now_ns: int) -> list[ProbeEvent]:
        """Returns the probe's new messages, and a failure if it has crashed or missed its deadline."""
        events: list[ProbeEvent] = []
        if 0 < self._expected_wake_ns < now_ns - _OVERSLEPT_NS:
            # The job was frozen or the host was suspended, so give the probe a fresh deadline.
            self._grace_until_ns = now_ns + _CALL_NS
            events.append(Overslept())
        if self.descriptor in readable:
            try:
                for messages in self._messages.read_some():
                    for message in messages:
                        is_tick = type(message) is tuple
                        events.append(TickResult.unpack(message) if is_tick else self._as_event(message))
            except EOFError:
                failure = self._failure("crash", "the probe crashed")
                was_terminated = procfs.fatal_signal(self.pid) == signal.SIGTERM
                events.append(failure._replace(was_terminated=was_terminated))
        elif now_ns >= self.deadline_ns:
            events.append(self._failure("timeout", f"the driver gave no answer in {self._timeout_s:g} s"))
        self._expected_wake_ns = self.deadline_ns
        return events

    def dismiss(self, now_ns: int) -> None:
        """Asks the probe to close the driver and exit, by closing its command pipe.

        SIGTERM follows after a delay. SIGKILL is the last resort, because it has been known to freeze a GPU.
        """
        os.close(self._commands)
        self._due_signals = [
            (now_ns + _SIGNAL_STEP_NS, signal.SIGTERM),
            (now_ns + 2 * _SIGNAL_STEP_NS, signal.SIGKILL),
        ]

    def has_signals_due(self) -> bool:
        """Whether a dismissed probe has yet to be sent one of its signals."""
        return bool(self._due_signals)

    def is_gone(self, now_ns: int) -> bool:
        """Whether a dismissed probe has exited, along with any tool that it started.

        Call it repeatedly until it returns True: it also sends the due signals, and finally cleans up.
        """
        self._send_due_signals(now_ns)
        if not self._is_reaped:
            self._is_reaped = has_exited(self.pid)
        if not self._is_reaped or procfs.group_is_alive(self.pid):
            return False
        close_all(self._held_descriptors)
        self._held_descriptors = []
        self.heartbeat.close()
        return True

    def _send_due_signals(self, now_ns: int) -> None:
        for due_ns, number in self._due_signals.copy():
            if now_ns >= due_ns:
                self._due_signals.remove((due_ns, number))
                with contextlib.suppress(OSError):
                    os.killpg(self.pid, number)

    def _as_event(self, message: Message) -> ProbeEvent:
        if isinstance(message, SourceFailed):
            return ProbeFailure("driver_error", message.problem, message.source)
        if isinstance(message, Opened):
            self.is_open = True
        elif isinstance(message, Reopening):
            self.is_open = False
        return message

    def _failure(self, reason: GapReason, problem: str) -> ProbeFailure:
        source, device_key = self.working_on
        return ProbeFailure(reason, problem, source, device_key)
