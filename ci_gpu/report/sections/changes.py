"""Puts the changes against a baseline into sentences."""

from collections.abc import Sequence

from ci_gpu.model.units import format_duration, format_size
from ci_gpu.report.names import count, listing, quoted
from ci_gpu.report.ranks import on_rank
from ci_gpu.report.reserved_names import KEPT_BY_JOB
from ci_gpu.report.types import ChangeReport, ChangesReport

_MOST_NAMED_TESTS = 3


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
    sentences = list(map(describe, report.changes[:most]))
    if report.change_count > len(sentences):
        sentences.append(f"And {report.change_count - len(sentences):,} more.")
    if report.new_tests:
        sentences.append(_list_of_tests("new test", report.new_tests, report.new_test_count))
    if report.vanished_tests:
        sentences.append(_list_of_tests("vanished test", report.vanished_tests, report.vanished_test_count))
    return sentences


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
    return f"{_subject(change)} {what} than on main: {figures}."


def has_growth(report: ChangesReport | None) -> bool:
    """Whether any memory or time has grown."""
    if report is None:
        return False
    return any(change.new > change.base for change in report.changes)


def _against_main(report: ChangesReport) -> str:
    runs = count(report.baseline_runs, "run")
    if not report.are_times_compared:
        runs += ", too few for times"
    shards = f" in {report.shards}" if report.shards else ""
    return f"against main ({runs}){shards}"


def _list_of_tests(noun: str, ids: Sequence[str], total: int) -> str:
    return f"{count(total, noun)}: {listing(list(map(quoted, ids)), _MOST_NAMED_TESTS, total)}."


def _subject(change: ChangeReport) -> str:
    name = quoted(change.name)
    by_kind = {"job": "The job", "phase": f"Phase {name}", "fixture": f"Fixture {name}"}
    return by_kind.get(change.kind, name + on_rank(change.rank))
