"""Renders a comparison as a page or as JSON."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Literal

from ci_gpu.baseline.comparing.change import Change, Metric
from ci_gpu.baseline.comparing.comparison import OTHER_DEVICES, Comparison
from ci_gpu.baseline.figures import FIGURES, Figures
from ci_gpu.baseline.summary import BaselineComparison, changes_report
from ci_gpu.model.units import format_duration, format_size
from ci_gpu.report.blocks import Block, Cell, Name, Section, Table, Text
from ci_gpu.report.ranks import on_rank
from ci_gpu.report.sections import changes as changes_wording
from ci_gpu.report.sections.amounts import UNKNOWN, known_columns, percent, shown_of
from ci_gpu.report.sections.headline import SIMULATED

_FORMATS: dict[Metric, Callable[[float], str]] = {"memory_bytes": format_size, "duration_s": format_duration}
_LISTED_FIELDS = [name for name, figure in FIGURES.items() if figure.is_listed]
_HEADERS = ("Memory", "Change", "Time", "Change", "Utilization")
_MIN_SHOWN_SHARE = 0.005  # A smaller relative change would be printed as 0%.


def comparison_json(comparison: Comparison) -> dict[str, object]:
    """Returns the members of a comparison's JSON object. Long lists are returned as iterators."""
    return {
        "simulated": comparison.simulated,
        "warnings": _warnings(comparison),
        "baseline_runs": comparison.baseline_runs,
        "job": _change_json(comparison.job),
        "phases": map(_change_json, comparison.phases),
        "tests": map(_change_json, comparison.tests),
        "shared": map(_change_json, comparison.shared),
    }


def comparison_blocks(comparison: Comparison, max_rows: int) -> Iterator[Block]:
    """Yields the page of a comparison, with at most `max_rows` rows in each table.

    A comparison with a baseline shows only the changes that exceed noise. A comparison with a single run
    shows tables of all figures.
    """
    if comparison.simulated:
        yield Text(SIMULATED)
    if comparison.baseline_runs is None:
        yield from _tables_of_figures(comparison, max_rows)
        return
    yield from (Text(f"Warning: {warning}") for warning in comparison.warnings)
    changes = changes_report(BaselineComparison(comparison))
    yield Text(changes_wording.title(changes))
    yield from map(Text, changes_wording.lines(changes, max_rows))


def _warnings(comparison: Comparison) -> list[str]:
    cuts = [f"{cut}, so its figures are not those of a whole job" for cut in comparison.cuts]
    # Omit a mismatch of devices, because the hardware warning already reports it.
    mismatches = [reason for reason in comparison.mismatches if not reason.startswith(OTHER_DEVICES)]
    reasons = (*cuts, *mismatches, *comparison.omissions)
    return [*comparison.warnings, *(f"{reason[0].upper()}{reason[1:]}." for reason in reasons)]


def _only_in(change: Change) -> Literal["base", "new"] | None:
    if not change.base:
        return "new"
    return None if change.new else "base"


def _change_json(change: Change) -> dict[str, object]:
    name_key = "id" if change.kind == "test" else "name"
    members: dict[str, object] = {"kind": change.kind, name_key: change.name, "only_in": _only_in(change)}
    if change.rank is not None:
        members["rank"] = change.rank
    base, new = change.sides()
    for field in _LISTED_FIELDS:
        difference = _difference(base, new, field)
        members[field] = {"base": getattr(base, field), "new": getattr(new, field), "change": difference}
    members["memory_change"] = _direction(change.real_growth("memory_bytes"))
    members["time_change"] = _direction(change.real_growth("duration_s"))
    return members


def _difference(base: Figures, new: Figures, field: str) -> float | None:
    before: float | None = getattr(base, field)
    now: float | None = getattr(new, field)
    if before is None or now is None:
        return None
    if field == "memory_peak_bytes" and {base.memory_basis, new.memory_basis} == {"process", "device"}:
        return None
    return round(now - before, 3)


def _direction(growth: float) -> str | None:
    if not growth:
        return None
    return "grew" if growth > 0 else "fell"


def _tables_of_figures(comparison: Comparison, max_rows: int) -> Iterator[Block]:
    yield from (Text(f"Warning: {warning}") for warning in _warnings(comparison))
    yield Section("From the base to the new run", [_table("Job", [_cells(comparison.job)])])
    yield from _tables("Phase", comparison.phases, max_rows)
    yield from _tables("Test", comparison.tests, max_rows)
    if rows := list(map(_shared_cells, comparison.shared[:max_rows])):
        title = "Shared fixtures, kept memory and single ranks" + shown_of(len(rows), len(comparison.shared))
        yield Section(title, [Table(("Test or fixture", "Figure", "Memory", "Change"), rows)])


def _tables(noun: str, changes: Sequence[Change], max_rows: int) -> Iterator[Section]:
    """Yields up to three tables: entries in both runs, new entries, and vanished entries."""
    for title, side in (
        (f"{noun}s, the largest change first", None),
        (f"New {noun.lower()}s", "new"),
        (f"Vanished {noun.lower()}s", "base"),
    ):
        group = (change for change in changes if _only_in(change) == side)
        if rows := list(map(_cells, islice(group, max_rows))):
            total = len(rows) + sum(1 for _ in group)
            yield Section(title + shown_of(len(rows), total), [_table(noun, rows)])


def _table(noun: str, rows: Sequence[Sequence[Cell]]) -> Table:
    """Makes a table from rows of `_cells`. Utilization is left out if it is nearly all unknown."""
    utilizations = [row[-1] for row in rows]
    if known_columns({"Utilization": utilizations}):
        return Table((noun, *_HEADERS), rows)
    return Table((noun, *_HEADERS[:-1]), [row[:-1] for row in rows])


def _cells(change: Change) -> list[Cell]:
    base, new = change.sides()
    return [
        Name(change.name),
        _before_and_now(change, *change.memory_bytes(), format_size),
        _growth(change, "memory_bytes"),
        _before_and_now(change, base.duration_s, new.duration_s, format_duration),
        _growth(change, "duration_s"),
        _before_and_now(change, base.utilization_mean, new.utilization_mean, percent),
    ]


def _shared_cells(change: Change) -> list[Cell]:
    figure = "kept" if change.is_of_kept_memory else "own"
    sizes = _before_and_now(change, *change.memory_bytes(), format_size)
    return [Name(change.name + on_rank(change.rank)), figure, sizes, _growth(change, "memory_bytes")]


def _before_and_now(
    change: Change, before: float | None, now: float | None, show: Callable[[float], str]
) -> str:
    """Formats two values as in "1 GiB to 2 GiB", or one value if they look equal or a side is missing."""
    before_text = UNKNOWN if before is None else show(before)
    now_text = UNKNOWN if now is None else show(now)
    if not change.new:
        return before_text
    if not change.base or before_text == now_text:
        return now_text
    return f"{before_text} to {now_text}"


def _growth(change: Change, metric: Metric) -> str:
    """Formats a change as in "+1 GiB (+50%)", or in words where a number would be misleading."""
    if not change.is_in_both:
        return "added" if change.new else "removed"
    move = change.move(metric)
    if not move:
        return UNKNOWN
    show = _FORMATS[metric]
    growth = move.new - move.base
    if not growth:
        return "none"
    if show(abs(growth)) == show(0):
        return "about none"
    if not move.sure_growth or not change.is_judged(metric):
        return "not comparable"
    text = ("+" if growth > 0 else "-") + show(abs(growth))
    if move.base and abs(growth / move.base) > _MIN_SHOWN_SHARE:
        text += f" ({growth / move.base:+.0%})"
    return text
