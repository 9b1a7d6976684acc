"""The section on the time in which all of the job's GPUs were idle, and why they were."""

from collections.abc import Mapping, Sequence

from ci_gpu.model.units import NS_PER_S, format_duration_ns
from ci_gpu.report.blocks import Block, Cell, Name, Room, Section, Subject, Table, Text
from ci_gpu.report.names import word
from ci_gpu.report.sections.amounts import known_columns
from ci_gpu.report.types import IdleStretch, Report, Stretch

_MOST_STRETCHES = 10
_LEAST_SHOWN_CAUSE_NS = NS_PER_S // 20
_LEAST_SHOWN_STRETCH_NS = NS_PER_S
_LEAST_LOGGED_SHARE = 0.1  # of the job's time; every job is idle for a moment
_CAUSES = {
    "cpu": "while the CPU worked",
    "disk": "while the disk worked",
    "network": "while the network worked",
    "waiting": "while the job waited",
    "unknown": "with no clear cause",
}


def section(report: Report, room: Room) -> Section | None:
    """The idle time by cause, and on a page its longest stretches. Causes need the host's metrics."""
    causes_ns = report.idle_causes_ns
    if not report.host or not causes_ns:
        return None
    idle_ns = sum(causes_ns.values())
    if idle_ns < _LEAST_SHOWN_STRETCH_NS:
        return None
    blocks: list[Block] = [Text(_by_cause(causes_ns, len(report.devices)))]
    if not room.is_wide:
        is_notable = idle_ns >= report.duration_ns * _LEAST_LOGGED_SHARE
        return Section("", blocks, "optional" if is_notable else "detail")
    longest = report.idle_stretches[:_MOST_STRETCHES]
    if stretches := [stretch for stretch in longest if stretch.duration_ns >= _LEAST_SHOWN_STRETCH_NS]:
        blocks.append(_table(stretches))
    return Section("The longest idle stretches", blocks, "optional")


def _by_cause(causes_ns: Mapping[str, int], device_count: int) -> str:
    """As "The GPU was idle for 4.6s: 3.0s while the CPU worked, 1.6s with no clear cause"."""
    causes = [cause for cause, time_ns in causes_ns.items() if time_ns >= _LEAST_SHOWN_CAUSE_NS]
    causes.sort(key=causes_ns.__getitem__, reverse=True)
    who = "The GPU was" if device_count == 1 else "All GPUs were"
    total = f"{who} idle for {format_duration_ns(sum(causes_ns.values()))}"
    phrases = {cause: _CAUSES.get(cause, word(cause)) for cause in causes}
    if len(causes) == 1:
        return f"{total} {phrases[causes[0]]}."
    parts = [f"{format_duration_ns(causes_ns[cause])} {phrases[cause]}" for cause in causes]
    return f"{total}: {', '.join(parts)}."


def _table(stretches: Sequence[IdleStretch]) -> Table:
    columns: dict[str, Sequence[Cell]] = {
        "Idle from": [format_duration_ns(stretch.start_ns) for stretch in stretches],
        "For": [format_duration_ns(stretch.duration_ns) for stretch in stretches],
        "Cause": [stretch.cause for stretch in stretches],
        "Busiest process": [Name(stretch.process) if stretch.process else "" for stretch in stretches],
        "In": list(map(_place, stretches)),
    }
    subjects = [
        Subject(when=Stretch(stretch.start_ns, stretch.end_ns), is_host=True) for stretch in stretches
    ]
    return Table.of_columns(known_columns(columns), subjects)


def _place(stretch: IdleStretch) -> Cell:
    """The test in which the stretch lies, or else its phase."""
    if stretch.test:
        return Name(stretch.test, subject=Subject(tests=[stretch.test]))
    if stretch.phase:
        return Name(stretch.phase, subject=Subject(when=Stretch(stretch.start_ns, stretch.end_ns)))
    return ""
