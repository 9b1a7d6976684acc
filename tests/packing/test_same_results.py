"""Suites whose results packing could change. The expected results are those of plain xdist.

Cases that need the same neighbour share one run, since starting its workers is most of the cost.
"""

import os
import shutil

import pytest

from tests.packing.suite import (
    CROWD,
    PYTEST,
    company,
    events,
    pack,
    packed_results,
    program_with_gpu,
    pytest_of,
    start,
    starts,
    summary,
    write,
)
from tests.support.waiting import wait_for

FAILING = """
pytestmark = needs(1)
broken = []
cache = {}

def launch():
    note("start")
    if broken: raise RuntimeError("CUDA error: device-side assert triggered")

def test_bad_index(): broken.append(meet("first", 2))
def test_innocent(): launch()

def test_fills(): cache["stale"] = True
def test_reads(): assert not cache

@pytest.mark.parametrize("later", ["passes", "skips"])
def test_flaky(later):
    note("start")
    assert attempts(f"test_flaky[{later}]") > 1
    if later == "skips": pytest.skip()

@pytest.fixture(scope="session")
def handles():
    opened = []
    yield opened
    assert not opened

def test_leaks(handles):
    meet("last", 2)
    handles += [] if attempts("test_leaks") else [note("start")]
"""
MOCKING = """
from unittest import mock

@pytest.fixture(scope="module")
def mocks():
    meet("first", 2)
    meet("last", 2)  # so every test of the other file has run beside this one
    with mock.patch("builtins.open") as opened, mock.patch("json.dumps"), mock.patch("os.open") as os_opened:
        yield [opened, os_opened]

@pytest.mark.parametrize("size_gib", [pytest.param(size, marks=needs(size)) for size in (1, 9, 30)])
def test_mocked(mocks, size_gib): assert not any(each.called for each in mocks)
"""


class TestBesideAnotherTest:
    """No test is refused memory, so each failure stands."""

    @pytest.fixture(scope="class")
    @staticmethod
    def program(tmp_path_factory):
        with program_with_gpu(tmp_path_factory) as program:
            yield program

    @pytest.fixture(scope="class")
    @staticmethod
    def results(program):
        write(program, FAILING)
        write(program, MOCKING, "test_other.py")
        return packed_results(program, "-n2", "--dist=loadfile")

    def test_each_failure_counts_once(self, results):
        assert (results.status, results.last_line) == (1, "4 failed, 6 passed, 1 error")
        assert results.counts == {"tests": 10, "failures": 4, "errors": 1, "skipped": 0}

    def test_a_kernels_assertion_fails_the_tests_after_it_and_the_verdict_names_the_one_before(
        self, program, results
    ):
        assert results.outcomes["test_innocent"] == ["failure"]
        assert starts(program).count("test_innocent") == 1
        verdict = str(program.report()["verdict"])
        assert '"test_it.py::test_bad_index" ran before it in that process' in verdict

    def test_a_bug_that_needs_the_files_earlier_test_fails(self, results):
        assert (results.outcomes["test_fills"], results.outcomes["test_reads"]) == ([], ["failure"])

    @pytest.mark.parametrize("name", ["test_flaky[passes]", "test_flaky[skips]"])
    def test_a_failure_stands_that_a_second_attempt_would_pass_or_skip(self, program, results, name):
        assert results.outcomes[name] == ["failure"]
        assert starts(program).count(name) == 1

    def test_a_session_fixture_finds_a_leak_in_its_teardown(self, results):
        assert results.outcomes["test_leaks"] == ["error"]

    def test_a_shared_fixture_that_mocks_the_library_changes_nothing(self, results):
        assert [results.outcomes[f"test_mocked[{size_gib}]"] for size_gib in (1, 9, 30)] == [[], [], []]


CROWD_IN_ROUNDS = """
# Each needs more than the last, so none reuses a booking and thereby overtakes a second attempt.
@pytest.mark.parametrize("number", [pytest.param(n, marks=needs(31 + n)) for n in range(5)])
def test_crowd(number):
    with using(30):
        meet(f"round {number}", 2)
        wait_until(lambda: sum(each["event"] == "refused" for each in events()) > number)
        wait_until(waiting)  # or the next round could start ahead of the second attempt
"""
OUTGROWING = """
pytestmark = needs(2)

def outgrow_in_round(number):
    meet(f"round {number}", 2)
    use(60, 0)

@pytest.fixture(scope="session")
def handles():
    opened = []
    yield opened
    assert not opened

def test_leaks(handles): handles.append(1)

def test_skips_later():
    if attempts("test_skips_later"): pytest.skip()
    outgrow_in_round(0)

def test_wrong():
    try:
        outgrow_in_round(1)
    except RuntimeError:
        pytest.skip("too little memory")
    assert 1 == 2

def test_subtests(subtests):
    with subtests.test("small"): pass
    with subtests.test("large"): outgrow_in_round(2)

class TestIncremental:
    def test_step(self):
        outgrow_in_round(3)
        assert 1 == 2

def test_last(handles): outgrow_in_round(4)
"""
# The hooks of pytest's recipe for incremental tests.
INCREMENTAL_HOOKS = """
failed = set()
def pytest_runtest_makereport(item, call):
    if item.cls and call.excinfo: failed.add(item.parent)
def pytest_runtest_setup(item):
    if item.parent in failed: pytest.xfail("an earlier step has failed")
"""


class TestRefusedMemory:
    """In each of five rounds, one test is refused the memory that the other worker's test holds."""

    @pytest.fixture(scope="class")
    @staticmethod
    def program(tmp_path_factory):
        with program_with_gpu(tmp_path_factory) as program:
            yield program

    @pytest.fixture(scope="class")
    @staticmethod
    def results(program):
        write(program, INCREMENTAL_HOOKS, "conftest.py")
        write(program, OUTGROWING)
        write(program, CROWD_IN_ROUNDS, "test_other.py")
        return packed_results(program, "-n2", "--dist=loadfile")

    def test_each_test_is_refused_once_and_counts_once(self, program, results):
        assert len(events(program, "refused")) == 5
        assert (results.status, results.last_line) == (1, "3 failed, 8 passed, 1 error, 2 subtests passed")
        assert results.counts == {"tests": 13, "failures": 3, "errors": 1, "skipped": 0}

    def test_a_refusal_stands_if_the_second_attempt_skips_itself(self, program, results):
        assert results.outcomes["test_skips_later"] == ["failure"]
        outcomes = [test["outcome"] for test in program.report()["tests"] if "skips_later" in test["id"]]
        assert outcomes == ["rerun", "failed"]

    def test_a_wrong_test_that_skips_itself_for_lack_of_memory_fails_alone(self, results):
        assert results.outcomes["test_wrong"] == ["failure"]

    def test_a_subtest_that_passes_alone_leaves_no_failure(self, results):
        assert results.outcomes["test_subtests"] == []

    def test_a_refusal_stands_if_a_hook_that_saw_it_keeps_the_second_attempt_from_running(self, results):
        assert results.outcomes["test_step"] == ["failure"]

    def test_a_second_attempt_keeps_the_session_fixture_that_will_find_a_leak(self, program, results):
        assert (results.outcomes["test_leaks"], results.outcomes["test_last"]) == ([], ["error"])
        assert starts(program).count("test_last") == 2


COVERED = """
import product
@needs(1)
def test_a(): product.a()
@needs(1)
def test_b(): product.b()
def test_new(): product.c()
@needs(78.9)
def test_whole_card(): product.d()
"""
RESULTS_FILE_FOR_EACH_WORKER = """
@pytest.fixture(scope="session", autouse=True)
def results(worker_id):
    with open(f"results-{worker_id}", "w") as file:
        yield file
"""
WRITES_RESULTS = """
@pytest.mark.parametrize("n", [*[pytest.param(n, marks=needs(1)) for n in range(5)], "new"])
def test_prints(results, n): print(n, file=results)

@needs(78.9)
def test_prints_last(results): print("whole", file=results)
"""
WRITES_A_PARAMETER = """
@needs(1)
def test_writes(): Path("data/b").touch()

@pytest.mark.parametrize("name", sorted(os.listdir("data")))
@needs(78.9)
def test_reads(name): pass
"""
RUNS_PYTEST = f"""
from conftest import ENVIRON
def test_outer(): subprocess.run({[*PYTEST, "inner.py"]}, env=ENVIRON, check=True, timeout=30)
"""


def write_inner_suite(program):
    (program.cwd / "conftest.py").write_text("import os\nENVIRON = dict(os.environ)")
    write(program, "def test_inner(): pass", "inner.py")


class TestWithTestsThatRunAlone:
    """Some tests have no history, and some need the whole card."""

    @pytest.fixture(scope="class")
    @staticmethod
    def program(tmp_path_factory):
        with program_with_gpu(tmp_path_factory) as program:
            yield program

    @pytest.fixture(scope="class")
    @staticmethod
    def results(program):
        functions = [f"def {name}():\n    return 1\n" for name in "abcd"]
        (program.cwd / "product.py").write_text("".join(functions))
        (program.cwd / "data").mkdir()
        (program.cwd / "data/a").touch()
        write_inner_suite(program)
        cases = COVERED + WRITES_RESULTS + WRITES_A_PARAMETER + RUNS_PYTEST
        write(program, RESULTS_FILE_FOR_EACH_WORKER + cases)
        return packed_results(program, "-n2", "-p", "pytest_cov.plugin", "--cov=product", "--cov-report=json")

    def test_each_test_passes_once(self, results):
        assert (results.status, results.last_line) == (0, "14 passed")

    def test_coverage_is_whole(self, results):
        assert results.coverage == {"product.py": list(range(1, 9))}

    def test_no_workers_results_file_is_written_twice(self, program, results):
        files = sorted(program.cwd.glob("results-*"))
        assert [file.name for file in files] == ["results-gw0", "results-gw1"]
        assert sorted("".join(file.read_text() for file in files).split()) == [*"01234", "new", "whole"]

    def test_a_test_may_write_a_file_over_which_another_is_parametrized(self, results):
        assert results.outcomes["test_writes"] == results.outcomes["test_reads[a]"] == []
        assert "test_reads[b]" not in results.outcomes

    def test_a_test_may_run_pytest_with_an_environment_that_conftest_copied(self, results):
        assert results.outcomes["test_outer"] == []


def test_without_workers_a_test_may_run_pytest_with_an_environment_that_conftest_copied(program, gpu):
    write_inner_suite(program)
    write(program, RUNS_PYTEST)
    assert "1 passed" in pack(program, "-n0").stdout


@pytest.mark.parametrize("loss", ["the recording", "packing's folder", "the bookings' text", "TMPDIR"])
def test_tests_still_fit_once_files_of_the_job_are_lost(program, gpu, loss):
    source = """
        @pytest.mark.parametrize("n", range(5))
        @needs(61)
        def test_it(n):
            with using(60):
                wait_until((FOLDER / "lost").exists)
                time.sleep(0.15)
        """
    write(program, source)
    process = start(program, "-n2")
    wait_for(lambda: starts(program))
    folder = program.recording / "private/inbox/pack"
    if loss == "the bookings' text":
        with open(folder / "ledger", "r+") as ledger:
            os.lockf(ledger.fileno(), os.F_LOCK, 0)
            ledger.write("damaged")
            ledger.flush()
    else:
        path = {"the recording": program.recording, "packing's folder": folder}.get(
            loss, program.env["TMPDIR"]
        )
        os.rename(path, program.folder / "removed")  # at once, though the sampler is writing
        shutil.rmtree(program.folder / "removed", ignore_errors=True)
    (program.folder / "lost").touch()
    assert "5 passed" in program.finish(process).stdout
    assert not any(company(program).values())
    assert not events(program, "refused")


def test_tests_take_turns_if_the_bookings_are_lost_before_the_workers_start(program, gpu):
    conftest = """
        import shutil
        def pytest_xdist_setupnodes():
            os.rename(f"{os.environ['CI_GPU_INBOX']}/pack", FOLDER / "removed")
        """
    write(program, conftest, "conftest.py")
    write(program, "@pytest.mark.parametrize('n', range(4))\n@needs(61)\ndef test_it(n): use(60)")
    assert "4 passed" in pack(program, "-n2").stdout
    assert not any(company(program).values())


def test_a_subtest_that_passes_alone_leaves_no_failure_on_pytest_9_0(program, gpu):
    source = """
@needs(2)
def test_grown(subtests):
    with subtests.test("small"): pass
    with subtests.test("large"): outgrow()
"""
    write(program, CROWD + source)
    results = packed_results(program, "-n2", command=pytest_of("pytest9.0"))
    assert (results.status, results.last_line) == (0, "2 passed, 2 subtests passed")
    assert results.outcomes == {"test_crowd": [], "test_grown": []}
    assert len(events(program, "refused")) == 1


@pytest.mark.parametrize("release", [None, "pytest3.8", "pytest7"])
def test_a_refused_test_runs_again_at_once_on_its_worker_and_counts_once(program, gpu, release):
    source = """
@needs(2)
def test_grown(record_property):
    record_property("attempt", 1)
    outgrow()

@pytest.mark.parametrize("n", range(4))
@needs(1)
def test_later(n): use(0.1, 0.05)
"""
    write(program, CROWD + source)
    done = pack(program, "-n2", "-x", "--junitxml=junit.xml", command=pytest_of(release))
    assert "6 passed" in done.stdout
    assert "out of memory" not in done.stdout
    assert (program.cwd / "junit.xml").read_text().count('name="attempt"') == 1
    first, second = (each for each in events(program, "start") if each["test"] == "test_grown")
    assert first["pid"] == second["pid"]
    on_its_worker = [each["test"] for each in events(program, "start") if each["pid"] == first["pid"]]
    assert on_its_worker[on_its_worker.index("test_grown") + 1] == "test_grown"
    assert company(program)["test_grown"] == set()
    assert 'Passed only alone: "test_it.py::test_grown".' in summary(done)


def test_a_refusal_with_no_other_test_running_stands(program, gpu):
    write(program, "@needs(1)\ndef test_it(): use(0.1 if attempts('test_it') else 90)")
    assert "1 failed" in pack(program, "-n2", status=1).stdout
    assert starts(program) == ["test_it"]


def test_x_stops_at_the_first_failure_that_counts(program, gpu):
    source = """
        @needs(30)
        def test_wrong():
            meet("both", 2)
            assert 1 == 2

        @pytest.mark.parametrize("n", range(40))
        @needs(2)
        def test_other(n):
            meet("both", 2)
            use(1, 0.2)
        """
    write(program, source)
    assert "1 failed" in pack(program, "-n2", "-x", status=2).stdout
    assert len(starts(program)) < 30
