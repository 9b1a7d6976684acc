"""The changes against a baseline, as sentences."""

from collections.abc import Callable

from ci_gpu.model.units import format_duration, format_size
from ci_gpu.report.names import count, listing, quoted
from ci_gpu.report.types import ChangeReport, ChangesReport

KEPT_BY_JOB = "(kept memory)"  # stands as the job's name for all that one of its processes keeps


def title(report: ChangesReport) -> str:
    """All that there is to say, if nothing has changed."""
    if not report.baseline_runs:
        return f"Not compared with main: {report.problem}."
    runs = count(report.baseline_runs, "run") + ("" if report.are_times_compared else ", too few for times")
    against = f"against main ({runs})" + (f" in {report.shards}" if report.shards else "")
    if report.problem:
        found = (
            count(report.change_count, "change") + " so far"
            if report.change_count
            else "Cannot tell what changed"
        )
        return f"{found} {against}: {report.problem}."
    return f"{count(report.change_count, 'change') if report.change_count else 'No change'} {against}."


def lines(report: ChangesReport, most: int) -> list[str]:
    found = list(map(describe, report.changes[:most]))
    found += [f"And {report.change_count - len(found):,} more."] if report.change_count > len(found) else []
    for ids, total, noun in (
        (report.new_tests, report.new_test_count, "new test"),
        (report.vanished_tests, report.vanished_test_count, "vanished test"),
    ):
        if ids:
            found.append(f"{count(total, noun)}: {listing(list(map(quoted, ids)), 3, total)}.")
    return found


def describe(change: ChangeReport) -> str:
    """One change, as a sentence."""
    name = quoted(change.name)
    who = {"job": "The job", "phase": f"Phase {name}", "fixture": f"Fixture {name}"}.get(change.kind, name)
    share = f"{abs(change.new / change.base - 1):.0%} " if change.base else ""
    way = "more" if change.new > change.base else "less"
    show: Callable[[float], str]
    verb, noun, show = (
        ("needs", "memory", format_size)
        if change.metric == "memory_bytes"
        else ("takes", "time", format_duration)
    )
    if change.kind == "job" and change.name == KEPT_BY_JOB:
        verb = "keeps"
    return f"{who} {verb} {share}{way} {noun} than on main: {show(change.base)} to {show(change.new)}."


def has_growth(report: ChangesReport | None) -> bool:
    return bool(report and any(change.new > change.base for change in report.changes))
