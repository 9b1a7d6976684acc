"""A gate's answer, and the objections that prevent a yes."""

from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple

from ci_gpu.model.units import format_size

_MAX_MESSAGES_PER_LINE = 3


class Result(IntEnum):
    """A gate's result: yes, no or "cannot tell". The values are the exit statuses."""

    YES = 0
    NO = 1
    UNKNOWN = 3


class Objection(NamedTuple):
    """One reason why a gate answers no or "cannot tell"."""

    result: Result
    message: str
    uuid: str | None = None  # the device that the objection is about, if any

    def with_prefix(self, prefix: str) -> "Objection":
        """Returns the same objection, with text before its message."""
        return self._replace(message=prefix + self.message)


class GateAnswer(NamedTuple):
    """A gate's answer, with its reason in one line."""

    result: Result
    reason: str
    objections: tuple[Objection, ...] = ()


def no(message: str, uuid: str | None = None) -> Objection:
    """Returns an objection for a measured value that fails the gate."""
    return Objection(Result.NO, message, uuid)


def unknown(message: str, uuid: str | None = None) -> Objection:
    """Returns an objection for a value that the gate needs but that was not measured."""
    return Objection(Result.UNKNOWN, message, uuid)


def decide(objections: Iterable[Objection], reason_for_yes: str) -> GateAnswer:
    """Combines objections into an answer.

    No objections means yes, and a no takes precedence over an unknown.
    """
    ordered = tuple(sorted(dict.fromkeys(objections), key=lambda objection: objection.result))
    if not ordered:
        return GateAnswer(Result.YES, reason_for_yes)
    return GateAnswer(ordered[0].result, in_one_line(ordered), ordered)


def in_one_line(objections: Iterable[Objection]) -> str:
    """Joins the first few messages, and counts the rest."""
    messages = [objection.message for objection in objections]
    shown = messages[:_MAX_MESSAGES_PER_LINE]
    if len(messages) > len(shown):
        shown.append(f"and {len(messages) - len(shown):,} more")
    return "; ".join(shown)


def sizes_apart(size_bytes: int, limit_bytes: int) -> tuple[str, str]:
    """Formats a size and its limit. Uses exact bytes if rounding would make the two look equal."""
    size = format_size(size_bytes)
    limit = format_size(limit_bytes)
    return (size, limit) if size != limit else (f"{size_bytes:,} B", f"{limit_bytes:,} B")
