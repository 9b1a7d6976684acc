"""The section on the time in which the job's GPUs were idle, and why they were."""

from collections import Counter
from collections.abc import Mapping, Sequence
from operator import attrgetter

from ci_gpu.model.phrasing import word
from ci_gpu.model.units import NS_PER_S, format_duration_ns
from ci_gpu.report.blocks import Block, Cell, Name, Room, Section, Subject, Table, Text
from ci_gpu.report.idle_names import CAUSE_NAMES, idle_devices, other_devices
from ci_gpu.report.names import device_labels
from ci_gpu.report.types import IdlePeriod, Report, Stretch

# Periods of all GPUs and periods of some each have rows of their own, so that neither hides the other.
_MOST_PERIODS_OF_A_KIND = 8
_LEAST_SHOWN_CAUSE_NS = NS_PER_S // 20
_LEAST_SHOWN_IDLE_NS = NS_PER_S
_LEAST_NAMED_PROCESS_SHARE = 0.2
_LEAST_LOGGED_SHARE = 0.1  # of the job's time; every job is idle for a moment
_LEAST_LOGGED_PERIOD_NS = 60 * NS_PER_S
_CAUSES = {
    "cpu": "while the CPU worked",
    "disk": "while the disk worked",
    "network": "while the network worked",
    "waiting": "while the job waited",
    "unknown": "with no clear cause",
}


def section(report: Report, room: Room) -> Section | None:
    """The idle time by cause, and its longest periods. Causes need the host's metrics."""
    total = _total(report)
    if not room.is_wide:
        is_notable = _all_idle_ns(report) >= report.duration_ns * _LEAST_LOGGED_SHARE
        return Section("", [Text(total)], "optional" if is_notable else "detail") if total else None
    blocks: list[Block] = [Text(total)] if total else []
    shown = _longest(report, _MOST_PERIODS_OF_A_KIND)
    if shown:
        blocks.append(_table(sorted(shown, key=attrgetter("duration_ns"), reverse=True), report))
    return Section("The longest idle periods", blocks, "optional") if blocks else None


def long_periods_section(report: Report, room: Room) -> Section | None:
    """The long periods in words, for a log, which has no table of them."""
    if room.is_wide:
        return None
    least_ns = max(report.duration_ns * _LEAST_LOGGED_SHARE, _LEAST_LOGGED_PERIOD_NS)
    sentences = [
        _describe(period, report) for period in _longest(report, 1) if period.duration_ns >= least_ns
    ]
    return Section("", [Text(" ".join(sentences))], "optional") if sentences else None


def _longest(report: Report, most: int) -> list[IdlePeriod]:
    """The `most` longest periods of all GPUs, and as many of only some GPUs."""
    periods = [period for period in report.idle_periods if period.duration_ns >= _LEAST_SHOWN_IDLE_NS]
    of_all = [period for period in periods if len(period.uuids) == len(report.devices)]
    of_some = [period for period in periods if len(period.uuids) < len(report.devices)]
    return [*of_all[:most], *of_some[:most]]


def _all_idle_ns(report: Report) -> int:
    return sum(report.idle_causes_ns.values()) if report.idle_causes_ns else 0


def _total(report: Report) -> str | None:
    """As "The GPU was idle for 4.6s: 3.0s while the CPU worked, 1.6s with no clear cause"."""
    idle_ns = _all_idle_ns(report)
    if not report.host or not report.idle_causes_ns or idle_ns < _LEAST_SHOWN_IDLE_NS:
        return None
    parts = [
        f"{format_duration_ns(time_ns)} {_CAUSES.get(cause, word(cause))}"
        for cause, time_ns in _largest_first(report.idle_causes_ns)
    ]
    who = "The GPU was" if len(report.devices) == 1 else "All GPUs were"
    return f"{who} idle for {format_duration_ns(idle_ns)}: {', '.join(parts)}."


def _largest_first(causes_ns: Mapping[str, int]) -> list[tuple[str, int]]:
    shown = [(cause, time_ns) for cause, time_ns in causes_ns.items() if time_ns >= _LEAST_SHOWN_CAUSE_NS]
    return sorted(shown, key=lambda pair: -pair[1])


def _describe(period: IdlePeriod, report: Report) -> str:
    """As "GPU 3 sat idle for 12m00s, from 2m00s (other GPUs worked)"."""
    when = f"{format_duration_ns(period.duration_ns)}, from {format_duration_ns(period.start_ns)}"
    if len(period.uuids) == len(report.devices):
        of_all = " of all GPUs" if len(report.devices) > 1 else ""
        return f"The longest idle period{of_all} was {when}."
    labels = device_labels(report)
    who = idle_devices(period, labels)
    meanwhile = _meanwhile(period, labels)
    sentence = f"{who[:1].upper()}{who[1:]} sat idle for {when}"
    return f"{sentence} ({meanwhile})." if meanwhile else f"{sentence}."


def _meanwhile(period: IdlePeriod, labels: Mapping[str, str]) -> str:
    """The period's time by cause, and what the other devices did. It is empty if neither is known."""
    causes = []
    if period.causes_ns:
        for cause, time_ns in _largest_first(period.causes_ns):
            causes.append(f"{_cause_with_process(cause, period)} {format_duration_ns(time_ns)}")
    return "; ".join(filter(None, [", ".join(causes), other_devices(period, labels)]))


def _cause_with_process(cause: str, period: IdlePeriod) -> str:
    """A cause with the processes that were busiest in much of it, as "CPU (cicc, ld)"."""
    name = CAUSE_NAMES.get(cause, word(cause))
    times_ns = Counter[str]()
    for part in period.parts:
        if part.cause == cause and part.process:
            times_ns[part.process] += part.duration_ns
    least_ns = times_ns.total() * _LEAST_NAMED_PROCESS_SHARE
    processes = [word(process) for process, time_ns in times_ns.most_common() if time_ns >= least_ns]
    return f"{name} ({', '.join(processes)})" if processes else name


def _table(periods: Sequence[IdlePeriod], report: Report) -> Table:
    labels = device_labels(report)
    columns: dict[str, Sequence[Cell]] = {
        "Idle for": [format_duration_ns(period.duration_ns) for period in periods],
        "From": [format_duration_ns(period.start_ns) for period in periods],
    }
    if len(labels) > 1:
        columns["GPUs"] = [idle_devices(period, labels) for period in periods]
    columns["Meanwhile"] = [_meanwhile(period, labels) for period in periods]
    columns["In"] = list(map(_place, periods))
    filled = {header: cells for header, cells in columns.items() if any(cells)}
    return Table.of_columns(filled, list(map(_subject, periods)))


def _subject(period: IdlePeriod) -> Subject:
    """A period with causes is shown best by the host's chart, and any other by its devices'."""
    return Subject(period.uuids, Stretch(period.start_ns, period.end_ns), is_host=bool(period.causes_ns))


def _place(period: IdlePeriod) -> Cell:
    """The test in which the period lies, or else its phase."""
    if period.test:
        return Name(period.test, subject=Subject(tests=[period.test]))
    if period.phase:
        return Name(period.phase, subject=_subject(period))
    return ""
