"""Carries out `--kill-on-stall` and `--kill-leftovers`."""

import threading
import time
from collections.abc import Callable

from ci_gpu.model.job import STATUS_OF_ENDED_JOB, Leftover
from ci_gpu.model.records import End, Processes, Record, Termination, is_cancel
from ci_gpu.settings import timeouts
from ci_gpu.sidecar.container_wait import ContainerWait
from ci_gpu.sidecar.ending.escalation import Escalation
from ci_gpu.sidecar.ending.holdings import LiveHoldings
from ci_gpu.sidecar.ending.job_processes import JobProcesses, with_descendants
from ci_gpu.sidecar.plan import SessionPlan
from ci_gpu.sidecar.recorder import Recorder
from ci_gpu.sidecar.signals import StopSignals
from ci_gpu.system import procfs
from ci_gpu.system.clock import Clock

_READ_MEMORY_EVERY_S = 0.1
_MAX_NAMED = 8


class JobEnder:
    """Ends a job that hangs, or the processes that it has left on its devices.

    Every method is called on the sampling thread.
    """

    def __init__(
        self,
        plan: SessionPlan,
        recorder: Recorder,
        clock: Clock,
        signals: StopSignals,
        container: ContainerWait | None,
    ) -> None:
        self._kills_leftovers = plan.settings.kill_leftovers
        self._recorder = recorder
        self._clock = clock
        self._signals = signals
        self._job = JobProcesses(plan, container)
        self._holdings = LiveHoldings(plan.settings.sysroot)
        self._is_under_run = plan.started_by == "run"
        self._has_seen_cancel = False
        self._is_cancelled = False  # if so, the CI system allows only a few more seconds
        self._ending: threading.Thread | None = None

    @property
    def has_ended_job(self) -> bool:
        """Whether `end_hung_job` has found processes to end."""
        return self._ending is not None

    def notice(self, record: Record) -> None:
        """Follows the run's records."""
        self._holdings.add(record)
        if type(record) is Processes and record.processes:
            self._job.remember(record.processes)
        elif is_cancel(record) and self._is_under_run:  # otherwise it concerns one command of the job
            self._has_seen_cancel = True

    def end_hung_job(self) -> None:
        """Begins to end all of the job's processes. Sampling goes on meanwhile."""
        if self.has_ended_job:
            return
        processes = self._job.find(self._holdings.identities())
        if not processes:
            self._recorder.warn("the job hangs, but is not ended: no process is known to be its own")
            return
        self._ending = threading.Thread(target=self._end_all, args=(processes,), daemon=True)
        self._recorder.add(Termination(self._clock.now_ns(), "stall"))
        self._ending.start()

    def finish(self, end: End, read_memory: Callable[[], None]) -> End:
        """Completes the ending of a hung job, and ends any leftovers. Returns the run's last record.

        `read_memory` reads each device's memory and processes once more.
        """
        self._is_cancelled = self._has_seen_cancel or end.job_status in ("cancelled", "timed_out")
        if self._ending:
            self._ending.join()
            end = _as_failure(end)
        is_job_over = end.reason in ("process_ended", "stop")
        if self._kills_leftovers and is_job_over:
            self._end_leftovers(read_memory)
        return end

    def _is_hurried(self) -> bool:
        return self._is_cancelled or self._signals.received

    def _end_all(self, processes: list[procfs.Stat]) -> None:
        escalation = Escalation(processes, self._is_hurried)
        escalation.interrupt()
        escalation.terminate()
        self._warn_of_survivors(escalation.kill())

    def _end_leftovers(self, read_memory: Callable[[], None]) -> None:
        listed = self._holdings.identities()
        holders = {}  # by identity
        for process in self._job.find(listed):
            identity = procfs.identity(process)
            if identity in listed or self._holdings.has_compute_node_open(process):
                holders[identity] = process
        if not holders:
            return
        leftovers = [
            Leftover(process.pid, process.name, self._holdings.bytes_held_by(identity))
            for identity, process in holders.items()
        ]
        most_bytes = self._holdings.expected_bytes_without(holders)
        start_ns = self._clock.now_ns()
        # A holder's children go too, because a forked child keeps its parent's memory in use.
        escalation = Escalation(with_descendants(holders.values()), self._is_hurried)
        escalation.terminate()
        survivors = escalation.kill()
        surviving_pids = {process.pid for process in survivors}
        ended = tuple(leftover for leftover in leftovers if leftover.pid not in surviving_pids)
        self._recorder.add(Termination(start_ns, "leftovers", ended))
        self._warn_of_survivors(survivors)
        if not survivors:
            self._wait_for_memory(most_bytes, read_memory)

    def _wait_for_memory(self, most_bytes: dict[str, int], read_memory: Callable[[], None]) -> None:
        """Waits until no device has more than `most_bytes` in use. A driver frees memory late."""
        start_s = time.monotonic()
        while True:
            read_count = self._holdings.read_count
            read_memory()
            if self._holdings.read_count == read_count:
                return  # the source cannot read memory between ticks
            if all(self._holdings.used_bytes[uuid] <= size_bytes for uuid, size_bytes in most_bytes.items()):
                return
            if self._is_hurried():
                return
            if time.monotonic() - start_s >= timeouts.MEMORY_FREED_S:
                self._recorder.warn(
                    f"the leftover processes have ended, but {timeouts.MEMORY_FREED_S} s later their devices"
                    " still have more memory in use than expected"
                )
                return
            time.sleep(_READ_MEMORY_EVERY_S)

    def _warn_of_survivors(self, survivors: list[procfs.Stat]) -> None:
        if survivors:
            names = ", ".join(f"{process.name} (pid {process.pid})" for process in survivors[:_MAX_NAMED])
            self._recorder.warn(f"cannot end {names}: it is another user's, or is stuck in the kernel")


def _as_failure(end: End) -> End:
    """Makes a job fail although its command may have answered a polite signal with status 0."""
    if end.exit_status == 0:
        return end._replace(exit_status=STATUS_OF_ENDED_JOB)
    if end.job_status == "success":
        return end._replace(job_status="failure")
    return end
