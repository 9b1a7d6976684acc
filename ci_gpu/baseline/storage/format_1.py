"""Converts data stored in baseline format 1 to the current format."""

from collections.abc import Sequence

from ci_gpu.baseline.figures import OF_TESTS, Figures
from ci_gpu.baseline.storage.columns import PEAK_BASES

_COLUMN_COUNT = 5  # A table of format 1 is recognized by having exactly this many columns.


def migrated_columns(columns: Sequence[Sequence[object]]) -> Sequence[Sequence[object]]:
    """Converts the columns of a format 1 table. Columns of any other format are returned unchanged."""
    if len(columns) != _COLUMN_COUNT:
        return columns
    rows = [_migrated_row(*row) for row in zip(*columns, strict=True)]
    return list(zip(*rows, strict=True)) if rows else columns


def migrated_job_or_phase(figures: Figures, *, is_packed: bool) -> Figures:
    """Removes the need that format 1 stored for a job or phase. Figures without a need are unchanged.

    That value was the largest need of any test. For a packed run, format 1 also stored that value as the
    peak, so the peak is removed too.
    """
    if figures.memory_need_bytes is None:
        return figures
    peak_bytes = None if is_packed else figures.memory_peak_bytes
    return Figures(peak_bytes, figures.duration_s, figures.utilization_mean, OF_TESTS)


def _migrated_row(
    time_ms: object, size_mib: object, basis: object, least_mib: object, by_device_mib: object
) -> list[object]:
    """Converts one test's row.

    Format 1 stored only a need. If that need was an upper bound, `least_mib` holds the lower bound.
    """
    own_mib = None
    kept_mib = None
    held_mib = None
    held_basis = None
    if basis not in PEAK_BASES and size_mib is not None:
        held_mib = by_device_mib or [size_mib]
        held_basis = "live"
    if basis == "upper_bound":
        size_mib = 0 if least_mib is None else least_mib  # 0 is a valid lower bound for any need.
        basis = "lower_bound"
    return [time_ms, size_mib, basis, own_mib, kept_mib, held_mib, held_basis]
