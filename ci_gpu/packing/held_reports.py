"""Keeps a test's reports from pytest until it is known whether they count."""

from __future__ import annotations

import sys
from contextlib import suppress
from typing import Any, Callable


class HeldReports:
    """Stands for a test's hooks. At the end of each attempt, `counts` says whether its reports are logged."""

    def __init__(self, hooks: Any, counts: Callable[[list[Any]], bool]) -> None:
        self._hooks, self._counts = hooks, counts
        self._reports: list[Any] = []
        self.withheld: list[Any] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._hooks, name)

    def pytest_runtest_logreport(self, report: Any) -> None:
        self._reports.append(report)

    def pytest_runtest_logfinish(self, **arguments: Any) -> None:
        if not self._counts(self._reports):
            self.withheld, self._reports = self._reports, []
        self.flush()
        self._hooks.pytest_runtest_logfinish(**arguments)

    def flush(self) -> None:
        while self._reports:
            self._hooks.pytest_runtest_logreport(report=self._reports.pop(0))


class Untouched:
    """What running a test changes in its item, so that it can run again in the same process."""

    def __init__(self, item: Any) -> None:
        self._item, self._properties = item, list(item.user_properties)
        self._globals = dict(item.dtest.globs) if hasattr(item, "dtest") else None

    def restore(self) -> None:
        item = self._item
        with suppress(Exception):  # a shared fixture that has failed would only raise its error again
            item.session._setupstate.teardown_exact(None)
        with suppress(Exception):  # or it would fail for the first attempt's subtests
            item.config.stash[sys.modules["_pytest.subtests"].failed_subtests_key].pop(item.id)
        item.user_properties[:], item._report_sections[:] = self._properties, []
        if vars(item).pop("_instance", None) is not None:
            item._obj = None
        if self._globals is not None:
            item.dtest.globs.update(self._globals)
