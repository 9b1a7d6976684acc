"""Removes old recordings from the default folder."""

import contextlib
import os
import threading
from typing import NamedTuple

from ci_gpu.model.errors import UserError, Warn
from ci_gpu.model.units import GIB, format_size
from ci_gpu.recording.live_samplers import live_samplers
from ci_gpu.recording.reader import Segment, segment_paths
from ci_gpu.sidecar.location import recordings_in

MAX_UNSENT_BYTES = GIB  # The most space that old recordings with unsent batches may take in total.
_WEEK_S = 7 * 86400
_MOST_NAMED = 3  # The warning names at most this many recordings.


class _OldRecording(NamedTuple):
    """A recording that no sampler has written to for a week."""

    directory: str
    age_s: float
    size_bytes: int
    unsent_batches: int


def prune(root: str, now_s: float, warn: Warn, is_ending: threading.Event) -> None:
    """Removes week-old recordings, except the newest with unsent batches, up to MAX_UNSENT_BYTES."""
    unsent = []
    for directory in recordings_in(root):
        with contextlib.suppress(OSError, UserError):  # another job may be pruning too
            recording = _describe_if_old(directory, now_s)
            if recording is None:
                continue
            if recording.unsent_batches:
                unsent.append(recording)
            else:
                _remove(directory)
    dropped = _past_the_limit(unsent)
    if not dropped:
        return
    warn(_describe_loss(root, dropped))
    # If the run is ending, nobody would see the warning, so leave the removal to the next job.
    if not is_ending.is_set():
        for recording in dropped:
            _remove(recording.directory)


def _describe_if_old(directory: str, now_s: float) -> _OldRecording | None:
    """Describes a recording if it is over a week old and has no live sampler. Otherwise it returns None."""
    paths = list(segment_paths(directory).values())
    age_s = now_s - max(map(os.path.getmtime, paths or [directory]))
    if age_s <= _WEEK_S or live_samplers(directory):
        return None
    from ci_gpu.recording.checkpoint import read_delivery

    unsent_batches = 0
    for path in paths:
        delivery = read_delivery(Segment(path))
        if delivery.metrics_unsent is None:  # the run has no metrics
            unsent_batches += delivery.unsent
        else:
            unsent_batches += max(delivery.unsent, delivery.metrics_unsent)
    return _OldRecording(directory, age_s, sum(map(os.path.getsize, paths)), unsent_batches)


def _past_the_limit(recordings: list[_OldRecording]) -> list[_OldRecording]:
    """Returns the recordings that do not fit within MAX_UNSENT_BYTES, when the newest are kept first."""
    kept_bytes = 0
    dropped = []
    for recording in sorted(recordings, key=lambda recording: recording.age_s):
        if kept_bytes + recording.size_bytes <= MAX_UNSENT_BYTES:
            kept_bytes += recording.size_bytes
        else:
            dropped.append(recording)
    return dropped


def _describe_loss(root: str, dropped: list[_OldRecording]) -> str:
    from ci_gpu.recording.checkpoint import count_batches

    names = ", ".join(os.path.basename(recording.directory) for recording in dropped[:_MOST_NAMED])
    if len(dropped) > _MOST_NAMED:
        names += f" and {len(dropped) - _MOST_NAMED:,} more"
    batches = count_batches(sum(recording.unsent_batches for recording in dropped))
    return (
        f"old recordings with unsent batches take over {format_size(MAX_UNSENT_BYTES)} in {root}:"
        f" dropping {names}, with {batches} never sent; send the others with 'ci-gpu flush {root}/*'"
    )


def _remove(directory: str) -> None:
    import shutil

    shutil.rmtree(directory, ignore_errors=True)
