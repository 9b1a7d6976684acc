"""Notices the steps of a GitHub Actions job. GitHub supports neither sign, so both may be missing."""

import contextlib
import os
import re
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping

from ci_gpu.host.new_pids import NewPids
from ci_gpu.model.records import Mark
from ci_gpu.model.units import NS_PER_S
from ci_gpu.system import procfs
from ci_gpu.system.clock import Clock

_POLL_S = 0.5
_MOST_LATE_NS = 3 * NS_PER_S
_ID = re.compile(rb"[\w-]{1,100}")  # as GitHub allows, and no command line is
_FILE_PREFIX = "set_env_"


class GithubSteps:
    """A step is a child of the worker with an id in its environment, and a new file beside $GITHUB_ENV.

    It looks on a thread of its own, since reading an environment or a folder can hang.
    """

    def __init__(self, environ: Mapping[str, str], worker_pid: int | None, clock: Clock) -> None:
        self._clock = clock
        self._parent_pid = worker_pid or 0  # in a `container:` job, each step is a `docker exec`
        self._own_id = environ.get("GITHUB_ACTION", "")
        self._folder = os.path.dirname(environ.get("GITHUB_ENV", ""))
        self._pids = NewPids()
        self._files: set[str] | None = None
        self._unnamed: list[tuple[int, str]] = []  # when each file came, and its number as a name
        self._running: dict[int, str] = {}  # by pid, the oldest first
        self._unread: list[procfs.Stat] = []
        self._step = ""
        self._is_numbered = False
        self._marked_ns = clock.now_ns()
        self._marks: deque[Mark] = deque()
        threading.Thread(target=self._watch, daemon=True).start()

    def take_marks(self) -> Iterator[Mark]:
        while self._marks:
            yield self._marks.popleft()

    def _watch(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                self._look()
                time.sleep(_POLL_S)

    def _look(self) -> None:
        earlier_ns = self._clock.now_ns() - round(_POLL_S * NS_PER_S)
        was_running = bool(self._running)
        waited = self._unnamed
        self._unnamed = []
        self._running = {pid: name for pid, name in self._running.items() if _is_alive(pid)}
        arrivals = self._new_files()
        started = list(self._new_steps())
        if not self._running:  # else it is a part of a composite action
            self._unnamed = arrivals
        # A file comes just before its process. One that no process claims was a short step, or a hidden one.
        for start_ns, _, _ in started:
            if claimed := [file for file in waited + self._unnamed if file[0] <= start_ns + NS_PER_S // 20]:
                (self._unnamed if claimed[-1] in self._unnamed else waited).remove(claimed[-1])
        until_ns = started[-1][0] if started else 0
        waited += [file for file in self._unnamed if file[0] < until_ns]
        self._unnamed = [file for file in self._unnamed if file[0] >= until_ns]
        if was_running and not self._is_numbered and not (started or waited):
            ended_ns = self._unnamed[0][0] if self._unnamed else earlier_ns
            self._begin(ended_ns, next(reversed(self._running.values()), ""))
        for start_ns, pid, name in sorted([*started, *((time_ns, 0, name) for time_ns, name in waited)]):
            self._is_numbered = not pid
            self._begin(start_ns, "" if name == self._own_id else name)
            if pid:
                self._running[pid] = "" if name == self._own_id else name

    def _begin(self, time_ns: int, name: str) -> None:
        if name != self._step:
            now_ns = self._clock.now_ns()
            self._step, self._marked_ns = (
                name,
                min(now_ns, max(time_ns, self._marked_ns, now_ns - _MOST_LATE_NS)),
            )
            self._marks.append(Mark(self._marked_ns, "step", name))

    def _new_steps(self) -> Iterator[tuple[int, int, str]]:
        """The start, pid and id of each."""
        new = [
            stat
            for stat in map(procfs.stat, self._pids.take())
            if stat and stat.parent_pid == self._parent_pid and stat.pid != os.getpid()
        ]
        unread = self._unread
        self._unread = []
        for stat in sorted(new + unread, key=lambda stat: stat.start_ticks):
            step_id = procfs.environ(stat.pid).get(b"GITHUB_ACTION", b"")
            if _ID.fullmatch(step_id):
                yield (
                    self._clock.from_steady_ns(stat.start_ticks * procfs.NS_PER_TICK),
                    stat.pid,
                    step_id.decode(),
                )
            elif stat in new:  # it may be just before its exec
                self._unread.append(stat)

    def _new_files(self) -> list[tuple[int, str]]:
        """Their contents are never read: those are the job's variables."""
        try:
            names = {name for name in os.listdir(self._folder) if name.startswith(_FILE_PREFIX)}
            known = names if self._files is None else self._files
            self._files = names
            ages_ns = [
                time.time_ns() - os.stat(f"{self._folder}/{name}").st_mtime_ns for name in names - known
            ]
        except OSError:
            return []
        times_ns = sorted(self._clock.now_ns() - age_ns for age_ns in ages_ns)
        return [(time_ns, f"step {number}") for number, time_ns in enumerate(times_ns, len(known) + 1)]


def _is_alive(pid: int) -> bool:
    stat = procfs.stat(pid)
    return stat is not None and not stat.ended
