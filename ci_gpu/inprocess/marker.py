"""The pytest hooks that tell the sampler when each test starts and ends, and what memory it took."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from functools import partial
from resource import RUSAGE_CHILDREN
from typing import TYPE_CHECKING, Generator, Union

import pytest

from .constants import DIED, TEST_PROCESS_VARIABLE
from .counters import CounterRow, Counters
from .failures import recognize
from .forking_fixtures import ForkingFixtures
from .ids import Namer
from .real import calls, encode_json
from .sender import Sender

if TYPE_CHECKING:
    _AnyReport = Union[pytest.TestReport, pytest.CollectReport]

IMPORTS = "(imports)"  # stands as a fixture's name for the memory that importing the tests takes
# pytest makes a fixture of each `setUpClass`, `setup_module` and the like.
_MADE_UP_FIXTURE = re.compile(r"_(?:unittest|xunit)_(\w+?)_fixture_.*")
_FAILED = ("failed", "error")
_HAS_PLAIN_WRAPPERS = getattr(pytest, "version_tuple", (0,))[0] >= 8  # they are twice as quick


class Marker:
    """Marks each test, which lasts from before its fixtures are set up until they are torn down."""

    def __init__(self, sender: Sender, namer: Namer, counters: Counters) -> None:
        self._sender = sender
        self.namer = namer
        self.counters = counters
        self.forking = ForkingFixtures()
        self._name = ""  # of the running test
        self._booking = ""  # the JSON members that say how it is packed
        self._process: str | None = None
        self._outcome: str | None = None
        self._has_raised = False
        self._measured: str | None = None  # the JSON members of the running test's memory
        self._sets_up_shared = False
        self._has_skipped_subtest = False
        self._children_use = _children_use()  # as the running test began
        self._fixtures_with_subprocess: set[str] = set()  # the shared ones whose set-up ran one
        self._follower: FixtureFollower | None = None
        os.environ[TEST_PROCESS_VARIABLE] = sender.identity() or ""  # for a server that detaches

    def pytest_collection_modifyitems(self) -> None:
        """Learns the secrets that importing the tests may have added to the environment."""
        with suppress(Exception):
            self.namer.learn_secrets()

    def pytest_unconfigure(self) -> None:
        """Leaves the environment and the interpreter as they were."""
        os.environ.pop(TEST_PROCESS_VARIABLE, None)
        self.counters.close()

    def note_booking(self, packing: str, need_bytes: int | None, first_uuid: str | None) -> None:
        """Notes how the next test is packed."""
        self._booking = f',"packing":"{packing}"'
        if need_bytes is not None:
            self._booking += f',"booked_need_bytes":{need_bytes}'
        if first_uuid:
            self._booking += f',"first_uuid":{encode_json(first_uuid)}'

    def note_repeated(self) -> None:
        """Notes that the running test will be run again, and that only that attempt counts."""
        if self._outcome != "passed":
            self._outcome = "rerun"

    def measure_test(self) -> None:
        """Ends the measuring of the running test, unless that has been done."""
        try:
            if self._measured is not None:
                return
            has_run_subprocess = self._has_run_subprocess()
            self._measured = self.counters.end_test(
                self._name, has_raised=self._has_raised, has_run_subprocess=has_run_subprocess
            )
            if has_run_subprocess:
                self._measured += ',"unseen_work":"subprocess"'
            elif self._has_skipped_subtest:
                self._measured += ',"unseen_work":"skipped_subtest"'
        except Exception:
            return

    def _has_run_subprocess(self) -> bool:
        """Whether a subprocess has ended in the running test, or in the set-up of a fixture that it uses."""
        if _children_use() != self._children_use:
            return True
        return not self._fixtures_with_subprocess.isdisjoint(self.counters.fixture_names)

    # What runs for each test has `try`, as `suppress` would add a tenth to its time.
    def pytest_runtest_logstart(self, nodeid: str) -> None:
        """Sends the start of a test."""
        try:
            is_first = self._process is None
            self._name = self.namer.name(nodeid)
            self._process = self._sender.identity()
            self._outcome = None
            self._has_raised = False
            self._measured = None
            self._sets_up_shared = False
            self._has_skipped_subtest = False
            self._children_use = _children_use()
            if is_first:
                self._send_fixture(IMPORTS, self.counters.begin_session())
            self.counters.begin_test()
            self._sender.send_encoded("test_start", self._name, self._process, self._booking)
        except Exception:
            return

    @pytest.hookimpl(**{"wrapper" if _HAS_PLAIN_WRAPPERS else "hookwrapper": True})  # type: ignore[call-overload,untyped-decorator]
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[object], request: pytest.FixtureRequest
    ) -> Generator[None, object, object]:
        """Measures a shared fixture's set-up apart from the test that happens to trigger it."""
        if fixturedef.scope == "function":
            self.counters.end_teardown()
            return (yield)
        self._sets_up_shared = True
        self.counters.begin_set_up()
        before = self.forking.moment()
        children_use = _children_use()
        try:
            return (yield)
        finally:
            with suppress(Exception):
                if _children_use() != children_use:
                    self._fixtures_with_subprocess.add(fixturedef.argname)
                self._end_set_up(fixturedef, request, before)

    def _end_set_up(
        self, fixturedef: pytest.FixtureDef[object], request: pytest.FixtureRequest, before: tuple[int, bytes]
    ) -> None:
        rows = self.counters.end_set_up(fixturedef, fixturedef.argname)
        self.forking.add(fixturedef.argname, before)
        if self._follower is None:
            self._follower = FixtureFollower(self.counters, request._pyfuncitem)
            request.config.pluginmanager.register(self._follower)
        # The last one to be added runs first, and so before the fixture's own teardown.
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
                counters = self.counters.at_failure(failure.pop("ordinal"), failure.pop("live_bytes", 0))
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
            if self._sender.identity() == self._process:  # else a fork of the test has come back into pytest
                members = f',"outcome":{encode_json(self._outcome or "")}'
                self.measure_test()
                members += self._measured or ""
                if self._sets_up_shared:
                    members += ',"sets_up_shared":true'
                if self.forking.ticks:
                    members += f',"fixture_ticks":{self.forking.ticks_of(self.counters.fixture_names)}'
                self._sender.send_encoded("test_end", self._name, self._process, members)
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
        """Sends what has become of the memory that earlier tests kept."""
        for name, row in self.counters.take_freed():
            self._sender.send("kept", name, self._process, counters=[row])


class FixtureFollower:
    """Keeps track of the running test's fixtures.

    It is registered only at the first shared fixture, since each hook costs every test some time.
    """

    def __init__(self, counters: Counters, item: pytest.Item) -> None:
        self._counters = counters
        self.pytest_runtest_setup(item)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        """Notes the fixtures that the next test asks for."""
        self._item = item
        self._counters.fixture_names = getattr(item, "fixturenames", ())

    def begin_teardown(self, fixturedef: pytest.FixtureDef[object]) -> None:
        """Starts to measure the teardown of a shared fixture."""
        with suppress(Exception):
            arguments = getattr(self._item, "funcargs", None) or {}
            self._counters.begin_teardown(fixturedef, arguments.get(fixturedef.argname))


class SkippedFileMarker:
    """Marks a file that skips itself as it is imported, as one skipped test. Its own tests are never seen."""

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
    """Marks the tests of crashed workers. It runs in xdist's controller, which alone may hear of a crash."""

    def __init__(self, sender: Sender, namer: Namer) -> None:
        self._sender = sender
        self.namer = namer

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Sends the end of a test whose worker has crashed."""
        with suppress(Exception):
            if str(report.when) == "???":  # xdist's own report on the test of a worker that crashed
                self._sender.send("test_end", self.namer.name(report.nodeid), None, outcome=DIED)


def _children_use() -> object:
    """A value that changes whenever a child process has ended and been waited for."""
    return calls.getrusage(RUSAGE_CHILDREN)


def _fixture_id(fixturedef: pytest.FixtureDef[object], request: pytest.FixtureRequest) -> str:
    """An id like a test's: the class, file or package that shares the fixture, its name and its parameter."""
    name = _MADE_UP_FIXTURE.sub(r"\1", fixturedef.argname)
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
