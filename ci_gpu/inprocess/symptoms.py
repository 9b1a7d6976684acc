"""The signs that a process went wrong, which do not say why: its exit status, and its peers' errors."""

from __future__ import annotations

from signal import SIGKILL
from typing import Any

from .endings import CRASH_SIGNALS

# The kinds of `Failure` that are often only the effect of an earlier error.
SYMPTOMS = ("collective_timeout", "peer_lost", "killed", "signal", "child_failed")
# An exception gives the status 1, which make turns into 2. From 124, a timeout or a signal has ended the job.
STATUSES_OF_OTHER_COMMANDS = range(3, 124)


def from_exit_status(status: int) -> dict[str, Any] | None:
    """The fields of a `Failure` record, if the status says that the process crashed or was killed."""
    # For a process that died of signal N, Python gives the status -N, and a shell gives 128 + N.
    signal_number = -status if status < 0 else status - 128
    if signal_number in CRASH_SIGNALS:
        return {"failure": "signal", "signal": signal_number}
    return {"failure": "killed"} if signal_number == SIGKILL else None
