"""The sidecar's event loop, which waits for ticks, probe results, inbox messages and stop conditions."""

from collections.abc import Callable

from ci_gpu.ci.steps import StepWatcher
from ci_gpu.host.host_sampler import HostSampler
from ci_gpu.model.devices import Container
from ci_gpu.model.records import End
from ci_gpu.model.units import NS_PER_S
from ci_gpu.recording.locks import wait_until
from ci_gpu.sampler.supervisor.sampler import Sampler
from ci_gpu.settings import timeouts
from ci_gpu.sidecar.container_wait import ContainerWait
from ci_gpu.sidecar.directory import ControlDirectory
from ci_gpu.sidecar.job_messages import JobMessages
from ci_gpu.sidecar.recorder import Recorder
from ci_gpu.sidecar.signals import StopSignals
from ci_gpu.sidecar.watched import WatchedProcess
from ci_gpu.system.clock import Clock
from ci_gpu.system.spawn import MessageReader

_LONGEST_SLEEP_NS = 2 * NS_PER_S
# How often to poll for events that no descriptor signals: a killed `pause`, or an exit without a pidfd.
_POLL_NS = NS_PER_S // 4
_RENEW_DIRECTORY_EVERY_NS = NS_PER_S // 2


class EventLoop:
    """Drives the samplers of the devices and the host, and acts on what the job puts in the inbox."""

    def __init__(
        self,
        sampler: Sampler,
        recorder: Recorder,
        directory: ControlDirectory,
        clock: Clock,
        peak_interval_s: float | None,
        container: ContainerWait | None,
        host: HostSampler,
        steps: StepWatcher | None,
        *,
        needs_devices: bool,
    ) -> None:
        self._sampler = sampler
        self._recorder = recorder
        self._directory = directory
        self._clock = clock
        self._container_wait = container  # None once it is found
        self._host = host
        self._steps = steps
        self._needs_devices = needs_devices  # whether the run ends at once if there is no device
        self._messages = JobMessages(sampler, recorder, directory, clock, peak_interval_s)
        self._is_paused = False
        self._end: End | None = None  # set once there is a reason to end
        self._next_renewal_ns = 0

    def run(
        self,
        signals: StopSignals,
        watched: WatchedProcess | None,
        orders: MessageReader | None,
        on_sampling: Callable[[], None],
    ) -> End:
        """Runs until a signal, a stop request, the caller's exit status or the watched process's exit.

        Returns an End record with the reason. `on_sampling` is called once, when the devices have answered,
        or earlier if sampling is paused or waiting for a container.
        """
        self._signals = signals
        pidfd = watched.open_descriptor() if watched else None
        must_poll_process = watched is not None and pidfd is None
        end_descriptors = [signals.descriptor]
        if pidfd is not None:
            end_descriptors.append(pidfd)
        if orders:
            end_descriptors.append(orders.descriptor)
        self._read_inbox()
        readable: list[int] = []
        is_starting = True
        while not signals.received:
            may_have_ended = must_poll_process or is_starting or pidfd in readable
            if orders or may_have_ended:
                self._check_for_end(orders, watched if may_have_ended else None, readable)
            self._step(readable)
            if self._end or self._messages.stop:
                break
            if is_starting and self._has_started():
                is_starting = False
                on_sampling()
            readable = self._wait(end_descriptors, must_poll_process)
        return self._finish(is_attended=orders is not None)

    def read_memory_again(self) -> None:
        """Reads each device's memory and processes once more, after `run` has returned."""
        self._read_last(self._clock.now_ns(), reads_memory=True)

    def await_cancel(self, end: End) -> End:
        """After a signal has ended the run, waits briefly to learn whether the job was cancelled too."""

        def has_seen_cancel() -> bool:
            self._messages.read()
            return self._messages.has_seen_cancel

        if not wait_until(has_seen_cancel, self._signals.left_s(timeouts.CANCEL_NOTICE_S)):
            return end
        return end._replace(time_ns=self._clock.now_ns(), job_status="cancelled")

    def _has_started(self) -> bool:
        """Whether the caller should stop waiting for a first sample."""
        if self._container_wait or self._is_paused:
            return True
        return self._sampler.has_answered()

    def _check_for_end(
        self, orders: MessageReader | None, watched: WatchedProcess | None, readable: list[int]
    ) -> None:
        if orders and (orders.descriptor in readable or orders.has_waiting()):
            try:
                exit_status = orders.read_one()
            except EOFError:
                exit_status = None
            self._end = End(self._clock.now_ns(), "process_ended", exit_status)
        elif watched and watched.has_ended():
            self._end = End(self._clock.now_ns(), "process_ended")

    def _finish(self, *, is_attended: bool) -> End:
        """Collects the last messages and readings, and returns the run's last record."""
        self._messages.read()
        if self._messages.stop:
            self._end = self._messages.stop
        end = self._end if self._end else End(0, "signal")
        if end.exit_status is not None:
            self._messages.end_dead_tests()
        self._host.finish(self._clock.now_ns())
        if self._steps:
            self._record_steps(self._steps)
        end = end._replace(time_ns=self._clock.now_ns())
        reads_memory = end.reason in ("process_ended", "stop")  # This shows memory that the job left behind.
        lacks_status = end.reason == "process_ended" and end.exit_status is None
        if is_attended and lacks_status:  # `run` always sends a status, unless it is killed.
            end = end._replace(job_status="failure")
            reads_memory = False
        self._read_last(end.time_ns, reads_memory=reads_memory)
        return end

    def _read_last(self, now_ns: int, *, reads_memory: bool) -> None:
        """Reads health once more before releasing the driver, because a fault can end a job immediately."""
        self._sampler.ask_last_read(now_ns, reads_memory=reads_memory)
        until_ns = now_ns + round(timeouts.LAST_READ_S * NS_PER_S)
        while self._sampler.is_on_last_read():
            now_ns = self._clock.now_ns()
            left_ns = min(until_ns - now_ns, self._signals.left_s(timeouts.LAST_READ_S) * NS_PER_S)
            if left_ns <= 0:
                break
            readable = self._clock.wait(self._sampler.descriptors(), now_ns + round(min(left_ns, _POLL_NS)))
            self._sampler.receive(readable, self._clock.now_ns())

    def _wait(self, end_descriptors: list[int], must_poll_process: bool) -> list[int]:
        """Sleeps until there is something to do, and returns the readable descriptors."""
        now_ns = self._clock.now_ns()
        descriptors = end_descriptors.copy()
        is_polling = must_poll_process or self._is_paused or self._messages.is_testing
        latest_ns = now_ns + (_POLL_NS if is_polling else _LONGEST_SLEEP_NS)
        if self._container_wait:
            descriptors.append(self._container_wait.descriptor)
        if self._messages.next_read_ns is not None:
            latest_ns = self._messages.next_read_ns
        elif self._directory.inbox:
            descriptors.append(self._directory.inbox.descriptor)
        wake_ns = self._sampler.prepare_wait(descriptors, now_ns, latest_ns)
        return self._clock.wait(descriptors, wake_ns)

    def _step(self, readable: list[int]) -> None:
        """Does all that is due after one wake-up."""
        now_ns = self._clock.now_ns()
        inbox = self._directory.inbox
        was_woken = inbox is not None and inbox.descriptor in readable
        next_read_ns = self._messages.next_read_ns
        is_read_due = next_read_ns is not None and next_read_ns <= now_ns
        if was_woken or is_read_due or self._is_paused:
            self._read_inbox()
        if self._container_wait and self._container_wait.found:
            self._follow_container(self._container_wait.found)
        self._sampler.receive(readable, now_ns)
        self._host.step(self._clock.now_ns())
        if self._steps:
            self._record_steps(self._steps)
        if why_empty := self._sampler.why_empty():
            self._recorder.warn(f"no GPU to sample: {why_empty}")
            if self._end is None and self._needs_devices:
                self._end = End(now_ns, "no_devices")
        if now_ns >= self._next_renewal_ns:
            self._next_renewal_ns = now_ns + _RENEW_DIRECTORY_EVERY_NS
            self._directory.renew()
        if self._messages.is_testing:
            self._messages.step(now_ns)
        self._recorder.record_notes()

    def _follow_container(self, container: Container) -> None:
        self._sampler.narrow_to(container)
        self._host.follow(container)
        self._container_wait = None
        self._follow_pause()  # This starts the sampling, unless it is paused.

    def _record_steps(self, steps: StepWatcher) -> None:
        """Records any change of the CI system's step."""
        for mark in steps.take_marks():
            self._recorder.add(mark)

    def _read_inbox(self) -> None:
        """Acts on the new messages, and on any request to stop or to pause."""
        inbox = self._directory.inbox
        is_stop_asked = inbox.clear_wake() if inbox else False
        self._messages.read()
        if is_stop_asked and self._end is None:
            self._end = End(self._clock.now_ns(), "stop")
        self._follow_pause()

    def _follow_pause(self) -> None:
        """Releases the driver while a `ci-gpu pause` runs, and otherwise starts or resumes sampling."""
        now_ns = self._clock.now_ns()
        was_paused = self._is_paused
        if not was_paused:
            # Take the driver lock before checking for a pause, so that a pause starting now waits for it.
            self._directory.show_driver_held(True)
        self._is_paused = self._directory.is_pause_wanted()
        if self._is_paused:
            if not was_paused:
                self._read_last(now_ns, reads_memory=False)
            self._sampler.hold("paused", now_ns)
            self._directory.show_driver_held(self._sampler.holds_driver(now_ns))
        elif was_paused:
            self._follow_pause()  # Run again, to take the driver lock before sampling resumes.
        elif not self._container_wait:
            self._sampler.resume()
