"""A gate's answer, and what stands in the way of a yes."""

from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple

from ci_gpu.model.units import format_size

_MOST_IN_A_LINE = 3


class Result(IntEnum):
    """Each is also the exit status."""

    YES = 0
    NO = 1
    UNKNOWN = 3


class Objection(NamedTuple):
    """One reason for a no, or for not being able to tell."""

    result: Result
    message: str
    uuid: str | None = None


class Answer(NamedTuple):
    """A gate's answer, with its reason in one line."""

    result: Result
    reason: str
    objections: tuple[Objection, ...] = ()


def no(message: str, uuid: str | None = None) -> Objection:
    return Objection(Result.NO, message, uuid)


def unknown(message: str, uuid: str | None = None) -> Objection:
    return Objection(Result.UNKNOWN, message, uuid)


def decide(objections: Iterable[Objection], otherwise: str) -> Answer:
    """A measured no outweighs what is unknown. `otherwise` is the reason for a yes."""
    ordered = tuple(sorted(dict.fromkeys(objections), key=lambda objection: objection.result))
    if not ordered:
        return Answer(Result.YES, otherwise)
    return Answer(ordered[0].result, in_one_line(ordered), ordered)


def in_one_line(objections: Iterable[Objection]) -> str:
    messages = [objection.message for objection in objections]
    more = len(messages) - _MOST_IN_A_LINE
    return "; ".join(messages[:_MOST_IN_A_LINE]) + (f"; and {more:,} more" if more > 0 else "")


def sizes_apart(size_bytes: int, limit_bytes: int) -> tuple[str, str]:
    """In bytes where rounding would make the two read the same."""
    size = format_size(size_bytes)
    limit = format_size(limit_bytes)
    return (size, limit) if size != limit else (f"{size_bytes:,} B", f"{limit_bytes:,} B")
