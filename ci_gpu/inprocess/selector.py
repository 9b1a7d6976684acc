"""The hooks that run one group of a plan, and fail it if it skips a test that no other group runs."""

from __future__ import annotations

import os
import sys

import pytest

from .groups import GROUP_VARIABLE, PLAN_VARIABLE, REST, PlanError, PlanGroup
from .ids import Namer

_HAS_DESELECTED = "ci_gpu_has_deselected"
_LOST_TESTS = "ci_gpu_lost_tests"
_UNFAILED = (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)


class Selector:
    """Deselects the tests of other groups. xdist's controller learns from its workers what they did."""

    def __init__(self, config: pytest.Config) -> None:
        """Reads the group that the environment names.

        Raises UsageError if that fails, since tests would then run in every job, or in none.
        """
        self._name = os.environ[GROUP_VARIABLE]
        try:
            self._group = PlanGroup(os.environ.get(PLAN_VARIABLE, "").strip(), self._name)
        except PlanError as error:
            raise pytest.UsageError(f"ci-gpu: {error}") from None
        self._is_worker = hasattr(config, "workeroutput")
        self._output = getattr(config, "workeroutput", {})
        self._lost_tests: list[str] = []
        self._output[_LOST_TESTS] = self._lost_tests
        self._namer = Namer()
        if not config.pluginmanager.has_plugin("dsession"):
            del os.environ[GROUP_VARIABLE]  # a pytest that a test starts runs all of its own tests

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        """Notes the moved tests of a file that skips itself."""
        if report.skipped:
            self._lost_tests += self._group.moved_tests_in(self._namer.name(report.nodeid))

    @pytest.hookimpl(trylast=True)  # after -k and -m, so that a choice of no test at all still fails
    def pytest_collection_modifyitems(self, config: pytest.Config, items: list[pytest.Item]) -> None:
        """Deselects the tests of other groups."""
        self._namer.learn_secrets()
        others = [item for item in items if self._namer.name(item.nodeid) not in self._group]
        if others:
            items[:] = [item for item in items if self._namer.name(item.nodeid) in self._group]
            config.hook.pytest_deselected(items=others)
            self._output[_HAS_DESELECTED] = True

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Notes a moved test that skips itself."""
        # A subtest has a context. The baseline does not tell whether that one was skipped there too.
        if hasattr(report, "context"):
            return
        if report.skipped and not hasattr(report, "wasxfail"):
            self._lost_tests += self._group.moved_test(self._namer.name(report.nodeid))

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: object) -> None:
        """Takes over what one of xdist's workers has noted."""
        output = getattr(node, "workeroutput", {})
        self._lost_tests += output.get(_LOST_TESTS, ())
        if _HAS_DESELECTED in output:
            self._output[_HAS_DESELECTED] = True

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        """Fails a group that lost a test, and passes one that is empty."""
        if self._lost_tests and session.exitstatus in _UNFAILED:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        elif session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED and _HAS_DESELECTED in self._output:
            session.exitstatus = 0  # an empty group is no failure

    def pytest_unconfigure(self) -> None:
        """Restores the environment, and names the lost tests."""
        os.environ[GROUP_VARIABLE] = self._name
        if self._lost_tests and not self._is_worker:
            sys.stderr.write(_lost_message(self._name.strip(), sorted(set(self._lost_tests))))


def _lost_message(group_name: str, tests: list[str]) -> str:
    lines = [
        f'ci-gpu: the group "{group_name}" fails. These tests passed in the baseline and were skipped here, '
        "so no job runs them:",
        *(f"  {test!r}" if not test.isprintable() else f"  {test}" for test in tests),
        f"ci-gpu: keep them in \"{REST}\": make the plan again with 'ci-gpu plan --keep TEXT', "
        "where TEXT is a test's id or a part of it, such as its file.",
    ]
    return "\n".join(lines) + "\n"
