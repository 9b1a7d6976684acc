"""The hooks of a process that runs packed tests: an xdist worker, or a plain pytest."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from typing import Generator, Sequence

import pytest

from ..inprocess.frameworks import CACHING_MODULES, loaded_libcuda
from ..inprocess.marker import Marker
from ..inprocess.real import calls, now_ns
from .attempts import AttemptJudge, TestAttempt
from .booker import Booker
from .expected import expected_of
from .feed import CONTEXT_BYTES, ExpectedUsage, await_history, read_history, spreads_itself
from .held_memory import HeldMemoryTracker
from .link import CollectedTest, WorkerLink, worker_number
from .shared_fixtures import set_up_needs
from .units import group_indexes
from .wrappers import outer_wrapper

_SHARED_FOR_NS = 100_000_000  # quick tests share a booking, since the ledger would take longer than they do
_UNKNOWN = ExpectedUsage()


class Packer:
    """A pytest plugin that books GPU memory before each test, and runs a test again that was refused memory.

    An error in booking never fails a test.
    """

    def __init__(self, config: pytest.Config, folder: str, marker: Marker, identity: str) -> None:
        """Joins the job's bookings. Raises OSError."""
        self._link = WorkerLink.take(config)
        await_history(folder)
        self._history = read_history(folder)
        worker_id: str | None = getattr(config, "workerinput", {}).get("workerid")
        self._is_worker = worker_id is not None
        # The worker's number, if the suite chooses each worker's device by it.
        self._spreading_number: int | None = None
        if worker_id is not None and spreads_itself(folder):
            self._spreading_number = worker_number(worker_id)
        # Under another scheduler a worker may wait long for its next test, and lives to the session's end.
        self._has_foreign_scheduler = self._is_worker and self._link is None
        self._uses_debugger = bool(config.getoption("usepdb", default=False))
        self._marker = marker
        self._booker = Booker(folder, identity)
        self._memory = HeldMemoryTracker(marker.counters, marker.forking)
        self._judge = AttemptJudge(config, marker, self._booker.ran_concurrently)
        self._expected: dict[pytest.Item, ExpectedUsage] = {}
        self._set_up_needs: dict[pytest.Item, Sequence[int]] = {}  # booked in place of these tests' own
        self._booked: ExpectedUsage | None = None  # for the test that made the present booking
        self._is_in_a_test = False
        self._pid: int = calls.getpid()
        # A worker has been given its mask by the controller.
        self._booker.join(may_rotate=not self._is_worker and not _may_have_read_mask())
        os.environ.update(self._booker.mask)
        marker.counters.gives_cache_back = True
        config.pluginmanager.register(self._judge)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        """Finds what to expect of each test, and tells the controller before xdist sends it the ids."""
        with suppress(Exception):
            self._booker.follow_mask()
            self._booker.release(self._memory.held_memory(None))
            history = self._history
            if self._spreading_number is not None:
                history = {key: _on_first_device(expected) for key, expected in history.items()}
            self._expected = {item: expected_of(item, self._marker.namer, history) for item in session.items}
            self._history = {}  # it may be large
            if self._link:
                self._share_collection(self._link, session.items)
            elif not self._is_worker:
                self._set_up_needs = set_up_needs(session.items, self._expected)

    @outer_wrapper
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, object, object]:
        """Waits for the test's booking, lets pytest run it, and runs it again if it has earned that.

        This is the outermost wrapper, so no timeout's clock runs while the test waits.
        """
        if self._is_in_a_test or self._is_in_a_fork():
            return (yield)
        expected = self._on_own_device(self._expected.get(item, _UNKNOWN))
        self._book(item, expected)
        attempt = TestAttempt(item, is_final=self._booker.is_alone or self._uses_debugger)
        self._is_in_a_test = True
        self._judge.begin(attempt)
        try:
            result = yield
        except BaseException:
            self._judge.end(attempt, was_interrupted=True)
            raise
        else:
            self._judge.end(attempt, was_interrupted=False)
            self._memory.add_test(item, expected.needs_bytes)
            if attempt.will_be_repeated:
                self._repeat_alone(attempt, expected, nextitem)
        finally:
            self._is_in_a_test = False
        if not self._booking_covers(nextitem):
            self._release()
        return result

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self) -> None:
        """Ends the process's booking, however the session has ended."""
        self._release(will_stay=self._has_foreign_scheduler)

    def _share_collection(self, link: WorkerLink, items: Sequence[pytest.Item]) -> None:
        """Tells the controller of the tests, and finds what to book for the set-ups within each unit."""
        tests = [CollectedTest.from_item(item, self._expected[item]) for item in items]
        link.send(tests)
        ids = [item.nodeid for item in items]
        for indexes in group_indexes(range(len(items)), ids, tests, link.dist):
            if len(indexes) > 1:
                unit_items = [items[index] for index in indexes]
                self._set_up_needs.update(set_up_needs(unit_items, self._expected))

    def _is_in_a_fork(self) -> bool:
        pid: int = calls.getpid()
        return pid != self._pid

    def _repeat_alone(
        self, first: TestAttempt, expected: ExpectedUsage, nextitem: pytest.Item | None
    ) -> None:
        """Makes the second attempt at a test, as soon as all other tests have ended."""
        item = first.item
        self._judge.prepare_repeat(first)
        with suppress(Exception):
            self._booker.book(_UNKNOWN, self._memory.held_memory(item), goes_first=True)
        self._booked = None
        self._marker.note_booking("again", expected.largest_need_bytes, self._first_uuid())
        second = TestAttempt(item, first)
        self._judge.begin(second)
        try:
            item.config.hook.pytest_runtest_protocol(item=item, nextitem=nextitem)
        finally:
            self._judge.end(second, was_interrupted=False)
        self._memory.add_test(item, None)

    def _book(self, item: pytest.Item, expected: ExpectedUsage) -> None:
        """Waits for a booking, unless the last test has left its own to this one."""
        try:
            if self._booked is None:
                to_book = self._to_book(item)
                self._booker.book(to_book, self._memory.held_memory(item))
                self._booked = to_book
            packing = "alone" if self._booker.is_alone else "beside"
            self._marker.note_booking(packing, expected.largest_need_bytes, self._first_uuid())
        except Exception:
            return

    def _release(self, *, will_stay: bool = False) -> None:
        if self._is_in_a_fork():  # the booking is the parent's
            return
        self._booked = None
        with suppress(Exception):
            self._booker.release(self._memory.held_memory(None), will_stay=will_stay)

    def _booking_covers(self, nextitem: pytest.Item | None) -> bool:
        """Whether the present booking will do for the next test too. That saves a visit to the ledger."""
        if self._booked is None or nextitem is None:
            return False
        if self._has_foreign_scheduler:
            return False
        booked_bytes = self._booked.needs_bytes
        expected = self._to_book(nextitem)
        if expected.needs_bytes is None:
            # The others wait once for a row of tests with no history, and not once for each.
            return booked_bytes is None
        if booked_bytes is None or expected.is_marked_alone:
            return False
        if self._booker.is_alone or self._memory.has_more_than_contexts:
            return False
        if now_ns() - self._booker.started_ns > _SHARED_FOR_NS:
            return False
        return _is_just_enough(booked_bytes, expected.needs_bytes)

    def _to_book(self, item: pytest.Item) -> ExpectedUsage:
        """What to book for a test. It may be more than the test needs, if it sets a shared fixture up."""
        expected = self._expected.get(item, _UNKNOWN)
        if item in self._set_up_needs:
            expected = expected._replace(needs_bytes=self._set_up_needs[item])
        return self._on_own_device(expected)

    def _on_own_device(self, expected: ExpectedUsage) -> ExpectedUsage:
        """Moves a need of one device to this worker's, where the suite gives each worker a device."""
        if self._spreading_number is None or not self._booker.order:
            return expected
        if expected.needs_bytes is None or len(expected.needs_bytes) != 1:
            return expected
        ordinal = self._spreading_number % len(self._booker.order)
        return expected._replace(needs_bytes=[0] * ordinal + [*expected.needs_bytes])

    def _first_uuid(self) -> str | None:
        """The device from which the history is to number this process's devices. None is the job's first."""
        order = self._booker.order
        has_several_devices = order is not None and len(order) > 1
        if has_several_devices or not self._is_worker:
            return self._booker.uuid_if_not_first(self._booker.first_position)
        # Numbering by the mask that the worker was given shows which entry the suite has chosen from it.
        return self._booker.uuid_if_not_first(self._link.rotation if self._link else 0)


def _may_have_read_mask() -> bool:
    """Whether a GPU runtime is loaded. It reads its mask once, perhaps while a conftest.py imported it."""
    if loaded_libcuda():
        return True
    return not sys.modules.keys().isdisjoint(CACHING_MODULES)


def _is_just_enough(booked_bytes: Sequence[int], needs_bytes: Sequence[int]) -> bool:
    """Whether a booking covers each need, with no more than the size of a context to spare."""
    if len(needs_bytes) > len(booked_bytes):
        return False
    return all(0 <= booked - need <= CONTEXT_BYTES for booked, need in zip(booked_bytes, needs_bytes))


def _on_first_device(expected: ExpectedUsage) -> ExpectedUsage:
    """Moves a test's need to the first device, since the one that it used depended only on its worker."""
    if not expected.needs_bytes:
        return expected
    return expected._replace(needs_bytes=[max(expected.needs_bytes)])
