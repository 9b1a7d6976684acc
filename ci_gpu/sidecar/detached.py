"""The sidecar as a process of its own, for `start` and `run`: both ends of the pipes to it."""

import contextlib
import os
import select
import signal
import sys
import time
from collections.abc import Callable
from typing import Literal, NamedTuple

from ci_gpu.ci.tokens import without_tokens
from ci_gpu.model.errors import Warn
from ci_gpu.recording.locks import wait_until
from ci_gpu.settings import timeouts
from ci_gpu.sidecar.plan import SessionPlan
from ci_gpu.system.spawn import FIRST_PASSED_DESCRIPTOR, MessageReader, send_message, spawn_module

_CANCEL_POLL_S = 0.05
_ORDERS = FIRST_PASSED_DESCRIPTOR
_UPDATES = FIRST_PASSED_DESCRIPTOR + 1


Stage = Literal["busy", "locked", "sampling", "finished", "ended"]
"""How far a sidecar has come. "busy": another has the directory. "ended": its process is gone."""


class _Update(NamedTuple):
    """A message from a sidecar to the process that started it."""

    stage: Stage | None = None
    warning: str | None = None


class Sidecar:
    """The caller's end. An `attended` sidecar shares stderr, waits for `finish` and prints the summary."""

    def __init__(self, plan: SessionPlan, warn: Warn, *, attended: bool) -> None:
        self.stages: set[Stage] = set()
        self.has_warned = False
        self._warn = (lambda _: None) if attended else warn
        orders, self._orders = os.pipe()
        updates, writer = os.pipe()
        self._updates = MessageReader(updates)
        environ = without_tokens(plan.environ)
        self.pid = spawn_module(__name__, environ, [orders, writer], keep_stderr=attended)
        os.close(orders)
        os.close(writer)
        send_message(self._orders, (plan, attended))

    def wait_for(self, stage: Stage, timeout_s: float, is_cancelled: Callable[[], bool] = bool) -> bool:
        """Also returns, with False, as soon as the sidecar has ended or the caller is cancelled."""
        deadline_s = time.monotonic() + timeout_s
        poller = select.poll()  # select() fails in a program that has over 1024 descriptors
        poller.register(self._updates.descriptor, select.POLLIN)
        while not self.stages & {stage, "ended"} and not is_cancelled():
            left_s = deadline_s - time.monotonic()
            if not poller.poll(min(max(0, left_s), _CANCEL_POLL_S) * 1000):
                if left_s <= 0:
                    break
                continue
            try:
                for update in self._updates.read_some():
                    self._take(update)
            except EOFError:
                self.stages.add("ended")
        return stage in self.stages

    def _take(self, update: _Update) -> None:
        if update.stage:
            self.stages.add(update.stage)
        if update.warning:
            self.has_warned = True
            self._warn(update.warning)

    def finish(self, exit_status: int | None, timeout_s: float, is_cancelled: Callable[[], bool]) -> bool:
        """Ends an attended one, and waits for its summary. Kills it and returns False if that fails."""
        with contextlib.suppress(OSError):
            send_message(self._orders, exit_status)
        self._signal(signal.SIGCONT)
        if not self.wait_for("ended", timeout_s, is_cancelled) and is_cancelled():
            self.wait_for("ended", timeouts.WATCHDOG_S)
        self._signal(signal.SIGKILL)
        return "finished" in self.stages

    def terminate(self) -> bool:
        """Ends it, and leaves nothing behind in this process. Returns whether it finished."""
        try:
            self.wait_for("ended", 0)
            self._signal(signal.SIGTERM)
            return self.wait_for("finished", timeouts.STOP_S)
        finally:
            self._signal(signal.SIGKILL)
            os.close(self._orders)
            os.close(self._updates.descriptor)
            wait_until(self._reap, timeouts.STOP_S)

    def _signal(self, number: int) -> None:
        if "ended" not in self.stages:
            with contextlib.suppress(OSError):
                os.kill(self.pid, number)

    def _reap(self) -> bool:
        try:
            return os.waitpid(self.pid, os.WNOHANG)[0] != 0
        except ChildProcessError:  # the program reaps its children itself
            return True


def main() -> None:
    from ci_gpu.sidecar.directory import Busy
    from ci_gpu.sidecar.session import Session
    from ci_gpu.sidecar.signals import StopSignals
    from ci_gpu.system.clock import Clock
    from ci_gpu.system.messages import say

    def tell(update: _Update) -> None:
        if update.warning and attended:
            say(update.warning)
        with contextlib.suppress(OSError):  # `start` does not stay to listen
            send_message(_UPDATES, update)

    signals = StopSignals()
    os.set_inheritable(_ORDERS, False)
    os.set_inheritable(_UPDATES, False)
    os.set_blocking(_UPDATES, False)
    orders = MessageReader(_ORDERS)
    plan, attended = orders.read_one()
    try:
        session = Session(plan, Clock(), lambda message: tell(_Update(warning=message)))
        tell(_Update("locked"))
        end = session.run(signals, lambda: tell(_Update("sampling")), orders if attended else None)
        if attended and end.reason != "no_devices":
            from ci_gpu.analysis.build_report import build_report
            from ci_gpu.report.formats.terminal import print_summary

            print_summary(build_report([session.recorder.segment], plan.settings), plan.environ, sys.stderr)
            sys.stderr.flush()
    except Busy:
        tell(_Update("busy"))
    except Exception as error:
        tell(_Update(warning=f"the sampler failed: {type(error).__name__}: {error}"))
    tell(_Update("finished"))
    os._exit(0)
