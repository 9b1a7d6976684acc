"""What packing did, as sentences."""

from ci_gpu.model.units import format_duration_ns, format_size
from ci_gpu.report.names import count, listing, quoted
from ci_gpu.report.types import PackingReport

_MOST_NAMED = 8


def lines(packing: PackingReport) -> list[str]:
    """The summary's sentences about packing."""
    found = [_time(packing)]
    if packing.alone_count:
        found.append(
            f"{count(packing.alone_count, 'test')} ran alone: no history, marked so, or too large to share."
        )
    if ids := packing.passed_only_alone:
        named = listing(list(map(quoted, ids)), _MOST_NAMED, packing.passed_only_alone_count)
        found.append(f"Passed only alone: {named}.")
    if packing.outgrown:
        tests = [
            f"{quoted(test.id)} ({format_size(test.booked_bytes)} to {format_size(test.need_bytes)})"
            for test in packing.outgrown
        ]
        found.append(
            f"Outgrew the need that was booked: {listing(tests, _MOST_NAMED, packing.outgrown_count)}."
        )
    return found


def _time(packing: PackingReport) -> str:
    packed = f"Packing ran {count(packing.test_count, 'test')} in {format_duration_ns(packing.duration_ns)}"
    if packing.in_a_row_ns is None or packing.alone_count == packing.test_count:
        return f"{packed}."
    saved_ns = packing.in_a_row_ns - packing.duration_ns
    difference = format_duration_ns(abs(saved_ns))
    if packing.is_estimate:
        return (
            f"{packed}: at least {difference} less than in a row on main." if saved_ns > 0 else f"{packed}."
        )
    in_a_row = format_duration_ns(packing.in_a_row_ns)
    direction = "less" if saved_ns >= 0 else "more"
    return f"{packed}: {difference} {direction} than the {in_a_row} that they take in a row on main."
