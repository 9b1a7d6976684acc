"""A test's figures as a row of a baseline's table, in milliseconds and MiB.

All that reads format 1 is here too.
"""

import sys
from typing import Any

from ci_gpu.baseline.figures import OF_TESTS, Figures
from ci_gpu.model.units import MIB

MOST_COLUMNS = 10
_FORMAT_1_COLUMNS = 5
_MAX_FIGURE = 1 << 43  # in MiB, this is all that 64 bits hold
_PEAK_BASES = (None, "process", "device")


def to_row(test: Figures) -> tuple[Any, ...]:
    """Its size is its need, or its peak if it has none. The basis tells which."""
    has_need = test.memory_need_bytes is not None
    return (
        None if test.duration_s is None else round(test.duration_s * 1000),
        _mib(test.memory_need_bytes if has_need else test.memory_peak_bytes),
        (test.need_basis or "sampled") if has_need else test.memory_basis,
        _mib(test.memory_own_bytes),
        _mib(test.memory_kept_bytes),
        test.held_bytes and list(map(_mib, test.held_bytes)),
        test.held_basis,
        test.worker,
        test.turn,
        test.outcome,
    )


def from_row(row: list[Any]) -> Figures:
    """Reads a row of either format. Raises ValueError or TypeError."""
    if len(row) == _FORMAT_1_COLUMNS:
        row = _migrated(*row)
    time_ms, size_mib, basis, own_mib, kept_mib, held_mib, held_basis, worker, turn, outcome = row
    is_peak = basis in _PEAK_BASES
    return Figures(
        memory_peak_bytes=_bytes(size_mib) if is_peak else None,
        duration_s=None if time_ms is None else whole_number(time_ms) / 1000,
        memory_basis=_word(basis) if is_peak else None,
        memory_need_bytes=None if is_peak else _bytes(size_mib),
        need_basis=None if is_peak else _word(basis),
        memory_own_bytes=_bytes(own_mib),
        memory_kept_bytes=_bytes(kept_mib),
        held_bytes=None if held_mib is None else tuple([whole_number(size) * MIB for size in held_mib]),
        held_basis=_word(held_basis),
        worker=None if worker is None else whole_number(worker),
        turn=None if turn is None else whole_number(turn),
        outcome=_word(outcome),
    )


def migrated_stretch(figures: Figures, *, is_packed: bool) -> Figures:
    """Format 1 gave a job or a phase its heaviest test's need, which in a packed run was its peak too."""
    if figures.memory_need_bytes is None:
        return figures
    peak_bytes = None if is_packed else figures.memory_peak_bytes
    return Figures(peak_bytes, figures.duration_s, figures.utilization_mean, OF_TESTS)


def whole_number(value: object) -> int:
    """The value itself. Raises ValueError unless it can be a figure."""
    if type(value) is not int or not 0 <= value < _MAX_FIGURE:
        raise ValueError("a test's figure is no whole number")
    return value


def _migrated(time_ms: Any, size_mib: Any, basis: Any, least_mib: Any, each_mib: Any) -> list[Any]:
    """Format 1 had only a need, which could be an upper bound with the least need beside it."""
    held_mib = None
    held_basis = None
    if basis not in _PEAK_BASES and size_mib is not None:
        held_mib = each_mib or [size_mib]
        held_basis = "live"
    if basis == "upper_bound":
        size_mib = least_mib or 0
        basis = "lower_bound"
    return [time_ms, size_mib, basis, None, None, held_mib, held_basis, None, None, None]


def _mib(size_bytes: int | None) -> int | None:
    """Rounded up, so that 0 stands only for nothing."""
    return None if size_bytes is None else -(-size_bytes // MIB)


def _bytes(size_mib: object) -> int | None:
    return None if size_mib is None else whole_number(size_mib) * MIB


def _word(text: Any) -> Any:
    """One copy for a million tests, and a TypeError unless it is text."""
    return None if text is None else sys.intern(text)
