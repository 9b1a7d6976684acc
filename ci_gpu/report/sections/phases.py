"""The section on the job's phases."""

from collections.abc import Sequence
from heapq import nlargest

from ci_gpu.model.units import format_duration_ns
from ci_gpu.report.blocks import Cell, Name, Room, Section, Subject, Table
from ci_gpu.report.sections import host
from ci_gpu.report.sections.amounts import known_columns, percent, shown_of, size
from ci_gpu.report.types import Report, Stretch


def section(report: Report, room: Room) -> Section | None:
    """A table of the longest phases, in the order in which they ran."""
    if not report.phases:
        return None
    phases = nlargest(room.most_rows, report.phases, key=lambda phase: phase.end_ns - phase.start_ns)
    phases.sort(key=lambda phase: phase.start_ns)
    columns: dict[str, Sequence[Cell]] = {
        "Phase": [Name(phase.name) for phase in phases],
        "Time": [format_duration_ns(phase.duration_ns) for phase in phases],
        "Mean utilization": [percent(phase.utilization_mean) for phase in phases],
        "Peak memory": [size(phase.memory_peak_bytes) for phase in phases],
    }
    host_columns = host.use_columns(report, phases)
    columns |= host_columns if room.is_wide else {"CPU": host_columns["CPU"]}
    subjects = [Subject(when=Stretch(phase.start_ns, phase.end_ns)) for phase in phases]
    title = "Phases" + shown_of(len(phases), len(report.phases), "longest")
    return Section(title, [Table.of_columns(known_columns(columns), subjects)], "optional")
