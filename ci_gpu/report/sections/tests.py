"""The section on the job's tests."""

from collections.abc import Iterable, Iterator, Sequence
from heapq import nlargest
from itertools import chain
from operator import itemgetter

from ci_gpu.model.phrasing import count, quoted, word
from ci_gpu.model.units import GIB, format_duration_ns
from ci_gpu.report.blocks import Block, Cell, Name, Room, Section, Subject, Table, Text
from ci_gpu.report.ranks import distinct_test_count, rank_ranges
from ci_gpu.report.sections import host
from ci_gpu.report.sections.amounts import UNKNOWN, known_columns, shown_of, size
from ci_gpu.report.sections.rows_of_tests import TestRow, heaviest_rows, is_measured, weight
from ci_gpu.report.types import FixtureReport, Report, TestReport

_LEAST_NAMED_KEPT_BYTES = GIB
_NEED_PREFIXES = {"lower_bound": "at least ", "sampled": "about "}
# What a column means, by its header. Each fits one line of a terminal.
_MEANINGS = {
    "Own memory": "Own memory is the most that the test itself allocated, and freed again.",
    "Need": "Need is the least GPU memory in which the test can run by itself.",
    "Peak": "Peak is the most GPU memory that was in use during the test, with any cache.",
    "CPU": "The figures of the host are the whole job's while the test ran.",
}


def section(report: Report, room: Room) -> Section | None:
    """A table of the tests that use the most memory, with what its columns mean."""
    if not report.tests:
        return None
    shown = heaviest_rows(report.tests, room.most_rows)
    test_count = distinct_test_count(report.tests)
    blocks: list[Block] = []
    if shown:
        columns = _columns(report, shown, room)
        blocks.append(Table.of_columns(columns))
        blocks += [Text(meaning, tone="aside") for header, meaning in _MEANINGS.items() if header in columns]
        if any(row.is_uneven for row in shown):
            blocks.append(Text("A row for several ranks has the figures of the heaviest.", tone="aside"))
    else:
        blocks.append(Text(f"No reading of memory fell in any of the {count(test_count, 'test')}."))
    blocks += _most_kept(report)
    shown_count = sum(not row.continues_test for row in shown)
    extent = shown_of(shown_count, test_count, "heaviest") if shown else ""
    return Section(f"Tests{extent}", blocks, "optional")


def workers_section(report: Report, _room: Room) -> Section | None:
    """How many xdist workers fit on a device."""
    return Section("", [Text(report.xdist_advice)], "optional") if report.xdist_advice else None


def heaviest(report: Report, most: int) -> list[TestReport]:
    """The tests that use the most memory, ranked by own memory, or by need if own memory is unknown."""
    return nlargest(most, filter(is_measured, report.tests), key=weight)


def outcome(test: TestReport) -> str:
    """The test's outcome, in one word."""
    if test.outcome:
        return word(test.outcome, 10)
    return UNKNOWN if test.finished else "unfinished"


def need_basis(test: TestReport) -> str:
    """The basis of the test's need, as "lower bound", or "" if the need is unknown."""
    return word(test.memory_need_basis).replace("_", " ") if test.memory_need_basis else ""


def _columns(report: Report, rows: Sequence[TestRow], room: Room) -> dict[str, Sequence[Cell]]:
    tests = [row.test for row in rows]
    names: dict[str, Sequence[Cell]] = {
        "Test": ["" if row.continues_test else Name(row.test.id) for row in rows]
    }
    if any(row.ranks for row in rows):
        names["Rank"] = [rank_ranges(row.ranks) for row in rows]
    columns: dict[str, Sequence[Cell]] = {}
    columns["Outcome"] = list(map(outcome, tests))
    if room.is_wide:
        columns["Time"] = [format_duration_ns(test.duration_ns) for test in tests]
    columns["Own memory"] = [size(test.memory_own_bytes) for test in tests]
    columns["Need"] = list(map(_need, tests))
    columns = known_columns(columns)
    if room.is_wide or "Need" not in columns:
        columns["Peak"] = [size(test.memory_peak_bytes) for test in tests]
    if room.is_wide:
        columns["Used at start"] = [size(test.memory_start_bytes) for test in tests]
        columns["Used at end"] = [size(test.memory_end_bytes) for test in tests]
        columns |= host.use_columns(report, tests)
    return names | known_columns(columns)


def _need(test: TestReport) -> str:
    """The test's need with how sure it is, as "at least 4.0 GiB"."""
    if test.memory_need_bytes is None or test.memory_need_basis is None:
        return size(test.memory_need_bytes)
    return _NEED_PREFIXES.get(test.memory_need_basis, "") + size(test.memory_need_bytes)


def _most_kept(report: Report) -> Iterator[Text]:
    """Names the test or fixture that kept the most memory, if that was 1 GiB or more."""
    keepers: Iterable[FixtureReport | TestReport] = chain(report.fixtures, report.tests)
    kept = ((keeper.memory_kept_bytes, keeper.id) for keeper in keepers if keeper.memory_kept_bytes)
    kept_bytes, name = max(kept, key=itemgetter(0), default=(0, ""))
    if kept_bytes >= _LEAST_NAMED_KEPT_BYTES:
        yield Text(
            f"{quoted(name)} kept the most: {size(kept_bytes)} that it never freed.", Subject(tests=[name])
        )
