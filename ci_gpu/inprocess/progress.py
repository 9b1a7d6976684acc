"""The pytest hooks that tell the sampler how many tests a session has, and when pytest-timeout ends one."""

from __future__ import annotations

import threading
from contextlib import suppress
from types import TracebackType
from typing import Protocol
from zlib import crc32

import pytest

from .sender import Sender


class _TimeoutSettings(Protocol):
    """The part of pytest-timeout's `Settings` that is read here."""

    timeout: float
    method: str


class ProgressMarker:
    """Sends what the verdict `timeout` needs to know. It is registered in each process that runs tests."""

    def __init__(self, sender: Sender) -> None:
        self._sender = sender
        self._limit_ns = 0  # of the running test

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        """Sends the number of tests that remain after any deselection."""
        with suppress(Exception):
            if session.config.option.collectonly:
                return
            process = self._sender.identity()
            xdist_run = getattr(session.config, "workerinput", {}).get("testrunuid")
            session_id = f"{crc32(xdist_run.encode()):08x}" if xdist_run else process
            self._sender.send("collected", "", process, test_count=len(session.items), session=session_id)

    @pytest.hookimpl(tryfirst=True, optionalhook=True)
    def pytest_timeout_set_timer(self, settings: _TimeoutSettings) -> None:
        """Announces a timer of the method `thread`, which ends the process without calling any hook."""
        with suppress(Exception):
            self._limit_ns = round(settings.timeout * 1e9)
            if settings.method == "thread" or threading.current_thread() is not threading.main_thread():
                self._send_timer(has_expired=False)

    def pytest_exception_interact(self, call: pytest.CallInfo[object]) -> None:
        """Reports a test that pytest-timeout's method `signal` has failed."""
        with suppress(Exception):
            if call.excinfo and _is_from_timer(call.excinfo.tb):
                self._send_timer(has_expired=True)

    def _send_timer(self, *, has_expired: bool) -> None:
        process = self._sender.identity()
        self._sender.send("test_timer", "", process, limit_ns=self._limit_ns, has_expired=has_expired)


def _is_from_timer(traceback: TracebackType | None) -> bool:
    """Whether an exception was raised by pytest-timeout's signal handler."""
    while traceback:
        if traceback.tb_frame.f_code.co_name == "timeout_sigalrm":
            return True
        traceback = traceback.tb_next
    return False
