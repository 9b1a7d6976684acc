"""Selects the columns of the page's table of tests. Figure columns come from `TestFigure` declarations."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from ci_gpu.model.units import format_duration_ns
from ci_gpu.report.figures import TestFigure
from ci_gpu.report.names import device_labels
from ci_gpu.report.sections.amounts import amount
from ci_gpu.report.sections.tests import need_basis, outcome
from ci_gpu.report.types import TEST_FIGURES, Report, TestReport

# The first columns after the test's name. The other figures follow, in the order of their fields.
_FIRST_KEYS = (
    "memory_own_bytes",
    "memory_need_bytes",
    "needBasis",
    "outcome",
    "gpu",
    "start",
    "duration",
    "memory_start_bytes",
)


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
        TableColumn("gpu", "GPU", lambda test: labels.get(test.uuid, "") if test.uuid else ""),
        TableColumn("start", "Began", lambda test: format_duration_ns(test.start_ns)),
        TableColumn("duration", "Time", lambda test: format_duration_ns(test.duration_ns)),
    ]
    for name, figure in TEST_FIGURES.items():
        if figure.column and _is_worth_a_column(report, name, figure):
            columns.append(TableColumn(name, figure.column, partial(_figure_text, name, figure.unit)))
    return sorted(columns, key=_rank)


def _is_worth_a_column(report: Report, name: str, figure: TestFigure) -> bool:
    if figure.always_has_column:
        return True
    if figure.scope == "host":
        return report.host is not None
    return any(getattr(test, name) is not None for test in report.tests)


def _figure_text(name: str, unit: str, test: TestReport) -> str:
    return amount(getattr(test, name), unit)


def _rank(column: TableColumn) -> int:
    return _FIRST_KEYS.index(column.key) if column.key in _FIRST_KEYS else len(_FIRST_KEYS)
