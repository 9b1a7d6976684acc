"""Finds, starts, pauses and stops a job's sampler. Every command, hook and API call uses this module."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from ci_gpu.model.errors import UserError, Warn
from ci_gpu.recording import inbox
from ci_gpu.recording.live_samplers import RUN_ID_VARIABLE, LiveSampler, is_live, live_samplers
from ci_gpu.recording.locks import DRIVER_LOCK, PAUSE_LOCK, is_locked, take_lock, wait_until
from ci_gpu.recording.reader import Segment, segment_of
from ci_gpu.settings import timeouts
from ci_gpu.settings.declarations import SETTINGS, Setting, Settings
from ci_gpu.sidecar.detached import Sidecar
from ci_gpu.sidecar.location import directory_for, enclosing_directory, jobs_samplers, own_lineage
from ci_gpu.sidecar.own_recordings import note_caller
from ci_gpu.sidecar.plan import SessionPlan, plan_session
from ci_gpu.sidecar.watched import WatchedProcess

_DEVICE_SETTINGS = {setting.name for setting in SETTINGS if setting.group == "devices"}
_SAMPLER_GROUPS = ("tick", "sampling", "endpoint", "spans", "findings")


class Sampling(NamedTuple):
    """A command's handle on the sampler that it has started or joined."""

    plan: SessionPlan  # what that command asked for
    sampler: LiveSampler | None  # None if the sampler is not running, or has no control folder.
    sidecar: Sidecar | None  # None unless this command started the sampler.

    @property
    def directory(self) -> str:
        """The recording's directory."""
        return self.plan.directory

    def run_id_variables(self) -> dict[str, str]:
        """Returns the variable by which a sampler that this command started or shares knows its processes."""
        if self.plan.launcher and self.sampler:
            return {RUN_ID_VARIABLE: self.sampler.run_id}
        if self.sidecar and self.plan.settings.ends_processes:
            return {RUN_ID_VARIABLE: self.plan.sampler.run_id}
        return {}

    def send(self, kind: str, name: str = "", **fields: str) -> None:
        """Sends the sampler a mark, redacting the secrets that this command knows. Raises OSError."""
        if not self.sampler:
            return
        if name:
            from ci_gpu.inprocess.redaction import Redactor  # slow to import, and most marks have no name

            name = Redactor(self.plan.environ).redact(name)
        inbox.send(self.sampler.control_dir, kind, name=name, **fields)

    def segment(self) -> Segment | None:
        """Returns the sampler's segment, or None until its first record is on disk."""
        sampler = self.sampler if self.sampler else self.plan.sampler
        return segment_of(self.directory, sampler.run_id)

    def segments(self) -> list[Segment]:
        """Returns the sampler's segment in a list, which is empty while there is none."""
        segment = self.segment()
        return [segment] if segment else []

    def is_live(self) -> bool:
        """Whether the sampler is still running."""
        return self.sampler is not None and self.sampler in live_samplers(self.sampler.control_dir)

    def unheeded_settings(self) -> list[Setting]:
        """Returns the settings that this command was given, but that the sampler it joined does not use."""
        if not self.sampler:
            return []
        differing = set(map(_choice_name, set(self.plan.sampler.choices) - set(self.sampler.choices)))
        if "baseline" in differing:  # A baseline implies a peak-interval that the user may not have set.
            differing.discard("peak-interval")
        sampler_settings = [setting for setting in SETTINGS if setting.group in _SAMPLER_GROUPS]
        return [setting for setting in sampler_settings if setting.name in differing]


def start_sampler(
    plan: SessionPlan,
    warn: Warn,
    *,
    first_sample_s: float,
    attended: bool = False,
    marks_beginning: bool = True,
    is_cancelled: Callable[[], bool] = lambda: False,
) -> Sampling:
    """Starts a sidecar and waits for its first sample.

    If another command has just started a sampler for the same devices, it joins that sampler instead.
    """
    sidecar = Sidecar(plan, warn, attended=attended)
    sidecar.wait_for("locked", timeouts.SIDECAR_START_S, is_cancelled)
    sidecar.wait_for("sampling", first_sample_s, is_cancelled)
    samplers = jobs_samplers(plan.directory, plan.environ)
    if "busy" in sidecar.stages:
        sidecar.terminate()
        joined = _join(plan, samplers)
        # Retry as an additional sampler only if others are running, none matches, and this was the first try.
        if joined.sampler or plan.has_own_devices or not samplers:
            return joined
        return start_sampler(
            joined.plan,
            warn,
            first_sample_s=first_sample_s,
            attended=attended,
            marks_beginning=marks_beginning,
            is_cancelled=is_cancelled,
        )
    started = next((sampler for sampler in samplers if sampler.run_id == plan.sampler.run_id), None)
    sampling = Sampling(plan, started, sidecar)
    note_caller(plan.directory)
    if marks_beginning:
        with contextlib.suppress(OSError):
            sampling.send("began")
    return sampling


def find_sampler(
    settings: Settings, environ: Mapping[str, str], watched: WatchedProcess | None, owner_pid: int
) -> Sampling:
    """Joins the job's running sampler for this command's devices.

    If there is none, the result's `sampler` is None, and its `plan` can be passed to `start_sampler`. Outside
    CI, a new recording is named after `owner_pid`.
    """
    directory = enclosing_directory(settings, environ)
    if directory and (samplers := jobs_samplers(directory, environ)):
        return _join(plan_session(directory, settings, environ, watched), samplers)
    plan = plan_session(directory_for(owner_pid, settings, environ), settings, environ, watched)
    return Sampling(plan, sampler=None, sidecar=None)


def has_setting(sampler: LiveSampler, name: str) -> bool:
    """Whether a sampler was started with a setting that is not at its default."""
    return name in map(_choice_name, sampler.choices)


def stop_sampler(
    sampler: LiveSampler, exit_status: int | None, warn: Warn, job_status: str | None = None
) -> None:
    """Tells a sampler how the job has ended, and waits for it to stop."""
    with contextlib.suppress(OSError):
        inbox.send(sampler.control_dir, "stop", exit_status=exit_status, job_status=job_status)

    def has_stopped() -> bool:
        # Repeat the request at each poll, because a sampler that is starting may not be listening yet.
        inbox.wake(sampler.control_dir, inbox.STOP_BYTE)
        return not is_live(sampler.control_dir)

    timeout_s = timeouts.STOP_S
    if has_setting(sampler, "kill-on-stall") or has_setting(sampler, "kill-leftovers"):
        timeout_s += timeouts.ENDING_S
    if not wait_until(has_stopped, timeout_s):
        warn(f"the sampler has not stopped after {timeout_s} s; it ends as soon as it runs again")


@contextlib.contextmanager
def paused(sampler: LiveSampler, warn: Warn) -> Iterator[None]:
    """Makes a sampler release the driver for the duration of a `with` block.

    The pause is held as a file lock, so sampling resumes even if this process is killed.
    """
    try:
        lock = take_lock(
            os.path.join(sampler.control_dir, PAUSE_LOCK), shared=True, timeout_s=timeouts.PAUSE_LOCK_S
        )
    except OSError as error:
        warn(f"cannot pause the sampler: {error.strerror}")
        lock = None
    inbox.wake(sampler.control_dir)
    driver_lock = os.path.join(sampler.control_dir, DRIVER_LOCK)
    if lock is not None and not wait_until(lambda: not is_locked(driver_lock), timeouts.PAUSE_S):
        warn(f"the sampler still holds the driver after {timeouts.PAUSE_S} s; going on")
    try:
        yield
    finally:
        if lock is not None:
            os.close(lock)
        inbox.wake(sampler.control_dir)


def _join(plan: SessionPlan, samplers: list[LiveSampler]) -> Sampling:
    """Joins the sampler that covers the command's devices. If none does, it plans an additional sampler."""
    sampler = next((sampler for sampler in samplers if _was_asked_for_same_devices(sampler, plan)), None)
    if sampler is None:
        sampler = _sampler_with_devices(samplers, plan)
    return Sampling(plan._replace(has_own_devices=sampler is None), sampler, sidecar=None)


def _choice_name(choice: str) -> str:
    return choice.partition("=")[0]


def device_choices(sampler: LiveSampler) -> set[str]:
    """Returns the `choices` that select devices: mask variables (upper case) and device settings."""
    return {
        choice
        for choice in sampler.choices
        if choice[0].isupper() or _choice_name(choice) in _DEVICE_SETTINGS
    }


def _was_asked_for_same_devices(sampler: LiveSampler, plan: SessionPlan) -> bool:
    """Whether the settings alone show that a sampler covers the devices that a command asks for."""
    commands_choices = device_choices(plan.sampler)
    samplers_choices = device_choices(sampler)
    if commands_choices < samplers_choices:
        # The command has fewer device options, so it inherits the devices of the sampler it runs under.
        return sampler.watched in ("", *own_lineage())
    return commands_choices == samplers_choices


def _sampler_with_devices(samplers: list[LiveSampler], plan: SessionPlan) -> LiveSampler | None:
    """Asks the driver for the command's devices, and returns a sampler that has them all."""
    if not samplers:
        return None
    from ci_gpu.sampler.supervisor.snapshot import SnapshotReader

    try:
        with SnapshotReader(plan.settings, plan.environ) as reader:
            snapshot = reader.list_devices(timeouts.DISCOVERY_S)
    except UserError:  # such as a container that does not exist yet
        return samplers[0]
    if not snapshot.complete:
        return None
    wanted_uuids = {state.device.uuid for state in snapshot.devices}
    for sampler in samplers:
        segment = segment_of(plan.directory, sampler.run_id)
        sampled_uuids = segment.uuids() if segment else set()
        if wanted_uuids <= sampled_uuids:
            return sampler
    return None
