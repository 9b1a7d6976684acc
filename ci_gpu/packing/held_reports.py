"""Keeps a test's reports from pytest's other plugins until it is known whether they count.

pytest has no way to cancel a call of a hook. So one wrapper ends the call with an exception before any
plugin has seen the report, and another around it swallows that exception.
"""

from __future__ import annotations

from typing import Callable, Generator

import pytest

from .wrappers import outer_wrapper


class _Held(Exception):
    """Ends a call of `pytest_runtest_logreport`."""


def hold_reports(config: pytest.Config, holds: Callable[[pytest.TestReport], bool]) -> None:
    """Keeps every later report for which `holds` returns true from all of pytest's plugins."""
    config.pluginmanager.register(_Interrupter(holds))
    config.pluginmanager.register(_Swallower())  # the later one is the outer


class _Interrupter:
    """The inner wrapper, which ends the hook's call for a report that is held."""

    def __init__(self, holds: Callable[[pytest.TestReport], bool]) -> None:
        self._holds = holds

    @outer_wrapper
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> Generator[None, object, object]:
        if self._holds(report):
            raise _Held
        return (yield)


class _Swallower:
    """The outer wrapper, which hides that exception from the hook's caller."""

    @outer_wrapper
    def pytest_runtest_logreport(self) -> Generator[None, object, object]:
        try:
            return (yield)
        except _Held:
            return []
