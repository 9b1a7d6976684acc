"""Runs the user's shell commands, once each: one when the job stalls, and one at a hardware fault."""

import contextlib
import os
import signal
from collections.abc import Mapping

from ci_gpu.analysis.devices.owners import DeviceOwners
from ci_gpu.analysis.idle.stall import StallDetector
from ci_gpu.ci.processes import without_cleanup_variables
from ci_gpu.model.errors import Warn
from ci_gpu.model.records import Fault, Record
from ci_gpu.settings.thresholds import DEFAULT_STALL_AFTER_NS


class StallCommand:
    """Runs the `--on-stall` command when the job first stalls. Its output goes to the sidecar's stderr."""

    def __init__(self, command: str, after_ns: int | None, environ: Mapping[str, str], warn: Warn) -> None:
        self._command = command
        self._environ = environ
        self._warn = warn
        self._owners = DeviceOwners()
        self._detector: StallDetector | None = StallDetector(after_ns or DEFAULT_STALL_AFTER_NS, self._owners)
        self._pid: int | None = None

    def notice(self, record: Record) -> None:
        """Runs the command if this record completes a stall."""
        self._owners.add(record)
        if self._detector and self._detector.add(record):
            self._detector = None
            self._pid = _spawn("--on-stall", self._command, self._environ, self._warn, keeps_stderr=True)

    def close(self) -> None:
        """Kills the command. It holds the job's stderr, so it must not outlive the run."""
        if self._pid:
            with contextlib.suppress(OSError):
                os.killpg(self._pid, signal.SIGKILL)


class FaultCommand:
    """Runs the `--on-fault` command at the first hardware fault.

    The command is meant to drain a faulty node, so it runs for any sampled device, whichever job used it. A
    job usually ends right after a fault, so the command gets none of the job's streams and may outlive the
    run.
    """

    def __init__(self, command: str, environ: Mapping[str, str], warn: Warn) -> None:
        self._command = command
        self._warn = warn
        self._has_run = False
        # Remove the variables by which the CI system finds processes to kill after the job.
        self._environ = without_cleanup_variables(environ)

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
