"""The section on the time that processes took before their first tests."""

from collections.abc import Iterable
from operator import attrgetter

from ci_gpu.model.phrasing import count
from ci_gpu.model.units import NS_PER_S, format_duration_ns
from ci_gpu.report.blocks import Room, Section, Subject, Text
from ci_gpu.report.types import Report, StartUp, Stretch

_LEAST_SHOWN_NS = NS_PER_S


def section(report: Report, _room: Room) -> Section | None:
    """One sentence on imports and collection, unless they took under a second."""
    total_ns = _elapsed_ns(report.start_ups)
    if total_ns < _LEAST_SHOWN_NS or total_ns > report.duration_ns:
        return None
    slowest = max(report.start_ups, key=attrgetter("duration_ns"))
    took = f"took {format_duration_ns(total_ns)}, {total_ns / report.duration_ns:.0%} of the job"
    if len(report.start_ups) == 1:
        sentence = f"Imports and collection before the first test {took}."
    else:
        processes = count(len(report.start_ups), "process", "processes")
        sentence = (
            f"Imports and collection before the first test of {processes} {took}. "
            f"The slowest took {format_duration_ns(slowest.duration_ns)}."
        )
    when = Stretch(slowest.start_ns, slowest.start_ns + slowest.duration_ns)
    return Section("", [Text(sentence, Subject(when=when))], "optional")


def _elapsed_ns(start_ups: Iterable[StartUp]) -> int:
    """The time in which any process was starting. Ranks and workers that start together count once."""
    total_ns = 0
    counted_until_ns = 0
    for start_up in sorted(start_ups, key=attrgetter("start_ns")):
        end_ns = start_up.start_ns + start_up.duration_ns
        total_ns += max(0, end_ns - max(start_up.start_ns, counted_until_ns))
        counted_until_ns = max(counted_until_ns, end_ns)
    return total_ns
