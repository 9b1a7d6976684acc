"""Describes sampling gaps and device faults. `labels` always maps UUIDs to device labels."""

from collections.abc import Mapping
from heapq import nlargest

from ci_gpu.model.records import Fault
from ci_gpu.model.units import format_duration_ns
from ci_gpu.report.names import listing, quoted
from ci_gpu.report.types import GapReport, Report


def gap_count(report: Report) -> int:
    """The total number of gaps, including those that the report does not list."""
    return len(report.gaps) + report.gaps_left_out


def fault_count(report: Report) -> int:
    """The total number of faults, including those that the report does not list."""
    return len(report.faults) + report.faults_left_out


def longest_gaps(report: Report, most: int) -> list[GapReport]:
    """The longest gaps, in chronological order."""
    return sorted(nlargest(most, report.gaps, key=lambda gap: gap.duration_ns))


def describe_gap(gap: GapReport, labels: Mapping[str, str]) -> str:
    """A gap, as "4.0s at 24.0s (timeout, GPU 1)"."""
    devices = listing([_label(uuid, labels) for uuid in gap.uuids])
    scope = f", {devices}" if devices else ""
    when = format_duration_ns(gap.start_ns)
    return f"{format_duration_ns(gap.duration_ns)} at {when} ({gap.reason}{scope})"


def describe_fault(fault: Fault, labels: Mapping[str, str]) -> str:
    """A fault with its device, its time, what is to blame, and the driver's message."""
    blame: str = fault.blame
    if blame == "unknown":
        blame = "from before the job" if fault.preexisting else "cause unknown"
    when = format_duration_ns(fault.time_ns)
    return f"{_label(fault.uuid, labels)} at {when} ({blame}): {quoted(fault.message)}"


def _label(uuid: str, labels: Mapping[str, str]) -> str:
    return labels[uuid] if uuid in labels else quoted(uuid)
