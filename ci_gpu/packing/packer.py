"""The hooks of a process that runs packed tests: an xdist worker, or a plain pytest."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from typing import Generator

import pytest

from ..inprocess.frameworks import CACHING_MODULES, loaded_libcuda
from ..inprocess.marker import Marker
from ..inprocess.real import calls, now_ns
from .attempts import Attempt, Referee
from .booker import Booker
from .expected import expected_of
from .feed import CONTEXT_BYTES, Expected, await_history, read_history, spreads_itself
from .holdings import Account
from .link import Collected, WorkerLink, worker_number
from .wrappers import outer_wrapper

_SHARED_FOR_NS = 100_000_000  # quick tests share a booking, since the ledger would take longer than they do


class Packer:
    """A pytest plugin that books GPU memory before each test, and makes the second attempt at one."""

    def __init__(self, config: pytest.Config, folder: str, marker: Marker, identity: str) -> None:
        """Raises OSError."""
        self._link = WorkerLink.take(config)
        await_history(folder)
        self._history = read_history(folder)
        self._worker_id: str | None = getattr(config, "workerinput", {}).get("workerid")
        self._chooses_device = self._worker_id is not None and spreads_itself(folder)
        # Under another scheduler a worker may wait long for its next test, and lives to the session's end.
        self._has_foreign_scheduler = self._worker_id is not None and self._link is None
        self._marker = marker
        self._booker = Booker(folder, identity)
        self._account = Account(marker.counters, marker.forking)
        self._referee = Referee(config, marker, self._booker.ran_concurrently)
        self._expected: dict[pytest.Item, Expected] = {}
        self._booked: Expected | None = None  # for the test that made the present booking
        self._is_in_a_test = False
        self._pid = calls.getpid()
        # A runtime reads its mask once, perhaps already while a conftest.py imported it.
        has_runtime = loaded_libcuda() or not sys.modules.keys().isdisjoint(CACHING_MODULES)
        self._booker.join(may_rotate=self._worker_id is None and not has_runtime)
        os.environ.update(self._booker.mask)
        marker.counters.gives_cache_back = True
        config.pluginmanager.register(self._referee)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        """Finds what to expect of each test, and tells the controller before xdist sends it the ids."""
        with suppress(Exception):
            self._booker.follow_mask()
            self._booker.release(self._account.holdings(None))
            history = self._history
            if self._chooses_device:
                history = {key: _on_one_device(expected) for key, expected in history.items()}
            self._expected = {item: expected_of(item, self._marker.namer, history) for item in session.items}
            self._history = {}
            if self._link:
                self._link.send([Collected.of(item, self._expected[item]) for item in session.items])

    @outer_wrapper
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, object, object]:
        """Waits for the test's booking. It is the outermost wrapper, so no timeout's clock runs meanwhile."""
        if self._is_in_a_test or calls.getpid() != self._pid:
            return (yield)
        expected = self._expected_here(item)
        self._book(item, expected)
        attempt = Attempt(
            item, is_final=self._booker.is_alone or item.config.getoption("usepdb", default=False)
        )
        self._is_in_a_test = True
        self._referee.begin(attempt)
        try:
            result = yield
        except BaseException:
            self._referee.end(attempt, was_interrupted=True)
            raise
        else:
            self._referee.end(attempt, was_interrupted=False)
            self._account.add_test(item, expected.needs_bytes)
            if attempt.is_repeated:
                self._repeat(attempt, expected, nextitem)
        finally:
            self._is_in_a_test = False
        if calls.getpid() == self._pid and not self._covers(nextitem):
            self._release()
        return result

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self) -> None:
        """Frees the process's share, however the session has ended."""
        if calls.getpid() == self._pid:
            self._release(will_stay=self._has_foreign_scheduler)

    def _repeat(self, first: Attempt, expected: Expected, nextitem: pytest.Item | None) -> None:
        item = first.item
        self._referee.prepare_repeat(first)
        with suppress(Exception):
            self._booker.book(Expected(), self._account.holdings(item), goes_first=True)
        self._booked = None
        self._marker.note_booking("again", _largest_bytes(expected), self._first_uuid())
        second = Attempt(item, first)
        self._referee.begin(second)
        try:
            item.config.hook.pytest_runtest_protocol(item=item, nextitem=nextitem)
        finally:
            self._referee.end(second, was_interrupted=False)
        self._account.add_test(item, None)

    def _book(self, item: pytest.Item, expected: Expected) -> None:
        try:
            if self._booked is None:
                self._booker.book(expected, self._account.holdings(item))
                self._booked = expected
            packing = "alone" if self._booker.is_alone else "beside"
            self._marker.note_booking(packing, _largest_bytes(expected), self._first_uuid())
        except Exception:
            return

    def _release(self, *, will_stay: bool = False) -> None:
        self._booked = None
        with suppress(Exception):
            self._booker.release(self._account.holdings(None), will_stay=will_stay)

    def _covers(self, nextitem: pytest.Item | None) -> bool:
        """Whether the present booking will do for the next test too."""
        if self._booked is None or nextitem is None or self._has_foreign_scheduler:
            return False
        booked_bytes = self._booked.needs_bytes
        expected = self._expected_here(nextitem)
        if booked_bytes is None or expected.needs_bytes is None:
            # The others wait once for a row of tests with no history, and not once for each.
            return booked_bytes is None and expected.needs_bytes is None
        if self._booker.is_alone or expected.runs_alone or self._account.has_more_than_contexts:
            return False
        if now_ns() - self._booker.started_ns > _SHARED_FOR_NS:
            return False
        if len(expected.needs_bytes) > len(booked_bytes):
            return False
        return all(
            0 <= booked - need <= CONTEXT_BYTES for booked, need in zip(booked_bytes, expected.needs_bytes)
        )

    def _expected_here(self, item: pytest.Item) -> Expected:
        """Where the suite gives each worker a device, a test's need is on that one."""
        expected = self._expected.get(item, Expected())
        order = self._booker.order
        if not self._chooses_device or not order or len(expected.needs_bytes or ()) != 1:
            return expected
        ordinal = worker_number(self._worker_id or "") % len(order)
        return expected._replace(needs_bytes=[0] * ordinal + [*(expected.needs_bytes or ())])

    def _first_uuid(self) -> str | None:
        """The device from which the history is to number this process's devices."""
        order = self._booker.order or [0]
        if self._worker_id is not None and len(order) == 1:
            # Numbered by the mask that it was given, a suite's own choice from that mask can be seen.
            return self._booker.uuid_if_not_first(self._link.rotation if self._link else 0)
        return self._booker.uuid_if_not_first(order[0])


def _largest_bytes(expected: Expected) -> int | None:
    return max(expected.needs_bytes) if expected.needs_bytes else None


def _on_one_device(expected: Expected) -> Expected:
    """Which device a test used in earlier runs depended only on its worker."""
    return expected._replace(needs_bytes=[max(expected.needs_bytes)]) if expected.needs_bytes else expected
