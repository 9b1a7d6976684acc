"""Removes old recordings from the default place."""

import contextlib
import os
import threading
from typing import NamedTuple

from ci_gpu.model.errors import UserError, Warn
from ci_gpu.model.units import GIB, format_size
from ci_gpu.recording.live_samplers import live_samplers
from ci_gpu.recording.reader import Segment, segment_paths
from ci_gpu.sidecar.location import recordings_in

MAX_UNSENT_BYTES = GIB  # of all the old recordings that still have something to send
_WEEK_S = 7 * 86400
_MOST_NAMED = 3


class _OldRecording(NamedTuple):
    """A recording that no sampler has written to for a week."""

    directory: str
    age_s: float
    size_bytes: int
    unsent_batches: int


def prune(root: str, now_s: float, warn: Warn, is_ending: threading.Event) -> None:
    """Removes week-old recordings. Of those with unsent batches, the newest stay up to MAX_UNSENT_BYTES."""
    unsent = []
    for directory in recordings_in(root):
        with contextlib.suppress(OSError, UserError):  # another job may be pruning too
            recording = _if_old(directory, now_s)
            if recording and recording.unsent_batches:
                unsent.append(recording)
            elif recording:
                _remove(directory)
    dropped = _past_the_limit(unsent)
    if not dropped:
        return
    warn(_loss(root, dropped))
    # A warning that comes after the run's end reaches nobody, so the removal is left to the next job.
    if not is_ending.is_set():
        for recording in dropped:
            _remove(recording.directory)


def _if_old(directory: str, now_s: float) -> _OldRecording | None:
    paths = list(segment_paths(directory).values())
    age_s = now_s - max(map(os.path.getmtime, paths or [directory]))
    if age_s <= _WEEK_S or live_samplers(directory):
        return None
    from ci_gpu.recording.checkpoint import read_delivery

    deliveries = [read_delivery(Segment(path)) for path in paths]
    unsent_batches = sum(max(each.unsent, each.metrics_unsent or 0) for each in deliveries)
    return _OldRecording(directory, age_s, sum(map(os.path.getsize, paths)), unsent_batches)


def _past_the_limit(recordings: list[_OldRecording]) -> list[_OldRecording]:
    kept_bytes = 0
    dropped = []
    for recording in sorted(recordings, key=lambda each: each.age_s):
        if kept_bytes + recording.size_bytes <= MAX_UNSENT_BYTES:
            kept_bytes += recording.size_bytes
        else:
            dropped.append(recording)
    return dropped


def _loss(root: str, dropped: list[_OldRecording]) -> str:
    from ci_gpu.recording.checkpoint import count_batches

    names = ", ".join(os.path.basename(each.directory) for each in dropped[:_MOST_NAMED])
    if len(dropped) > _MOST_NAMED:
        names += f" and {len(dropped) - _MOST_NAMED:,} more"
    batches = count_batches(sum(each.unsent_batches for each in dropped))
    return (
        f"old recordings with unsent batches take over {format_size(MAX_UNSENT_BYTES)} in {root}:"
        f" dropping {names}, with {batches} never sent; send the others with 'ci-gpu flush {root}/*'"
    )


def _remove(directory: str) -> None:
    import shutil

    shutil.rmtree(directory, ignore_errors=True)
