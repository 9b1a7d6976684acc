"""The pytest hooks that report to the sampler when each test starts and ends, and what memory it used."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from functools import partial
from resource import RUSAGE_CHILDREN
from typing import TYPE_CHECKING, Generator, Union

import pytest

from .constants import DIED, IMPORTS, TEST_PROCESS_VARIABLE
from .counter_row import CounterRow
from .counters import CounterTracker
from .failures import recognize
from .forking_fixtures import ForkingFixtures
from .ids import Namer
from .real import calls, encode_json
from .sender import Sender

if TYPE_CHECKING:
    _AnyReport = Union[pytest.TestReport, pytest.CollectReport]

# Matches the fixtures that pytest generates for `setUpClass`, `setup_module` and similar functions.
_GENERATED_FIXTURE = re.compile(r"_(?:unittest|xunit)_(\w+?)_fixture_.*")
_FAILED = ("failed", "error")
# pytest 8 added `wrapper=True`, which is twice as fast as `hookwrapper=True`.
_HAS_NEW_STYLE_WRAPPERS = getattr(pytest, "version_tuple", (0,))[0] >= 8


class Marker:
    """Sends a mark at the start and the end of each test.

    A test includes its fixtures' set-up and teardown.
    """

    def __init__(self, sender: Sender, namer: Namer, counters: CounterTracker) -> None:
        self._sender = sender
        self.namer = namer
        self.counters = counters
        self.forking = ForkingFixtures()
        self._test_name = ""
        self._booking_json = ""  # JSON members that describe how the running test is packed
        self._process: str | None = None  # the identity of the process that started the running test
        self._outcome: str | None = None
        self._has_raised = False
        self._memory_json: str | None = None  # JSON members with the test's memory; None until measured
        self._sets_up_shared = False  # whether a shared fixture was set up during the running test
        self._has_skipped_subtest = False
        self._children_usage = _children_usage()  # the value when the running test began
        self._fixtures_with_subprocess: set[str] = set()  # shared fixtures whose set-up ran a subprocess
        self._follower: FixtureFollower | None = None
        # Child processes inherit this variable, so even a server that detaches can be traced to this process.
        os.environ[TEST_PROCESS_VARIABLE] = sender.identity() or ""

    def pytest_collection_modifyitems(self) -> None:
        """Learns the secrets that importing the tests may have added to the environment."""
        with suppress(Exception):
            self.namer.learn_secrets()

    def pytest_unconfigure(self) -> None:
        """Removes ci-gpu's environment variable and interpreter callbacks."""
        os.environ.pop(TEST_PROCESS_VARIABLE, None)
        self.counters.close()

    def note_booking(self, packing: str, need_bytes: int | None, first_uuid: str | None) -> None:
        """Records how the next test is packed, to be sent with its start."""
        self._booking_json = f',"packing":"{packing}"'
        if need_bytes is not None:
            self._booking_json += f',"booked_need_bytes":{need_bytes}'
        if first_uuid:
            self._booking_json += f',"first_uuid":{encode_json(first_uuid)}'

    def note_repeated(self) -> None:
        """Records that the running test will be run again, so that this attempt's failure does not count."""
        if self._outcome != "passed":
            self._outcome = "rerun"

    def measure_test(self) -> None:
        """Finishes measuring the running test's memory. Further calls for the same test do nothing."""
        try:
            if self._memory_json is not None:
                return
            has_run_subprocess = self._has_run_subprocess()
            self._memory_json = self.counters.end_test(
                self._test_name, has_raised=self._has_raised, has_run_subprocess=has_run_subprocess
            )
            if has_run_subprocess:
                self._memory_json += ',"unseen_work":"subprocess"'
            elif self._has_skipped_subtest:
                self._memory_json += ',"unseen_work":"skipped_subtest"'
        except Exception:
            return

    def _has_run_subprocess(self) -> bool:
        """Whether a subprocess ended during the running test, or during the set-up of one of its fixtures."""
        if _children_usage() != self._children_usage:
            return True
        return not self._fixtures_with_subprocess.isdisjoint(self.counters.fixture_names)

    # Hooks that run for every test use `try`, because `suppress` would make them 10% slower.
    def pytest_runtest_logstart(self, nodeid: str) -> None:
        """Sends the start of a test."""
        try:
            is_first = self._process is None
            self._test_name = self.namer.name(nodeid)
            self._process = self._sender.identity()
            self._outcome = None
            self._has_raised = False
            self._memory_json = None
            self._sets_up_shared = False
            self._has_skipped_subtest = False
            self._children_usage = _children_usage()
            if is_first:
                self._send_fixture(IMPORTS, self.counters.begin_session())
            self.counters.begin_test()
            self._sender.send_encoded("test_start", self._test_name, self._process, self._booking_json)
        except Exception:
            return

    @pytest.hookimpl(**{"wrapper" if _HAS_NEW_STYLE_WRAPPERS else "hookwrapper": True})  # type: ignore[call-overload,untyped-decorator]
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[object], request: pytest.FixtureRequest
    ) -> Generator[None, object, object]:
        """Measures a shared fixture's set-up separately from the test that happens to trigger it."""
        if fixturedef.scope == "function":
            self.counters.end_teardown()
            return (yield)
        self._sets_up_shared = True
        self.counters.begin_set_up()
        before = self.forking.moment()
        children_usage = _children_usage()
        try:
            return (yield)
        finally:
            with suppress(Exception):
                if _children_usage() != children_usage:
                    self._fixtures_with_subprocess.add(fixturedef.argname)
                self._end_set_up(fixturedef, request, before)

    def _end_set_up(
        self, fixturedef: pytest.FixtureDef[object], request: pytest.FixtureRequest, before: tuple[int, bytes]
    ) -> None:
        """Sends the memory of a shared fixture's set-up, and arranges for its teardown to be measured."""
        rows = self.counters.end_set_up(fixturedef, fixturedef.argname)
        self.forking.add(fixturedef.argname, before)
        if self._follower is None:
            self._follower = FixtureFollower(self.counters, request._pyfuncitem)
            request.config.pluginmanager.register(self._follower)
        # Finalizers run in reverse order, so this finalizer runs before the fixture's own teardown.
        request.addfinalizer(partial(self._follower.begin_teardown, fixturedef))
        self._send_fixture(_fixture_id(fixturedef, request), rows)

    def _send_fixture(self, name: str, rows: list[CounterRow]) -> None:
        if rows:
            with suppress(OSError):
                self._sender.send("fixture", self.namer.name(name), self._process, counters=rows)

    def pytest_exception_interact(
        self, node: pytest.Item | pytest.Collector, call: pytest.CallInfo[object], report: _AnyReport
    ) -> None:
        """Sends the kind of a known error that a test, a fixture or a module's import did not catch."""
        with suppress(Exception):
            if call.excinfo is None:
                return
            if failure := recognize(call.excinfo.value, lambda: report.capstdout + report.capstderr):
                counters = self.counters.row_at_failure(failure.get("ordinal"), failure.get("live_bytes", 0))
                process = self._sender.identity()
                test = self.namer.name(node.nodeid)
                ticks = self.forking.ticks_of(self.counters.fixture_names)
                self._sender.send("failure", test, process, counters=counters, fixture_ticks=ticks, **failure)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Works out the test's outcome from the reports of its set-up, call and teardown."""
        try:
            self.counters.end_teardown()
            has_passed = report.outcome == "passed"
            if not has_passed and report.when != "teardown":
                self._has_raised = True
                is_subtest = hasattr(report, "context")
                self._has_skipped_subtest |= is_subtest and report.skipped
            if self._outcome in _FAILED:
                return
            if report.when == "call" or not has_passed:
                self._outcome = _outcome(report)
        except Exception:
            return

    def pytest_runtest_logfinish(self) -> None:
        """Sends the end of a test, with its outcome and its memory."""
        try:
            # Send nothing from a forked child of the test that has returned into pytest.
            if self._sender.identity() == self._process:
                members = f',"outcome":{encode_json(self._outcome or "")}'
                self.measure_test()
                members += self._memory_json or ""
                if self._sets_up_shared:
                    members += ',"sets_up_shared":true'
                if self.forking.ticks:
                    members += f',"fixture_ticks":{self.forking.ticks_of(self.counters.fixture_names)}'
                self._sender.send_encoded("test_end", self._test_name, self._process, members)
                self._send_freed()
        except Exception:
            return

    def pytest_sessionfinish(self) -> None:
        """Sends what is still allocated after the last test."""
        with suppress(Exception):
            if self._sender.identity() != self._process:
                return
            rows = self.counters.end_session()
            self._send_freed()
            if rows:
                self._sender.send("session_end", "", self._process, counters=rows)

    def _send_freed(self) -> None:
        """Sends an update for each earlier test whose kept memory has been freed, wholly or partly."""
        for name, row in self.counters.take_freed():
            self._sender.send("kept", name, self._process, counters=[row])


class FixtureFollower:
    """Keeps track of the running test's fixtures.

    It is registered only once a shared fixture is set up, because every hook adds time to every test.
    """

    def __init__(self, counters: CounterTracker, item: pytest.Item) -> None:
        self._counters = counters
        self.pytest_runtest_setup(item)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        """Records the fixtures that the next test requests."""
        self._item = item
        self._counters.fixture_names = getattr(item, "fixturenames", ())

    def begin_teardown(self, fixturedef: pytest.FixtureDef[object]) -> None:
        """Starts to measure the teardown of a shared fixture."""
        with suppress(Exception):
            arguments = getattr(self._item, "funcargs", None) or {}
            self._counters.begin_teardown(fixturedef, arguments.get(fixturedef.argname))


class SkippedFileMarker:
    """Reports a file that skips itself on import as one skipped test, since its tests are never collected."""

    def __init__(self, sender: Sender, namer: Namer) -> None:
        self._sender = sender
        self._namer = namer

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        """Sends a start and an end for a file that was skipped."""
        if report.skipped:
            with suppress(Exception):
                name = self._namer.name(report.nodeid)
                self._sender.send("test_start", name, None)
                self._sender.send("test_end", name, None, outcome="skipped")


class CrashMarker:
    """Reports the tests of crashed workers.

    It runs in xdist's controller, since a dead worker cannot report.
    """

    def __init__(self, sender: Sender, namer: Namer) -> None:
        self._sender = sender
        self.namer = namer

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Sends the end of a test whose worker has crashed."""
        with suppress(Exception):
            # xdist uses "???" as the phase when it reports the test of a crashed worker.
            if str(report.when) == "???":
                self._sender.send("test_end", self.namer.name(report.nodeid), None, outcome=DIED)


def _children_usage() -> object:
    """A value that changes whenever a child process has ended and been waited for."""
    return calls.getrusage(RUSAGE_CHILDREN)


def _fixture_id(fixturedef: pytest.FixtureDef[object], request: pytest.FixtureRequest) -> str:
    """Builds an id for a shared fixture in the style of a test id, such as `test_a.py::model[large]`.

    The id consists of the class, file or package that shares the fixture, the fixture's name and its
    parameter.
    """
    name = _GENERATED_FIXTURE.sub(r"\1", fixturedef.argname)
    if hasattr(request, "param"):
        is_plain = type(request.param) in (str, int, float, bool, type(None))
        label = request.param if is_plain else request.param_index  # type: ignore[attr-defined]
        name += f"[{label}]"
    return name if fixturedef.scope == "session" else f"{request.node.nodeid}::{name}"


def _outcome(report: pytest.TestReport) -> str:
    if report.failed:
        return "error" if report.when in ("setup", "teardown") else "failed"
    if hasattr(report, "wasxfail"):
        return "xpassed" if report.passed else "xfailed"
    return str(report.outcome)
