"""Explains the driver's error codes to the job's owner."""

import re

# These codes mean that another container holds the device, though -8005 sometimes has other causes.
_HELD_ELSEWHERE = re.compile(r"-80(05|20)\b")


def with_likely_cause(problem: str) -> str:
    """Appends the usual cause to a startup error from libdcmi or npu-smi, if its error code is known."""
    return f"{problem}; another container may hold the device" if _HELD_ELSEWHERE.search(problem) else problem
