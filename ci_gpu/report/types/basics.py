"""What the other types of the Report are built from."""

from typing import Annotated, NamedTuple, TypeVar

_T = TypeVar("_T")
Internal = Annotated[_T, "internal"]
"""Marks a result that is omitted from the JSON. In a report read from JSON, the field has its default.

What only the findings and the verdict need belongs in `analysis/observations.py`, unless it is a fact about
one test, run or device.
"""


class Stretch(NamedTuple):
    """A span of time. A single moment starts and ends at the same time."""

    start_ns: int
    end_ns: int

    @property
    def duration_ns(self) -> int:
        """How long it lasted."""
        return self.end_ns - self.start_ns

    @property
    def middle_ns(self) -> int:
        """The time halfway through it."""
        return (self.start_ns + self.end_ns) // 2
