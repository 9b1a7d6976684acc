"""A probe as its sampler holds it. Nothing here waits for the probe."""

import contextlib
import os
import signal
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from ci_gpu.model.records import GapReason
from ci_gpu.model.units import NS_PER_S
from ci_gpu.sampler.heartbeat import Heartbeat
from ci_gpu.sampler.protocol import Broken, Command, Finish, Message, Opened, ProbePlan, Reopening, Tick
from ci_gpu.settings import timeouts
from ci_gpu.system import procfs
from ci_gpu.system.spawn import MessageReader, send_message, spawn_module

_CALL_NS = round(timeouts.CALL_S * NS_PER_S)
_OVERSLEPT_NS = NS_PER_S // 2
_SIGNAL_STEP_NS = round(timeouts.PROBE_SIGNAL_STEP_S * NS_PER_S)


class Failure(NamedTuple):
    """The probe is of no more use."""

    reason: GapReason
    problem: str
    source: str | None = None  # what the probe was doing, if anything
    key: str | None = None  # the device within that source


class Overslept(NamedTuple):
    """The sampler itself was frozen, and so perhaps was the probe."""


Event = Message | Overslept | Failure


class ProbeProcess:
    """Its deadline belongs to one call into the driver, and moves on with each."""

    def __init__(
        self, plan: ProbePlan, environ: Mapping[str, str], hung_before: Collection[str] = ()
    ) -> None:
        """Raises OSError. The keys in `hung_before` get no more time to open than a read does."""
        self._hung_before = hung_before
        ends: list[int] = []
        try:
            for _ in range(3):
                ends += os.pipe()
            ends.append(Heartbeat.create())
            commands, self._commands, self.descriptor, messages, lifeline, held, page = ends
            self.heartbeat = Heartbeat(page)
            os.set_blocking(self._commands, False)
            passed = [commands, messages, page, lifeline]
            self.pid = spawn_module("ci_gpu.sampler.probe.main", environ, passed)
        except OSError:
            _close(ends)
            raise
        _close(passed)
        self.opened = False
        self._clock = plan.clock
        self._messages = MessageReader(self.descriptor)
        self._open_ends = [self.descriptor, held]
        self._signals: list[tuple[int, int]] = []
        self._reaped = False
        self._known_deadline_ns = self._grace_ns = 0
        self.heartbeat.beat()
        self.send(plan)

    @property
    def last_beat_ns(self) -> int:
        """In the future while it sleeps."""
        return self._clock.from_steady_ns(self.heartbeat.due_steady_ns)

    @property
    def deadline_ns(self) -> int:
        timeout_ns = _CALL_NS if self.opened else round(self._timeout_s * NS_PER_S)
        return max(self._clock.from_steady_ns(self.heartbeat.due_steady_ns) + timeout_ns, self._grace_ns)

    @property
    def _timeout_s(self) -> float:
        is_opening = not self.opened and self.working_on[1] not in self._hung_before
        return timeouts.CALL_WHILE_OPENING_S if is_opening else timeouts.CALL_S

    @property
    def working_on(self) -> tuple[str | None, str | None]:
        """The source, and the device within it."""
        source, _, key = self.heartbeat.key.partition("\t")
        return source or None, key or None

    def send(self, command: Command | ProbePlan) -> None:
        if isinstance(command, Finish):
            self.heartbeat.announce_end()
        if self.last_beat_ns > self._clock.now_ns():
            self.heartbeat.beat()  # it is woken, so its deadline counts from now
        with contextlib.suppress(OSError):  # its death shows on the other pipe, and a stall at the deadline
            send_message(self._commands, command)

    def events(self, readable: list[int], now_ns: int) -> list[Event]:
        events: list[Event] = []
        if 0 < self._known_deadline_ns < now_ns - _OVERSLEPT_NS:
            # The job was frozen or the host slept, so the probe has not had its time.
            self._grace_ns = now_ns + _CALL_NS
            events.append(Overslept())
        if self.descriptor in readable:
            try:
                for messages in self._messages.read_some():
                    events += map(self._received, messages)
            except EOFError:
                events.append(self._failure("crash", "the probe crashed"))
        elif now_ns >= self.deadline_ns:
            events.append(self._failure("timeout", f"the driver gave no answer in {self._timeout_s:g} s"))
        self._known_deadline_ns = self.deadline_ns
        return events

    def _received(self, packed: Any) -> Event:
        if type(packed) is tuple:
            return Tick.unpack(packed)
        message: Message = packed
        if isinstance(message, Broken):
            return Failure("driver_error", message.problem, message.source)
        if isinstance(message, Opened | Reopening):
            self.opened = isinstance(message, Opened)
        return message

    def _failure(self, reason: GapReason, problem: str) -> Failure:
        return Failure(reason, problem, *self.working_on)

    def dismiss(self, now_ns: int) -> None:
        """Asks it to close the driver and end. SIGKILL comes last, as it has been known to freeze a GPU."""
        os.close(self._commands)
        self._signals = [
            (now_ns + _SIGNAL_STEP_NS, signal.SIGTERM),
            (now_ns + 2 * _SIGNAL_STEP_NS, signal.SIGKILL),
        ]

    def is_being_signalled(self) -> bool:
        return bool(self._signals)

    def is_gone(self, now_ns: int) -> bool:
        """Call it after `dismiss` until it is true. A tool that the probe started counts as the probe."""
        while self._signals and now_ns >= self._signals[0][0]:
            with contextlib.suppress(OSError):
                os.killpg(self.pid, self._signals.pop(0)[1])
        if not self._reaped:
            try:
                self._reaped = os.waitpid(self.pid, os.WNOHANG)[0] != 0
            except ChildProcessError:
                self._reaped = True
        if not self._reaped or procfs.group_is_alive(self.pid):
            return False
        _close(self._open_ends)
        self._open_ends = []
        self.heartbeat.close()
        return True


def _close(descriptors: list[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
