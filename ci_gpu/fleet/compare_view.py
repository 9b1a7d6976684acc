"""A comparison in each format."""

from collections.abc import Callable, Iterator, Sequence
from itertools import compress, islice

from ci_gpu.baseline.change import METRICS, Change, Metric
from ci_gpu.baseline.comparison import Comparison
from ci_gpu.baseline.summary import Against, changes_report
from ci_gpu.fleet.page import Block, Table
from ci_gpu.model.units import format_duration, format_size
from ci_gpu.report.sections import changes as changes_wording
from ci_gpu.report.sections.wording import SIMULATED, UNKNOWN, percent, shown_of

_FORMATS: dict[Metric, Callable[[float], str]] = {"memory_bytes": format_size, "duration_s": format_duration}
_FIELDS = (
    "memory_own_bytes",
    "memory_kept_bytes",
    "memory_need_bytes",
    "memory_peak_bytes",
    "duration_s",
    "utilization_mean",
)
_HEADERS = ("Memory", "Change", "Time", "Change", "Utilization")


def warnings_of(comparison: Comparison) -> list[str]:
    cuts = [
        f"{why[0].upper()}{why[1:]}, so its figures are not those of a whole job." for why in comparison.cuts
    ]
    # Between two runs, the warning on their hardware has told of it.
    mismatches = [why for why in comparison.mismatches if not why.startswith("the base ran on")]
    reasons = (*mismatches, *comparison.omissions)
    return [*comparison.warnings, *cuts, *(f"{why[0].upper()}{why[1:]}." for why in reasons)]


def comparison_json(comparison: Comparison) -> dict[str, object]:
    return {
        "simulated": comparison.simulated,
        "warnings": warnings_of(comparison),
        "baseline_runs": comparison.baseline_runs,
        "job": _change_json(comparison.job),
        "phases": map(_change_json, comparison.phases),
        "tests": map(_change_json, comparison.tests),
        "shared": map(_change_json, comparison.shared),
    }


def _change_json(change: Change) -> dict[str, object]:
    members: dict[str, object] = {
        "kind": change.kind,
        "id" if change.kind == "test" else "name": change.name,
        "only_in": "new" if not change.base else "base" if not change.new else None,
    }
    base, new = change.sides()
    for field in _FIELDS:
        before = getattr(base, field)
        now = getattr(new, field)
        is_alike = field != "memory_peak_bytes" or {base.memory_basis, new.memory_basis} != {
            "process",
            "device",
        }
        growth = round(now - before, 3) if before is not None and now is not None and is_alike else None
        members[field] = {"base": before, "new": now, "change": growth}
    for metric, key in zip(METRICS, ("memory_change", "time_change"), strict=True):
        growth = change.real_growth(metric)
        members[key] = "grew" if growth > 0 else "fell" if growth else None
    return members


def comparison_blocks(comparison: Comparison, most: int) -> Iterator[Block]:
    if comparison.simulated:
        yield SIMULATED
    if comparison.baseline_runs is not None:
        yield from (f"Warning: {warning}" for warning in comparison.warnings)
        changes = changes_report(Against(comparison))
        yield changes_wording.title(changes)
        yield from changes_wording.lines(changes, most)
        return
    yield from (f"Warning: {warning}" for warning in warnings_of(comparison))
    yield Table("From the base to the new run", ("Job", *_HEADERS), [_cells(comparison.job)])
    yield from _tables("Phase", comparison.phases, most)
    yield from _tables("Test", comparison.tests, most)
    if rows := list(map(_shared_cells, comparison.shared[:most])):
        title = "Shared fixtures and kept memory" + shown_of(len(rows), len(comparison.shared))
        yield Table(title, ("Test or fixture", "Figure", "Memory", "Change"), rows)


def _tables(noun: str, changes: Sequence[Change], most: int) -> Iterator[Table]:
    for title, sides in (
        (f"{noun}s, the largest change first", (True, True)),
        (f"New {noun.lower()}s", (False, True)),
        (f"Vanished {noun.lower()}s", (True, False)),
    ):
        group = (change for change in changes if (bool(change.base), bool(change.new)) == sides)
        if rows := list(map(_cells, islice(group, most))):
            yield Table(
                title + shown_of(len(rows), len(rows) + sum(1 for _ in group)), (noun, *_HEADERS), rows
            )


def _cells(change: Change) -> list[str]:
    base, new = change.sides()
    return [
        change.name,
        _both(change, change.memory_bytes(), format_size),
        _growth(change, "memory_bytes"),
        _both(change, (base.duration_s, new.duration_s), format_duration),
        _growth(change, "duration_s"),
        _both(change, (base.utilization_mean, new.utilization_mean), percent),
    ]


def _shared_cells(change: Change) -> list[str]:
    figure = "kept" if change.is_of_kept_memory else "own"
    sizes = _both(change, change.memory_bytes(), format_size)
    return [change.name, figure, sizes, _growth(change, "memory_bytes")]


def _both(change: Change, values: Sequence[float | None], show: Callable[[float], str]) -> str:
    present = compress(values, (change.base, change.new))
    return " to ".join(dict.fromkeys(UNKNOWN if value is None else show(value) for value in present))


def _growth(change: Change, metric: Metric) -> str:
    if not (change.base and change.new):
        return "added" if change.new else "removed"
    move = change.move(metric)
    show = _FORMATS[metric]
    if not move:
        return UNKNOWN
    growth = move.new - move.base
    if not growth:
        return "none"
    if show(abs(growth)) == show(0):
        return "about none"
    if not move.sure_growth or not change.is_judged(metric):
        return "not comparable"
    share = f" ({growth / move.base:+.0%})" if move.base and abs(growth / move.base) > 0.005 else ""
    return f"{'+' if growth > 0 else '-'}{show(abs(growth))}{share}"
