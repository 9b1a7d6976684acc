"""The pytest hooks that report to the sampler when each test starts and ends, and what memory it used."""

from __future__ import annotations

import re
from binascii import crc32
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Generator, Union

import pytest

from .constants import DIED, RERUNS
from .counters import CounterTracker
from .ids import Namer
from .real import encode_json
from .recorder import FAILED_OUTCOMES, TestRecorder
from .sender import Sender

if TYPE_CHECKING:
    _AnyReport = Union[pytest.TestReport, pytest.CollectReport]

# Matches the fixtures that pytest generates for `setUpClass`, `setup_module` and similar functions.
_GENERATED_FIXTURE = re.compile(r"_(?:unittest|xunit)_(\w+?)_fixture_.*")
# pytest 8 added `wrapper=True`, which is twice as fast as `hookwrapper=True`.
_HAS_NEW_STYLE_WRAPPERS = getattr(pytest, "version_tuple", (0,))[0] >= 8


class Marker(TestRecorder):
    """The pytest plugin that records each test."""

    def __init__(self, sender: Sender, namer: Namer, counters: CounterTracker) -> None:
        super().__init__(sender, namer, counters)
        self._follower: FixtureFollower | None = None

    def pytest_collection_modifyitems(self, config: pytest.Config) -> None:
        """Learns the secrets that importing the tests may have added to the environment, and the session."""
        with suppress(Exception):
            self.namer.learn_secrets()
            self._choose_session(config)

    def _choose_session(self, config: pytest.Config) -> None:
        """Says which earlier attempts this process's tests may repeat, if more than its own."""
        worker_input = getattr(config, "workerinput", {})
        if config.getoption("lf", default=False):
            self.set_session(RERUNS)
        elif "testrunuid" in worker_input and hasattr(config.option, "reruns"):
            # pytest-rerunfailures repeats a crashed worker's test in another worker.
            self.set_session(f"{crc32(worker_input['testrunuid'].encode()):x}")

    def pytest_unconfigure(self) -> None:
        """Removes ci-gpu's environment variable and interpreter callbacks."""
        self.close()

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

    # Hooks that run for every test use `try`, because `suppress` would make them 10% slower.
    def pytest_runtest_logstart(self, nodeid: str) -> None:
        """Sends the start of a test."""
        try:
            self.start_test(nodeid)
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
        start = self.begin_set_up()
        try:
            return (yield)
        finally:
            with suppress(Exception):
                self.end_set_up(start, fixturedef, fixturedef.argname, _fixture_id(fixturedef, request))
                self._follow_teardown(fixturedef, request)

    def _follow_teardown(self, fixturedef: pytest.FixtureDef[object], request: pytest.FixtureRequest) -> None:
        """Arranges for a shared fixture's teardown to be measured."""
        if self._follower is None:
            self._follower = FixtureFollower(self.counters, request._pyfuncitem)
            request.config.pluginmanager.register(self._follower)
        # Finalizers run in reverse order, so this finalizer runs before the fixture's own teardown.
        request.addfinalizer(partial(self._follower.begin_teardown, fixturedef))

    def pytest_exception_interact(
        self, node: pytest.Item | pytest.Collector, call: pytest.CallInfo[object], report: _AnyReport
    ) -> None:
        """Sends the kind of an error that a test, a fixture or a module's import did not catch."""
        with suppress(Exception):
            if call.excinfo is not None:
                fields = self.describe_failure(
                    call.excinfo.value, lambda: report.capstdout + report.capstderr
                )
                self.send_failure(self.namer.name(node.nodeid), fields)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Works out the test's outcome from the reports of its set-up, call and teardown."""
        try:
            self.counters.end_teardown()
            has_passed = report.outcome == "passed"
            if not has_passed and report.when != "teardown":
                self._has_raised = True
                is_subtest = hasattr(report, "context")
                self._has_skipped_subtest |= is_subtest and report.skipped
            if self._outcome in FAILED_OUTCOMES:
                return
            if report.when == "call" or not has_passed:
                self._outcome = _outcome(report)
        except Exception:
            return

    def pytest_runtest_logfinish(self) -> None:
        """Sends the end of a test, with its outcome and its memory."""
        try:
            self.end_test()
        except Exception:
            return

    def pytest_sessionfinish(self) -> None:
        """Sends what is still allocated after the last test."""
        with suppress(Exception):
            self.end_session()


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
