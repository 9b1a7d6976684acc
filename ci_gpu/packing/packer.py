"""The hooks of a process that runs packed tests: an xdist worker, or a plain pytest."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from typing import Generator, Sequence

import pytest

from ..inprocess.frameworks import CACHING_MODULES, loaded_libcuda
from ..inprocess.mailbox import now_ns
from ..inprocess.marker import Marker
from ..inprocess.real import calls
from .attempts import AttemptJudge, TestAttempt
from .booker import Booker
from .expected import expected_usage
from .feed import CONTEXT_BYTES, ExpectedUsage, await_history, read_history, spreads_itself
from .held_memory import HeldMemoryTracker
from .link import CollectedTest, WorkerLink, worker_number
from .shared_fixtures import set_up_needs
from .units import group_indexes
from .wrappers import outer_wrapper

# Quick tests reuse a booking for this long, since updating the ledger would take longer than the tests do.
_BOOKING_REUSE_NS = 100_000_000
_UNKNOWN = ExpectedUsage()


class Packer:
    """A pytest plugin that books GPU memory before each test, and repeats a test that ran out of memory.

    An error in booking never fails a test.
    """

    def __init__(self, config: pytest.Config, folder: str, marker: Marker, identity: str) -> None:
        """Adds this process to the job's ledger. Raises OSError if the ledger cannot be opened."""
        self._link = WorkerLink.take(config)
        await_history(folder)
        self._history = read_history(folder)
        worker_id: str | None = getattr(config, "workerinput", {}).get("workerid")
        self._is_worker = worker_id is not None
        # Set only if the suite itself chooses each worker's device by the worker's number.
        self._worker_number: int | None = None
        if worker_id is not None and spreads_itself(folder):
            self._worker_number = worker_number(worker_id)
        # Under another scheduler, a worker may wait a long time for its next test, and does not exit until
        # the session ends.
        self._has_foreign_scheduler = self._is_worker and self._link is None
        self._uses_debugger = bool(config.getoption("usepdb", default=False))
        self._marker = marker
        self._booker = Booker(folder, identity)
        self._memory = HeldMemoryTracker(marker.counters, marker.forking)
        self._judge = AttemptJudge(config, marker, self._booker.ran_concurrently)
        self._expected: dict[pytest.Item, ExpectedUsage] = {}
        # For each test that sets up a shared fixture, the need to book instead of the test's own need.
        self._set_up_needs: dict[pytest.Item, Sequence[int]] = {}
        # what the current booking was made for; None if there is no booking
        self._booked: ExpectedUsage | None = None
        self._is_in_a_test = False
        self._pid: int = calls.getpid()
        # Rotate only a plain pytest's devices, since a worker gets its mask from the controller.
        self._booker.join(may_rotate=not self._is_worker and not _may_have_read_mask())
        os.environ.update(self._booker.mask)
        marker.counters.releases_cache = True
        config.pluginmanager.register(self._judge)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        """Looks up each test's expected usage, and sends it to the controller before xdist sends the ids."""
        with suppress(Exception):
            self._booker.follow_mask()
            self._booker.release(self._memory.held_memory(None))
            history = self._history
            if self._worker_number is not None:
                history = {key: _on_first_device(expected) for key, expected in history.items()}
            self._expected = {
                item: expected_usage(item, self._marker.namer, history) for item in session.items
            }
            self._history = {}  # Free the history, which may be large.
            if self._link:
                self._send_collection(self._link, session.items)
            elif not self._is_worker:
                self._set_up_needs = set_up_needs(session.items, self._expected)

    @outer_wrapper
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, object, object]:
        """Waits for the test's booking, lets pytest run the test, and runs it a second time if necessary.

        This is the outermost wrapper, so the wait does not count towards any timeout.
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

    def _send_collection(self, link: WorkerLink, items: Sequence[pytest.Item]) -> None:
        """Sends the tests to the controller, and works out what to book for fixture set-ups in each unit."""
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
            self._booker.book(_UNKNOWN, self._memory.held_memory(item), has_priority=True)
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
        """Waits for a booking, unless the previous test's booking is being reused."""
        try:
            if self._booked is None:
                to_book = self._usage_to_book(item)
                self._booker.book(to_book, self._memory.held_memory(item))
                self._booked = to_book
            packing = "alone" if self._booker.is_alone else "beside"
            self._marker.note_booking(packing, expected.largest_need_bytes, self._first_uuid())
        except Exception:
            return

    def _release(self, *, will_stay: bool = False) -> None:
        if self._is_in_a_fork():  # The booking belongs to the parent process.
            return
        self._booked = None
        with suppress(Exception):
            self._booker.release(self._memory.held_memory(None), will_stay=will_stay)

    def _booking_covers(self, nextitem: pytest.Item | None) -> bool:
        """Whether the next test can reuse the current booking, which saves an update of the ledger."""
        if self._booked is None or nextitem is None:
            return False
        if self._has_foreign_scheduler:
            return False
        booked_bytes = self._booked.needs_bytes
        expected = self._usage_to_book(nextitem)
        if expected.needs_bytes is None:
            # Consecutive tests with no history share a booking, so other workers wait only once for them.
            return booked_bytes is None
        if booked_bytes is None or expected.is_marked_alone:
            return False
        if self._booker.is_alone or self._memory.has_more_than_contexts:
            return False
        if now_ns() - self._booker.started_ns > _BOOKING_REUSE_NS:
            return False
        return _is_just_enough(booked_bytes, expected.needs_bytes)

    def _usage_to_book(self, item: pytest.Item) -> ExpectedUsage:
        """Returns what to book for a test. This can exceed its need if it sets up a shared fixture."""
        expected = self._expected.get(item, _UNKNOWN)
        if item in self._set_up_needs:
            expected = expected._replace(needs_bytes=self._set_up_needs[item])
        return self._on_own_device(expected)

    def _on_own_device(self, expected: ExpectedUsage) -> ExpectedUsage:
        """Moves a single-device need to this worker's device, if the suite chooses a device per worker."""
        if self._worker_number is None or not self._booker.order:
            return expected
        if expected.needs_bytes is None or len(expected.needs_bytes) != 1:
            return expected
        ordinal = self._worker_number % len(self._booker.order)
        return expected._replace(needs_bytes=[0] * ordinal + [*expected.needs_bytes])

    def _first_uuid(self) -> str | None:
        """The UUID of the device that the history should count as this process's device 0.

        None means the job's first device.
        """
        order = self._booker.order
        has_several_devices = order is not None and len(order) > 1
        if has_several_devices or not self._is_worker:
            return self._booker.uuid_if_not_first(self._booker.first_device_position)
        # The worker sees a single device, perhaps because the suite narrowed the mask. Number the devices by
        # the worker's original mask, so that the history shows which entry the suite chose.
        return self._booker.uuid_if_not_first(self._link.rotation if self._link else 0)


def _may_have_read_mask() -> bool:
    """Whether a GPU runtime is loaded, for example by a conftest.py.

    A runtime reads its mask only once, so it may then be too late to change the mask.
    """
    if loaded_libcuda():
        return True
    return not sys.modules.keys().isdisjoint(CACHING_MODULES)


def _is_just_enough(booked_bytes: Sequence[int], needs_bytes: Sequence[int]) -> bool:
    """Whether a booking covers the need on each device, and exceeds it by at most the size of a context."""
    if len(needs_bytes) > len(booked_bytes):
        return False
    return all(0 <= booked - need <= CONTEXT_BYTES for booked, need in zip(booked_bytes, needs_bytes))


def _on_first_device(expected: ExpectedUsage) -> ExpectedUsage:
    """Moves a test's need to the first device, since the device that it used depended only on its worker."""
    if not expected.needs_bytes:
        return expected
    return expected._replace(needs_bytes=[max(expected.needs_bytes)])
