"""The one way to find, start, pause and stop a job's sampler, for every command, hook and the API."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from ci_gpu.inprocess.redaction import Redactor
from ci_gpu.model.errors import UserError, Warn
from ci_gpu.recording import inbox
from ci_gpu.recording.live_samplers import LiveSampler, is_live, live_samplers
from ci_gpu.recording.locks import DRIVER_LOCK, PAUSE_LOCK, is_locked, take_lock, wait_until
from ci_gpu.recording.reader import Segment, segment_of
from ci_gpu.settings import timeouts
from ci_gpu.settings.declarations import SETTINGS, Setting, Settings
from ci_gpu.sidecar.detached import Sidecar
from ci_gpu.sidecar.location import (
    directory_for,
    enclosing_directory,
    jobs_samplers,
    note_caller,
    own_lineage,
)
from ci_gpu.sidecar.plan import SessionPlan, plan_session
from ci_gpu.sidecar.watched import WatchedProcess

_DEVICE_SETTINGS = {setting.name for setting in SETTINGS if setting.group == "devices"}
_SAMPLER_GROUPS = ("tick", "sampling", "endpoint", "spans", "findings")


class Sampling(NamedTuple):
    """A job's sampler, as one command has it."""

    plan: SessionPlan  # what that command asked for
    sampler: LiveSampler | None  # None: it has ended already, or has nowhere to listen
    sidecar: Sidecar | None  # None: the command joined one that was running

    @property
    def directory(self) -> str:
        return self.plan.directory

    def send(self, kind: str, name: str = "", **fields: str) -> None:
        """Leaves a mark, without the secrets that this command knows. Raises OSError."""
        if self.sampler:
            name = Redactor(self.plan.environ).redact(name)
            inbox.send(self.sampler.control, kind, name=name, **fields)

    def segment(self) -> Segment | None:
        return segment_of(self.directory, (self.sampler or self.plan.sampler).run_id)

    def segments(self) -> list[Segment]:
        return list(filter(None, [self.segment()]))

    def is_live(self) -> bool:
        return self.sampler is not None and self.sampler in live_samplers(self.sampler.control)

    def unheeded_settings(self) -> list[Setting]:
        """Those that the command was given, and the sampler that it joined was not."""
        if not self.sampler:
            return []
        differing = _names(set(self.plan.sampler.choices) - set(self.sampler.choices))
        if "baseline" in differing:  # it implies a peak-interval, which the user may never have given
            differing.discard("peak-interval")
        return [s for s in SETTINGS if s.name in differing and s.group in _SAMPLER_GROUPS]


def start_sampler(
    plan: SessionPlan,
    warn: Warn,
    *,
    first_sample_s: float,
    attended: bool = False,
    marks_beginning: bool = True,
    is_cancelled: Callable[[], bool] = bool,
) -> Sampling:
    """Starts a sidecar and waits for its first sample, or joins a quicker one that has its devices."""
    sidecar = Sidecar(plan, warn, attended=attended)
    sidecar.wait_for("locked", timeouts.SIDECAR_START_S, is_cancelled)
    sidecar.wait_for("sampling", first_sample_s, is_cancelled)
    samplers = jobs_samplers(plan.directory, plan.environ)
    if "busy" in sidecar.stages:
        sidecar.terminate()
        joined = _join(plan, samplers)
        if joined.sampler or plan.has_own_devices or not samplers:
            return joined
        sidecar_options = {"attended": attended, "marks_beginning": marks_beginning}
        return start_sampler(
            joined.plan, warn, first_sample_s=first_sample_s, is_cancelled=is_cancelled, **sidecar_options
        )
    sampling = Sampling(plan, next((s for s in samplers if s.run_id == plan.sampler.run_id), None), sidecar)
    note_caller(plan.directory)
    if marks_beginning:
        with contextlib.suppress(OSError):
            sampling.send("began")
    return sampling


def find_sampler(
    settings: Settings, environ: Mapping[str, str], watched: WatchedProcess | None, owner_pid: int
) -> Sampling:
    """The job's sampler of the command's devices. With none, its `plan` is what to start.

    Outside CI, a new recording is named after `owner_pid`.
    """
    directory = enclosing_directory(settings, environ)
    samplers = jobs_samplers(directory, environ) if directory else []
    if not directory or not samplers:
        return Sampling(
            plan_session(directory_for(owner_pid, settings, environ), settings, environ, watched), None, None
        )
    return _join(plan_session(directory, settings, environ, watched), samplers)


def stop_sampler(
    sampler: LiveSampler, exit_status: int | None, warn: Warn, job_status: str | None = None
) -> None:
    with contextlib.suppress(OSError):
        inbox.send(sampler.control, "stop", exit_status=exit_status, job_status=job_status)

    def has_stopped() -> bool:
        inbox.wake(
            sampler.control, inbox.STOP_BYTE
        )  # again each time: a sampler that is starting may not listen yet
        return not is_live(sampler.control)

    if not wait_until(has_stopped, timeouts.STOP_S):
        warn(f"the sampler has not stopped after {timeouts.STOP_S} s; it ends as soon as it runs again")


@contextlib.contextmanager
def paused(sampler: LiveSampler, warn: Warn) -> Iterator[None]:
    """The pause is a lock, so sampling goes on even if this process is killed."""
    try:
        lock = take_lock(
            os.path.join(sampler.control, PAUSE_LOCK), shared=True, timeout_s=timeouts.PAUSE_LOCK_S
        )
    except OSError as error:
        warn(f"cannot pause the sampler: {error.strerror}")
        lock = None
    inbox.wake(sampler.control)
    driver_lock = os.path.join(sampler.control, DRIVER_LOCK)
    if lock is not None and not wait_until(lambda: not is_locked(driver_lock), timeouts.PAUSE_S):
        warn(f"the sampler still holds the driver after {timeouts.PAUSE_S} s; going on")
    try:
        yield
    finally:
        if lock is not None:
            os.close(lock)
        inbox.wake(sampler.control)


def _join(plan: SessionPlan, samplers: list[LiveSampler]) -> Sampling:
    """The one of the job's samplers that has the command's devices. With none, the plan is for one beside."""
    sampler = next((s for s in samplers if _was_asked_for_the_same(s, plan)), None)
    if samplers and not sampler:
        sampler = _with_the_devices(samplers, plan)
    return Sampling(plan._replace(has_own_devices=sampler is None), sampler, None)


def _names(choices: set[str]) -> set[str]:
    return {choice.partition("=")[0] for choice in choices}


def _was_asked_for_the_same(sampler: LiveSampler, plan: SessionPlan) -> bool:
    """A command that names no devices means those of the sampler that it runs under."""

    def about_devices(choices: tuple[str, ...]) -> set[str]:
        return {c for c in choices if c[0].isupper() or c.partition("=")[0] in _DEVICE_SETTINGS}

    own = about_devices(plan.sampler.choices)
    others = about_devices(sampler.choices)
    return own == others or (own < others and (not sampler.watched or sampler.watched in own_lineage()))


def _with_the_devices(samplers: list[LiveSampler], plan: SessionPlan) -> LiveSampler | None:
    from ci_gpu.sampler.supervisor.snapshot import SnapshotReader

    try:
        with SnapshotReader(plan.settings, plan.environ) as reader:
            snapshot = reader.list_devices(timeouts.DISCOVERY_S)
    except UserError:  # such as a container that does not exist yet
        return samplers[0]
    wanted = {state.device.uuid for state in snapshot.devices}
    for sampler in samplers if snapshot.complete else ():
        segment = segment_of(plan.directory, sampler.run_id)
        if wanted <= (segment.uuids() if segment else set()):
            return sampler
    return None
