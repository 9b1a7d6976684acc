"""Handles values that may be unknown. An unknown figure is never evidence that something happened."""

from typing import TypeVar

_Number = TypeVar("_Number", int, float)


def reaches(figure: float | None, threshold: float) -> bool:
    """Whether the figure is known, and at least as high as the threshold."""
    return figure is not None and figure >= threshold


def exceeds(figure: float | None, threshold: float) -> bool:
    """Whether the figure is known, and higher than the threshold."""
    return figure is not None and figure > threshold


def lower_bound(figure: _Number | None) -> _Number:
    """The least that a figure can be, which is 0 if it is unknown. It is for ranking, never for showing."""
    return 0 if figure is None else figure


def unless_empty(text: str) -> str | None:
    """The text, or None for the empty one by which a record says that it is unknown."""
    return text or None
