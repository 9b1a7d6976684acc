"""Follows how far a run's test sessions have got, and which tests pytest-timeout has ended."""

from typing import NamedTuple

from ci_gpu.inprocess.constants import DIED
from ci_gpu.model.records import Collected, Mark, TestTimer
from ci_gpu.model.units import NS_PER_S

_MAX_PROCESSES = 10_000
_MAX_TIMED_OUT = 2000
# A timer prints all stacks before it ends its process. A much later death has another cause.
_DEATH_AFTER_EXPIRY_NS = 30 * NS_PER_S


class SessionProgress(NamedTuple):
    """One session of pytest or unittest. xdist's workers share a session, whereas each rank has its own."""

    test_count: int
    collected_ns: int
    latest_ns: int  # when one of its tests last started or ended
    finished_count: int = 0


class TimedOutTest(NamedTuple):
    """An attempt at a test that pytest-timeout ended."""

    id: str
    time_ns: int  # when the attempt ended, or was about to
    limit_ns: int
    ended_process: bool


class Progress:
    """The sessions and the timed-out tests of all runs, in Report time."""

    def __init__(self) -> None:
        self.sessions: dict[str, SessionProgress] = {}
        self.timed_out_tests: list[TimedOutTest] = []
        self._offset_ns = 0
        # All of these are by process.
        self._session_ids: dict[str | None, str] = {}
        self._running: dict[str | None, str] = {}  # the test's id
        self._timers: dict[str | None, TestTimer] = {}

    def begin_run(self, offset_ns: int) -> None:
        """Sets the offset that converts the next records' Unix times to Report time."""
        self._offset_ns = offset_ns

    def add_collected(self, collected: Collected) -> None:
        """Begins a session, unless another of its workers has."""
        if len(self._session_ids) >= _MAX_PROCESSES:
            return
        time_ns = collected.time_ns + self._offset_ns
        session = SessionProgress(collected.test_count, time_ns, time_ns)
        self._session_ids[collected.process] = collected.session
        if collected.session == collected.process:  # a process may run several sessions in a row
            self.sessions[collected.session] = session
        else:
            self.sessions.setdefault(collected.session, session)

    def add_timer(self, timer: TestTimer) -> None:
        """Notes a timer that has been set or has expired."""
        if timer.has_expired:
            self._add_timed_out(timer, timer.time_ns)
        else:
            self._timers[timer.process] = timer

    def start_test(self, mark: Mark) -> None:
        """Notes a test's start."""
        if mark.process in self._session_ids:
            self._running[mark.process] = mark.name
            self._advance(mark.process, mark.time_ns, 0)

    def end_test(self, mark: Mark) -> None:
        """Notes a test's end."""
        process = mark.process
        if process is None:  # xdist's controller knows a crashed worker's test by its name alone
            process = next((runner for runner, name in self._running.items() if name == mark.name), None)
        if process not in self._running:
            return
        if mark.outcome == DIED:
            self._blame_timer(process, mark.time_ns)
        self._advance(process, mark.time_ns, int(mark.outcome not in (DIED, "rerun")))
        self._timers.pop(process, None)
        del self._running[process]

    def end_run(self, end_ns: int) -> None:
        """Ends the run. The death of a process in a container goes unseen until then."""
        for process in self._running:
            self._blame_timer(process, end_ns)
        self._running.clear()
        self._timers.clear()

    def _advance(self, process: str | None, time_ns: int, finished_count: int) -> None:
        session_id = self._session_ids[process]
        test_count, collected_ns, _, earlier_count = self.sessions[session_id]
        self.sessions[session_id] = SessionProgress(
            test_count, collected_ns, time_ns + self._offset_ns, earlier_count + finished_count
        )

    def _blame_timer(self, process: str | None, death_ns: int) -> None:
        timer = self._timers.get(process)
        if timer and 0 <= death_ns - timer.time_ns - timer.limit_ns <= _DEATH_AFTER_EXPIRY_NS:
            self._add_timed_out(timer, death_ns)

    def _add_timed_out(self, timer: TestTimer, time_ns: int) -> None:
        if timer.process in self._running and len(self.timed_out_tests) < _MAX_TIMED_OUT:
            test_id = self._running[timer.process]
            self.timed_out_tests.append(
                TimedOutTest(test_id, time_ns + self._offset_ns, timer.limit_ns, not timer.has_expired)
            )
