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

_KIND = "ci_gpu_error_kind"  # an attribute of a report, so that it comes back from a forked test


class Attempt:
    """One run of a test."""

    def __init__(self, item: pytest.Item, first: Attempt | None = None, *, is_final: bool = False) -> None:
        self.item = item
        self.first = first  # if this is the second
        self.snapshot = ItemSnapshot(item)
        self.reports: list[pytest.TestReport] = []  # those that are held
        self.fixture_resets: list[Callable[[], None]] = []  # of shared fixtures that failed or were refused
        self._starts_final = is_final
        self.start()

    def start(self) -> None:
        """Called again for each run that a plugin such as pytest-rerunfailures makes. The last is judged."""
        self.is_final = self._starts_final  # it counts, whatever else happens in it
        self.is_repeated = False  # a second attempt follows
        self.has_refusal_error = False
        self.tears_down_shared = False

    @property
    def has_failed(self) -> bool:
        """Whether any held report is a failure."""
        return any(report.failed for report in self.reports)

    @property
    def was_skipped(self) -> bool:
        """Whether the test itself was. An expected failure or a subtest's skip is not meant."""
        skips = (report for report in self.reports if report.skipped)
        return any(not hasattr(report, "wasxfail") and not hasattr(report, "context") for report in skips)


class Referee:
    """A pytest plugin that watches each attempt, and holds its reports until it is known to count."""

    def __init__(self, config: pytest.Config, marker: Marker, ran_concurrently: Callable[[], bool]) -> None:
        self._marker = marker
        self._ran_concurrently = ran_concurrently
        self._attempt: Attempt | None = None
        self._pid = calls.getpid()
        hold_reports(config, self._hold)

    def begin(self, attempt: Attempt) -> None:
        """Called before pytest runs the test."""
        self._attempt = attempt

    def end(self, attempt: Attempt, *, was_interrupted: bool) -> None:
        """Called after pytest has run the test."""
        if was_interrupted or not attempt.is_repeated:
            self._log(attempt)
        self._attempt = None

    def prepare_repeat(self, first: Attempt) -> None:
        """Undoes a first attempt, and frees what it has left."""
        for reset in reversed(first.fixture_resets):
            with suppress(Exception, pytest.fail.Exception, pytest.skip.Exception):
                reset()
        first.fixture_resets.clear()
        with suppress(Exception):
            first.snapshot.restore()
            self._marker.counters.refresh()

    def pytest_runtest_logstart(self) -> None:
        """A run of the test begins."""
        if attempt := self._watched():
            attempt.start()

    @outer_wrapper
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[object], request: SubRequest
    ) -> Generator[None, object, object]:
        """pytest would give the second attempt a shared fixture's error, or its fallback, once more."""
        attempt = self._watched()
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
        """Notes on a report what kind of error it is of."""
        report = yield
        if self._attempt and call.excinfo:
            with suppress(Exception):
                if kind := kind_of_error(call.excinfo.value, report.capstdout + report.capstderr):
                    setattr(report, _KIND, kind)
        if attempt := self._watched():  # a plugin that runs tests its own way may log them only later
            self._judge(attempt, report)
        return report

    @outer_wrapper
    def pytest_runtest_teardown(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, object, object]:
        """Keeps the shared fixtures for a second attempt, if this test is the last to need some."""
        attempt = self._watched()
        if attempt is None or (nextitem is not None and nextitem.parent is item.parent):
            return (yield)
        attempt.is_repeated = self._earns_repeat(attempt, self._marker.counters.count_refusals())
        if attempt.is_repeated:
            with shared_fixtures_kept(item):
                return (yield)
        attempt.tears_down_shared = True
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logfinish(self) -> None:
        """Logs the reports that count."""
        attempt = self._watched()
        if attempt is None:
            return
        if any(str(report.outcome) == "rerun" for report in attempt.reports):
            self._log(attempt)  # pytest-rerunfailures runs it again
            return
        self._marker.measure_test()
        attempt.is_repeated |= self._earns_repeat(attempt, self._marker.counters.refusals)
        if attempt.is_repeated:
            self._marker.note_repeated()
            return
        if attempt.first and attempt.first.has_failed and attempt.was_skipped:
            attempt.reports = _with_failed_teardown(attempt.first.reports, attempt.reports)
        self._log(attempt)

    def _watched(self) -> Attempt | None:
        """The running attempt, unless this is a fork of the process that makes it."""
        return self._attempt if calls.getpid() == self._pid else None

    def _hold(self, report: pytest.TestReport) -> bool:
        attempt = self._watched()
        if attempt is None:
            return False
        self._judge(attempt, report)
        if attempt.is_final:  # at once, so that `-x` stops where it would without packing
            self._log(attempt)
            return False
        self._marker.pytest_runtest_logreport(report)  # its measuring goes by when each report is made
        attempt.reports.append(report)
        return True

    def _judge(self, attempt: Attempt, report: pytest.TestReport) -> None:
        """Makes the attempt final if this is a failure that no refusal explains."""
        kind = getattr(report, _KIND, None)
        if attempt.is_repeated:
            return
        if kind in REFUSALS:
            attempt.has_refusal_error = True
        elif report.failed and not attempt.is_final:
            # A second attempt would not repeat what earlier tests did to a shared fixture.
            may_be_of_others = report.when == "teardown" and attempt.tears_down_shared
            was_refused = attempt.has_refusal_error or self._marker.counters.count_refusals() > 0
            attempt.is_final = kind is not None or may_be_of_others or not was_refused

    def _earns_repeat(self, attempt: Attempt, refusals: int) -> bool:
        if attempt.first or attempt.is_final:
            return False
        was_refused = attempt.has_refusal_error or refusals > 0
        return was_refused and self._ran_concurrently()

    def _log(self, attempt: Attempt) -> None:
        """Gives the held reports to all plugins."""
        if not attempt.reports:
            return
        hooks = attempt.item.ihook
        self._attempt = None
        try:
            while attempt.reports:
                hooks.pytest_runtest_logreport(report=attempt.reports.pop(0))
        finally:
            self._attempt = attempt


def _with_failed_teardown(
    first: list[pytest.TestReport], second: list[pytest.TestReport]
) -> list[pytest.TestReport]:
    """The first attempt's reports. Only the second tore shared fixtures down, so an error in that counts."""
    errors = [report for report in second if report.when == "teardown" and report.failed]
    if not errors:
        return first
    return [report for report in first if report.when != "teardown"] + errors
