"""Records unittest's tests, from the steps that `unittest_adapter.py` passes on.

Between two tests, a suite tears down the last class and module, and then sets up the next module and class.
As under pytest, the teardown belongs to the earlier test and the set-up to the later one. So a test ends only
once its suite has moved on. By then the suite has also dropped the test's instance, with all that `setUp`
stored on it.
"""

from __future__ import annotations

import atexit
import sys
import unittest.case
from contextlib import suppress
from traceback import walk_stack
from typing import Any, ContextManager, NamedTuple

from .counters import CounterTracker
from .ids import Namer
from .recorder import FAILED_OUTCOMES, SetUpStart, TestRecorder, may_reset_peaks
from .sender import Sender
from .unittest_count import send_test_count
from .unittest_ids import UnittestIds, UnittestNamer
from .unittest_results import ResultCall, ResultWatch
from .unittest_threads import ThreadedRun, ThreadedTest


class _FailedSetUp(NamedTuple):
    """How the set-up of a class or module ended, which is the result of all its tests."""

    outcome: str | None
    failure: dict[str, Any] | None


class UnittestMarker(TestRecorder):
    """Records the tests of one process. Each step gets the next `test`, if any, and the run's `result`."""

    RUNNER = "unittest"

    def __init__(self, inbox: str, root: str, lock: ContextManager[Any]) -> None:
        super().__init__(Sender(inbox), Namer(), CounterTracker(resets_peaks=may_reset_peaks()))
        self.result: object = None  # the result of the running test; None between runs
        self._unittest_namer = UnittestNamer(root)
        self._ids = UnittestIds("", "", "")  # of the running test
        self._next_ids: UnittestIds | None = None  # of the test that starts after the module's teardown
        self._has_suite = True  # whether a suite runs the test, and so will say when it ends
        self._is_in_fixture = False  # whether a class or module is being set up or torn down
        self._set_up: SetUpStart | None = None  # the set-up that is being measured
        self._failure: dict[str, Any] | None = None  # the running test's latest failure
        self._failed_set_up = _FailedSetUp(None, None)
        self._is_in_test = False  # between the result's `startTest` and `stopTest`
        self._lock = lock  # held during each step
        self._watch: ResultWatch | None = None
        atexit.register(self._at_exit)

    def before_class_teardown(self, test: object, result: object) -> None:
        """Starts to measure `tearDownClass`, if the next test has another class."""
        if self.result is not None and test.__class__ is not _previous_class(result):
            self._begin_teardown(self._ids.class_fixture)

    def after_class_teardown(self, _test: object, _result: object) -> None:
        """Does nothing, since the teardown is measured until the next step."""

    def before_module_set_up(self, test: object, result: object) -> None:
        """Moves on to the next test, unless the last test's module must be torn down first."""
        self._next_ids = self._unittest_namer.ids(test)
        previous_class = _previous_class(result)
        if previous_class is not None and previous_class.__module__ == test.__class__.__module__:
            self._move_on(result)

    def before_module_teardown(self, _result: object) -> None:
        """Starts to measure `tearDownModule`."""
        if self.result is not None:
            self._begin_teardown(self._ids.module_fixture)

    def after_module_teardown(self, result: object) -> None:
        """Ends the module's last test. If a test follows, starts it and measures its `setUpModule`."""
        self._move_on(result)
        if self.result is not None:
            self._begin_fixture()

    def after_module_set_up(self, _test: object, _result: object) -> None:
        """Sends the memory of `setUpModule`."""
        self._end_fixture(self._ids.module_fixture)

    def before_class_set_up(self, test: object, result: object) -> None:
        """Starts to measure `setUpClass`, if the test is the first of its class."""
        if self.result is not None and test.__class__ is not _previous_class(result):
            self._begin_fixture()

    def after_class_set_up(self, test: object, result: object) -> None:
        """Sends the memory of `setUpClass`. If a set-up has failed or skipped, the test shares that fate."""
        self._end_fixture(self._ids.class_fixture)
        has_class_failed = getattr(test.__class__, "_classSetupFailed", False)
        if not has_class_failed and not getattr(result, "_moduleSetUpFailed", False):
            return
        if self._outcome is not None:  # this test has triggered the set-up
            self._failed_set_up = _FailedSetUp(self._outcome, self._failure)
            return
        self._outcome = self._failed_set_up.outcome
        if self._failed_set_up.failure:
            self.send_failure(self._test_name, self._failed_set_up.failure)

    def before_start_test(self, test: object, result: object) -> None:
        """Starts a test that runs without a suite."""
        if self.result is None and _is_inside_a_run():
            self._start(self._unittest_namer.ids(test), result, has_suite=False)
        self._is_in_test = True

    def after_stop_test(self, _test: object, _result: object) -> None:
        """Ends a test that runs without a suite."""
        self._is_in_test = False
        if not self._has_suite:
            self._end()

    def is_joined_by(self, step: str, args: tuple[object, ...]) -> bool:
        """Whether another thread's step belongs to another test than the one that is being recorded."""
        if self.result is None:
            return self._next_ids is not None
        # A suite may hand its test to a thread and wait for it, as for a timeout.
        if not self._has_suite or (self._is_in_test and step == "before_start_test"):
            return True
        is_of_test = step in ("before_start_test", "after_stop_test")
        return not is_of_test or self._unittest_namer.ids(args[0]).test != self._ids.test

    def hand_over(self, result: object) -> ThreadedRun:
        """Leaves the rest of a run, with any test that has yet to finish, to a recorder for threads."""
        run = ThreadedRun(result, self._sender, self._name_of, self._origin_json, self._lock)
        self._next_ids = None
        if self._watch is None:
            return run
        run.take_over(self._watch)
        self._watch = None
        self.result = None
        if self._is_in_test or self._outcome is None:
            run.tests[self._test_name] = ThreadedTest(self._process, self._outcome, int(self._is_in_test))
        else:
            self.end_test()
        return run

    def _name_of(self, test: object) -> str:
        return self.namer.name(self._unittest_namer.ids(test).test)

    def _move_on(self, result: object) -> None:
        """Ends the running test, if any, and starts the next, if any."""
        next_ids = self._next_ids
        self._next_ids = None
        if next_ids:
            self._start(next_ids, result, has_suite=True)
        else:
            self._end()

    def _start(self, ids: UnittestIds, result: object, *, has_suite: bool) -> None:
        if self.result is not None:
            self.end_test()
        else:
            self._begin_run(result)
        self._ids = ids
        self._has_suite = has_suite
        self._is_in_test = False
        self._is_in_fixture = False
        self._failure = None
        self.start_test(ids.test)
        self.counters.fixture_names = (ids.module_fixture, ids.class_fixture)

    def _begin_run(self, result: object) -> None:
        self._watch = ResultWatch(result, self._note_outcome, self._lock)
        self.result = result
        send_test_count(self._sender)
        if self._process is not None:
            # The program has run on since its last test. It may have allocated memory, or loaded secrets.
            self.counters.refresh()
            self.namer.learn_secrets()

    def _end(self) -> None:
        """Ends the run's last test, if that has not happened yet."""
        if self._watch is None:
            return
        self._watch.stop()
        self._watch = None
        self.result = None
        self.end_test()

    def _at_exit(self) -> None:
        with suppress(Exception):
            if self._outcome is not None:  # Otherwise the test was interrupted, and stays unfinished.
                self._end()
            if self.result is None:
                self.end_session()
        self.close()

    def _begin_fixture(self) -> None:
        self._is_in_fixture = True
        self._set_up = self.begin_set_up()

    def _end_fixture(self, fixture_id: str) -> None:
        set_up = self._set_up
        self._set_up = None
        self._is_in_fixture = False
        if set_up:
            self.end_set_up(set_up, fixture_id, fixture_id, fixture_id)

    def _begin_teardown(self, fixture_id: str) -> None:
        self._is_in_fixture = True
        self.counters.begin_teardown(fixture_id, None)

    def _note_outcome(self, call: ResultCall) -> None:
        outcome = call.outcome
        self._has_skipped_subtest |= call.is_skipped_subtest
        if outcome == "failed" and self._is_in_fixture:
            outcome = "error"
        is_teardown = self._is_in_fixture and self._set_up is None
        if is_teardown and outcome == "skipped":
            return
        has_raised = outcome != "passed" or call.is_skipped_subtest
        if has_raised and not is_teardown:
            self._has_raised = True
        if self._outcome not in FAILED_OUTCOMES:
            self._outcome = outcome
        if call.error is not None:
            self._note_error(call.error)

    def _note_error(self, error: BaseException) -> None:
        """Sends an error, unless it is of the same kind as the last, as those of many subtests are."""
        failure = self.describe_failure(error, self._captured_output)
        if self._failure is None or self._failure["failure"] != failure["failure"]:
            self._failure = failure
            self.send_failure(self._test_name, failure)

    def _captured_output(self) -> str:
        """What the test has printed, if the runner captures that, as with `--buffer`."""
        buffers = (getattr(self.result, name, None) for name in ("_stdout_buffer", "_stderr_buffer"))
        return "".join(buffer.getvalue() for buffer in buffers if hasattr(buffer, "getvalue"))  # type: ignore[union-attr]


def _is_inside_a_run() -> bool:
    """Whether a test is about to run here. A parallel runner replays its workers' tests to its own result."""
    frames = (frame for frame, _ in walk_stack(sys._getframe()))
    return any(frame.f_globals is vars(unittest.case) for frame in frames)


def _previous_class(result: object) -> type | None:
    """The class of the test that ran before, which decides whether unittest changes fixtures."""
    return getattr(result, "_previousTestClass", None)
