"""Gathers all that a sidecar is told. It travels over a pipe, so that no secret is in a command line."""

import os
import re
from binascii import crc32
from collections.abc import Mapping
from typing import NamedTuple

from ci_gpu.ci.identity import job_signature
from ci_gpu.model.devices import MASK_VARIABLES
from ci_gpu.recording.live_samplers import LiveSampler
from ci_gpu.settings.declarations import Settings, changed_settings
from ci_gpu.sidecar.watched import WatchedProcess


class SessionPlan(NamedTuple):
    """What a sidecar needs to know for one run."""

    directory: str
    settings: Settings
    environ: Mapping[str, str]  # the job's, tokens included; only the export and --on-stall get those
    watched: WatchedProcess | None
    sampler: LiveSampler  # how it describes itself to the job's other commands
    has_own_devices: bool = False  # it runs beside a sampler of the same job, which lacks them
    wait_for_predecessor: bool = False  # a sampler of the same job may still be on its way out


def plan_session(
    directory: str, settings: Settings, environ: Mapping[str, str], watched: WatchedProcess | None
) -> SessionPlan:
    """Plans a new run that records into this directory."""
    sampler = LiveSampler(
        control="",  # not known until the sidecar has taken a folder
        run_id=os.urandom(16).hex(),
        session_id=os.getsid(0),
        watched=watched.identity() if watched else "",
        job=job_signature(environ),
        choices=_choices(settings, environ),
    )
    return SessionPlan(directory, settings, dict(environ), watched, sampler)


def _choices(settings: Settings, environ: Mapping[str, str]) -> tuple[str, ...]:
    """Returns `name=checksum` for each mask and each changed setting. A secret's value is left out of it."""
    values: dict[str, object] = {
        name: value for name, value in environ.items() if re.fullmatch(MASK_VARIABLES, name)
    }
    for setting, value in changed_settings(settings):
        values[setting.name] = None if setting.may_be_secret else value
    return tuple(f"{name}={crc32(ascii(value).encode()):08x}" for name, value in sorted(values.items()))
