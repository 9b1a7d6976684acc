"""Builds the plan for a sidecar's run. It is sent over a pipe, to keep secrets off the command line."""

import os
import re
from binascii import crc32
from collections.abc import Mapping
from typing import Literal, NamedTuple

from ci_gpu.ci.identity import job_signature
from ci_gpu.model.devices import MASK_VARIABLES
from ci_gpu.recording.live_samplers import LiveSampler
from ci_gpu.settings.declarations import Settings
from ci_gpu.settings.given import changed_settings
from ci_gpu.sidecar.watched import WatchedProcess

# What started a sampler, which says what its watched process is. "run": `ci-gpu run` itself. "ci_hook": a
# process of the CI system. "caller": a shell or program of the job.
Starter = Literal["run", "ci_hook", "caller"]


class SessionPlan(NamedTuple):
    """What a sidecar needs to know for one run."""

    directory: str
    settings: Settings
    # The job's environment, including tokens. Only the export and the user's commands receive the tokens.
    environ: Mapping[str, str]
    watched: WatchedProcess | None
    sampler: LiveSampler  # The description that the job's other commands read from the lock file.
    # Whether this is an additional sampler, for devices that the job's other samplers do not cover.
    has_own_devices: bool = False
    wait_for_predecessor: bool = False  # Whether to wait for a sampler of the same job that is still exiting.
    started_by: Starter = "caller"
    command: tuple[str, ...] = ()  # That of `ci-gpu run`. It is never recorded.
    command_limit_s: float | None = None  # The duration of a `timeout` that is the command of `ci-gpu run`.
    # The parent of the tasks that share this sampler. The run then outlasts the watched process.
    launcher: WatchedProcess | None = None


def plan_session(
    directory: str, settings: Settings, environ: Mapping[str, str], watched: WatchedProcess | None
) -> SessionPlan:
    """Plans a new run that records into this directory."""
    sampler = LiveSampler(
        control_dir="",  # not known until the sidecar has taken a folder
        run_id=os.urandom(16).hex(),
        session_id=os.getsid(0),
        watched=watched.identity() if watched else "",
        job=job_signature(environ),
        choices=_choices(settings, environ),
    )
    return SessionPlan(directory, settings, dict(environ), watched, sampler)


def searches_logs(sampler: LiveSampler, settings: Settings) -> bool:
    """Whether a sampler was started with the same `logs` as these settings have."""
    return set(_choices(Settings(logs=settings.logs), {})) <= set(sampler.choices)


def _choices(settings: Settings, environ: Mapping[str, str]) -> tuple[str, ...]:
    """Returns `name=checksum` for each mask and changed setting. Secret values are not checksummed."""
    values: dict[str, object] = {
        name: value for name, value in environ.items() if re.fullmatch(MASK_VARIABLES, name)
    }
    for setting, value in changed_settings(settings):
        values[setting.name] = None if setting.may_be_secret else value
    return tuple(f"{name}={crc32(ascii(value).encode()):08x}" for name, value in sorted(values.items()))
