"""Records the messages that the job puts in the inbox, and follows its tests from them."""

from typing import Any, get_args

from ci_gpu.model.job import JobStatus
from ci_gpu.model.records import End, Mark, PythonProcess, Record, is_cancel
from ci_gpu.model.units import NS_PER_S
from ci_gpu.sampler.supervisor.sampler import Sampler
from ci_gpu.sidecar.directory import ControlDirectory
from ci_gpu.sidecar.marks import RunningTests, record_from
from ci_gpu.sidecar.memory_pace import MemoryPace
from ci_gpu.sidecar.recorder import Recorder
from ci_gpu.system.clock import Clock

_CHECK_TESTS_EVERY_NS = NS_PER_S // 12
# After any message, the next read comes this much later, with or without a wake-up. That batches a fast
# suite's marks, and finds those for which `inprocess.mailbox` has sent no wake-up.
_NEXT_READ_AFTER_NS = NS_PER_S // 10
# A mark may predate the run by this much, as with `ci-gpu watch $$ & ci-gpu mark build`.
_EARLY_MARK_NS = 2 * NS_PER_S


class JobMessages:
    """Turns the inbox's messages into records, ends the tests of dead processes, and paces memory reads."""

    def __init__(
        self,
        sampler: Sampler,
        recorder: Recorder,
        directory: ControlDirectory,
        clock: Clock,
        peak_interval_s: float | None,
    ) -> None:
        self.stop: End | None = None  # set once a `stop` message has come
        self.has_seen_cancel = False
        self.next_read_ns: int | None = None  # None: whenever a sender wakes the sampler
        # Whether a test is running or has only just ended. While it is, call `step` several times a second.
        self.is_testing = False
        self._recorder = recorder
        self._directory = directory
        self._clock = clock
        self._tests = RunningTests()
        self._pace = MemoryPace(sampler, self._tests, peak_interval_s)
        self._start_ns = clock.now_ns()
        self._next_test_check_ns = 0

    def read(self) -> None:
        """Records the new messages."""
        if self.next_read_ns is not None and self.next_read_ns <= self._clock.now_ns():
            self.next_read_ns = None
        if self._directory.inbox:
            for message in self._directory.inbox.messages():
                self._on_message(message)
        self._recorder.segment.flush()
        self._apply_pace()

    def step(self, now_ns: int) -> None:
        """Does what is due while tests run."""
        if self._tests and now_ns >= self._next_test_check_ns:
            self._next_test_check_ns = now_ns + _CHECK_TESTS_EVERY_NS
            self.end_dead_tests()
        self._pace.step(now_ns)
        self.is_testing = self._pace.is_testing()

    def end_dead_tests(self) -> None:
        """Records an end for each test whose process has died."""
        if dead := self._tests.dead_processes():
            self.read()  # A process may have sent its test_end just before it exited.
            for mark in self._tests.ends_for(dead, self._clock.now_ns()):
                self._recorder.add(mark)
                self._tests.note(mark)
            self._apply_pace()

    def _apply_pace(self) -> None:
        self._pace.apply()
        self.is_testing = self._pace.is_testing()

    def _on_message(self, message: dict[str, Any]) -> None:
        time_ns = self._clock.from_steady_ns(message["steady_ns"])
        if not self._start_ns - _EARLY_MARK_NS <= time_ns <= self._clock.now_ns():
            return  # left over from an earlier run
        next_read_ns = time_ns + _NEXT_READ_AFTER_NS
        if self.next_read_ns is None or next_read_ns > self.next_read_ns:
            self.next_read_ns = next_read_ns
        if message.get("kind") == "stop" and time_ns >= self._start_ns:
            self.stop = _end_from(message, time_ns)
        elif record := record_from(message, max(time_ns, self._start_ns), self._recorder.warn):
            self._record(record)

    def _record(self, record: Record) -> None:
        if isinstance(record, PythonProcess):
            record = record._replace(test=self._tests.name_in(record.test_process))
        self._recorder.add(record, more_follow=True)
        self.has_seen_cancel |= is_cancel(record)
        if isinstance(record, Mark) and record.kind in ("test_start", "test_end"):
            self._pace.follow_test(record)


def _end_from(message: dict[str, Any], time_ns: int) -> End:
    """Builds the End record from a `stop` message, dropping invalid fields."""
    exit_status = message.get("exit_status")
    job_status = message.get("job_status")
    return End(
        time_ns,
        "stop",
        exit_status=exit_status if type(exit_status) is int else None,
        job_status=job_status if job_status in get_args(JobStatus) else None,
    )
