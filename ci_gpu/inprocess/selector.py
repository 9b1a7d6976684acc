"""The hooks that deselect the tests of a plan's other groups."""

from __future__ import annotations

import os
from typing import Any

import pytest

from .groups import GROUP_VARIABLE, PLAN_VARIABLE, Group, PlanError
from .ids import Namer

_HAS_DESELECTED = "ci_gpu_has_deselected"


class Selector:
    """In xdist's controller it only learns whether any were deselected."""

    def __init__(self, config: Any) -> None:
        """Raises UsageError: each job would run all the tests, or some would be run by none."""
        self._name = os.environ[GROUP_VARIABLE]
        try:
            self._group = Group(os.environ.get(PLAN_VARIABLE, "").strip(), self._name)
        except PlanError as error:
            raise pytest.UsageError(f"ci-gpu: {error}") from None
        self._output = getattr(config, "workeroutput", {})
        if not config.pluginmanager.has_plugin("dsession"):
            del os.environ[GROUP_VARIABLE]  # a pytest that a test starts runs all of its own tests

    @pytest.hookimpl(trylast=True)  # after -k and -m, so that a choice of no test at all still fails
    def pytest_collection_modifyitems(self, config: Any, items: list[Any]) -> None:
        namer = Namer()
        others = [item for item in items if namer.name(item.nodeid) not in self._group]
        if others:
            items[:] = [item for item in items if namer.name(item.nodeid) in self._group]
            config.hook.pytest_deselected(items=others)
            self._output[_HAS_DESELECTED] = True

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if _HAS_DESELECTED in getattr(node, "workeroutput", {}):
            self._output[_HAS_DESELECTED] = True

    def pytest_sessionfinish(self, session: Any) -> None:
        if session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED and _HAS_DESELECTED in self._output:
            session.exitstatus = 0  # an empty group is no failure

    def pytest_unconfigure(self) -> None:
        os.environ[GROUP_VARIABLE] = self._name
