"""Brings what a baseline of format 1 has stored into the shape of the present format."""

from collections.abc import Sequence

from ci_gpu.baseline.figures import OF_TESTS, Figures
from ci_gpu.baseline.storage.columns import PEAK_BASES

_COLUMN_COUNT = 5


def migrated_columns(columns: Sequence[Sequence[object]]) -> Sequence[Sequence[object]]:
    """Converts the columns of a table of format 1, and returns those of any other as they are."""
    if len(columns) != _COLUMN_COUNT:
        return columns
    rows = [_migrated_row(*row) for row in zip(*columns, strict=True)]
    return list(zip(*rows, strict=True)) if rows else columns


def migrated_job_or_phase(figures: Figures, *, is_packed: bool) -> Figures:
    """Drops the need that format 1 gave a job or a phase, and returns other figures as they are.

    That need was its heaviest test's. In a packed run it was stored as the peak too.
    """
    if figures.memory_need_bytes is None:
        return figures
    peak_bytes = None if is_packed else figures.memory_peak_bytes
    return Figures(peak_bytes, figures.duration_s, figures.utilization_mean, OF_TESTS)


def _migrated_row(
    time_ms: object, size_mib: object, basis: object, least_mib: object, by_device_mib: object
) -> list[object]:
    """Format 1 had only a need, which could be an upper bound with the least need beside it."""
    own_mib = None
    kept_mib = None
    held_mib = None
    held_basis = None
    if basis not in PEAK_BASES and size_mib is not None:
        held_mib = by_device_mib or [size_mib]
        held_basis = "live"
    if basis == "upper_bound":
        size_mib = 0 if least_mib is None else least_mib  # 0 is a true lower bound of any need
        basis = "lower_bound"
    return [time_ms, size_mib, basis, own_mib, kept_mib, held_mib, held_basis]
