"""A job of any shape is told why it failed. The shapes that need PyTorch are in tests/pytorch."""

import sys

from ci_gpu.model.records import Failure
from tests.pytest_plugin.suite import LEAN, QUICK_EXIT, write_tests
from tests.support.failure_table import Shape, check, rows
from tests.support.program import need_program

PYTEST = f"python -m pytest {QUICK_EXIT} {' '.join(LEAN)}"
TEST = "from work import work as test_it"
UNITTEST = """
    import unittest, work
    class Suite(unittest.TestCase):
        def test_it(self): work.work()
"""
SERVER = """
    import subprocess, sys
    def test_it():
        if subprocess.Popen([sys.executable, "work.py"]).wait():
            raise RuntimeError("the server did not start")
"""
# The server's variables are dropped, so it has no hook, and its error shows only in the captured output.
BARE_SERVER = SERVER.replace('"work.py"', '"-I", "work.py"')
DRIVER = "import subprocess, sys; sys.exit(subprocess.call([sys.executable, 'work.py']))"
TOX = """
    [testenv]
    skip_install = true
    pass_env = PYTHONPATH, CI_GPU_*, FAILURE, FATE
    commands = python work.py
"""
# Its first test prints an error and passes.
CTEST = """
    add_test(provokes sh -c "echo 'CUDA error: an illegal memory access was encountered'")
    add_test(works python work.py)
"""
IN_TEST = {"flags": ("--tests",), "tests": ("test_it",)}
SHAPES = {
    "script": Shape("python work.py", "disk_full"),
    "a Python driver": Shape("python driver.py", "disk_full", {"driver.py": DRIVER}, is_guess=True),
    "unittest": Shape("python -m unittest", "port_in_use", {"test_it.py": UNITTEST}, **IN_TEST),
    "pytest": Shape(PYTEST, "device_assert", {"test_it.py": TEST}, **IN_TEST),
    "xdist": Shape(f"{PYTEST} -pxdist -n1", "segfault", {"test_it.py": TEST}, **IN_TEST),
    "server": Shape(PYTEST, "out_of_memory", {"test_it.py": SERVER}, **IN_TEST),
    "server without the hook": Shape(PYTEST, "out_of_memory", {"test_it.py": BARE_SERVER}, **IN_TEST),
    "tox": Shape("tox", "download", {"tox.ini": TOX}),
    "uv run": Shape("uv run --offline --no-project python work.py", "download"),
    "CTest": Shape(
        "ctest --verbose --output-log ctest.log",
        "out_of_memory",
        {"CTestTestfile.cmake": CTEST},
        flags=("--logs", "*.log"),
    ),
    "CTest with the hook": Shape(
        "ctest --verbose --output-log ctest.log",
        "port_in_use",
        {"CTestTestfile.cmake": CTEST},
        flags=("--python-hook", "--logs", "*.log"),
    ),
}


def pytest_generate_tests(metafunc):
    if "shape" in metafunc.fixturenames:
        metafunc.parametrize(("shape", "failure", "fate"), rows(SHAPES, metafunc.config.getoption("long")))


def test_the_verdict(simulated, shape, failure, fate):
    simulated.env |= {"VIRTUALENV_NO_SEED": "1", "VIRTUALENV_NO_PERIODIC_UPDATE": "1"}  # no package index
    check(simulated, shape, failure, fate)


PROVOKES = """
    import subprocess, sys
    def test_it():
        done = subprocess.run([sys.executable, "-c", "raise RuntimeError('CUDA out of memory.')"])
        assert done.returncode == 1
        raise ConnectionRefusedError
"""


def test_an_error_that_a_test_provoked_is_mentioned_and_not_blamed(simulated):
    write_tests(simulated, PROVOKES)
    simulated.run("run", "--tests", "--", sys.executable, *PYTEST.split()[1:], status=1)
    verdict = simulated.report()["verdict"]
    assert (verdict["cause"], verdict["retry"]) == ("other", False)
    assert "ended on a lack of GPU memory" in verdict["message"]


# make runs a driver, and each of the two goes past a probe of its own.
PROBES = {
    "Makefile": "all:\n\t-$(PYTHON) probe.py first\n\t$(PYTHON) driver.py\n",
    "driver.py": "import subprocess, sys\nsubprocess.run([sys.executable, 'probe.py'])\n"
    "sys.exit(subprocess.call(['false']))",
    "probe.py": "import sys\nsys.stderr = None\nraise MemoryError",
}


def test_probes_that_make_and_a_driver_ignore_are_not_blamed(simulated):
    for name, text in PROBES.items():
        (simulated.cwd / name).write_text(text)
    simulated.run("run", "--python-hook", "--", need_program("make"), f"PYTHON={sys.executable}", status=2)
    # make fails with the driver, so the second probe is excused by the driver alone.
    assert [failure.is_ignored for failure in simulated.records(Failure)] == [True, False]
    assert simulated.report()["verdict"]["cause"] == "other"
