"""The summary's section on packing: the time that it saved, and the tests that did not fit."""

from ci_gpu.model.phrasing import count, listing, quoted
from ci_gpu.model.units import format_duration_ns, format_size
from ci_gpu.report.blocks import Room, Section, Subject, Text
from ci_gpu.report.types import PackingReport, Report

_MAX_NAMED_TESTS = 8


def section(report: Report, room: Room) -> Section | None:
    """What `--pack` did."""
    packing = report.packing
    if packing is None:
        return None
    subject = Subject(tests=[*packing.passed_only_alone, *(test.id for test in packing.outgrown)])
    texts = [Text(line, subject) for line in lines(packing)]
    return Section("Packing", texts) if room.is_wide else Section("", texts, "optional")


def lines(packing: PackingReport) -> list[str]:
    """Writes the summary's sentences about packing."""
    sentences = [_time_sentence(packing)]
    if packing.alone_count:
        tests = count(packing.alone_count, "test")
        sentences.append(f"{tests} ran alone: new, marked to run alone, or too large to share a GPU.")
    if packing.passed_only_alone:
        names = [quoted(test_id) for test_id in packing.passed_only_alone]
        listed = listing(names, _MAX_NAMED_TESTS, packing.passed_only_alone_count)
        sentences.append(f"Passed only alone: {listed}. Memory ran out beside other tests.")
    if packing.outgrown:
        growths = [
            f"{quoted(test.id)} ({format_size(test.booked_bytes)} to {format_size(test.need_bytes)})"
            for test in packing.outgrown
        ]
        listed = listing(growths, _MAX_NAMED_TESTS, packing.outgrown_count)
        sentences.append(f"Needed more memory than was booked: {listed}.")
    return sentences


def _time_sentence(packing: PackingReport) -> str:
    """Says how long the packed tests took, and how much that saved where it is known."""
    packed = f"Packing ran {count(packing.test_count, 'test')} in {format_duration_ns(packing.duration_ns)}"
    if packing.in_a_row_ns is None or packing.alone_count == packing.test_count:
        return f"{packed}."
    saved_ns = packing.in_a_row_ns - packing.duration_ns
    difference = format_duration_ns(abs(saved_ns))
    if packing.is_estimate:  # The serial time is only a lower bound, so report a saving but never a loss.
        if saved_ns <= 0:
            return f"{packed}."
        return f"{packed}: at least {difference} less than in a row on main."
    serial_duration = format_duration_ns(packing.in_a_row_ns)
    direction = "less" if saved_ns >= 0 else "more"
    return f"{packed}: {difference} {direction} than the {serial_duration} that they take in a row on main."
