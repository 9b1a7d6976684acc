"""Watches whether a script goes on after one of its Python commands has ended on an exception.

If it does, as in `python probe.py || true`, the job's later failure may have another cause.
"""

import contextlib
import os
import threading
import time

from ci_gpu.host.new_pids import NewPids
from ci_gpu.model.python_processes import PythonProcesses
from ci_gpu.model.records import Failure, PythonProcess, Record
from ci_gpu.model.units import NS_PER_S
from ci_gpu.recording import inbox
from ci_gpu.system import procfs
from ci_gpu.system.clock import Clock, steady_ns

_POLL_S = 0.02
_WATCH_NS = 60 * NS_PER_S  # After that, the exception is not blamed anyway.
_SCRIPT_ENDS_WITHIN_NS = 3 * NS_PER_S  # A script that fails with its command ends at once.
_MAX_WATCHES = 8


class Aftermath:
    """Starts a watch for each process that ends on an exception, outside tests and ranks."""

    def __init__(self, control_dir: str, clock: Clock) -> None:
        self._control_dir = control_dir
        self._clock = clock
        self._processes = PythonProcesses()
        self._watches: list[threading.Thread] = []

    def notice(self, record: Record) -> None:
        """Takes in each of the run's records."""
        if type(record) is PythonProcess:
            self._processes.add(record)
        elif type(record) is Failure and record.seen_in == "exit" and record.rank is None:
            process = self._processes.get(record.process)
            self._watches = [watch for watch in self._watches if watch.is_alive()]
            if process and self._is_of_script(process) and len(self._watches) < _MAX_WATCHES:
                failed_ns = steady_ns() - (self._clock.now_ns() - record.time_ns)
                # Reading a command line can hang, so that is left to a thread.
                watch = threading.Thread(target=self._watch, args=(process, failed_ns), daemon=True)
                self._watches.append(watch)
                watch.start()

    def _is_of_script(self, process: PythonProcess) -> bool:
        """Whether the parent is no Python process, which would report a failure of its own."""
        return process.test_process is None and self._processes.get(process.parent) is None

    def _watch(self, process: PythonProcess, failed_ns: int) -> None:
        if goes_on(process, failed_ns):
            with contextlib.suppress(OSError):
                fields = {"process": process.process, "parent": process.parent, "has_script_gone_on": True}
                inbox.send(self._control_dir, "python_process", **fields)


def goes_on(process: PythonProcess, failed_ns: int) -> bool:
    """Waits to see whether a failed process's parent starts other work, or outlives it by seconds."""
    parent = _running(process.parent)
    if parent is None or _is_ci_gpu(_command_line(parent.pid)):
        return False
    new_pids = NewPids()
    candidate_pids: set[int] = set()
    last_alive_ns = steady_ns()
    while _running(process.parent) and steady_ns() < failed_ns + _WATCH_NS:
        if _running(process.process):
            last_alive_ns = steady_ns()
        candidate_pids.update(new_pids.take())
        children = [
            child
            for child in filter(None, map(procfs.running_stat, candidate_pids))
            if child.parent_pid == parent.pid and child.start_ticks >= failed_ns // procfs.NS_PER_TICK
        ]
        candidate_pids = {child.pid for child in children if procfs.identity(child) != process.process}
        for child in children:
            if child.pid not in candidate_pids or child.is_bare_fork:  # A fork is yet to show what it runs.
                continue
            if words := _command_line(child.pid):  # It is empty for a moment during exec.
                return not (_is_ci_gpu(words) and b"stop" in words)
        if steady_ns() - last_alive_ns > _SCRIPT_ENDS_WITHIN_NS:
            return True
        time.sleep(_POLL_S)
    return False


def _running(identity: str | None) -> procfs.Stat | None:
    """The process with this identity, unless it has ended or is in another pid namespace."""
    pid = (identity or "").partition(":")[0]
    stat = procfs.running_stat(int(pid)) if pid.isdecimal() else None
    return stat if stat and procfs.identity(stat) == identity else None


def _command_line(pid: int) -> list[bytes]:
    return list(filter(None, procfs.read_or_empty(pid, "cmdline").split(b"\0")))


def _is_ci_gpu(words: list[bytes]) -> bool:
    """Whether a command line is one of ci-gpu's, perhaps after an interpreter and its options."""
    return any(os.path.basename(word) in (b"ci-gpu", b"ci_gpu") for word in words[:4])
