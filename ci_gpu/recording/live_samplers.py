"""Finds the samplers that are recording into a directory now.

Each holds a lock in its control folder, which also has its inbox. For the first sampler that is the
directory itself, and for any other a folder `sampler-*` inside it. The lock's file describes the sampler.
"""

import contextlib
import json
import os
from typing import NamedTuple

from ci_gpu.recording.locks import SAMPLER_LOCK, is_locked

FOLDER_PREFIX = "sampler-"


class LiveSampler(NamedTuple):
    """A running sampler: where it listens, and what it says of itself. On a full disk it can say nothing."""

    control: str  # the folder with its locks and inbox
    run_id: str = ""
    session_id: int | None = None  # of the terminal that started it
    watched: str = ""  # `procfs.identity` of the process whose end ends it
    job: tuple[str, ...] = ()  # `Job.signature`
    choices: tuple[str, ...] = ()  # `name=checksum` for each mask, and each setting that is not its default

    def describe(self) -> bytes:
        """Returns the text for its lock's file: every field but `control`, as JSON."""
        return json.dumps({name: getattr(self, name) for name in self._fields[1:]}).encode()


def live_samplers(directory: str) -> list[LiveSampler]:
    """Returns the samplers that are recording into a directory."""
    try:
        names = sorted(name for name in os.listdir(directory) if name.startswith(FOLDER_PREFIX))
    except OSError:
        names = []
    folders = (directory, *(os.path.join(directory, name) for name in names))
    return [_read(folder) for folder in folders if is_live(folder)]


def is_live(control: str) -> bool:
    """Whether a sampler holds the lock in this control folder."""
    return is_locked(os.path.join(control, SAMPLER_LOCK))


def _read(control: str) -> LiveSampler:
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
        with open(os.path.join(control, SAMPLER_LOCK)) as lock:
            fields = json.load(lock)
        sampler = LiveSampler(control, *(fields[name] for name in LiveSampler._fields[1:]))
        return sampler._replace(job=tuple(sampler.job), choices=tuple(sampler.choices))
    return LiveSampler(control)
