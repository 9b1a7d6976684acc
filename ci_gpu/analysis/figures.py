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
    """The figure, or 0 if it is unknown. Use the result for ranking and bounds, never for display."""
    return 0 if figure is None else figure


def none_if_empty(text: str) -> str | None:
    """Converts "", which records use for an unknown value, to None."""
    return text or None
