"""Lines for the user on stderr."""

import contextlib
import os
import select

from ci_gpu.model.plain_text import plain
from ci_gpu.settings import timeouts

_MAX_CHARACTERS = 900  # under PIPE_BUF in any encoding, so that a pipe with room takes the line whole


def say(message: str) -> None:
    """Never fails and never blocks for long, whatever has become of stderr."""
    line = f"ci-gpu: {plain(message)[:_MAX_CHARACTERS]}\n"
    with contextlib.suppress(OSError):
        if select.select([], [2], [], timeouts.STDERR_S)[1]:
            os.write(2, line.encode(errors="replace"))
