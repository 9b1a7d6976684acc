"""Selects the phases for a table, and formats their figures."""

from heapq import nlargest

from ci_gpu.model.units import format_duration_ns
from ci_gpu.report.sections.amounts import percent, shown_of, size
from ci_gpu.report.types import PhaseReport, Report

TITLES = ("Phase", "Time", "Mean utilization", "Peak memory")


def longest(report: Report, most: int) -> list[PhaseReport]:
    """The longest phases, in the order in which they ran."""
    phases = nlargest(most, report.phases, key=lambda phase: phase.end_ns - phase.start_ns)
    return sorted(phases, key=lambda phase: phase.start_ns)


def title(report: Report, shown_count: int) -> str:
    """The table's heading, which notes when only the longest phases are shown."""
    return "Phases" + shown_of(shown_count, len(report.phases), "longest")


def row(phase: PhaseReport) -> tuple[str, str, str, str]:
    """A phase's name and figures, in the order of TITLES."""
    return (
        phase.name,
        format_duration_ns(phase.duration_ns),
        percent(phase.utilization_mean),
        size(phase.memory_peak_bytes),
    )
