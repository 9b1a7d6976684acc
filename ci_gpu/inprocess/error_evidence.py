"""Measures what bears on an error: the CUDA version of the build, or the size of a full file system."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from os import statvfs

from .known_errors import Fields

_MOST_FREE_SHARE = 0.02  # a file system with more free space than this is not the one that was full


def evidence_for(kind: str, path: object = None) -> Fields:
    """More fields for an error of this kind in this process. `path` is the file that it names, if any."""
    if kind in ("driver_too_old", "no_kernel_image"):
        return _build_version()
    if kind == "shared_memory_full":
        return _space_of("/dev/shm")
    if kind == "disk_full":
        return _space_of_full_disk(path)
    return {}


def _build_version() -> Fields:
    version = getattr(sys.modules.get("torch.version"), "cuda", None)
    with suppress(ValueError):
        major, minor = map(int, str(version).split(".")[:2])
        return {"build_cuda_version": major * 1000 + minor * 10}
    return {}


def _space_of_full_disk(path: object) -> Fields:
    """The space of the first full file system among those that jobs usually write to."""
    folders = [os.environ.get("TMPDIR", "/tmp"), ".", os.environ.get("HOME", "/")]
    if isinstance(path, str):
        folders = [os.path.dirname(path) or "."]
    for space in filter(None, map(_space_of, folders)):
        if space["free_bytes"] <= space["total_bytes"] * _MOST_FREE_SHARE:
            return space
    return {}


def _space_of(folder: str) -> Fields:
    try:
        space = statvfs(folder)
    except OSError:
        return {}
    return {"total_bytes": space.f_blocks * space.f_frsize, "free_bytes": space.f_bavail * space.f_frsize}
