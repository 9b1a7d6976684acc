"""Runs the user's shell commands, once each: one when the job stalls, and one at a hardware fault."""

import contextlib
import os
import signal
import threading
from collections.abc import Collection, Mapping

from ci_gpu.ci.processes import without_cleanup_variables
from ci_gpu.model.errors import Warn
from ci_gpu.model.records import Fault, Record
from ci_gpu.recording.locks import wait_until
from ci_gpu.sidecar.plan import SessionPlan
from ci_gpu.system import procfs

_STALL_COMMAND_S = 10  # how long `--kill-on-stall` leaves the job's processes to the command


class StallCommand:
    """Runs the `--on-stall` command when the job first stalls. Its output goes to the sidecar's stderr."""

    def __init__(self, command: str, plan: SessionPlan, warn: Warn) -> None:
        self._command = command
        self._environ = _variables(plan)
        self._warn = warn
        self._may_start = True
        self._pid: int | None = None
        self._lock = threading.Lock()  # `run` and `close` are called on different threads

    def run(self, device_pids: Collection[int]) -> None:
        """Starts the command, unless it has run before, and waits a while for it to end."""
        environ = self._environ | {"CI_GPU_DEVICE_PIDS": " ".join(map(str, sorted(device_pids)))}
        with self._lock:
            if not self._may_start:
                return
            self._may_start = False
            pid = _spawn("--on-stall", self._command, environ, self._warn, keeps_stderr=True)
            self._pid = pid
        if pid:  # The command is not reaped, so that its pid stays its own until `close`.
            wait_until(lambda: procfs.running_stat(pid) is None, _STALL_COMMAND_S)

    def close(self) -> None:
        """Kills the command. It holds the job's stderr, so it must not outlive the run."""
        with self._lock, contextlib.suppress(OSError):
            self._may_start = False
            if self._pid:
                os.killpg(self._pid, signal.SIGKILL)


class FaultCommand:
    """Runs the `--on-fault` command at the first hardware fault.

    The command is meant to drain a faulty node, so it runs for any sampled device, whichever job used it. A
    job usually ends right after a fault, so the command gets none of the job's streams and may outlive the
    run.
    """

    def __init__(self, command: str, plan: SessionPlan, warn: Warn) -> None:
        self._command = command
        self._warn = warn
        self._has_run = False
        # Remove the variables by which the CI system finds processes to kill after the job.
        self._environ = without_cleanup_variables(_variables(plan))

    def notice(self, record: Record) -> None:
        """Runs the command if this record is the first hardware fault."""
        if self._has_run or type(record) is not Fault:
            return
        if record.blame == "hardware":
            self._has_run = True
            details = {
                "CI_GPU_FAULT_UUID": record.uuid,
                "CI_GPU_FAULT_KIND": record.kind,
                "CI_GPU_FAULT_MESSAGE": record.message,
            }
            _spawn("--on-fault", self._command, self._environ | details, self._warn, keeps_stderr=False)


def _variables(plan: SessionPlan) -> dict[str, str]:
    """The environment of a user's command."""
    watched = {"CI_GPU_WATCHED_PID": str(plan.watched.pid)} if plan.watched else {}
    return {**plan.environ, **watched, "CI_GPU_DIR": plan.directory}


def _spawn(
    flag: str, command: str, environ: Mapping[str, str], warn: Warn, *, keeps_stderr: bool
) -> int | None:
    """Starts a shell command in a session of its own, and returns its pid. If it cannot, it warns."""
    # The command must not use the job's stdin or stdout, so its output goes to stderr or is discarded.
    quieted = (0,) if keeps_stderr else (0, 2)
    actions = [(os.POSIX_SPAWN_OPEN, descriptor, os.devnull, os.O_RDWR, 0) for descriptor in quieted]
    try:
        return os.posix_spawn(
            "/bin/sh",
            ["sh", "-c", command],
            environ,
            file_actions=[*actions, (os.POSIX_SPAWN_DUP2, 2, 1)],
            setsid=True,
            setsigmask=(),
            setsigdef=(signal.SIGPIPE,),
        )
    except (OSError, ValueError) as error:
        warn(f"cannot run the {flag} command: {getattr(error, 'strerror', error)}")
        return None
