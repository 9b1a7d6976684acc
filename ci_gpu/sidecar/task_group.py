"""Lets the tasks that a scheduler starts together on one node share a sampler.

The first task starts the sampler, and the last to end stops it. No task waits for another, because the
scheduler acts on each task's exit, as with `srun --kill-on-bad-exit`.
"""

import contextlib
import glob
import json
import os
from binascii import crc32
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from ci_gpu.ci.systems import scheduler_node
from ci_gpu.model.errors import UserError, Warn
from ci_gpu.model.records import Task
from ci_gpu.recording import inbox
from ci_gpu.recording.live_samplers import RUN_ID_VARIABLE, LiveSampler
from ci_gpu.recording.locks import take_lock, wait_until
from ci_gpu.settings import timeouts
from ci_gpu.sidecar.client import Sampling, device_choices, has_setting, start_sampler, stop_sampler
from ci_gpu.sidecar.location import jobs_samplers
from ci_gpu.sidecar.plan import SessionPlan
from ci_gpu.sidecar.watched import WatchedProcess
from ci_gpu.system import procfs

_CHOICE_NAME = "tasks"
_STATUS_AFTER_SIGKILL = 137
_DEVICE_FILES = ("dev/nvidia[0-9]*", "dev/nvidia-caps/*", "dev/dri/render*", "dev/accel/*", "dev/neuron*")


@dataclass
class _Roster:
    """The state of a group, which its tasks keep in a file."""

    running: list[WatchedProcess] = field(default_factory=list)
    exit_status: int = 0  # of the first task that failed


class TaskGroup:
    """One task's view of the tasks on its node that have the same launcher and the same devices."""

    def __init__(self, plan: SessionPlan, launcher: WatchedProcess, warn: Warn) -> None:
        traits = (
            scheduler_node(plan.environ),
            plan.sampler.job,
            tuple(launcher),
            sorted(device_choices(plan.sampler)),
            _forbidden_device_files(plan.settings.sysroot),
        )
        name = f"{crc32(ascii(traits).encode()):08x}"
        self._choice = f"{_CHOICE_NAME}={name}"
        sampler = plan.sampler._replace(choices=(*plan.sampler.choices, self._choice))
        self._plan = plan._replace(sampler=sampler, launcher=launcher, has_own_devices=True)
        self._roster_path = os.path.join(plan.directory, f"tasks-{name}.lock")
        self._own_process = WatchedProcess.find(os.getpid())
        self._warn = warn

    def join(self, is_cancelled: Callable[[], bool]) -> Sampling:
        """Returns the group's sampler, which is started if this is the first task."""
        with self._roster() as roster:
            sampler = self._live_sampler()
            if sampler is None:
                roster.running = []
                roster.exit_status = 0
                started = start_sampler(
                    self._plan,
                    self._warn,
                    first_sample_s=timeouts.FIRST_SAMPLE_IN_RUN_S,
                    is_cancelled=is_cancelled,
                )
                sampler = started.sampler
            roster.running.append(self._own_process)
        sampling = Sampling(self._plan, sampler, sidecar=None)
        self._send(sampling, exit_status=None)
        return sampling

    def leave(self, sampling: Sampling, exit_status: int, was_cancelled: bool) -> bool:
        """Records this task's end, and stops the sampler if no task is left.

        Returns whether this task should print the summary. The last task does. So does the first to fail,
        because the scheduler may now kill all others.
        """
        with self._roster() as roster:
            is_first_failure = bool(exit_status) and not roster.exit_status
            if is_first_failure:
                roster.exit_status = exit_status
            others = [process for process in roster.running if process != self._own_process]
            roster.running = [process for process in others if not process.has_ended()]
            was_any_killed = len(roster.running) < len(others)
            if was_any_killed and not roster.exit_status:
                roster.exit_status = _STATUS_AFTER_SIGKILL
            self._send(sampling, exit_status)
            if roster.running:
                if was_cancelled or not is_first_failure:
                    return False
                wait_until(lambda: _has_recorded_failure(sampling), timeouts.TASK_RECORDED_S)
                return True
            if sampling.sampler and sampling.is_live():
                stop_sampler(sampling.sampler, roster.exit_status, self._warn)
            return True

    def _live_sampler(self) -> LiveSampler | None:
        samplers = jobs_samplers(self._plan.directory, self._plan.environ)
        return next((sampler for sampler in samplers if self._choice in sampler.choices), None)

    def _send(self, sampling: Sampling, exit_status: int | None) -> None:
        if sampling.sampler:
            with contextlib.suppress(OSError):
                inbox.send(sampling.sampler.control_dir, "task", pid=os.getpid(), exit_status=exit_status)

    @contextlib.contextmanager
    def _roster(self) -> Iterator[_Roster]:
        """Reads the roster and writes it back, while no other task can."""
        lock = take_lock(self._roster_path, timeout_s=timeouts.TASK_TURN_S)
        if lock is None:
            raise UserError("another task on this node does not let go of the sampler")
        with open(lock, "r+") as file:
            roster = _Roster()
            with contextlib.suppress(ValueError):  # a new file is empty
                running, exit_status = json.load(file)
                roster = _Roster([WatchedProcess(*process) for process in running], exit_status)
            yield roster
            file.seek(0)
            json.dump([roster.running, roster.exit_status], file)
            file.truncate()


def find_task_group(plan: SessionPlan, task_pid: int, warn: Warn) -> TaskGroup | None:
    """Returns the group of a command that is, or runs below, the task with this pid.

    Returns None if the command runs inside a job that is already being sampled, where it is a phase.
    """
    task = next((process for process in procfs.ancestry(os.getpid()) if process.pid == task_pid), None)
    if task is None or not task.parent_pid:  # as in a container with pids of its own
        return None
    for sampler in jobs_samplers(plan.directory, plan.environ):
        is_enclosing = sampler.run_id == plan.environ.get(RUN_ID_VARIABLE)
        is_described = bool(sampler.run_id)
        if is_enclosing or (is_described and not has_setting(sampler, _CHOICE_NAME)):
            return None
    with contextlib.suppress(OSError):
        os.makedirs(plan.directory, mode=0o700, exist_ok=True)
    if not os.access(plan.directory, os.W_OK):
        return None
    return TaskGroup(plan, WatchedProcess.find(task.parent_pid), warn)


def _forbidden_device_files(sysroot: str) -> list[str]:
    """Lists the devices that this task's cgroup denies it.

    Tasks that are each confined to one GPU all have the mask "0", so masks alone cannot tell them apart.
    """
    paths = [path for pattern in _DEVICE_FILES for path in glob.glob(os.path.join(sysroot, pattern))]
    return sorted(path for path in paths if not os.access(path, os.R_OK))


def _has_recorded_failure(sampling: Sampling) -> bool:
    segment = sampling.segment()
    if segment is None or not sampling.is_live():
        return True
    return any(type(record) is Task and record.exit_status for record in segment.last_records())
