"""Decides whether a test is run a second time, and which attempt's reports pytest receives.

A test gets a second attempt only if it ran out of GPU memory while another test was running. pytest then
never sees the first attempt's reports, and shared fixtures stay set up between the two attempts.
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
from .out_of_memory import OOM_KINDS, kind_of_error
from .wrappers import outer_wrapper

if TYPE_CHECKING:
    from _pytest.fixtures import SubRequest

# The error's kind is stored in this attribute of a report, so that it is sent back from a forked test.
_ERROR_KIND = "ci_gpu_error_kind"


class TestAttempt:
    """One attempt at a test. Its reports are held back until it is clear that no second attempt follows."""

    def __init__(
        self, item: pytest.Item, first: TestAttempt | None = None, *, is_final: bool = False
    ) -> None:
        """`first` is the first attempt, if this is the second. A final attempt is never repeated."""
        self.item = item
        self.first = first
        self.snapshot = ItemSnapshot(item)
        self.held_reports: list[pytest.TestReport] = []
        # Functions that tear down the shared fixtures whose set-up failed or ran out of memory.
        self.fixture_resets: list[Callable[[], None]] = []
        self._starts_final = is_final
        self.start()

    def start(self) -> None:
        """Resets the attempt's state at the start of a run of the test.

        A plugin such as pytest-rerunfailures runs a test several times within one attempt. Only the last of
        those runs decides whether the attempt is repeated.
        """
        self.is_final = self._starts_final
        self.will_be_repeated = False
        self.has_oom_error = False
        self.tears_down_shared_fixtures = False

    def ran_out_of_memory(self, oom_count: int) -> bool:
        """Whether the test raised an out-of-memory error, or the allocator counted one (`oom_count`)."""
        return self.has_oom_error or oom_count > 0

    def reports_that_count(self) -> list[pytest.TestReport]:
        """Returns the reports to log, which are normally this attempt's.

        If the first attempt failed and the second was skipped, it returns the first attempt's reports, so
        that the skip does not hide the failure.
        """
        first = self.first
        if first is None:
            return self.held_reports
        has_first_failed = any(report.failed for report in first.held_reports)
        if has_first_failed and any(map(_is_skip_of_whole_test, self.held_reports)):
            return _with_failed_teardown(first.held_reports, self.held_reports)
        return self.held_reports


class AttemptJudge:
    """A pytest plugin that holds back an attempt's reports, and decides whether to repeat the test."""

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
        """Undoes the effects of a first attempt, and frees the memory that it left allocated."""
        for reset in reversed(first.fixture_resets):
            with suppress(Exception, pytest.fail.Exception, pytest.skip.Exception):
                reset()
        first.fixture_resets.clear()
        with suppress(Exception):
            first.snapshot.restore()
            self._marker.counters.refresh()

    def pytest_runtest_logstart(self) -> None:
        """Resets the attempt's state for each run of the test."""
        if attempt := self._watched_attempt():
            attempt.start()

    @outer_wrapper
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[object], request: SubRequest
    ) -> Generator[None, object, object]:
        """Records each shared fixture that fails or runs out of memory, so that it can be set up again.

        Otherwise the second attempt would get the cached error, or the value that the fixture fell back to
        after catching the error.
        """
        attempt = self._watched_attempt()
        if attempt is None or fixturedef.scope == "function":
            return (yield)
        reset = partial(fixturedef.finish, request)
        earlier_oom_count = self._marker.counters.count_ooms()
        try:
            value = yield
        except BaseException:
            attempt.fixture_resets.append(reset)
            raise
        if self._marker.counters.count_ooms() > earlier_oom_count:
            attempt.fixture_resets.append(reset)
        return value

    @outer_wrapper
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        """Labels a report with the kind of its error, and updates the attempt's state from the report."""
        report = yield
        if self._attempt and call.excinfo:
            _label_with_error_kind(report, call.excinfo.value)
        # Judge the report now: a plugin with its own test protocol may not log it until much later.
        if attempt := self._watched_attempt():
            self._judge(attempt, report)
        return report

    @outer_wrapper
    def pytest_runtest_teardown(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, object, object]:
        """Keeps shared fixtures set up for a second attempt, where pytest would tear them down now."""
        attempt = self._watched_attempt()
        if attempt is None or _are_siblings(item, nextitem):
            return (yield)
        attempt.will_be_repeated = self._needs_repeat(attempt, self._marker.counters.count_ooms())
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
        attempt.will_be_repeated |= self._needs_repeat(attempt, self._marker.counters.oom_count)
        if attempt.will_be_repeated:
            self._marker.note_repeated()
            return
        attempt.held_reports = attempt.reports_that_count()
        self._log(attempt)

    def _watched_attempt(self) -> TestAttempt | None:
        """Returns the running attempt, or None if there is none or this process is a forked child."""
        return self._attempt if calls.getpid() == self._pid else None

    def _hold(self, report: pytest.TestReport) -> bool:
        """Holds a report back if its attempt may still be repeated. Returns whether the report was held."""
        attempt = self._watched_attempt()
        if attempt is None:
            return False
        self._judge(attempt, report)
        if attempt.is_final:
            self._log(attempt)  # Log immediately, so that `-x` stops where it would without packing.
            return False
        # The marker needs each report as soon as it is made, to measure memory at the right moment.
        self._marker.pytest_runtest_logreport(report)
        attempt.held_reports.append(report)
        return True

    def _judge(self, attempt: TestAttempt, report: pytest.TestReport) -> None:
        """Records an out-of-memory error, or makes the attempt final if it failed for another reason."""
        if attempt.will_be_repeated:
            return
        if getattr(report, _ERROR_KIND, None) in OOM_KINDS:
            attempt.has_oom_error = True
        elif report.failed:
            attempt.is_final |= not self._may_be_caused_by_oom(attempt, report)

    def _may_be_caused_by_oom(self, attempt: TestAttempt, failure: pytest.TestReport) -> bool:
        """Whether a failure of another kind may be a consequence of an earlier out-of-memory error."""
        # The failure has a known cause of its own, such as an assertion in a kernel.
        if hasattr(failure, _ERROR_KIND):
            return False
        if failure.when == "teardown" and attempt.tears_down_shared_fixtures:
            # Earlier tests may have broken the shared fixtures, and a second attempt would hide that.
            return False
        return attempt.ran_out_of_memory(self._marker.counters.count_ooms())

    def _needs_repeat(self, attempt: TestAttempt, oom_count: int) -> bool:
        """Whether this is a first attempt that ran out of memory while another test was running."""
        if attempt.first or attempt.is_final:
            return False
        return attempt.ran_out_of_memory(oom_count) and self._ran_concurrently()

    def _log(self, attempt: TestAttempt) -> None:
        """Passes the held reports on to all plugins."""
        if not attempt.held_reports:
            return
        hooks = attempt.item.ihook
        self._attempt = None  # Otherwise `_hold` would hold the reports back again.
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
    """Whether both tests are in the same class or module, so no shared fixture is torn down between them."""
    return next_item is not None and next_item.parent is item.parent


def _is_skip_of_whole_test(report: pytest.TestReport) -> bool:
    """Whether the test was skipped, or was marked as an expected failure without being run.

    `report.skipped` is not enough, since pytest also sets it for expected failures and for skipped subtests.
    """
    if hasattr(report, "wasxfail"):
        return report.when == "setup"
    is_of_subtest = hasattr(report, "context")
    return report.skipped and not is_of_subtest


def _with_failed_teardown(
    first: list[pytest.TestReport], second: list[pytest.TestReport]
) -> list[pytest.TestReport]:
    """Returns the first attempt's reports, with the second attempt's teardown instead if that failed.

    Only the second attempt tears down the shared fixtures, so an error in that teardown must not be lost.
    """
    teardowns = [report for report in second if report.when == "teardown"]
    errors = [report for report in teardowns if report.failed]
    if not errors:
        return first
    return [report for report in first if report.when != "teardown"] + errors
