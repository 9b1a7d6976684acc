"""Follows the steps of unittest's suites, and passes them to a `UnittestMarker`.

Many programs import unittest and run no test, PyTorch among them. So this module imports nothing that
unittest has not loaded already, and the marker is imported only when the first test starts.

No wrapper is on the stack while a test's own code runs, so tracebacks and warnings are unchanged.
"""

import os
import sys
import unittest
from _thread import RLock, get_ident
from contextlib import suppress
from functools import wraps
from os import getpid
from traceback import walk_stack

from .library_first import StandardLibraryFirst

TYPE_CHECKING = False  # Importing `typing` would take longer than all the rest.
if TYPE_CHECKING:
    from .unittest_marker import UnittestMarker
    from .unittest_threads import ThreadedRun

# The methods to follow, each with the marker's methods to call before and after it. A `TestSuite` takes the
# first four steps between any two tests, and has done so since Python 2.7. The last two steps show a test
# that runs without a suite.
_STEPS = (
    (unittest.TestSuite, "_tearDownPreviousClass", "before_class_teardown", "after_class_teardown"),
    (unittest.TestSuite, "_handleModuleTearDown", "before_module_teardown", "after_module_teardown"),
    (unittest.TestSuite, "_handleModuleFixture", "before_module_set_up", "after_module_set_up"),
    (unittest.TestSuite, "_handleClassSetUp", "before_class_set_up", "after_class_set_up"),
    (unittest.TestResult, "startTest", "before_start_test", None),
    (unittest.TestResult, "stopTest", None, "after_stop_test"),
)


def install(inbox: str) -> None:
    """Makes unittest's tests report to the sampler that reads this inbox."""
    if not all(hasattr(owner, method_name) for owner, method_name, _, _ in _STEPS):
        return
    adapter = _Adapter(inbox, os.getcwd())
    for owner, method_name, before, after in _STEPS:
        adapter.follow(owner, method_name, before, after)


class _Adapter:
    """Decides which runs of unittest are measured, and holds the process's marker."""

    def __init__(self, inbox: str, root: str) -> None:
        self._inbox = inbox
        self._root = root
        self._marker: UnittestMarker | None = None
        self._marker_pid = 0
        self._last_thread = 0  # the thread that has begun the marker's run
        self._last_result_id = 0  # the `id` of that run's result
        self._threaded_run: ThreadedRun | None = None
        self._lock = RLock()
        os.register_at_fork(after_in_child=self._forget_threads)

    def _forget_threads(self) -> None:
        self._lock = RLock()  # A thread that the child lacks may hold the parent's.
        self._threaded_run = None

    def follow(self, owner: type, method_name: str, before: "str | None", after: "str | None") -> None:
        """Wraps one method of a suite or a result."""
        original = getattr(owner, method_name)

        @wraps(original)
        def step(instance: object, *args: object, **keywords: object) -> object:
            # The marker gets (test, result), or only the result where the step has no test.
            marker_args = (*args, instance) if owner is unittest.TestResult else args
            self._tell(before, marker_args)
            try:
                return original(instance, *args, **keywords)
            finally:
                self._tell(after, marker_args)

        setattr(owner, method_name, step)

    def _tell(self, marker_method: "str | None", args: "tuple[object, ...]") -> None:
        if marker_method is None:
            return
        result = args[-1]
        with suppress(Exception), self._lock:
            self._notice_second_thread(marker_method, args)
            run = self._threaded_run
            if run and run.result is result:
                run.take_step(marker_method, args)
            elif run and run.tests:
                return  # a run inside one of those tests
            elif marker := self._marker_for(result):
                if marker.result is None:
                    self._last_thread = get_ident()
                self._last_result_id = id(result)
                getattr(marker, marker_method)(*args)

    def _notice_second_thread(self, marker_method: str, args: "tuple[object, ...]") -> None:
        """Takes the run from the marker if a second thread runs another test on the same result."""
        result = args[-1]
        is_other_thread = id(result) == self._last_result_id and get_ident() != self._last_thread
        if is_other_thread and self._marker and self._marker.is_joined_by(marker_method, args):
            self._threaded_run = self._marker.hand_over(result)
            self._last_result_id = 0

    def _marker_for(self, result: object) -> "UnittestMarker | None":
        """The marker, or None if this result belongs to a run inside a test, which is part of that test."""
        if self._marker and self._marker.result is not None:
            return self._marker if self._marker.result is result else None
        if not hasattr(result, "addError"):  # `TestSuite.debug` has no real result
            return None
        if _is_pytest_running():
            return None
        if self._marker_pid != getpid():  # a forked child needs a marker of its own
            self._marker_pid = getpid()
            self._marker = None
            with StandardLibraryFirst():
                from .unittest_marker import UnittestMarker
            self._marker = UnittestMarker(self._inbox, self._root, self._lock)
        return self._marker


def _is_pytest_running() -> bool:
    """Whether any thread is inside a pytest session, whose plugin records unittest's cases too."""
    if "_pytest" not in sys.modules:
        return False
    frames = (frame for innermost in sys._current_frames().values() for frame, _ in walk_stack(innermost))
    return any(frame.f_code.co_name == "pytest_cmdline_main" for frame in frames)
