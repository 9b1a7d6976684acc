"""Runs the sidecar as a separate process, for `start` and `run`. It implements both ends of the pipes."""

import contextlib
import gc
import os
import select
import signal
import sys
import time
from collections.abc import Callable
from typing import Literal, NamedTuple

from ci_gpu.ci.tokens import without_tokens
from ci_gpu.model.errors import Warn
from ci_gpu.model.records import Record, Termination
from ci_gpu.recording.locks import wait_until
from ci_gpu.settings import timeouts
from ci_gpu.sidecar.plan import SessionPlan
from ci_gpu.system.garbage import lasting_imports
from ci_gpu.system.spawn import FIRST_PASSED_DESCRIPTOR, MessageReader, has_exited, send_message, spawn_module

_CANCEL_POLL_S = 0.05
_ORDERS = FIRST_PASSED_DESCRIPTOR  # The pipe from the caller: the plan, and later the job's exit status.
_UPDATES = FIRST_PASSED_DESCRIPTOR + 1  # The pipe to the caller: stages and warnings.


Stage = Literal["busy", "locked", "sampling", "ended_job", "finished", "ended"]
"""A sidecar's progress.

"busy" means that the job already has a sampler in the directory, and "locked" that it had none. "finished"
means that the run is complete, and "ended" that the process has exited. "ended_job" is reached only if the
sidecar ends a job that hangs.
"""


class _Update(NamedTuple):
    """A message from a sidecar to the process that started it."""

    stage: Stage | None = None
    warning: str | None = None


class Sidecar:
    """Starts a sidecar process, and is the caller's handle on it.

    An `attended` sidecar shares the caller's stderr, runs until `finish`, and prints the summary.
    """

    def __init__(self, plan: SessionPlan, warn: Warn, *, attended: bool) -> None:
        self.stages: set[Stage] = set()
        self.has_warned = False
        self._warn = warn
        self._is_attended = attended
        orders, self._orders = os.pipe()
        updates, writer = os.pipe()
        self._updates = MessageReader(updates)
        environ = without_tokens(plan.environ)
        self.pid = spawn_module(__name__, environ, [orders, writer], keep_stderr=attended)
        os.close(orders)
        os.close(writer)
        send_message(self._orders, (plan, attended))

    def wait_for(
        self, stage: Stage, timeout_s: float, is_cancelled: Callable[[], bool] = lambda: False
    ) -> bool:
        """Waits for the sidecar to reach a stage, and returns whether it did.

        It returns early if the sidecar exits or `is_cancelled` becomes true.
        """
        deadline_s = time.monotonic() + timeout_s
        poller = select.poll()  # select() fails in a program that has over 1024 descriptors
        poller.register(self._updates.descriptor, select.POLLIN)
        while not self.stages & {stage, "ended"} and not is_cancelled():
            left_s = deadline_s - time.monotonic()
            wait_s = min(max(0, left_s), _CANCEL_POLL_S)
            if poller.poll(wait_s * 1000):
                self._read_updates()
            elif left_s <= 0:
                break
        return stage in self.stages

    def _read_updates(self) -> None:
        try:
            for update in self._updates.read_some():
                self._apply_update(update)
        except EOFError:
            self.stages.add("ended")

    def _apply_update(self, update: _Update) -> None:
        if update.stage:
            self.stages.add(update.stage)
        if update.warning:
            self.has_warned = True
            if not self._is_attended:  # An attended sidecar prints its own warnings.
                self._warn(update.warning)

    def finish(self, exit_status: int | None, timeout_s: float, is_cancelled: Callable[[], bool]) -> bool:
        """Sends an attended sidecar the job's exit status, and waits for its summary.

        If that takes too long, it kills the sidecar and returns False.
        """
        with contextlib.suppress(OSError):
            send_message(self._orders, exit_status)
        self._signal(signal.SIGCONT)
        self.wait_for("ended", timeout_s, is_cancelled)
        if is_cancelled():  # Still allow the sidecar its usual shutdown time after a signal.
            self.wait_for("ended", timeouts.WATCHDOG_S)
        self._signal(signal.SIGKILL)
        return "finished" in self.stages

    def terminate(self) -> bool:
        """Stops and reaps the sidecar, and closes its pipes. Returns whether it finished cleanly."""
        try:
            self.wait_for("ended", 0)
            self._signal(signal.SIGTERM)
            return self.wait_for("finished", timeouts.STOP_S)
        finally:
            self._signal(signal.SIGKILL)
            os.close(self._orders)
            os.close(self._updates.descriptor)
            wait_until(lambda: has_exited(self.pid), timeouts.STOP_S)

    def _signal(self, number: int) -> None:
        if "ended" not in self.stages:
            with contextlib.suppress(OSError):
                os.kill(self.pid, number)


def main() -> None:
    """Runs in the sidecar process: reads the plan, runs the session, and reports each stage to the caller."""
    os.set_inheritable(_ORDERS, False)
    os.set_inheritable(_UPDATES, False)
    os.set_blocking(_UPDATES, False)
    orders = MessageReader(_ORDERS)
    plan, attended = orders.read_one()
    # Imported here, since the commands that start a sidecar import this module too.
    with lasting_imports():
        from ci_gpu.sampler.supervisor.launch import HeadStart

        head_start = HeadStart(plan.settings, plan.environ)

        from ci_gpu.sidecar.directory import Busy
        from ci_gpu.sidecar.session import Session
        from ci_gpu.sidecar.signals import StopSignals
        from ci_gpu.system.clock import Clock
        from ci_gpu.system.messages import say

    def send_update(update: _Update) -> None:
        if update.warning and attended:
            say(update.warning)
        with contextlib.suppress(OSError):  # `start` exits early, which closes the pipe.
            send_message(_UPDATES, update)

    signals = StopSignals()
    try:
        session = Session(plan, Clock(), lambda message: send_update(_Update(warning=message)))
        send_update(_Update("locked"))

        def tell_of_ending(record: Record) -> None:
            if type(record) is Termination and record.reason == "stall":
                send_update(_Update("ended_job"))

        if plan.settings.kill_on_stall:
            session.recorder.listeners.append(tell_of_ending)
        end = session.run(
            signals,
            head_start,
            on_sampling=lambda: send_update(_Update("sampling")),
            orders=orders if attended else None,
        )
        if attended and end.reason != "no_devices":
            gc.disable()  # The process ends after the summary.
            from ci_gpu.analysis.build_report import build_report
            from ci_gpu.report.formats.terminal import print_summary

            report = build_report([session.recorder.segment], plan.settings)
            # Otherwise the summary would only repeat the warning that there is no GPU.
            if report.devices or report.verdict or not session.recorder.warnings:
                print_summary(report, plan.environ, sys.stderr)
            sys.stderr.flush()
    except Busy:
        send_update(_Update("busy"))
    except Exception as error:
        send_update(_Update(warning=f"the sampler failed: {type(error).__name__}: {error}"))
    send_update(_Update("finished"))
    os._exit(0)
