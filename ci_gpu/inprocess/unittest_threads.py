"""Records unittest's tests that several threads run on one result object.

Such tests share their process and its counters, so they get outcomes and errors, but no memory. Their marks
name no process, because a process stands for one test at a time.
"""

from __future__ import annotations

from _thread import get_ident
from typing import Any, Callable, ContextManager

from .failures import describe_error
from .ranks import current_rank
from .recorder import FAILED_OUTCOMES
from .sender import Sender
from .unittest_results import ResultCall, ResultWatch


class ThreadedTest:
    """A test whose start has been sent."""

    def __init__(self, process: str | None = None, outcome: str | None = None, runs: int = 0) -> None:
        self.process = process  # the one that its start has named
        self.outcome = outcome
        self.runs = runs  # how many threads are running it
        self.failure_kind: str | None = None  # of the last error that was sent


class ThreadedRun:
    """Follows the steps of all threads, once a second thread has been seen. Its caller holds the lock."""

    def __init__(
        self,
        result: object,
        sender: Sender,
        name_of: Callable[[object], str],
        start_json: str,
        lock: ContextManager[Any],
    ) -> None:
        """`start_json` has the JSON members that every test's start repeats."""
        self.result = result
        self.tests: dict[str, ThreadedTest] = {}  # by name
        self._sender = sender
        self._name_of = name_of
        self._start_json = start_json
        self._lock = lock
        self._open_steps: set[tuple[int, str]] = set()  # the set-ups and teardowns, each with its thread
        self._watch: ResultWatch | None = None

    def take_over(self, watch: ResultWatch) -> None:
        """Goes on with the first thread's watch, so that no outcome is missed."""
        self._watch = watch
        watch.on_call = self._note

    def take_step(self, step: str, args: tuple[object, ...]) -> None:
        """Takes in a step, which is named as a method of `UnittestMarker` is."""
        moment, _, activity = step.partition("_")
        if step == "before_start_test":
            self._started(self._name_of(args[0])).runs += 1
        elif step == "after_stop_test":
            self._stop(self._name_of(args[0]))
        elif moment == "before":
            self._open_steps.add((get_ident(), activity))
        else:
            self._open_steps.discard((get_ident(), activity))
            if step == "after_class_set_up":
                self._end_if_set_up_failed(*args)
        self._watch_while_needed()

    def _started(self, name: str) -> ThreadedTest:
        if name not in self.tests:
            self.tests[name] = ThreadedTest()
            self._sender.send_encoded("test_start", name, None, f'{self._start_json},"shares_process":true')
        return self.tests[name]

    def _stop(self, name: str) -> None:
        test = self.tests[name]
        test.runs -= 1
        if test.runs <= 0:
            del self.tests[name]
            self._sender.send("test_end", name, test.process, outcome=test.outcome or "", shares_process=True)

    def _end_if_set_up_failed(self, test: object, result: object) -> None:
        """Ends the first thread's test if it will never run. Its set-up is recorded under its own name."""
        name = self._name_of(test)
        has_failed = getattr(test, "_classSetupFailed", False) or getattr(result, "_moduleSetUpFailed", False)
        if has_failed and name in self.tests and not self.tests[name].runs:
            self.tests[name].outcome = "skipped"
            self._stop(name)

    def _watch_while_needed(self) -> None:
        is_needed = bool(self.tests or self._open_steps)
        if is_needed and self._watch is None:
            self._watch = ResultWatch(self.result, self._note, self._lock)
        elif self._watch and not is_needed:
            self._watch.stop()
            self._watch = None

    def _note(self, call: ResultCall) -> None:
        name = self._name_of(call.test)
        is_fixture = name not in self.tests
        test = self._started(name)
        if test.outcome not in FAILED_OUTCOMES:
            test.outcome = "error" if is_fixture and call.outcome == "failed" else call.outcome
        if call.error is not None:
            fields = {"rank": current_rank(), **describe_error(call.error)}
            if fields["failure"] != test.failure_kind:
                test.failure_kind = fields["failure"]
                self._sender.send("failure", name, self._sender.identity(), **fields)
        if is_fixture:
            self._stop(name)
