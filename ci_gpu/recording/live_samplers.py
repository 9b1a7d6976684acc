"""Which samplers are recording into a directory now.

Each holds a lock in a folder that also has its inbox: the first the directory itself, and any other a
folder `sampler-*` inside it. The lock's file says whose sampler it is.
"""

import contextlib
import json
import os
from typing import NamedTuple

from ci_gpu.recording.locks import SAMPLER_LOCK, is_locked

FOLDER_PREFIX = "sampler-"


class LiveSampler(NamedTuple):
    """Where a sampler listens, and what it says of itself. On a full disk it can say nothing."""

    control: str  # the folder with its locks and inbox
    run_id: str = ""
    session_id: int | None = None  # of the terminal that started it
    watched: str = ""  # `procfs.identity` of the process whose end ends it
    job: tuple[str, ...] = ()  # `Job.signature`
    choices: tuple[str, ...] = ()  # `name=checksum` for each mask, and each setting that is not its default

    def describe(self) -> bytes:
        return json.dumps({name: getattr(self, name) for name in self._fields[1:]}).encode()


def live_samplers(directory: str) -> list[LiveSampler]:
    try:
        names = sorted(name for name in os.listdir(directory) if name.startswith(FOLDER_PREFIX))
    except OSError:
        names = []
    folders = (directory, *(os.path.join(directory, name) for name in names))
    return [_read(folder) for folder in folders if is_live(folder)]


def is_live(control: str) -> bool:
    return is_locked(os.path.join(control, SAMPLER_LOCK))


def _read(control: str) -> LiveSampler:
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
        with open(os.path.join(control, SAMPLER_LOCK)) as lock:
            fields = json.load(lock)
        told = LiveSampler(control, *(fields[name] for name in LiveSampler._fields[1:]))
        return told._replace(job=tuple(told.job), choices=tuple(told.choices))
    return LiveSampler(control)
