"""The sidecar's event loop: it sleeps until a tick, an answer, a message or a reason to end."""

from collections.abc import Callable
from typing import Any, get_args

from ci_gpu.ci.github.steps import GithubSteps
from ci_gpu.host.host_sampler import HostSampler
from ci_gpu.model.job import JobStatus
from ci_gpu.model.records import End, Mark
from ci_gpu.model.units import NS_PER_S
from ci_gpu.sampler.protocol import Pace
from ci_gpu.sampler.supervisor.sampler import Sampler
from ci_gpu.settings import timeouts
from ci_gpu.sidecar.container_wait import ContainerWait
from ci_gpu.sidecar.directory import ControlDirectory
from ci_gpu.sidecar.marks import RunningTests, record_from
from ci_gpu.sidecar.recorder import Recorder
from ci_gpu.sidecar.signals import StopSignals
from ci_gpu.sidecar.watched import WatchedProcess
from ci_gpu.system.clock import Clock
from ci_gpu.system.spawn import MessageReader

_PEAK_INTERVAL_IN_TESTS_S = 0.1
_POLL_NS = NS_PER_S // 4  # for what no descriptor tells: a pause that was killed, a process without a pidfd
_TEST_CHECK_NS = NS_PER_S // 12
_INBOX_REST_NS = NS_PER_S // 10  # after a test's mark, so that a fast suite's marks are read together
_AFTER_COUNTERS_NS = NS_PER_S  # quick reads go on for this long, to catch the context of a short suite
_EARLY_MARK_NS = 2 * NS_PER_S  # `ci-gpu watch $$ & ci-gpu mark build` can mark before the sampler is up


class Loop:
    """Runs until there is a reason to end, and returns that reason."""

    def __init__(
        self,
        sampler: Sampler,
        recorder: Recorder,
        directory: ControlDirectory,
        clock: Clock,
        peak_interval_s: float | None,
        container: ContainerWait | None,
        host: HostSampler,
        steps: GithubSteps | None,
    ) -> None:
        self._sampler = sampler
        self._recorder = recorder
        self._directory = directory
        self._clock = clock
        self._peak_interval_s = peak_interval_s
        self._container = container  # None once it is found
        self._start_ns = clock.now_ns()
        self._next_renewal_ns = self._next_test_check_ns = self._inbox_rests_until_ns = 0
        self._host = host
        self._steps = steps
        self._quick_until_ns = 0
        self._tests = RunningTests()
        self._last_test_process: str | None = None
        self._paused = False
        self._end: End | None = None

    def run(
        self,
        signals: StopSignals,
        watched: WatchedProcess | None,
        orders: MessageReader | None,
        on_sampling: Callable[[], None],
    ) -> End:
        self._signals = signals
        pidfd = watched.open_descriptor() if watched else None
        enders = [fd for fd in (signals.descriptor, pidfd, orders.descriptor if orders else None) if fd]
        must_poll = watched is not None and pidfd is None
        self._read_inbox()
        readable: list[int] = []
        announced = False
        while not signals.received:
            if orders and (orders.descriptor in readable or orders.has_waiting()):
                self._take_order(orders)
            elif watched and (must_poll or not announced or pidfd in readable) and watched.has_ended():
                self._end = End(self._clock.now_ns(), "process_ended")
            self._step(readable)
            if self._end:
                break
            if not announced and (self._container or self._paused or self._sampler.has_answered()):
                announced = True
                on_sampling()
            readable = self._wait(enders, must_poll)
        self._read_messages()
        if self._end and self._end.exit_status is not None:
            self._end_dead_tests()
        self._follow_host(is_last=True)
        end = (self._end or End(0, "signal"))._replace(time_ns=self._clock.now_ns())
        if was_killed := bool(orders and end.reason == "process_ended" and end.exit_status is None):
            end = end._replace(job_status="failure")  # `run` always gives a status, unless it is killed
        # Memory shows what the job left behind.
        self._read_last(end.time_ns, reads_memory=end.reason in ("process_ended", "stop") and not was_killed)
        return end

    def _read_last(self, now_ns: int, *, reads_memory: bool) -> None:
        """Before the driver is let go: a job that dies of a fault does so within moments."""
        self._sampler.ask_last_read(now_ns, reads_memory=reads_memory)
        until_ns = now_ns + round(timeouts.LAST_READ_S * NS_PER_S)
        while self._sampler.is_on_last_read():
            now_ns = self._clock.now_ns()
            left_ns = min(until_ns - now_ns, self._signals.left_s(timeouts.LAST_READ_S) * NS_PER_S)
            if left_ns <= 0:
                break
            readable = self._clock.wait(self._sampler.descriptors(), now_ns + round(min(left_ns, _POLL_NS)))
            self._sampler.receive(readable, self._clock.now_ns())

    def _wait(self, enders: list[int], must_poll: bool) -> list[int]:
        now_ns = self._clock.now_ns()
        descriptors = enders + self._sampler.descriptors()
        is_polling = must_poll or self._paused or self._tests or self._quick_until_ns
        latest_ns = now_ns + (_POLL_NS if is_polling else 2 * NS_PER_S)
        if self._container:
            descriptors.append(self._container.descriptor)
        if self._inbox_rests_until_ns:
            latest_ns = self._inbox_rests_until_ns
        elif self._directory.inbox:
            descriptors.append(self._directory.inbox.descriptor)
        return self._clock.wait(descriptors, self._sampler.next_wake_ns(now_ns, latest_ns))

    def _step(self, readable: list[int]) -> None:
        now_ns = self._clock.now_ns()
        inbox = self._directory.inbox
        has_rested = 0 < self._inbox_rests_until_ns <= now_ns
        if has_rested:  # the plugin does not wake it for every message
            self._inbox_rests_until_ns = 0
        if self._paused or has_rested or (inbox and inbox.descriptor in readable):
            self._read_inbox()
        if self._container and self._container.found:
            self._sampler.narrow_to(self._container.found)
            self._host.follow(self._container.found)
            self._container = None
            self._follow_pause()
        self._sampler.receive(readable, now_ns)
        self._follow_host()
        if why_empty := self._sampler.why_empty():
            self._recorder.warn(f"no GPU to sample: {why_empty}")
            self._end = self._end or End(now_ns, "no_devices")
        if now_ns >= self._next_renewal_ns:
            self._next_renewal_ns = now_ns + NS_PER_S // 2
            self._directory.renew()
        if 0 < self._quick_until_ns < now_ns:
            self._quick_until_ns = 0
            self._set_pace()
        if self._tests and now_ns >= self._next_test_check_ns:
            self._next_test_check_ns = now_ns + _TEST_CHECK_NS
            self._end_dead_tests()
        self._recorder.record_notes()

    def _follow_host(self, *, is_last: bool = False) -> None:
        self._host.step(self._clock.now_ns(), is_last=is_last)
        for mark in self._steps.take_marks() if self._steps else ():
            self._recorder.add(mark)

    def _end_dead_tests(self) -> None:
        if dead := self._tests.dead_processes():
            self._read_messages()  # a process may have ended its test just before it left
            for mark in self._tests.ends_for(dead, self._clock.now_ns()):
                self._recorder.add(mark)
                self._tests.note(mark)
            self._set_pace()

    def _take_order(self, orders: MessageReader) -> None:
        try:
            self._end = End(self._clock.now_ns(), "process_ended", orders.read_one())
        except EOFError:
            self._end = End(self._clock.now_ns(), "process_ended")

    def _read_inbox(self) -> None:
        stop_asked = self._directory.inbox is not None and self._directory.inbox.clear_wake()
        self._read_messages()
        if stop_asked and not self._end:
            self._end = End(self._clock.now_ns(), "stop")
        self._set_pace()
        self._follow_pause()

    def _read_messages(self) -> None:
        for message in self._directory.inbox.messages() if self._directory.inbox else ():
            self._on_message(message)
        self._recorder.segment.flush()

    def _on_message(self, message: dict[str, Any]) -> None:
        time_ns = self._clock.from_steady_ns(message["steady_ns"])
        if not self._start_ns - _EARLY_MARK_NS <= time_ns <= self._clock.now_ns():
            return  # left over from an earlier run
        if message.get("kind") == "stop" and time_ns >= self._start_ns:
            status = message.get("exit_status")
            job_status = message.get("job_status")
            job_status = job_status if job_status in get_args(JobStatus) else None
            self._end = End(time_ns, "stop", status if type(status) is int else None, job_status)
        elif record := record_from(message, max(time_ns, self._start_ns), self._recorder.warn):
            self._recorder.add(record, more_follow=True)
            if type(record) is not Mark or record.kind in (
                "test_start",
                "test_end",
                "fixture",
                "session_end",
            ):
                self._inbox_rests_until_ns = time_ns + _INBOX_REST_NS
            if type(record) is Mark and record.kind in ("test_start", "test_end"):
                self._follow_test(record)

    def _follow_test(self, mark: Mark) -> None:
        was_running_tests = bool(self._tests)
        self._tests.note(mark)
        if mark.counters:
            self._quick_until_ns = mark.time_ns + _AFTER_COUNTERS_NS
        takes_over = mark.packing is not None and mark.process != self._last_test_process
        self._last_test_process = mark.process
        if self._tests and (was_running_tests or takes_over):
            self._sampler.note_overlapping_test()

    def _set_pace(self) -> None:
        seconds = self._peak_interval_s
        is_testing = bool(self._tests or self._quick_until_ns)
        if seconds is None and is_testing:
            seconds = _PEAK_INTERVAL_IN_TESTS_S
        self._sampler.set_pace(Pace(round(seconds * NS_PER_S) if seconds else None, is_testing))

    def _follow_pause(self) -> None:
        now_ns = self._clock.now_ns()
        if not self._paused:
            self._directory.show_driver_held(True)  # first, so that a pause which comes now waits for us
        was_paused = self._paused
        self._paused = self._directory.is_pause_wanted()
        if self._paused:
            if not was_paused:
                self._read_last(now_ns, reads_memory=False)
            self._sampler.hold("paused", now_ns)
            self._directory.show_driver_held(self._sampler.holds_driver(now_ns))
        elif was_paused:
            self._follow_pause()
        elif not self._container:
            self._sampler.resume()
