"""The sections on what happened to the sampling: devices' faults, gaps, and the sampler's warnings."""

from collections.abc import Mapping
from heapq import nlargest

from ci_gpu.model.phrasing import listing, quoted, shorten, word
from ci_gpu.model.records import Fault, GapReason
from ci_gpu.model.units import format_duration_ns
from ci_gpu.report.blocks import Bullets, Lines, Room, Section, Subject, Text, Weight
from ci_gpu.report.names import device_labels
from ci_gpu.report.sections.amounts import shown_of
from ci_gpu.report.types import GapReport, Report, Stretch

_MOST_OPEN_FAULTS = 10
_MOST_WARNING_CHARACTERS = 900
_GAP_REASONS: dict[GapReason, str] = {
    "timeout": "the driver did not answer",
    "slow_driver": "the driver was too slow",
    "crash": "the driver's library crashed",
    "driver_error": "the driver gave an error",
    "paused": "sampling was paused",
    "starting": "the sampler was starting",
    "suspended": "the sampler was not run in time",
}
_BLAMES = {"hardware": "caused by the hardware", "application": "caused by a program"}


def faults_section(report: Report, room: Room) -> Section | None:
    """The devices' first faults. All but a few are details."""
    if not report.faults:
        return None
    labels = device_labels(report)
    items = [_fault(fault, labels) for fault in report.faults[: room.most_rows]]
    title = "Faults" + shown_of(len(items), len(report.faults) + report.faults_left_out)
    shown = Bullets(items[:_MOST_OPEN_FAULTS])
    if folded := items[_MOST_OPEN_FAULTS:]:
        return Section(title, [shown, Section("The other faults", [Bullets(folded)], "detail")])
    return Section(title, [shown])


def gaps_section(report: Report, room: Room) -> Section | None:
    """The longest gaps, in the order of their times."""
    if not report.gaps:
        return None
    labels = device_labels(report)
    longest = sorted(nlargest(room.most_rows, report.gaps, key=lambda gap: gap.duration_ns))
    total = len(report.gaps) + report.gaps_left_out
    title = "Times without samples" + shown_of(len(longest), total, "longest")
    is_routine = all(gap.reason == "starting" for gap in report.gaps)  # every run begins with such a gap
    weight: Weight = "detail" if is_routine or room.is_wide else "optional"
    return Section(title, [Bullets([_gap(gap, labels) for gap in longest])], weight)


def warnings_section(report: Report, room: Room) -> Section | None:
    """What the sampler warned of."""
    if not report.warnings:
        return None
    shown = report.warnings[: room.most_rows]
    title = "The sampler's warnings" + shown_of(len(shown), len(report.warnings))
    return Section(
        title, [Lines([shorten(warning, _MOST_WARNING_CHARACTERS) for warning in shown])], "detail"
    )


def _gap(gap: GapReport, labels: Mapping[str, str]) -> Text:
    """A gap, as "4.0s at 24.0s on GPU 1: the driver did not answer"."""
    words = f"{format_duration_ns(gap.duration_ns)} at {format_duration_ns(gap.start_ns)}"
    if gap.uuids:
        words += f" on {listing([_label(uuid, labels) for uuid in gap.uuids])}"
    reason = _GAP_REASONS.get(gap.reason, word(gap.reason))
    return Text(f"{words}: {reason}", Subject(gap.uuids, Stretch(gap.start_ns, gap.end_ns)))


def _fault(fault: Fault, labels: Mapping[str, str]) -> Text:
    """A fault with its device, its time, what is to blame, and the driver's message."""
    blame = _BLAMES.get(fault.blame, "from before the job" if fault.preexisting else "cause unknown")
    when = format_duration_ns(fault.time_ns)
    words = f"{_label(fault.uuid, labels)} at {when} ({blame}): {quoted(fault.message)}"
    return Text(words, Subject([fault.uuid], Stretch(fault.time_ns, fault.time_ns)))


def _label(uuid: str, labels: Mapping[str, str]) -> str:
    return labels[uuid] if uuid in labels else quoted(uuid)
