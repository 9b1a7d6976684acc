"""Prints messages for the user on stderr."""

import contextlib
import os
import select

from ci_gpu.model.plain_text import plain
from ci_gpu.settings import timeouts

_STDERR = 2
# Keeps a line under PIPE_BUF in any encoding, so that a write to a pipe is atomic.
_MAX_CHARACTERS = 900


def say(message: str) -> None:
    """Prints one line on stderr. It never fails or blocks for long, even if stderr is closed or full."""
    line = f"ci-gpu: {plain(message)[:_MAX_CHARACTERS]}\n"
    with contextlib.suppress(OSError):
        _, writable, _ = select.select([], [_STDERR], [], timeouts.STDERR_S)
        if writable:
            os.write(_STDERR, line.encode(errors="replace"))
