"""The plugin changes no test's result."""

import pytest

from tests.pytest_plugin.suite import PYTEST, QUIET, write_tests
from tests.support.program import need_program

MOCKS_OPEN = """
    import pytest
    from unittest import mock

    @pytest.fixture(scope="class")
    def opened():
        with mock.patch("builtins.open", mock.mock_open(read_data="a")) as opened:
            yield opened

    @pytest.fixture(scope="class")
    def later(opened): pass

    class TestIt:
        def test_reads(self, opened, later):
            open("settings")
            opened.assert_called_once_with("settings")
"""


@pytest.mark.parametrize("flag", ["--tests", "--pack"])
def test_the_plugin_calls_nothing_of_the_library_that_a_fixture_has_mocked(simulated, flag):
    source = """
        import subprocess, pytest
        from tests.pytest_plugin.spies import spying

        @pytest.fixture(scope="module", autouse=True)
        def mocks():
            with spying():
                yield

        @pytest.fixture(scope="class")
        def server():
            subprocess.run("true")

        class TestIt:
            def test_forks(self, server): pass
            def test_is_refused(self): raise RuntimeError("CUDA error: out of memory")
        def test_last(): pass
    """
    write_tests(simulated, source)
    write_tests(simulated, MOCKS_OPEN, "test_open.py")
    done = simulated.run("run", flag, "--", *PYTEST, *QUIET, status=1)
    assert "1 failed, 3 passed in" in done.stdout
    outcomes = {test["id"]: test["outcome"] for test in simulated.report()["tests"]}
    assert outcomes["test_open.py::TestIt::test_reads"] == "passed"  # its mock saw only its own call


@pytest.mark.parametrize("variables", [{}, {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}])
def test_on_a_python_that_is_too_old_only_the_marks_are_lost(simulated, variables):
    write_tests(simulated, "def test_a(): pass")
    done = simulated.run("run", "--tests", "--", need_program("pytest3.6"), *QUIET, **variables)
    assert "1 passed in" in done.stdout
    assert simulated.report()["tests"] == []
