"""The pytest hooks that run one group of a plan.

The run fails if it skips a test that no other group runs.
"""

from __future__ import annotations

import os
import sys

import pytest

from .constants import GROUP_VARIABLE, PLAN_VARIABLE
from .groups import REST, PlanError, PlanGroup
from .ids import Namer, stable_key

_HAS_DESELECTED = "ci_gpu_has_deselected"
_LOST_TESTS = "ci_gpu_lost_tests"
_MISSING_TESTS = "ci_gpu_missing_tests"
_NOT_FAILED = (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)


class Selector:
    """Deselects the tests of other groups. Under xdist, the workers pass their results to the controller."""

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
        # What a worker stores here is sent to xdist's controller when the worker ends.
        self._output = getattr(config, "workeroutput", {})
        # Tests that the plan moved into this group and that were skipped here, so that no job runs them.
        self._lost_tests: list[str] = []
        self._output[_LOST_TESTS] = self._lost_tests
        self._collected: list[str] = []  # the ids of all tests, before -k and -m have left any out
        self._namer = Namer()
        if not config.pluginmanager.has_plugin("dsession"):
            # Unset the group, so that a pytest started by a test runs all of its own tests.
            del os.environ[GROUP_VARIABLE]

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        """Notes the moved tests of a file that skips itself."""
        if report.skipped:
            self._lost_tests += self._group.moved_tests_in(self._namer.name(report.nodeid))

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        """Notes that a test exists on this machine."""
        self._collected.append(item.nodeid)

    # Run after -k and -m, so that a filter that matches no test at all still fails the run.
    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, config: pytest.Config, items: list[pytest.Item]) -> None:
        """Deselects the tests of other groups."""
        self._namer.learn_secrets()
        self._output[_MISSING_TESTS] = self._missing_parameters()
        others = [item for item in items if self._namer.name(item.nodeid) not in self._group]
        if others:
            items[:] = [item for item in items if self._namer.name(item.nodeid) in self._group]
            config.hook.pytest_deselected(items=others)
            self._output[_HAS_DESELECTED] = True

    def _missing_parameters(self) -> list[str]:
        """The moved tests that were not collected, though their function was, with other parameters."""
        if not self._group.moved:
            return []
        collected = {self._key(test_id) for test_id in self._collected}
        functions = set(map(_without_parameters, collected))
        return [key for key in self._group.moved - collected if _without_parameters(key) in functions]

    def _key(self, test_id: str) -> str:
        return stable_key(self._namer.name(test_id))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Notes a moved test that skips itself or a subtest, or that turns into an expected failure."""
        if not report.skipped:
            return
        is_subtest = hasattr(report, "context")
        is_plain_skip = not is_subtest and not hasattr(report, "wasxfail")
        if is_plain_skip or self._group.moves_only_whole_passes:
            key = self._key(report.nodeid)
            if key in self._group.moved:
                self._lost_tests.append(key)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: object) -> None:
        """Merges the results of an xdist worker that has ended."""
        output = getattr(node, "workeroutput", {})
        self._lost_tests += output.get(_LOST_TESTS, ())
        for key in (_HAS_DESELECTED, _MISSING_TESTS):  # All workers collect the same tests.
            if key in output:
                self._output[key] = output[key]

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        """Fails the run if a moved test was skipped, and passes it if the group is merely empty."""
        if self._lost_tests and session.exitstatus in _NOT_FAILED:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        elif session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED and _HAS_DESELECTED in self._output:
            session.exitstatus = 0  # an empty group is no failure

    def pytest_unconfigure(self) -> None:
        """Restores the environment, and lists the moved tests that did not run."""
        os.environ[GROUP_VARIABLE] = self._name
        if self._is_worker:
            return
        group = f'the group "{self._name.strip()}"'
        if self._lost_tests:
            _write_tests(
                f"{group} fails. These tests passed in the baseline, and here they were skipped in whole "
                "or in part, or expected to fail, so no job runs them:",
                self._lost_tests,
            )
        # Only warn of missing tests. A commit may have removed them, which cannot be distinguished here from
        # a parameter that exists only on the baseline's machine.
        if self._output.get(_MISSING_TESTS):
            _write_tests(
                f"{group} did not collect these tests. If they exist only on the baseline's machine, "
                "no job runs them:",
                self._output[_MISSING_TESTS],
            )


def _without_parameters(key: str) -> str:
    return key.partition("[")[0]


def _write_tests(heading: str, tests: list[str]) -> None:
    """Prints the tests that no job runs, and how to fix the plan."""
    lines = [f"ci-gpu: {heading}"]
    for test in sorted(set(tests)):
        lines.append(f"  {test}" if test.isprintable() else f"  {test!r}")
    lines.append(
        f"ci-gpu: keep them in \"{REST}\": make the plan again with 'ci-gpu plan --keep TEXT', "
        "where TEXT is a test's id or a part of it, such as its file."
    )
    sys.stderr.write("\n".join(lines) + "\n")
