"""Lets a job's later hooks know what earlier hooks have done, through empty files next to its latest run."""

import contextlib
import os
from typing import Literal

from ci_gpu.recording.reader import Segment

Milestone = Literal["warned-at-start", "published", "upload-tried", "failed-by-growth"]


def reach(segment: Segment, milestone: Milestone) -> None:
    """Records that a milestone was reached.

    If the file cannot be written, a later hook repeats the action.
    """
    with contextlib.suppress(OSError), open(_path(segment, milestone), "w"):
        pass


def has_reached(segment: Segment, milestone: Milestone) -> bool:
    """Whether any hook has recorded this milestone."""
    return os.path.exists(_path(segment, milestone))


def _path(segment: Segment, milestone: Milestone) -> str:
    return f"{segment.path.removesuffix('.jsonl')}.{milestone}"
