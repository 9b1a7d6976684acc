"""The failures that a test's run alone cannot clear, since it does not repeat what failed."""

from __future__ import annotations

import traceback
from typing import Any, Iterator, NamedTuple, Sequence

_SKIPPED = "It failed beside other tests, and was skipped when it was to be run alone."


class Failure(NamedTuple):
    """Of an attempt beside others."""

    text: str
    was_set_up: bool = False


def failure_of(reports: Sequence[Any]) -> Failure | None:
    failed = [report for report in reports if report.failed]
    text = "\n".join(report.longreprtext for report in failed)
    return Failure(text, all(report.when != "setup" for report in failed)) if failed else None


def uphold_if_skipped(failure: Failure, reports: Sequence[Any]) -> None:
    """Plugins skip a test that lacks the earlier tests it depends on, or that follows a failure."""
    for report in reports if failure.was_set_up else ():
        if report.when == "setup" and report.skipped:
            report.outcome, report.longrepr = "failed", f"{_SKIPPED}\n{failure.text}"
            vars(report).pop("wasxfail", None)


def is_of_other_tests(item: Any, call: Any) -> bool:
    """Whether the error is from tearing down a shared fixture that only earlier tests had asked for."""
    own_names = getattr(item, "fixturenames", ()) if call.when == "teardown" else ()
    return call.when != "call" and any(
        each.scope != "function" and each.argname not in own_names for each in _torn_down(call.excinfo.value)
    )


def _torn_down(error: BaseException) -> Iterator[Any]:
    """The definitions of fixtures. No hook tells which one's teardown raised."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code.co_name == "finish" and hasattr(frame.f_locals.get("self"), "argname"):
            yield frame.f_locals["self"]
    for each in getattr(error, "exceptions", ()):
        yield from _torn_down(each)
