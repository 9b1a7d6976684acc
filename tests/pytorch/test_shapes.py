"""unittest's tests, and tests on several ranks, on PyTorch's real allocator."""

import shlex
import sys

import pytest

from tests.pytest_plugin.suite import LEAN, PYTEST, write_tests
from tests.support.nvidia import GIB

UNITTEST_SUITE = """
    import unittest
    from tests.pytorch.job import take

    def setUpModule():
        global data
        data = take(1)

    class A(unittest.TestCase):
        @classmethod
        def setUpClass(cls):
            take(9)
            cls.model = take(4)
        @classmethod
        def tearDownClass(cls):
            del cls.model
        def setUp(self):
            self.batch = take(2)
        def test_1(self):
            take(1)
        def test_2(self):
            take(3)

    class B(unittest.TestCase):
        def test_keeps(self):
            B.cache = take(5)
        def test_refused(self):
            take(200)

    unittest.main()
"""


def in_gib(item, key):
    return round(item[key] / GIB, 1)


def test_unittest_gets_own_memory_fixtures_leaks_and_a_verdict(program, stand_in):
    stand_in.add_gpus(1)
    write_tests(program, UNITTEST_SUITE)
    # The test's traceback goes to stdout, so that it is not taken for ci-gpu's.
    program.run(
        "run", "--tests", "--", "sh", "-c", f"{shlex.quote(sys.executable)} test_it.py 2>&1", status=1
    )
    report = program.report()
    memory = {
        test["id"]: (in_gib(test, "memory_own_bytes"), in_gib(test, "memory_kept_bytes"))
        for test in report["tests"]
    }
    assert memory == {
        "test_it.py::A::test_1": (3, 0),
        "test_it.py::A::test_2": (5, 0),
        "test_it.py::B::test_keeps": (0, 5),
        "test_it.py::B::test_refused": (0, 0),
    }
    # It needs the module's data, the class's model and its own memory, and perhaps a context.
    assert report["tests"][1]["memory_need_bytes"] == pytest.approx(10.5 * GIB, abs=0.6 * GIB)
    fixtures = {
        fixture["id"]: (in_gib(fixture, "memory_own_bytes"), in_gib(fixture, "memory_kept_bytes"))
        for fixture in report["fixtures"]
    }
    assert fixtures == {"test_it.py::setUpModule": (0, 1), "test_it.py::A::setUpClass": (5, 4)}
    assert [(leak["test"], in_gib(leak, "size_bytes")) for leak in report["leaks"]] == [
        ("test_it.py::B::test_keeps", 5)
    ]
    verdict = report["verdict"]
    assert (verdict["cause"], verdict["tests"]) == ("out_of_memory", ["test_it.py::B::test_refused"])


def test_a_rank_that_passes_later_does_not_erase_its_peers_failure(program, stand_in):
    stand_in.add_gpus(2)
    source = """
        import os
        from tests.pytorch.job import take, tell, wait
        RANK = int(os.environ["RANK"])
        if RANK == 0:
            wait("rank 1 is done")
        def test_step():
            take(200 if RANK else 2, RANK)
        def test_next():
            take(1 + RANK, RANK)
            tell("rank 1 is done")
    """
    write_tests(program, source)
    rank = shlex.join([*PYTEST, *LEAN])
    script = f"export WORLD_SIZE=2; RANK=0 {rank} & RANK=1 {rank}; wait; exit 1"
    program.run("run", "--tests", "--", "sh", "-c", script, status=1)
    report = program.report()
    results = {
        (test["id"].partition("::")[2], test["rank"]): (test["outcome"], in_gib(test, "memory_own_bytes"))
        for test in report["tests"]
    }
    assert results == {
        ("test_step", 0): ("passed", 2),
        ("test_step", 1): ("failed", 0),
        ("test_next", 0): ("passed", 1),
        ("test_next", 1): ("passed", 2),
    }
    verdict = report["verdict"]
    assert (verdict["cause"], verdict["tests"]) == ("out_of_memory", ["test_it.py::test_step"])
    assert (verdict["ranks"], verdict["uuids"]) == ([1], [report["devices"][1]["uuid"]])
