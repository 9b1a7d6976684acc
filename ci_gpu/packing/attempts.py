"""Decides which attempt at a test counts.

A test earns a second attempt only if it was refused memory while another test ran. pytest then never sees the
first one's reports, and the shared fixtures stay set up between the two.
"""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Callable, Generator

import pytest

from ..inprocess.marker import Marker
from ..inprocess.real import calls
from .held_reports import hold_reports
from .item_state import ItemSnapshot, shared_fixtures_kept
from .refusals import REFUSALS, kind_of_error
from .wrappers import outer_wrapper

if TYPE_CHECKING:
    from _pytest.fixtures import SubRequest

_ERROR_KIND = "ci_gpu_error_kind"  # an attribute of a report, so that it comes back from a forked test


class TestAttempt:
    """One attempt at a test, with the reports that are held back until it is known to count."""

    def __init__(
        self, item: pytest.Item, first: TestAttempt | None = None, *, is_final: bool = False
    ) -> None:
        """A second attempt is given the `first`. One that `is_final` counts whatever happens in it."""
        self.item = item
        self.first = first
        self.snapshot = ItemSnapshot(item)
        self.held_reports: list[pytest.TestReport] = []
        self.fixture_resets: list[Callable[[], None]] = []  # of shared fixtures that failed or were refused
        self._starts_final = is_final
        self.start()

    def start(self) -> None:
        """Forgets what was judged so far.

        A plugin such as pytest-rerunfailures runs a test several times within one attempt. Only the last of
        those runs is judged.
        """
        self.is_final = self._starts_final
        self.will_be_repeated = False
        self.has_refusal_error = False
        self.tears_down_shared_fixtures = False

    def was_refused(self, refusal_count: int) -> bool:
        """Whether the test was refused memory, by its errors or by the allocator's count of refusals."""
        return self.has_refusal_error or refusal_count > 0

    def reports_that_count(self) -> list[pytest.TestReport]:
        """This attempt's held reports, or the first attempt's if a skip would hide that one's failure."""
        first = self.first
        if first is None:
            return self.held_reports
        has_first_failed = any(report.failed for report in first.held_reports)
        if has_first_failed and any(map(_is_skip_of_whole_test, self.held_reports)):
            return _with_failed_teardown(first.held_reports, self.held_reports)
        return self.held_reports


class AttemptJudge:
    """A pytest plugin that watches each attempt, and holds its reports until it is known to count."""

    def __init__(self, config: pytest.Config, marker: Marker, ran_concurrently: Callable[[], bool]) -> None:
        self._marker = marker
        self._ran_concurrently = ran_concurrently
        self._attempt: TestAttempt | None = None
        self._pid = calls.getpid()
        hold_reports(config, self._hold)

    def begin(self, attempt: TestAttempt) -> None:
        """Starts to watch an attempt that pytest is about to run."""
        self._attempt = attempt

    def end(self, attempt: TestAttempt, *, was_interrupted: bool) -> None:
        """Stops watching an attempt, and logs its remaining reports unless a second attempt follows."""
        if was_interrupted or not attempt.will_be_repeated:
            self._log(attempt)
        self._attempt = None

    def prepare_repeat(self, first: TestAttempt) -> None:
        """Undoes a first attempt, and frees the memory that it has left."""
        for reset in reversed(first.fixture_resets):
            with suppress(Exception, pytest.fail.Exception, pytest.skip.Exception):
                reset()
        first.fixture_resets.clear()
        with suppress(Exception):
            first.snapshot.restore()
            self._marker.counters.refresh()

    def pytest_runtest_logstart(self) -> None:
        """Starts the judging afresh for each run of the test."""
        if attempt := self._watched_attempt():
            attempt.start()

    @outer_wrapper
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[object], request: SubRequest
    ) -> Generator[None, object, object]:
        """Notes each shared fixture that fails or is refused memory, so that it can be set up again.

        pytest would otherwise give the second attempt the same cached error, or the same fallback.
        """
        attempt = self._watched_attempt()
        if attempt is None or fixturedef.scope == "function":
            return (yield)
        reset = partial(fixturedef.finish, request)
        earlier_refusals = self._marker.counters.count_refusals()
        try:
            value = yield
        except BaseException:
            attempt.fixture_resets.append(reset)
            raise
        if self._marker.counters.count_refusals() > earlier_refusals:
            attempt.fixture_resets.append(reset)
        return value

    @outer_wrapper
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        """Labels a report with the kind of its error, and judges the attempt by it."""
        report = yield
        if self._attempt and call.excinfo:
            _label_with_error_kind(report, call.excinfo.value)
        # A plugin that runs tests its own way may log their reports only later, so this cannot wait for that.
        if attempt := self._watched_attempt():
            self._judge(attempt, report)
        return report

    @outer_wrapper
    def pytest_runtest_teardown(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, object, object]:
        """Keeps the shared fixtures for a second attempt, if this test is the last to need some."""
        attempt = self._watched_attempt()
        if attempt is None or _are_siblings(item, nextitem):
            return (yield)
        attempt.will_be_repeated = self._earns_repeat(attempt, self._marker.counters.count_refusals())
        if attempt.will_be_repeated:
            with shared_fixtures_kept(item):
                return (yield)
        attempt.tears_down_shared_fixtures = True
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logfinish(self) -> None:
        """Decides whether a second attempt follows, and otherwise logs the reports that count."""
        attempt = self._watched_attempt()
        if attempt is None:
            return
        if any(str(report.outcome) == "rerun" for report in attempt.held_reports):
            self._log(attempt)  # pytest-rerunfailures runs it again
            return
        self._marker.measure_test()
        attempt.will_be_repeated |= self._earns_repeat(attempt, self._marker.counters.refusals)
        if attempt.will_be_repeated:
            self._marker.note_repeated()
            return
        attempt.held_reports = attempt.reports_that_count()
        self._log(attempt)

    def _watched_attempt(self) -> TestAttempt | None:
        """The running attempt, unless this is a fork of the process that makes it."""
        return self._attempt if calls.getpid() == self._pid else None

    def _hold(self, report: pytest.TestReport) -> bool:
        """Keeps a report back if its attempt may yet be repeated, and says whether it has."""
        attempt = self._watched_attempt()
        if attempt is None:
            return False
        self._judge(attempt, report)
        if attempt.is_final:
            self._log(attempt)  # at once, so that `-x` stops where it would without packing
            return False
        self._marker.pytest_runtest_logreport(report)  # its measuring goes by when each report is made
        attempt.held_reports.append(report)
        return True

    def _judge(self, attempt: TestAttempt, report: pytest.TestReport) -> None:
        """Notes a refusal, or makes the attempt final if this is a failure that no refusal explains."""
        if attempt.will_be_repeated:
            return
        if getattr(report, _ERROR_KIND, None) in REFUSALS:
            attempt.has_refusal_error = True
        elif report.failed:
            attempt.is_final |= not self._may_follow_from_a_refusal(attempt, report)

    def _may_follow_from_a_refusal(self, attempt: TestAttempt, failure: pytest.TestReport) -> bool:
        """Whether an earlier refusal may have caused a failure that is not itself one."""
        if hasattr(failure, _ERROR_KIND):  # it has a known cause of its own, such as a kernel's assertion
            return False
        if failure.when == "teardown" and attempt.tears_down_shared_fixtures:
            return False  # a second attempt would not repeat what earlier tests did to those fixtures
        return attempt.was_refused(self._marker.counters.count_refusals())

    def _earns_repeat(self, attempt: TestAttempt, refusal_count: int) -> bool:
        """Whether this is a first attempt that was refused memory while another test ran."""
        if attempt.first or attempt.is_final:
            return False
        return attempt.was_refused(refusal_count) and self._ran_concurrently()

    def _log(self, attempt: TestAttempt) -> None:
        """Gives the held reports to all plugins."""
        if not attempt.held_reports:
            return
        hooks = attempt.item.ihook
        self._attempt = None  # or `_hold` would keep them back again
        try:
            while attempt.held_reports:
                hooks.pytest_runtest_logreport(report=attempt.held_reports.pop(0))
        finally:
            self._attempt = attempt


def _label_with_error_kind(report: pytest.TestReport, error: BaseException) -> None:
    with suppress(Exception):
        if kind := kind_of_error(error, report.capstdout + report.capstderr):
            setattr(report, _ERROR_KIND, kind)


def _are_siblings(item: pytest.Item, next_item: pytest.Item | None) -> bool:
    """Whether both are of one class or module, so that no shared fixture is torn down between them."""
    return next_item is not None and next_item.parent is item.parent


def _is_skip_of_whole_test(report: pytest.TestReport) -> bool:
    """Whether the test was skipped, or was called an expected failure without being run.

    pytest also calls a report skipped if it is of an expected failure, or of a skipped subtest.
    """
    if hasattr(report, "wasxfail"):
        return report.when == "setup"
    is_of_subtest = hasattr(report, "context")
    return report.skipped and not is_of_subtest


def _with_failed_teardown(
    first: list[pytest.TestReport], second: list[pytest.TestReport]
) -> list[pytest.TestReport]:
    """The first attempt's reports, with the second's teardown in the place of its own if that has failed.

    Only the second attempt tears the shared fixtures down, so an error in doing so must not be lost.
    """
    teardowns = [report for report in second if report.when == "teardown"]
    errors = [report for report in teardowns if report.failed]
    if not errors:
        return first
    return [report for report in first if report.when != "teardown"] + errors
