"""Finds the samplers that are currently recording into a directory.

Each sampler has a control folder, which contains its lock files and its inbox. The first sampler uses the
recording directory itself as its control folder, and each further sampler uses a `sampler-*` subfolder. A
sampler holds its lock file while it runs, and writes a description of itself into that file.
"""

import contextlib
import json
import os
from typing import NamedTuple

from ci_gpu.recording.locks import SAMPLER_LOCK, is_locked

FOLDER_PREFIX = "sampler-"
# With a setting that ends processes, the job's processes inherit their sampler's run id in this variable.
# So do those of tasks that share a sampler.
RUN_ID_VARIABLE = "CI_GPU_RUN_ID"


class LiveSampler(NamedTuple):
    """A running sampler, as described by its lock file.

    All fields but `control_dir` keep their defaults if the lock file could not be written, as on a full disk.
    """

    control_dir: str  # The path of the control folder, which contains the sampler's locks and inbox.
    run_id: str = ""
    session_id: int | None = None  # The session id of the terminal that started the sampler.
    # The `procfs.identity` of the watched process. The sampler exits when that process does.
    watched: str = ""
    job: tuple[str, ...] = ()  # The `Job.signature` of the sampler's job.
    # The options that the sampler was started with: `name=checksum of the value` for each mask variable and
    # each non-default setting. Commands compare these with their own to decide which sampler to join.
    choices: tuple[str, ...] = ()

    def describe(self) -> bytes:
        """Returns the content of the lock file: every field but `control_dir`, as JSON."""
        return json.dumps({name: getattr(self, name) for name in self._fields[1:]}).encode()


def live_samplers(directory: str) -> list[LiveSampler]:
    """Returns the samplers that are recording into a directory."""
    try:
        names = sorted(name for name in os.listdir(directory) if name.startswith(FOLDER_PREFIX))
    except OSError:
        names = []
    folders = (directory, *(os.path.join(directory, name) for name in names))
    return [_read_lock_file(folder) for folder in folders if is_live(folder)]


def is_live(control_dir: str) -> bool:
    """Whether a sampler holds the lock in this control folder."""
    return is_locked(os.path.join(control_dir, SAMPLER_LOCK))


def _read_lock_file(control_dir: str) -> LiveSampler:
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
        with open(os.path.join(control_dir, SAMPLER_LOCK)) as lock:
            fields = json.load(lock)
        sampler = LiveSampler(control_dir, *(fields[name] for name in LiveSampler._fields[1:]))
        return sampler._replace(job=tuple(sampler.job), choices=tuple(sampler.choices))
    return LiveSampler(control_dir)
