"""Withholds a test's reports from pytest's other plugins, until it is known whether the test is repeated.

pytest has no way to cancel a hook call. So an inner wrapper aborts the call with an exception before any
plugin has seen the report, and an outer wrapper swallows that exception.
"""

from __future__ import annotations

from typing import Callable, Generator

import pytest

from .wrappers import outer_wrapper


class _Held(Exception):
    """Aborts a call of `pytest_runtest_logreport`."""


def hold_reports(config: pytest.Config, holds: Callable[[pytest.TestReport], bool]) -> None:
    """From now on, withholds from all of pytest's plugins each report for which `holds` returns true."""
    config.pluginmanager.register(_Interrupter(holds))
    config.pluginmanager.register(_Swallower())  # The wrapper that is registered last runs outermost.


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
    """The outer wrapper, which hides `_Held` from the hook's caller."""

    @outer_wrapper
    def pytest_runtest_logreport(self) -> Generator[None, object, object]:
        try:
            return (yield)
        except _Held:
            return []
