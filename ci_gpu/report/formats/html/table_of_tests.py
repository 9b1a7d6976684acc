"""Selects the columns of the page's table of tests. Figure columns come from `TestFigure` declarations."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from ci_gpu.model.meters import known
from ci_gpu.model.units import format_duration, format_duration_ns, format_size
from ci_gpu.report.figures import TestFigure
from ci_gpu.report.formats.html.packed_tests import own_uuids
from ci_gpu.report.names import device_labels
from ci_gpu.report.ranks import has_ranks
from ci_gpu.report.sections.amounts import UNKNOWN, amount
from ci_gpu.report.sections.host import memory_title
from ci_gpu.report.sections.tests import need_basis, outcome
from ci_gpu.report.types import TEST_FIGURES, ChangesReport, Report, TestReport

# The first columns after the test's name. The other figures follow, in the order of their fields.
_FIRST_KEYS = (
    "rank",
    "memory_own_bytes",
    "memory_need_bytes",
    "needBasis",
    "mainMemory",
    "memoryChange",
    "outcome",
    "gpu",
    "start",
    "duration",
    "mainDuration",
    "durationChange",
    "memory_start_bytes",
)
_MOST_LISTED_OF_ALL_DEVICES = 2


class TableColumn(NamedTuple):
    """One column of the table of tests."""

    key: str  # the test property that `table.js` uses to fill and sort the column
    title: str
    text_of: Callable[[TestReport], str]  # formats the cell in the static rows, which need no scripts


def table_columns(report: Report) -> list[TableColumn]:
    """The columns that follow a test's name, in their order."""
    labels = device_labels(report)
    columns = [
        TableColumn("needBasis", "Basis", need_basis),
        TableColumn("outcome", "Outcome", outcome),
        TableColumn("gpu", "GPU", partial(_devices_text, labels)),
        TableColumn("start", "Began", lambda test: format_duration_ns(test.start_ns)),
        TableColumn("duration", "Time", lambda test: format_duration_ns(test.duration_ns)),
    ]
    if has_ranks(report.tests):
        columns.append(TableColumn("rank", "Rank", lambda test: "" if test.rank is None else str(test.rank)))
    for name, figure in TEST_FIGURES.items():
        if figure.column and _is_worth_a_column(report, name, figure):
            title = memory_title(report) if name == "host_memory_peak_bytes" else figure.column
            columns.append(TableColumn(name, title, partial(_figure_text, name, figure.unit)))
    if report.baseline and report.baseline.tests:
        columns += _columns_on_main(report.baseline)
    return sorted(columns, key=_position)


def _devices_text(labels: Mapping[str, str], test: TestReport) -> str:
    """Names a test's devices in the same way as `cellContents` in table.js."""
    own_labels = known(map(labels.get, own_uuids(test)))
    if len(own_labels) == len(labels) > _MOST_LISTED_OF_ALL_DEVICES:
        return f"all {len(labels)}"
    return ", ".join(own_labels)


def _columns_on_main(baseline: ChangesReport) -> list[TableColumn]:
    """Main's figures and the changes. Their cells are empty for a test that was not compared."""
    by_id = {test.id: test for test in baseline.tests}

    def column(key: str, title: str, field: str, describe: Callable[[float], str]) -> TableColumn:
        def text_of(test: TestReport) -> str:
            if test.id not in by_id:
                return ""
            value = getattr(by_id[test.id], field)
            return UNKNOWN if value is None else describe(value)

        return TableColumn(key, title, text_of)

    columns = [
        column("mainMemory", "Memory on\u00a0main", "memory_bytes", format_size),
        column("memoryChange", "Memory change", "memory_growth_bytes", partial(_signed, format_size)),
    ]
    if baseline.are_times_compared:
        columns += [
            column("mainDuration", "Time on\u00a0main", "duration_s", format_duration),
            column("durationChange", "Time change", "duration_growth_s", partial(_signed, format_duration)),
        ]
    return columns


def _signed(describe: Callable[[float], str], change: float) -> str:
    """Formats a change in the same way as `formatChange` in table.js."""
    if change == 0:
        return "none"
    sign = "+" if change > 0 else "\N{MINUS SIGN}"
    return sign + describe(abs(change))


def _is_worth_a_column(report: Report, name: str, figure: TestFigure) -> bool:
    if figure.always_has_column:
        return True
    if figure.scope == "host":
        return report.host is not None
    return any(getattr(test, name) is not None for test in report.tests)


def _figure_text(name: str, unit: str, test: TestReport) -> str:
    return amount(getattr(test, name), unit)


def _position(column: TableColumn) -> int:
    return _FIRST_KEYS.index(column.key) if column.key in _FIRST_KEYS else len(_FIRST_KEYS)
