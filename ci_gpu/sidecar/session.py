"""Manages one run of the sidecar, from its first record to its last flush."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from ci_gpu.ci.containers import wanted_container
from ci_gpu.ci.steps import watch_steps
from ci_gpu.ci.systems import job_logs, scheduler_node
from ci_gpu.ci.tokens import without_tokens
from ci_gpu.host.host_sampler import HostSampler
from ci_gpu.model.errors import Warn
from ci_gpu.model.records import End, RunStart
from ci_gpu.model.units import NS_PER_S
from ci_gpu.recording.locks import wait_until
from ci_gpu.sampler.protocol import OwnershipHints
from ci_gpu.sampler.supervisor.launch import HeadStart
from ci_gpu.sampler.supervisor.plans import plan_probes
from ci_gpu.sampler.supervisor.sampler import Sampler
from ci_gpu.settings import timeouts
from ci_gpu.sidecar.aftermath import Aftermath
from ci_gpu.sidecar.container_wait import ContainerWait
from ci_gpu.sidecar.directory import ControlDirectory
from ci_gpu.sidecar.hangs.watcher import HangWatcher
from ci_gpu.sidecar.location import default_root
from ci_gpu.sidecar.loop import EventLoop
from ci_gpu.sidecar.marks import failure_from
from ci_gpu.sidecar.memory_alert import MemoryAlert
from ci_gpu.sidecar.plan import SessionPlan
from ci_gpu.sidecar.prune import prune
from ci_gpu.sidecar.recorder import Recorder, describe_run
from ci_gpu.sidecar.signals import StopSignals
from ci_gpu.sidecar.time_limit import LimitAlarm
from ci_gpu.system.clock import Clock
from ci_gpu.system.spawn import MessageReader

if TYPE_CHECKING:
    from ci_gpu.sidecar.ending.ender import JobEnder
    from ci_gpu.sidecar.logs import LogSearch


class Session:
    """One run. It connects the samplers to the recorder, and the recorder to the export and listeners."""

    def __init__(self, plan: SessionPlan, clock: Clock, tell_user: Warn) -> None:
        """Raises `directory.Busy` if the job has a live sampler in the directory."""
        self._plan = plan
        self._clock = clock
        self._directory = ControlDirectory(plan)
        self.recorder = Recorder(plan, clock, tell_user)
        self._logs = _begin_log_search(plan)  # before the job can write anything
        self._requested_work_ns = 0  # the total of `_outside_exports_time`
        self._end_ns = 0
        self._is_ending = threading.Event()
        self._closers: list[Callable[[], None]] = []

    def run(
        self,
        signals: StopSignals,
        head_start: HeadStart,
        on_sampling: Callable[[], None] = lambda: None,
        orders: MessageReader | None = None,
    ) -> End:
        """Samples until there is a reason to end, and returns the last record.

        `on_sampling` is called once sampling has begun. `orders` is a pipe on which the caller sends
        the job's exit status, to end the run.
        """
        settings = self._plan.settings
        environ = self._plan.environ
        warn = self.recorder.warn
        run = describe_run(self._plan, self._clock.now_ns(), warn)
        pid, start_ticks = self._plan.watched if self._plan.watched else (None, None)
        hints = OwnershipHints(pid, start_ticks, in_jobs_container="container.id" in run.job.resource)
        plans = plan_probes(settings, head_start.sources_by_vendor, hints, self._clock, warn)
        if not plans:
            run = run._replace(wire=run.wire._replace(exporting=False))
        self._attach_listeners(run, signals)
        self.recorder.add(run)
        sampler = Sampler(
            plans, without_tokens(environ), run.time_ns, self.recorder.add, warn, head_start.probes
        )
        wanted = wanted_container(settings, environ) if plans else None
        container = ContainerWait(wanted, environ, settings.sysroot, warn) if wanted else None
        variables = {**environ, "CI_GPU_DIR": self._plan.directory}
        host = HostSampler(pid, settings, variables, self.recorder.add, warn)
        self.recorder.listeners.append(host.notice)
        self.recorder.listeners.append(Aftermath(self._directory.folder, self._clock).notice)
        if self._plan.launcher:
            host.await_tasks_of(self._plan.launcher.pid)
            self.recorder.listeners.append(sampler.notice_task)
        # These two add records of their own, so they come after the listeners that need records in order.
        hangs = HangWatcher(self._plan, run, self.recorder, self._clock, self._directory.folder)
        self.recorder.listeners += [MemoryAlert(self.recorder).notice, hangs.notice]
        if run.time_limit:
            self.recorder.listeners.append(
                LimitAlarm(run.time_ns, run.time_limit, hangs.look_if_still).notice
            )
        if container:
            host.await_container()
        steps = watch_steps(environ, pid, self._clock) if plans else None
        loop = EventLoop(
            sampler,
            self.recorder,
            self._directory,
            self._clock,
            settings.peak_interval_s,
            container,
            host,
            steps,
            # A missing GPU may be why the job fails, so a run that can see the job's errors goes on.
            needs_devices=settings.pack or not (settings.python_hook or settings.logs),
        )

        ender = self._attach_ender(signals, container)
        if ender and settings.kill_on_stall:
            hangs.on_hang.append(lambda _stacks: ender.end_hung_job())

        def on_first_answer() -> None:
            on_sampling()
            signals.leave_to_other_threads()
            self._start_pruning()

        try:
            end = loop.run(signals, self._plan.launcher or self._plan.watched, orders, on_first_answer)
            # A scheduler signals every process of a job at once, so no exit status will come.
            if end.reason == "signal" and self._plan.started_by == "run" and scheduler_node(environ):
                end = loop.await_cancel(end)
            if ender:
                with self._outside_exports_time():
                    end = ender.finish(end, loop.read_memory_again)
        except Exception as error:  # Flush the recording and the export even after an internal error.
            warn(f"sampling ended on an internal error: {type(error).__name__}: {error}")
            end = End(self._clock.now_ns(), "error")
        if container and not container.found:
            warn(f"nothing was sampled: container {container.wanted} was never found")
        self._search_logs(end)
        self._finish(sampler, end)
        return end

    def _search_logs(self, end: End) -> None:
        """Records the known errors in the job's logs, if the job has ended and may have failed."""
        has_passed = end.exit_status == 0 or end.job_status == "success"
        if self._logs is None or has_passed or end.reason not in ("stop", "process_ended"):
            return
        with self._outside_exports_time():
            for fields in self._logs.errors(self.recorder.warn, end.exit_status):
                self.recorder.add(failure_from(fields, end.time_ns))

    def _attach_listeners(self, run: RunStart, signals: StopSignals) -> None:
        """Adds the listeners that the settings ask for. Each is imported only if it is needed."""
        settings = self._plan.settings
        environ = self._plan.environ
        recorder = self.recorder
        if settings.on_fault:
            from ci_gpu.sidecar.user_commands import FaultCommand

            recorder.listeners.append(FaultCommand(settings.on_fault, self._plan, recorder.warn).notice)
        if settings.pack:
            self._attach_publisher(run)
        if run.wire.exporting:
            from ci_gpu.export.exporter import Exporter

            export = Exporter(recorder.segment, settings, environ, self._clock, recorder.warn)
            recorder.listeners.append(export.notice)
            self._closers.append(lambda: export.finish(self._export_timeout_s(signals)))

    def _attach_ender(self, signals: StopSignals, container: ContainerWait | None) -> "JobEnder | None":
        """Adds the listener that ends the job's processes, if a setting asks for it."""
        if not self._plan.settings.ends_processes:
            return None
        from ci_gpu.sidecar.ending.ender import JobEnder

        ender = JobEnder(self._plan, self.recorder, self._clock, signals, container)
        self.recorder.listeners.append(ender.notice)
        return ender

    def _attach_publisher(self, run: RunStart) -> None:
        """Adds the listener that publishes device memory for packed tests."""
        from ci_gpu.packing.outside.publisher import Publisher

        plan = self._plan
        warn = self.recorder.warn
        try:
            publisher = Publisher(
                self._directory.pack_folder, run, plan.settings.baseline, plan.environ, self._clock, warn
            )
        except OSError as error:
            warn(f"tests are not packed: {error.strerror}")
        else:
            self.recorder.listeners.append(publisher.notice)
            self._closers.append(publisher.close)

    @contextlib.contextmanager
    def _outside_exports_time(self) -> Iterator[None]:
        """Marks work that the user has asked for after the job's end. The last export loses no time to it."""
        start_ns = self._clock.now_ns()
        yield
        self._requested_work_ns += self._clock.now_ns() - start_ns

    def _export_timeout_s(self, signals: StopSignals) -> float:
        """Returns how long the export may take for its last requests."""
        since_end_s = (self._clock.now_ns() - self._end_ns - self._requested_work_ns) / NS_PER_S
        left_s = min(timeouts.EXPORT_ENDS_S - since_end_s, signals.left_s(timeouts.EXPORT_ENDS_S))
        return max(0, min(timeouts.LAST_EXPORT_S, left_s))

    def _start_pruning(self) -> None:
        root = default_root(self._plan.environ)
        arguments = (root, time.time(), self.recorder.warn, self._is_ending)
        threading.Thread(target=prune, args=arguments, daemon=True).start()

    def _finish(self, sampler: Sampler, end: End) -> None:
        """Records the end, closes the listeners, and waits briefly for the probes to release the driver."""
        probe_deadline_s = time.monotonic() + timeouts.PROBE_EXIT_S
        self._end_ns = end.time_ns
        self._is_ending.set()
        sampler.finish(end.time_ns)
        self.recorder.add(end)
        for close in self._closers:
            close()
        timeout_s = max(probe_deadline_s - time.monotonic(), timeouts.LEAST_PROBE_EXIT_S)
        wait_until(lambda: not sampler.holds_driver(self._clock.now_ns()), timeout_s)
        self._directory.release()


def _begin_log_search(plan: SessionPlan) -> "LogSearch | None":
    """Starts to follow the logs that the user named, and the job's own log if it is in a file."""
    patterns = [*plan.settings.logs, *job_logs(plan.environ)]
    if not patterns:
        return None
    from ci_gpu.sidecar.logs import LogSearch

    return LogSearch(patterns, plan.command)
