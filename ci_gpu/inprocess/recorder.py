"""The part of measuring tests that is the same for every runner.

`marker.py` drives it from pytest's hooks, and `unittest_marker.py` from the steps of unittest's suites.
"""

from __future__ import annotations

import os
from contextlib import suppress
from resource import RUSAGE_CHILDREN
from typing import Callable, Hashable, NamedTuple

from .constants import IMPORTS, OFF_WORDS, RERUNS, TEST_PROCESS_VARIABLE, TORCH_PEAK_VARIABLE
from .counter_row import CounterRow
from .counters import CounterTracker
from .failed_children import failed_children
from .failures import describe_error
from .forking_fixtures import ForkingFixtures
from .ids import Namer
from .known_errors import Fields
from .mailbox import now_ns
from .memory_json import memory_members
from .ranks import current_rank
from .real import calls, encode_text
from .sender import Sender

FAILED_OUTCOMES = ("failed", "error")


class SetUpStart(NamedTuple):
    """The state of the process's children just before a shared fixture is set up."""

    moment: tuple[int, bytes]  # from `ForkingFixtures.moment`
    children_usage: object


class TestRecorder:
    """Sends a mark at the start and the end of each test, with its outcome and its memory.

    A test includes the set-up and teardown of its fixtures. The runner's adapter sets `_outcome`,
    `_has_raised` and `_has_skipped_subtest` while the test runs.
    """

    RUNNER = "pytest"  # the `Mark.runner` of its tests

    def __init__(self, sender: Sender, namer: Namer, counters: CounterTracker) -> None:
        self._sender = sender
        self.namer = namer
        self.counters = counters
        self.forking = ForkingFixtures()
        self._origin_json = ""  # JSON members that every test's start repeats, such as the rank
        self._booking_json = ""  # JSON members that describe how the running test is packed
        self._test_name = ""
        self._name_json = ""  # the same as a JSON member
        self._process: str | None = None  # the identity of the process that started the running test
        self._outcome: str | None = None
        self._has_raised = False
        self._has_skipped_subtest = False
        self._memory_json: str | None = None  # JSON members with the test's memory; None until measured
        self._sets_up_shared = False  # whether a shared fixture was set up during the running test
        self._children_usage = _children_usage()  # the value when the running test began
        self._fixtures_with_subprocess: set[str] = set()  # shared fixtures whose set-up ran a subprocess
        # Child processes inherit this variable, so even a server that detaches can be traced to this process.
        os.environ[TEST_PROCESS_VARIABLE] = sender.identity() or ""
        self._rank = current_rank()  # which depends on that variable
        # After a failure, torchrun may start all ranks again. That is a rerun of their tests.
        self._is_restarted = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
        self.set_session(f"{now_ns():x}")

    def set_session(self, session: str) -> None:
        """Sets the `Mark.session` of the tests to come. By default, each recorder has its own."""
        self._origin_json = f',"session":"{RERUNS if self._is_restarted else session}"'
        self._origin_json += f',"runner":"{self.RUNNER}"'
        if self._rank is not None:
            self._origin_json += f',"rank":{self._rank}'

    def start_test(self, test_id: str) -> None:
        """Sends the start of a test."""
        is_first = self._process is None
        self._test_name = self.namer.name(test_id)
        self._process = self._sender.identity()
        self._outcome = None
        self._has_raised = False
        self._has_skipped_subtest = False
        self._memory_json = None
        self._sets_up_shared = False
        self._children_usage = _children_usage()
        failed_children.clear()
        if is_first:
            self._send_fixture(IMPORTS, self.counters.begin_session())
        self.counters.begin_test()
        # Each test's two messages are written by hand, in a fifth of the time that `send` would take.
        self._name_json = f',"name":{encode_text(self._test_name)}'
        self._sender.post(
            "test_start", self._process, self._name_json + self._origin_json + self._booking_json
        )

    def begin_set_up(self) -> SetUpStart:
        """Starts to measure a shared fixture's set-up, apart from the test that happens to trigger it."""
        self._sets_up_shared = True
        self.counters.begin_set_up()
        return SetUpStart(self.forking.moment(), _children_usage())

    def end_set_up(self, start: SetUpStart, key: Hashable, name: str, fixture_id: str) -> None:
        """Sends the memory of a shared fixture's set-up. Tests request the fixture by `name`."""
        if _children_usage() != start.children_usage:
            self._fixtures_with_subprocess.add(name)
        rows = self.counters.end_set_up(key, name)
        self.forking.add(name, start.moment)
        self._send_fixture(fixture_id, rows)

    def describe_failure(self, error: BaseException, output: Callable[[], str]) -> Fields:
        """Returns the fields of a `Failure` for an error. `output` returns what the test printed."""
        fields: Fields = {"rank": self._rank, **describe_error(error, output)}
        fields["counters"] = self.counters.row_at_failure(fields.get("ordinal"), fields.get("live_bytes", 0))
        fields["fixture_ticks"] = self.forking.ticks_of(self.counters.fixture_names)
        return fields

    def send_failure(self, name: str, fields: Fields) -> None:
        """Sends an error that a test, a fixture or a module's import did not catch."""
        self._sender.send("failure", name, self._sender.identity(), **fields)

    def measure_test(self) -> None:
        """Finishes measuring the running test's memory. Further calls for the same test do nothing."""
        try:
            if self._memory_json is not None:
                return
            has_run_subprocess = self._has_run_subprocess()
            self.counters.end_test(self._test_name, has_raised=self._has_raised)
            self._memory_json = memory_members(self.counters, has_run_subprocess=has_run_subprocess)
            if has_run_subprocess:
                self._memory_json += ',"unseen_work":"subprocess"'
            elif self._has_skipped_subtest:
                self._memory_json += ',"unseen_work":"skipped_subtest"'
        except Exception:
            return

    def end_test(self) -> None:
        """Sends the end of the running test, with its outcome and its memory."""
        if self._is_forked_child():
            return
        members = f'{self._name_json},"outcome":{encode_text(self._outcome or "")}'
        self.measure_test()
        members += self._memory_json or ""
        if self._sets_up_shared:
            members += ',"sets_up_shared":true'
        if self.forking.set_ups:
            members += f',"fixture_ticks":{self.forking.ticks_of(self.counters.fixture_names)}'
        self._sender.post("test_end", self._process, members)
        self._send_freed()

    def end_session(self) -> None:
        """Sends what is still allocated after the last test."""
        if self._process is None or self._is_forked_child():
            return
        rows = self.counters.end_session()
        self._send_freed()
        if rows:
            self._sender.send("session_end", "", self._process, counters=rows)

    def close(self) -> None:
        """Removes ci-gpu's environment variable and interpreter callbacks."""
        os.environ.pop(TEST_PROCESS_VARIABLE, None)
        self.counters.close()

    def _is_forked_child(self) -> bool:
        """Whether this is a child that a test has forked, and that has returned into the runner."""
        return self._sender.identity() != self._process

    def _has_run_subprocess(self) -> bool:
        """Whether a subprocess ended during the running test, or during the set-up of one of its fixtures."""
        if _children_usage() != self._children_usage:
            return True
        return not self._fixtures_with_subprocess.isdisjoint(self.counters.fixture_names)

    def _send_fixture(self, fixture_id: str, rows: list[CounterRow]) -> None:
        if rows:
            with suppress(OSError):
                self._sender.send("fixture", self.namer.name(fixture_id), self._process, counters=rows)

    def _send_freed(self) -> None:
        """Sends an update for each earlier test whose kept memory has been freed, wholly or partly."""
        for name, row in self.counters.take_freed():
            self._sender.send("kept", name, self._process, counters=[row])


def may_reset_peaks() -> bool:
    """Whether PyTorch's peak counters may be reset for each test, which `--no-torch-peak` forbids."""
    return os.environ.get(TORCH_PEAK_VARIABLE, "").strip().lower() not in OFF_WORDS


def _children_usage() -> object:
    """A value that changes whenever a child process has ended and been waited for."""
    return calls.getrusage(RUSAGE_CHILDREN)
