"""Finds the line in a tool's output that explains why the tool failed."""

import re
from collections.abc import Sequence

_MAX_LENGTH = 200
# Lines that never explain a failure. Huawei's driver prints an error about ConsoleLogLevel whatever the real
# problem is.
_NOISE = re.compile(
    r"ConsoleLogLevel|^\W*(warn(ing)?|info|debug|note|usage)\b|deprecat|^\W*$|\|", re.IGNORECASE
)
_FAILURE = re.compile(
    r"error\b|\b(fail(ed|ure)?|fatal|cannot|can't|could not|couldn't|unable)\b"
    r"|\b(denied|invalid|unknown|not found|not expected)\b",
    re.IGNORECASE,
)
_REFUSED_FLAG = re.compile(
    r"(unknown|unrecognized|invalid|illegal|unexpected) (option|argument|flag|parameter)"
    r"|(was|were) not expected|not a valid field",
    re.IGNORECASE,
)


def failure_in(stdout: str, stderr: str) -> str | None:
    """Returns the most relevant line that mentions a failure, or None if no line does."""
    return _first_without_noise([line for line in _lines(stdout, stderr) if _FAILURE.search(line)])


def complaint_in(stdout: str, stderr: str) -> str:
    """Returns the line most likely to say what went wrong, even if no line mentions a failure."""
    lines = _lines(stdout, stderr)
    if not lines:
        return "no output"
    if failure := failure_in(stdout, stderr):
        return failure
    return _first_without_noise(lines) or lines[0][:_MAX_LENGTH]


def is_refused_flag(complaint: str) -> bool:
    """Whether the complaint says only that this release of the tool lacks a flag or a field."""
    return bool(_REFUSED_FLAG.search(complaint))


def _lines(stdout: str, stderr: str) -> list[str]:
    """Returns the non-blank lines, starting with the lines most likely to explain a failure.

    Stderr is reversed, because a traceback ends with its cause. Stdout is kept in order, because there the
    cause comes first and a page of help follows.
    """
    lines = (*reversed(stderr.splitlines()), *stdout.splitlines())
    return [line.strip() for line in lines if line.strip()]


def _first_without_noise(lines: Sequence[str]) -> str | None:
    return next((line[:_MAX_LENGTH] for line in lines if not _NOISE.search(line)), None)
