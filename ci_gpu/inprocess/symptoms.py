"""The signs that a process went wrong, which do not say why: its exit status, and its peers' errors."""

from __future__ import annotations

from signal import SIGKILL
from typing import Any

from .endings import CRASH_SIGNALS

# Kinds that only say that another process went wrong, and not why.
SYMPTOMS = ("collective_timeout", "peer_lost", "killed", "signal", "child_failed")


def from_exit_status(status: int) -> dict[str, Any] | None:
    """The fields for a process that crashed or was killed, by Python's status or a shell's. Else None."""
    number = -status if status < 0 else status - 128
    if number in CRASH_SIGNALS:
        return {"failure": "signal", "signal": number}
    return {"failure": "killed"} if number == SIGKILL else None
