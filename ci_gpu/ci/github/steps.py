"""Detects the steps of a GitHub Actions job by observing the runner.

Each step leaves two traces. The runner creates a new file in the folder of $GITHUB_ENV, and then starts a
child process that has the step's id in its environment. GitHub guarantees neither, so both may be missing.

`background:` and `parallel:` steps run at the same time. Only their processes show that, because a file says
nothing about a step's end.

An overlap that is shorter than the time between two scans can be missed.
"""

import contextlib
import os
import re
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ci_gpu.host.new_pids import NewPids
from ci_gpu.model.records import Mark
from ci_gpu.model.step_names import joint_name
from ci_gpu.model.units import NS_PER_S
from ci_gpu.system import procfs
from ci_gpu.system.clock import Clock

_POLL_S = 0.5
_MAX_BACKDATING_NS = 3 * NS_PER_S
_START_TOLERANCE_NS = NS_PER_S // 20  # a process's start is known only in clock ticks
_STEP_ID = re.compile(rb"[\w-]{1,100}")  # the format of GitHub's step ids, which excludes command lines
_FILE_PREFIX = "set_env_"
_NO_PID = 0
_NO_STEP = ""


class _StepStart(NamedTuple):
    """The start of a step. A step that was detected only by its file has no pid, and is named "step N"."""

    time_ns: int
    pid: int
    name: str


class GithubSteps:
    """Turns the files and processes of a job's steps into marks.

    It polls on a separate thread, because reading a process's environment or a folder can hang.
    """

    def __init__(self, environ: Mapping[str, str], worker_pid: int | None, clock: Clock) -> None:
        self._clock = clock
        # In a `container:` job each step is a `docker exec`, whose parent shows as 0.
        self._parent_pid = 0 if worker_pid is None else worker_pid
        self._own_step_id = environ.get("GITHUB_ACTION", "")
        self._folder = os.path.dirname(environ.get("GITHUB_ENV", ""))
        self._new_pids = NewPids()
        self._known_files: set[str] | None = None
        # Files from the last scan whose processes may still appear.
        self._unclaimed_files: list[_StepStart] = []
        self._running_names: dict[int, str] = {}  # the running steps' names by pid
        self._children_to_recheck: list[procfs.Stat] = []
        self._current_name = _NO_STEP
        self._last_mark_ns = clock.now_ns()
        self._marks: deque[Mark] = deque()
        threading.Thread(target=self._watch, daemon=True).start()

    def take_marks(self) -> Iterator[Mark]:
        """Yields the marks that the thread has made since the last call."""
        while self._marks:
            yield self._marks.popleft()

    def _watch(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                self._scan()
                time.sleep(_POLL_S)

    def _scan(self) -> None:
        """Marks the steps that have started or ended since the last scan."""
        last_scan_ns = self._clock.now_ns() - round(_POLL_S * NS_PER_S)
        had_process = bool(self._running_names)
        new_files = self._find_new_files()
        processes = list(self._find_new_processes())
        # This check comes last, so that a step which passes it has certainly overlapped the new processes.
        self._running_names = {pid: name for pid, name in self._running_names.items() if _is_alive(pid)}
        # A step too brief to see must not take over from one that is still running.
        if self._running_names:
            new_files = []
            self._unclaimed_files = []
        unseen_steps = self._match_files(new_files, processes)
        if processes:
            unseen_steps = [step for step in unseen_steps if step.time_ns < processes[0].time_ns]
        for step in unseen_steps:
            self._mark(step.time_ns, step.name)
        for process in processes:
            self._running_names[process.pid] = _NO_STEP if process.name == self._own_step_id else process.name

        running = joint_name(self._running_names.values())
        if processes:
            self._mark(processes[0].time_ns, running)
        elif self._running_names:
            # The latest possible time keeps the figures of a step that has ended from the steps that go on.
            self._mark(self._clock.now_ns(), running)
        elif had_process and not unseen_steps:
            ended_ns = self._unclaimed_files[0].time_ns if self._unclaimed_files else last_scan_ns
            self._mark(ended_ns, _NO_STEP)

    def _match_files(self, new_files: list[_StepStart], processes: list[_StepStart]) -> list[_StepStart]:
        """Matches files to processes, and returns the files that no process will match.

        Each returned file belongs to a step whose process was too short-lived to see, or was hidden. A
        process matches the last file created before it started. A new file that is unmatched may be kept in
        `_unclaimed_files` until the next scan, in case its process appears.
        """
        files = self._unclaimed_files + new_files
        for process in processes:
            earlier = [file for file in files if file.time_ns <= process.time_ns + _START_TOLERANCE_NS]
            if earlier:
                files.remove(earlier[-1])
        waiting = [file for file in files if file in new_files]
        if processes:
            waiting = [file for file in waiting if file.time_ns >= processes[-1].time_ns]
        self._unclaimed_files = waiting
        return [file for file in files if file not in waiting]

    def _mark(self, time_ns: int, name: str) -> None:
        """Adds a mark if the running steps have changed.

        The time is clamped so that marks stay in order and are not backdated too far.
        """
        if name == self._current_name:
            return
        now_ns = self._clock.now_ns()
        earliest_ns = max(self._last_mark_ns, now_ns - _MAX_BACKDATING_NS)
        self._current_name = name
        self._last_mark_ns = min(now_ns, max(time_ns, earliest_ns))
        self._marks.append(Mark(self._last_mark_ns, "step", name))

    def _find_new_processes(self) -> Iterator[_StepStart]:
        """Yields the worker's new children that have a step's id, the oldest first."""
        stats = filter(None, map(procfs.stat, self._new_pids.take()))
        children = [stat for stat in stats if stat.parent_pid == self._parent_pid and stat.pid != os.getpid()]
        candidates = sorted(children + self._children_to_recheck, key=lambda stat: stat.start_ticks)
        self._children_to_recheck = []
        for stat in candidates:
            step_id = procfs.environ(stat.pid).get(b"GITHUB_ACTION", b"")
            if _STEP_ID.fullmatch(step_id):
                start_ns = self._clock.from_steady_ns(stat.start_ticks * procfs.NS_PER_TICK)
                yield _StepStart(start_ns, stat.pid, step_id.decode())
            elif stat in children:  # the child may not have called exec yet, so check it once more
                self._children_to_recheck.append(stat)

    def _find_new_files(self) -> list[_StepStart]:
        """Returns the new files, oldest first.

        Their contents, which are the job's variables, are never read.
        """
        try:
            names = {name for name in os.listdir(self._folder) if name.startswith(_FILE_PREFIX)}
            known = names if self._known_files is None else self._known_files
            self._known_files = names
            times_ns = sorted(map(self._modified_ns, names - known))
        except OSError:
            return []
        numbered = enumerate(times_ns, len(known) + 1)
        return [_StepStart(time_ns, _NO_PID, f"step {number}") for number, time_ns in numbered]

    def _modified_ns(self, file_name: str) -> int:
        """Returns a file's time of modification, on the recording's clock."""
        age_ns = time.time_ns() - os.stat(os.path.join(self._folder, file_name)).st_mtime_ns
        return self._clock.now_ns() - age_ns


def watch(environ: Mapping[str, str], worker_pid: int | None, clock: Clock) -> GithubSteps:
    """Starts watching the steps of the job whose runner worker has the pid `worker_pid`."""
    return GithubSteps(environ, worker_pid, clock)


def _is_alive(pid: int) -> bool:
    stat = procfs.stat(pid)
    return stat is not None and not stat.ended
