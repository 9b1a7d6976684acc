"""The hooks of a process that runs packed tests: an xdist worker, or a plain pytest."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from typing import Any, Generator, Sequence

import pytest

from ..inprocess.frameworks import CACHING_MODULES, loaded_libcuda
from ..inprocess.marker import Marker
from ..inprocess.real import now_ns
from .booker import Booker
from .bookings import Company
from .exchange import WORKER_INPUT, Collected, Exchange
from .expected import expected_of
from .feed import CONTEXT_BYTES, Expected, read_history
from .held_reports import HeldReports, Untouched
from .holdings import Account
from .second_attempt import Failure, failure_of, is_of_other_tests, uphold_if_skipped

_REUSED_FOR_NS = 100_000_000  # quick tests share a booking, since the ledger would take longer than they do


class Packer:
    """If anything in it fails, the test runs without a booking."""

    def __init__(self, session: Any, folder: str, marker: Marker, identity: str) -> None:
        self._session, self._marker, self._history = session, marker, read_history(folder)
        self._booker, self._account = Booker(folder, identity), Account(marker.counters, marker.forking)
        worker_input = getattr(session.config, "workerinput", {})
        exchange_folder, self._worker = worker_input.get(WORKER_INPUT, ("", ""))
        self._exchange = Exchange(exchange_folder) if exchange_folder else None
        self._is_last: bool | None = None
        self._expected: dict[Any, Expected] = {}
        self._booked: tuple[Sequence[int], Company] | None = None
        self._indexes: dict[Any, int] = {}
        self._item: Any = None
        self._held: HeldReports | None = None
        self._earlier: Failure | None = None  # how the running test failed beside others
        self._is_final = False  # whether the running attempt counts, whatever comes of it
        self._pid, self._getpid = os.getpid(), os.getpid
        # A runtime reads its mask once, perhaps already while a conftest.py imported it.
        has_runtime = loaded_libcuda() or not sys.modules.keys().isdisjoint(CACHING_MODULES)
        os.environ.update(self._booker.join(may_rotate=not (worker_input or has_runtime)))
        marker.counters.gives_cache_back = True
        hooks_of = session.gethookproxy
        session.gethookproxy = lambda path: self._held if self._holds(path) else hooks_of(path)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: Any) -> None:
        with suppress(Exception):
            self._expected = {
                item: expected_of(item, self._marker.namer, self._history) for item in session.items
            }
            self._history = {}
            if self._exchange:
                tests = [Collected(*self._expected[item], _xdist_group(item)) for item in session.items]
                self._exchange.put_collected(self._worker, tests)

    # Outermost, so that no timeout's clock runs while it waits.
    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: Any, nextitem: Any) -> Generator[None, Any, None]:
        if item is self._item:  # its second attempt
            yield
            return
        needs_bytes = self._expected.get(item, Expected()).needs_bytes
        if self._is_last is None:
            self._is_last = bool(self._exchange and self._exchange.is_last(self._worker))
        company: Company = "last" if self._is_last else "alone" if needs_bytes is None else "beside"
        self._earlier = (
            self._exchange.failure(self._index(item)) if self._is_last and self._exchange else None
        )
        self._book(item, needs_bytes, company)
        untouched = None if self._exchange else Untouched(item)
        self._begin_attempt(item)
        outcome = yield
        try:
            if self._end_attempt(item, needs_bytes) and untouched and not outcome.excinfo:
                untouched.restore()
                self._marker.counters.refresh()
                self._book(item, needs_bytes, "last")
                self._begin_attempt(item)
                try:
                    item.config.hook.pytest_runtest_protocol(item=item, nextitem=nextitem)
                finally:
                    self._end_attempt(item, needs_bytes)
        finally:
            self._item = None

    def pytest_exception_interact(self, node: Any, call: Any) -> None:
        with suppress(Exception):
            self._is_final |= node is self._item and is_of_other_tests(node, call)

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self) -> None:
        with suppress(Exception):
            if self._getpid() == self._pid:
                is_worker = hasattr(self._session.config, "workerinput")  # it lives as long as its controller
                self._booker.release(self._account.holdings(None), will_stay=is_worker and not self._exchange)

    def _holds(self, path: Any) -> bool:
        return self._held is not None and path is self._item.path

    def _begin_attempt(self, item: Any) -> None:
        self._item = item
        self._is_final = bool(
            self._is_last or self._earlier or item.config.getoption("usepdb", default=False)
        )
        if self._earlier or not self._is_final:
            self._held = HeldReports(item.ihook, self._counts)

    def _end_attempt(self, item: Any, needs_bytes: Sequence[int] | None) -> bool:
        """Returns whether it was withheld."""
        held, self._held = self._held, None
        if held:
            held.flush()
        self._note_end(item, needs_bytes)
        return bool(held and held.withheld)

    def _book(self, item: Any, needs_bytes: Sequence[int] | None, company: Company) -> None:
        booker = self._booker
        try:
            if self._getpid() != self._pid:
                return
            if not self._is_covered(needs_bytes or (), company):
                self._booked = None
                booker.book(needs_bytes or (), company, self._account.holdings(item))
                self._booked = (needs_bytes or (), company)
            packing = booker.packing(is_again=bool(self._earlier))
            self._marker.note_booking(packing, max(needs_bytes) if needs_bytes else None, booker.first_uuid)
        except Exception:
            return

    def _is_covered(self, needs_bytes: Sequence[int], company: Company) -> bool:
        """Whether the last test's booking will do."""
        if not self._booked or now_ns() - self._booker.started_ns > _REUSED_FOR_NS:
            return False
        booked_bytes, booked_company = self._booked
        if company != booked_company or company != self._booker.company:
            return False
        return company != "beside" or (
            len(needs_bytes) <= len(booked_bytes)
            and all(0 <= booked - need <= CONTEXT_BYTES for booked, need in zip(booked_bytes, needs_bytes))
            and not self._account.has_more_than_contexts
        )

    def _note_end(self, item: Any, needs_bytes: Sequence[int] | None) -> None:
        try:
            self._account.add_test(item, needs_bytes)
        except Exception:
            return

    def _counts(self, reports: list[Any]) -> bool:
        try:
            if self._earlier:
                uphold_if_skipped(self._earlier, reports)
            if self._is_final or not (failure := failure_of(reports)):
                return True
            if self._getpid() != self._pid or not self._booker.has_had_company():
                return True
            if self._exchange:
                self._exchange.put_failure(self._index(self._item), failure)
        except Exception:
            return True
        self._booked, self._earlier = None, failure
        self._marker.note_withheld()
        return False

    def _index(self, item: Any) -> int:
        self._indexes = self._indexes or {each: index for index, each in enumerate(self._session.items)}
        return self._indexes[item]


def _xdist_group(item: Any) -> str:
    markers = item.iter_markers("xdist_group")
    return "_".join(sorted({str(m.args[0] if m.args else m.kwargs.get("name", "default")) for m in markers}))
