"""The section on changes against a baseline. The views across jobs share its sentences."""

from collections.abc import Sequence

from ci_gpu.model.phrasing import count, listing, quoted
from ci_gpu.model.units import format_duration, format_size
from ci_gpu.report.blocks import Block, Bullets, Room, Section, Subject, Text
from ci_gpu.report.ranks import on_rank
from ci_gpu.report.reserved_names import KEPT_BY_JOB
from ci_gpu.report.types import ChangeReport, ChangesReport, Report

_MOST_NAMED_TESTS = 3
_MOST_OPEN_CHANGES = 5


def section(report: Report, room: Room) -> Section | None:
    """What changed against main. All but the first few changes are details."""
    baseline = report.baseline
    if baseline is None:
        return None
    changes = _changes(baseline, room.most_rows)
    shown = changes[:_MOST_OPEN_CHANGES]
    folded = changes[_MOST_OPEN_CHANGES:]
    if folded:
        folded += _count_of_others(baseline, room.most_rows)
    else:
        shown += _count_of_others(baseline, room.most_rows)
    shown += _new_and_vanished(baseline)
    blocks: list[Block] = [Text(title(baseline))]
    if shown:
        blocks.append(Bullets(shown))
    if folded:
        blocks.append(Section("The other changes", [Bullets(folded)], "detail"))
    return Section("Against main", blocks) if room.is_wide else Section("", blocks, "optional")


def title(report: ChangesReport) -> str:
    """Summarizes the comparison in one sentence."""
    if not report.baseline_runs:
        return f"Not compared with main: {report.problem}."
    changes = count(report.change_count, "change")
    if report.problem:
        found = f"{changes} so far" if report.change_count else "Cannot tell what changed"
        return f"{found} {_against_main(report)}: {report.problem}."
    found = changes if report.change_count else "No change"
    return f"{found} {_against_main(report)}."


def lines(report: ChangesReport, most: int) -> list[str]:
    """Describes up to `most` changes, followed by the new and the vanished tests."""
    texts = [*_changes(report, most), *_count_of_others(report, most), *_new_and_vanished(report)]
    return [text.words for text in texts]


def describe(change: ChangeReport) -> str:
    """Says in one sentence what has changed, and by how much."""
    amount = "more" if change.new > change.base else "less"
    if change.base:
        amount = f"{abs(change.new / change.base - 1):.0%} {amount}"
    if change.metric == "memory_bytes":
        verb = "keeps" if (change.kind, change.name) == ("job", KEPT_BY_JOB) else "needs"
        what = f"{verb} {amount} memory"
        figures = f"{format_size(change.base)} to {format_size(change.new)}"
    else:
        what = f"takes {amount} time"
        figures = f"{format_duration(change.base)} to {format_duration(change.new)}"
    return f"{_what_changed(change)} {what} than on main: {figures}."


def has_growth(report: ChangesReport | None) -> bool:
    """Whether any memory or time has grown."""
    if report is None:
        return False
    return any(change.new > change.base for change in report.changes)


def _against_main(report: ChangesReport) -> str:
    runs = count(report.baseline_runs, "run")
    if not report.are_times_compared:
        runs += ", too few to compare times"
    shards = f" in {report.shards}" if report.shards else ""
    return f"against main ({runs}){shards}"


def _changes(report: ChangesReport, most: int) -> list[Text]:
    texts = []
    for change in report.changes[:most]:
        subject = Subject(tests=[change.name]) if change.kind == "test" else None
        texts.append(Text(describe(change), subject))
    return texts


def _count_of_others(report: ChangesReport, most: int) -> list[Text]:
    other_count = report.change_count - len(report.changes[:most])
    if other_count <= 0:
        return []
    where = " The HTML report's table of tests has each test's change." if report.tests else ""
    return [Text(f"And {other_count:,} more.{where}")]


def _new_and_vanished(report: ChangesReport) -> list[Text]:
    texts = []
    if report.new_tests:
        texts.append(_list_of_tests("new test", report.new_tests, report.new_test_count))
    if report.vanished_tests:
        texts.append(_list_of_tests("vanished test", report.vanished_tests, report.vanished_test_count))
    return texts


def _list_of_tests(noun: str, ids: Sequence[str], total: int) -> Text:
    names = listing(list(map(quoted, ids)), _MOST_NAMED_TESTS, total)
    return Text(f"{count(total, noun)}: {names}.", Subject(tests=ids[:_MOST_NAMED_TESTS]))


def _what_changed(change: ChangeReport) -> str:
    name = quoted(change.name)
    by_kind = {"job": "The job", "phase": f"Phase {name}", "fixture": f"Fixture {name}"}
    return by_kind.get(change.kind, name + on_rank(change.rank))
