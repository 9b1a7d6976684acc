"""A gate's answer, and what stands in the way of a yes."""

from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple

from ci_gpu.model.units import format_size

_MOST_IN_A_LINE = 3


class Result(IntEnum):
    """A gate's yes, no or "cannot tell". Each is also the exit status."""

    YES = 0
    NO = 1
    UNKNOWN = 3


class Objection(NamedTuple):
    """One reason for a no, or for not being able to tell."""

    result: Result
    message: str
    uuid: str | None = None  # of the device that it is about

    def with_prefix(self, prefix: str) -> "Objection":
        """Gives the same objection, with text before its message."""
        return self._replace(message=prefix + self.message)


class GateAnswer(NamedTuple):
    """A gate's answer, with its reason in one line."""

    result: Result
    reason: str
    objections: tuple[Objection, ...] = ()


def no(message: str, uuid: str | None = None) -> Objection:
    """Makes an objection for something that was measured, and fails the gate."""
    return Objection(Result.NO, message, uuid)


def unknown(message: str, uuid: str | None = None) -> Objection:
    """Makes an objection for something that the gate needs, and that was not measured."""
    return Objection(Result.UNKNOWN, message, uuid)


def decide(objections: Iterable[Objection], reason_for_yes: str) -> GateAnswer:
    """Gives the answer that these objections come to. A measured no outweighs what is unknown."""
    ordered = tuple(sorted(dict.fromkeys(objections), key=lambda objection: objection.result))
    if not ordered:
        return GateAnswer(Result.YES, reason_for_yes)
    return GateAnswer(ordered[0].result, in_one_line(ordered), ordered)


def in_one_line(objections: Iterable[Objection]) -> str:
    """Joins the first few messages, and counts the rest."""
    messages = [objection.message for objection in objections]
    shown = messages[:_MOST_IN_A_LINE]
    if len(messages) > len(shown):
        shown.append(f"and {len(messages) - len(shown):,} more")
    return "; ".join(shown)


def sizes_apart(size_bytes: int, limit_bytes: int) -> tuple[str, str]:
    """Formats a size and its limit, in bytes if rounding would make the two read the same."""
    size = format_size(size_bytes)
    limit = format_size(limit_bytes)
    return (size, limit) if size != limit else (f"{size_bytes:,} B", f"{limit_bytes:,} B")
