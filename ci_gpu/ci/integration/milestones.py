"""Tells a job's later hooks what its earlier ones have done, by empty files beside its latest run."""

import contextlib
import os
from typing import Literal

from ci_gpu.recording.reader import Segment

Milestone = Literal["warned-at-start", "published", "upload-tried", "failed-by-growth"]


def reach(segment: Segment, milestone: Milestone) -> None:
    """Notes that this has happened. If the note cannot be written, a later hook does the thing again."""
    with contextlib.suppress(OSError), open(_path(segment, milestone), "w"):
        pass


def has_reached(segment: Segment, milestone: Milestone) -> bool:
    """Whether a hook has noted that this has happened."""
    return os.path.exists(_path(segment, milestone))


def _path(segment: Segment, milestone: Milestone) -> str:
    return f"{segment.path.removesuffix('.jsonl')}.{milestone}"
