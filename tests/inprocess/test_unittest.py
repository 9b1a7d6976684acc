"""unittest's tests are recorded like pytest's, however they are started, and run as they would without."""

import re
import subprocess
import sys

import pytest

from tests.pytest_plugin.suite import LEAN, inject, messages, write_tests

SUITE = """
    import unittest, warnings

    OUT_OF_MEMORY = "CUDA out of memory. Tried to allocate 2.00 GiB."

    class A(unittest.TestCase):
        def test_passes(self):
            print("printed")
            warnings.warn("names a frame of unittest", stacklevel=7)
        def test_asserts(self):
            self.assertEqual(OUT_OF_MEMORY, "")
        def test_raises(self):
            raise RuntimeError(OUT_OF_MEMORY)
        @unittest.skip("never")
        def test_skip(self): ...
        @unittest.expectedFailure
        def test_expected(self):
            raise RuntimeError(OUT_OF_MEMORY)
        @unittest.expectedFailure
        def test_unexpected(self): ...
        def test_subtest_fails(self):
            for number in range(3):
                with self.subTest(number=number):
                    self.assertNotEqual(number, 1)
        def test_subtest_skips(self):
            with self.subTest():
                self.skipTest("part")
        def test_runs_a_suite(self):
            unittest.TestSuite([A("test_raises")]).run(unittest.TestResult())
            A("test_asserts").run()

    class B(unittest.TestCase):
        @classmethod
        def setUpClass(cls):
            raise RuntimeError(OUT_OF_MEMORY)
        def test_1(self): ...
        def test_2(self): ...

    class C(unittest.TestCase):
        @classmethod
        def setUpClass(cls):
            raise unittest.SkipTest("no device")
        def test_1(self): ...
        def test_2(self): ...

    class D(unittest.TestCase):
        @classmethod
        def tearDownClass(cls):
            raise ValueError
        def test_1(self): ...
        def test_2(self): ...

    class E(unittest.IsolatedAsyncioTestCase):
        async def test_waits(self): ...

    if __name__ == "__main__":
        unittest.main()
"""
OUTCOMES = {
    "A::test_asserts": "failed",
    "A::test_expected": "xfailed",
    "A::test_passes": "passed",
    "A::test_raises": "failed",
    "A::test_runs_a_suite": "passed",
    "A::test_skip": "skipped",
    "A::test_subtest_fails": "failed",
    "A::test_subtest_skips": "passed",
    "A::test_unexpected": "failed",
    "B::test_1": "error",
    "B::test_2": "error",
    "C::test_1": "skipped",
    "C::test_2": "skipped",
    "D::test_1": "passed",
    "D::test_2": "error",
    "E::test_waits": "passed",
}
# Like the result classes of xmlrunner and Django, it calls no method of `TestResult`, and is pickled.
OWN_RUNNER = """
    import pickle, unittest

    class Result:
        shouldStop = failfast = False
        def __init__(self):
            self.events = []
        def note(self, test, *details):
            self.events.append(str(test))
        startTest = stopTest = addSuccess = addError = addFailure = addSkip = addDuration = note
        addSubTest = addExpectedFailure = addUnexpectedSuccess = note

    result = unittest.defaultTestLoader.loadTestsFromName("checks.test_it").run(Result())
    print(pickle.loads(pickle.dumps(result)).events, sorted(vars(result)))
"""
COMMANDS = {
    "a module": ("-m", "unittest", "-v", "checks.test_it"),
    "a script": ("checks/test_it.py", "--buffer"),
    "discovery in a folder": ("-m", "unittest", "discover", "-s", "checks"),
    "a runner of its own": ("runner.py",),
}


def python(program, *args):
    done = subprocess.run(
        [sys.executable, *args], env=program.env, cwd=program.cwd, capture_output=True, text=True
    )
    return done.returncode, done.stdout, re.sub(r" in [\d.]+s", "", done.stderr)


def of_kind(program, kind):
    return [message for message in messages(program) if message["kind"] == kind]


def outcomes(program):
    """Checks that each test starts and ends once, before the next."""
    marks = [message for message in messages(program) if message["kind"] in ("test_start", "test_end")]
    ends = marks[1::2]
    expected = [(kind, end["name"]) for end in ends for kind in ("test_start", "test_end")]
    assert [(mark["kind"], mark["name"]) for mark in marks] == expected
    return sorted((end["name"], end["outcome"]) for end in ends)


@pytest.fixture
def suite(program):
    (program.cwd / "checks").mkdir()
    write_tests(program, SUITE, "checks/test_it.py")
    write_tests(program, OWN_RUNNER, "runner.py")
    return [(f"checks/test_it.py::{name}", outcome) for name, outcome in OUTCOMES.items()]


@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
def test_ids_and_outcomes_are_the_same_and_the_run_is_unchanged(program, suite, command):
    without = python(program, *command)
    inject(program)
    assert python(program, *command) == without
    assert outcomes(program) == suite
    assert {start["runner"] for start in of_kind(program, "test_start")} == {"unittest"}
    kinds = {
        failure["name"].partition("::")[2]: failure["failure"] for failure in of_kind(program, "failure")
    }
    assert kinds == {
        **dict.fromkeys(["A::test_raises", "B::test_1", "B::test_2"], "out_of_memory"),
        **dict.fromkeys(["A::test_asserts", "A::test_subtest_fails", "D::test_2"], "unrecognized"),
    }
    unseen = [end["name"] for end in of_kind(program, "test_end") if "unseen_work" in end]
    assert unseen == ["checks/test_it.py::A::test_subtest_skips"]


def test_pytest_gives_the_same_and_counts_each_case_once(program, suite):
    inject(program)
    python(program, "-m", "pytest", *LEAN, "-W", "ignore")
    assert outcomes(program) == suite


def test_a_pytest_inside_a_test_is_part_of_it(program):
    write_tests(program, "def test_inner(): assert False", "inner.py")
    source = f"""
        import pytest, unittest
        class A(unittest.TestCase):
            def test_outer(self):
                self.assertEqual(pytest.main(["inner.py", *{LEAN}]), 1)
    """
    write_tests(program, source)
    inject(program)
    python(program, "-m", "unittest")
    assert outcomes(program) == [("test_it.py::A::test_outer", "passed")]


def test_modules_that_fail_or_skip_are_named_by_their_files(program):
    case = (
        "import unittest\nclass A(unittest.TestCase):\n    def test_1(self): ...\n    def test_2(self): ...\n"
    )
    write_tests(program, "raise RuntimeError('CUDA error: out of memory')", "test_a.py")
    write_tests(program, "import unittest; raise unittest.SkipTest", "test_b.py")
    write_tests(program, case + "def setUpModule(): raise unittest.SkipTest", "test_c.py")
    write_tests(program, case + "def tearDownModule(): raise ValueError", "test_d.py")
    inject(program)
    python(program, "-m", "unittest")
    assert outcomes(program) == [
        ("test_a.py", "failed"),
        ("test_b.py", "skipped"),
        ("test_c.py::A::test_1", "skipped"),
        ("test_c.py::A::test_2", "skipped"),
        ("test_d.py::A::test_1", "passed"),
        ("test_d.py::A::test_2", "error"),
    ]
    assert of_kind(program, "failure")[0]["failure"] == "out_of_memory"


def test_several_runs_in_one_process_with_and_without_a_suite(program):
    source = """
        import os, unittest
        class A(unittest.TestCase):
            def test_1(self): os.chdir("/")
            def test_2(self): self.fail()
            def test_3(self): ...
        runner = unittest.TextTestRunner()
        runner.run(unittest.TestSuite([A("test_1")]))
        runner.run(A("test_2"))
        unittest.TestSuite([A("test_1")]).debug()
        replay = unittest.TestResult()  # of a test that a worker process has run
        for event in (replay.startTest, replay.addSuccess, replay.stopTest):
            event(A("test_1"))
        runner.run(unittest.TestSuite([A("test_3")]))
    """
    write_tests(program, source)
    inject(program)
    python(program, "test_it.py")
    assert [outcome for _, outcome in outcomes(program)] == ["passed", "failed", "passed"]
    assert outcomes(program)[2][0] == "test_it.py::A::test_3"


THREADS = """
    import pickle, threading, unittest
    together = threading.Barrier(4)
    class A(unittest.TestCase):
        def setUp(self): together.wait()
        def test_passes(self): ...
        def test_asserts(self): self.fail()
        def test_raises(self): raise RuntimeError("CUDA out of memory.")
        def test_skips(self): self.skipTest("no")
    class B(unittest.TestCase):
        def test_later(self): ...
    class C(unittest.TestCase):
        @classmethod
        def setUpClass(cls): raise ValueError
        def test_never(self): ...
    result = unittest.TestResult()
    tests = [WRAP(A(name)) for name in unittest.defaultTestLoader.getTestCaseNames(A)]
    threads = [threading.Thread(target=test, args=(result,)) for test in tests]
    for thread in threads: thread.start()
    for thread in threads: thread.join()
    unittest.TestSuite([B("test_later"), C("test_never")]).run(result)
    print(len(result.failures), len(result.errors), [name for name in vars(result) if name.startswith("add")])
    raise SystemExit(1)
"""


@pytest.mark.parametrize("wrap", ["", "(lambda test: unittest.TestSuite([test]))"], ids=["cases", "suites"])
def test_threads_on_one_result_get_their_own_outcomes(simulated, wrap):
    write_tests(simulated, THREADS.replace("WRAP", wrap))
    done = simulated.run("run", "--tests", "--", sys.executable, "test_it.py", status=1)
    assert done.stdout == "1 2 []\n"
    report = simulated.report()
    assert sorted(
        (test["id"].partition("::")[2] or test["id"], test["outcome"]) for test in report["tests"]
    ) == [
        ("A::test_asserts", "failed"),
        ("A::test_passes", "passed"),
        ("A::test_raises", "failed"),
        ("A::test_skips", "skipped"),
        ("B::test_later", "passed"),
        ("setUpClass (__main__.C)", "error"),
    ]
    assert report["verdict"]["tests"] == ["test_it.py::A::test_raises"]
    assert report["verdict"]["cause"] == "out_of_memory"


def test_a_second_thread_may_join_during_a_test_or_during_its_class_set_up(program):
    source = """
        import threading, unittest
        def join():
            thread = threading.Thread(target=Other("test_it"), args=(result,))
            thread.start()
            thread.join()
        class Other(unittest.TestCase):
            def test_it(self): ...
        class InTest(unittest.TestCase):
            def test_it(self): join()
        class InSetUp(Other):
            setUpClass = staticmethod(join)
        for case in (InTest, InSetUp):
            result = unittest.TestResult()
            unittest.TestSuite([case("test_it")]).run(result)
    """
    write_tests(program, source)
    inject(program)
    python(program, "test_it.py")
    ends = [(end["name"].split("::")[1], end["outcome"]) for end in of_kind(program, "test_end")]
    assert ends == [(name, "passed") for name in ("Other", "InTest", "Other", "InSetUp")]


def test_a_test_that_its_suite_hands_to_a_thread_is_measured_as_usual(program):
    source = """
        import threading, unittest
        class A(unittest.TestCase):
            def run(self, result):
                thread = threading.Thread(target=super().run, args=(result,))
                thread.start()
                thread.join()
            def test_1(self): ...
            def test_2(self): self.fail()
    """
    write_tests(program, source)
    inject(program)
    python(program, "-m", "unittest")
    assert [outcome for _, outcome in outcomes(program)] == ["passed", "failed"]
    assert not any("shares_process" in message for message in messages(program))


def test_an_interrupted_test_gets_no_end(program):
    source = """
        import unittest
        class A(unittest.TestCase):
            def test_1(self): ...
            def test_2(self): raise KeyboardInterrupt
        unittest.main()
    """
    write_tests(program, source)
    without = python(program, "test_it.py")
    inject(program)
    assert python(program, "test_it.py") == without
    assert len(of_kind(program, "test_start")) == 2
    assert [end["name"] for end in of_kind(program, "test_end")] == ["test_it.py::A::test_1"]


def test_a_run_without_its_inbox_is_unchanged(program, suite):
    without = python(program, "checks/test_it.py")
    inject(program)
    program.env["CI_GPU_INBOX"] += "-gone"
    assert python(program, "checks/test_it.py") == without


def test_importing_unittest_loads_no_other_library(program):
    script = "import sys; before = set(sys.modules); import unittest; print(*sys.modules.keys() - before)"
    without = python(program, "-c", script)[1].split()
    inject(program)
    added = set(python(program, "-c", script)[1].split()).difference(without)
    assert {name.rpartition(".")[2] for name in added} == {"libraries", "library_first", "unittest_adapter"}


@pytest.mark.parametrize(
    ("flags", "prefix", "is_seen", "is_warned"),
    [
        (["--tests"], [], True, False),
        (["--tests"], ["env", "-u", "PYTHONPATH"], False, True),
        (["--baseline", "none.json"], ["env", "-u", "PYTHONPATH"], False, False),
        (["--python-hook"], [], False, False),
    ],
)
def test_a_job_is_warned_only_if_it_asked_for_tests_and_showed_none(
    simulated, flags, prefix, is_seen, is_warned
):
    write_tests(simulated, "import unittest\nclass A(unittest.TestCase):\n    def test_it(self): ...")
    done = simulated.run("run", *flags, "--", *prefix, sys.executable, "-m", "unittest")
    report = simulated.report()
    assert (len(report["tests"]), len(report["start_ups"])) == (is_seen, is_seen)
    assert ("no_tests_seen" in done.stderr) == is_warned
