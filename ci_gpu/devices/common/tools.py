"""Runs vendors' tools, which may hang, flood their output or outlive SIGKILL.

A tool stays in its caller's process group, so killing a probe's group also kills the probe's tools.
"""

import contextlib
import os
import select
import signal
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ci_gpu.devices.common.complaints import complaint_in
from ci_gpu.devices.host import Host
from ci_gpu.devices.source import SourceError
from ci_gpu.model.units import KIB, MIB
from ci_gpu.settings import timeouts

MAX_OUTPUT_BYTES = 4 * MIB
MAX_LINE_BYTES = MIB
_CHUNK_BYTES = 64 * KIB
_KEPT_STDERR_BYTES = 4 * KIB
_EXIT_POLL_S = 0.05
_REAP_S = 0.2  # how long to wait for a killed tool to exit


class ToolTimeout(SourceError):
    """Raised when a tool is silent for too long. A timeout is recorded as a gap, not as a driver error."""


class ToolOutput(NamedTuple):
    """A tool's exit status and output."""

    status: int
    stdout: str
    stderr: str

    def complaint(self) -> str:
        """Returns the line most likely to say what went wrong."""
        return complaint_in(self.stdout, self.stderr)


class _ToolProcess:
    """A running tool and its two pipes."""

    def __init__(self, command: Sequence[str], environ: Mapping[str, str]) -> None:
        import subprocess  # imported here so that probes that run no tool start faster

        self.name = os.path.basename(command[0])
        try:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                cwd="/",  # some tools write files to their working directory
                env={**environ, "LC_ALL": "C"},
            )
        except OSError as error:
            raise SourceError(f"cannot run {self.name}: {error.strerror}") from None
        assert self._process.stdout
        assert self._process.stderr
        self._pipes = (self._process.stdout, self._process.stderr)
        self._stdout = bytearray()
        self._stderr = bytearray()
        self._open_pipes = {self._pipes[0].fileno(): self._stdout, self._pipes[1].fileno(): self._stderr}

    @property
    def status(self) -> int | None:
        """The exit status, or None while the tool runs.

        It can still be None after `close`, if the tool is stuck in the driver.
        """
        return self._process.poll()

    @property
    def stderr(self) -> str:
        """The last few kilobytes that the tool wrote to stderr."""
        return self._stderr.decode(errors="replace")

    def close(self) -> None:
        """Kills the tool and its children if it is still running, and closes its pipes."""
        if self.status is None:
            _kill_tree(self._process.pid)
            self._await_exit(_REAP_S)
        self._open_pipes.clear()
        for pipe in self._pipes:
            pipe.close()

    def _await_exit(self, timeout_s: float) -> None:
        import subprocess

        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout_s)

    def _receive(self, wait_s: float) -> int:
        """Reads one chunk from each pipe that has data, and returns the number of bytes read."""
        if not self._open_pipes:
            self._await_exit(wait_s)
            return 0
        received = 0
        for descriptor in select.select(list(self._open_pipes), [], [], wait_s)[0]:
            chunk = os.read(descriptor, _CHUNK_BYTES)
            self._open_pipes[descriptor] += chunk
            received += len(chunk)
            if not chunk:
                del self._open_pipes[descriptor]
        del self._stderr[:-_KEPT_STDERR_BYTES]
        return received

    def _stop_flood(self, excess: str) -> SourceError:
        """Kills a tool that has printed too much, and returns the error to raise."""
        self.close()
        return SourceError(f"{self.name} printed {excess}, and was stopped")


class ToolCall(_ToolProcess):
    """One run of a tool, which may be waited for more than once."""

    _received_bytes = 0

    def wait(self, timeout_s: float) -> ToolOutput | None:
        """Waits for the tool to end and returns its output, or None if it still runs after `timeout_s`."""
        deadline = time.monotonic() + timeout_s
        while True:
            # Wait for the exit rather than for end of file, because a daemon that the tool started may keep
            # the pipes open.
            status = self.status
            left_s = max(0, deadline - time.monotonic())
            received = self._receive(min(left_s, _EXIT_POLL_S) if status is None else 0)
            self._received_bytes += received
            if self._received_bytes > MAX_OUTPUT_BYTES:
                raise self._stop_flood(f"more than {MAX_OUTPUT_BYTES // MIB} MiB")
            if received:
                continue
            if status is not None:
                self.close()
                return ToolOutput(status, self._stdout.decode(errors="replace"), self.stderr)
            if left_s == 0:
                return None


def run_tool(command: Sequence[str], environ: Mapping[str, str], timeout_s: float) -> ToolOutput:
    """Runs a tool until it exits, and returns its output whatever its exit status.

    Raises ToolTimeout if it takes too long, and SourceError if it cannot start or prints too much.
    """
    with contextlib.closing(ToolCall(command, environ)) as call:
        output = call.wait(timeout_s)
    if output is None:
        raise ToolTimeout(f"{call.name} did not answer within {timeout_s:g} s")
    return output


def tick_wait_s(host: Host) -> float:
    """Returns how long a tick waits for a tool's answer."""
    return min(max(host.interval_s * 0.85, timeouts.TOOL_IN_TICK_S), timeouts.TOOL_S)


def short_waits_s(host: Host, timeout_s: float) -> Iterator[float]:
    """Splits a timeout into short waits, so that the probe can signal progress and shut down promptly."""
    deadline = time.monotonic() + timeout_s
    while (left_s := deadline - time.monotonic()) > 0 and not host.is_ending():
        host.on_call()
        yield min(left_s, _EXIT_POLL_S)


class LineStream(_ToolProcess):
    """A run of a tool that keeps printing lines.

    Read `status` before calling `lines`. In the other order, lines printed just before the exit could be
    missed.
    """

    @property
    def is_mid_line(self) -> bool:
        """Whether an incomplete line is buffered."""
        return bool(self._stdout)

    def lines(self, wait_s: float = 0) -> list[str]:
        """Returns the complete lines received since the last call, waiting up to `wait_s` for the first."""
        deadline = time.monotonic() + wait_s
        received_bytes = 0
        while True:
            left_s = max(0, deadline - time.monotonic()) if self._awaits_line() else 0
            received = self._receive(min(left_s, _EXIT_POLL_S))
            received_bytes += received
            if received_bytes > MAX_OUTPUT_BYTES:
                raise self._stop_flood(f"more than {MAX_OUTPUT_BYTES // MIB} MiB at once")
            if not received and not left_s:
                break
        *whole, rest = self._stdout.split(b"\n")
        if len(rest) > MAX_LINE_BYTES:
            raise self._stop_flood(f"a line of more than {MAX_LINE_BYTES // MIB} MiB")
        self._stdout[:] = rest
        return [line.decode(errors="replace").rstrip("\r") for line in whole]

    def _awaits_line(self) -> bool:
        """Whether no complete line is buffered, and the tool may still print one."""
        if b"\n" in self._stdout:
            return False
        return self.status is None and len(self._stdout) <= MAX_LINE_BYTES


def _kill_tree(pid: int) -> None:
    """Kills a process and its descendants. Many tools are wrapper scripts whose child is what hangs."""
    children = []
    with contextlib.suppress(OSError), open(f"/proc/{pid}/task/{pid}/children") as listing:
        children = listing.read().split()
    with contextlib.suppress(OSError):
        os.kill(pid, signal.SIGKILL)
    for child in children:
        _kill_tree(int(child))
