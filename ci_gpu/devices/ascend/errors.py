"""What the driver's error codes mean to a job's owner."""

import re

_HELD_ELSEWHERE = re.compile(r"-80(05|20)\b")  # for -8005 it is the usual cause, and not the only one


def with_likely_cause(problem: str) -> str:
    """Adds the usual cause to a message that the library, or the tool that runs on it, failed to start."""
    return f"{problem}; another container may hold the device" if _HELD_ELSEWHERE.search(problem) else problem
