"""All that a sidecar is told. It travels over a pipe, so that no secret is in a command line."""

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
    """One run of a sidecar. `plan_session` makes it."""

    directory: str
    settings: Settings
    environ: Mapping[str, str]  # the job's, tokens included; only the export and --on-stall get those
    watched: WatchedProcess | None
    sampler: LiveSampler  # how it describes itself to the job's other commands
    has_own_devices: bool = False  # it runs beside a sampler of the same job, which lacks them
    wait_for_predecessor: bool = False


def plan_session(
    directory: str, settings: Settings, environ: Mapping[str, str], watched: WatchedProcess | None
) -> SessionPlan:
    masks = {name: value for name, value in environ.items() if re.fullmatch(MASK_VARIABLES, name)}
    values = masks | {s.name: None if s.may_be_secret else value for s, value in changed_settings(settings)}
    choices = tuple(f"{name}={crc32(ascii(value).encode()):08x}" for name, value in sorted(values.items()))
    identity = watched.identity() if watched else ""
    sampler = LiveSampler("", os.urandom(16).hex(), os.getsid(0), identity, job_signature(environ), choices)
    return SessionPlan(directory, settings, dict(environ), watched, sampler)
