"""Suites whose results packing could change. Each runs with it, and without ci-gpu."""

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
    plain_results,
    pytest_of,
    start,
    starts,
    summary,
    write,
)
from tests.support.program import wait_for

BESIDE = """
@needs(1)
def test_beside(): meet("both", 2)
"""


def same_results(program, *args, **options):
    plain = plain_results(program, *args, **options)
    assert packed_results(program, *args, **options) == plain
    return plain


def alone_and_crowded(program, source, *args, **options):
    """The results of a test that outgrows its need, which must be the same with the card to itself."""
    write(program, "def outgrow(): use(60, 0)\ndef crowd(): pass\n" + CROWD + source)
    alone = plain_results(program, "-n2", *args, **options)
    write(program, CROWD + source)
    assert packed_results(program, "-n2", *args, **options) == alone
    assert len(events(program, "refused")) == 1
    return alone


def test_a_kernels_assertion_fails_the_tests_after_it_and_the_verdict_names_the_one_before(program, gpu):
    source = """
        pytestmark = needs(1)
        broken = []

        def launch():
            note("start")
            if broken: raise RuntimeError("CUDA error: device-side assert triggered")

        def test_bad_index(): broken.append(meet("both", 2))
        def test_innocent(): launch()
        """
    write(program, source)
    write(program, BESIDE, "test_other.py")
    results = same_results(program, "-n2", "--dist=loadfile")
    assert (results.status, results.outcomes["test_innocent"]) == (1, ["failure"])
    assert starts(program) == ["test_innocent"]
    assert '"test_it.py::test_bad_index" ran before it in that process' in str(program.report()["verdict"])


def test_a_bug_that_needs_the_files_earlier_test_fails(program, gpu):
    source = """
        pytestmark = needs(1)
        cache = {}
        def test_fills(): cache["stale"] = meet("both", 2)
        def test_reads(): assert not cache
        """
    write(program, source)
    write(program, BESIDE, "test_other.py")
    assert same_results(program, "-n2", "--dist=loadfile").last_line == "1 failed, 2 passed"


def test_a_failure_stands_that_a_second_attempt_would_pass_or_skip(program, gpu):
    source = """
        @pytest.mark.parametrize("later", ["passes", "skips"])
        @needs(1)
        def test_flaky(later):
            note("start")
            meet("both", 2)
            assert attempts(f"test_flaky[{later}]") > 1
            if later == "skips": pytest.skip()
        """
    write(program, source)
    assert same_results(program, "-n2").last_line == "2 failed"
    assert sorted(starts(program)) == ["test_flaky[passes]", "test_flaky[skips]"]


def test_a_refusal_stands_if_the_second_attempt_skips_itself(program, gpu):
    source = """
@needs(2)
def test_grown():
    if attempts("test_grown"): pytest.skip()
    outgrow()
"""
    write(program, CROWD + source)
    results = same_results(program, "-n2")
    assert results.outcomes == {"test_crowd": [], "test_grown": ["failure"]}
    outcomes = [test["outcome"] for test in program.report()["tests"] if "grown" in test["id"]]
    assert outcomes == ["rerun", "failed"]


def test_a_session_fixture_finds_a_leak_in_its_teardown(program, gpu):
    source = """
@pytest.fixture(scope="session")
def handles():
    opened = []
    yield opened
    assert not opened

@needs(1)
def test_leaks(handles):
    meet("both", 2)
    handles += [] if attempts("test_leaks") else [note("start")]
"""
    write(program, source + BESIDE)
    assert same_results(program, "-n2").last_line == "2 passed, 1 error"


def test_a_second_attempt_keeps_the_session_fixture_that_will_find_a_leak(program, gpu):
    source = """
        @pytest.fixture(scope="session")
        def handles():
            opened = []
            yield opened
            assert not opened

        @needs(2)
        def test_leaks(handles): handles.append(1)

        @needs(2)
        def test_grown(handles): outgrow()
        """
    write(program, source)
    write(program, CROWD, "test_other.py")
    results = packed_results(program, "-n2", "--dist=loadfile")
    assert results.outcomes == {"test_crowd": [], "test_leaks": [], "test_grown": ["error"]}
    assert starts(program).count("test_grown") == 2


def test_a_wrong_test_that_skips_itself_for_lack_of_memory_fails_alone(program, gpu):
    source = """
@needs(2)
def test_wrong():
    try:
        outgrow()
    except RuntimeError:
        pytest.skip("too little memory")
    assert 1 == 2
"""
    assert alone_and_crowded(program, source).outcomes["test_wrong"] == ["failure"]


def test_coverage_is_whole_with_tests_that_run_alone(program, gpu):
    (program.cwd / "product.py").write_text("".join(f"def {name}():\n    return 1\n" for name in "abcd"))
    source = """
        import product
        @needs(1)
        def test_a(): product.a()
        @needs(1)
        def test_b(): product.b()
        def test_new(): product.c()
        @needs(78.9)
        def test_whole_card(): product.d()
        """
    write(program, source)
    results = same_results(program, "-n2", "-p", "pytest_cov.plugin", "--cov=product", "--cov-report=json")
    assert results.coverage == {"product.py": list(range(1, 9))}


def test_no_workers_results_file_is_written_twice(program, gpu):
    source = """
        @pytest.fixture(scope="session", autouse=True)
        def results(worker_id):
            with open(f"results-{worker_id}", "w") as file:
                yield file

        @pytest.mark.parametrize("n", [*[pytest.param(n, marks=needs(1)) for n in range(5)], "new"])
        def test_it(results, n): print(n, file=results)

        @needs(78.9)
        def test_whole_card(results): print("whole", file=results)
        """
    write(program, source)
    pack(program, "-n2")
    files = sorted(program.cwd.glob("results-*"))
    assert [file.name for file in files] == ["results-gw0", "results-gw1"]
    assert sorted("".join(file.read_text() for file in files).split()) == [*"01234", "new", "whole"]


def test_a_test_may_write_a_file_over_which_another_is_parametrized(program, gpu):
    source = """
        @needs(1)
        def test_writes(): Path("data/b").touch()

        @pytest.mark.parametrize("name", sorted(os.listdir("data")))
        @needs(78.9)
        def test_reads(name): pass

        def test_new(): pass
        """
    write(program, source)
    (program.cwd / "data").mkdir()
    (program.cwd / "data/a").touch()
    plain = plain_results(program, "-n2")
    (program.cwd / "data/b").unlink()
    assert packed_results(program, "-n2") == plain
    assert plain.last_line == "3 passed"


@pytest.mark.parametrize("workers", [0, 2])
def test_a_test_may_run_pytest_with_an_environment_that_conftest_copied(program, gpu, workers):
    (program.cwd / "conftest.py").write_text("import os\nENVIRON = dict(os.environ)")
    write(program, "def test_inner(): pass", "inner.py")
    source = f"""
        from conftest import ENVIRON
        def test_outer(): subprocess.run({[*PYTEST, "inner.py"]}, env=ENVIRON, check=True, timeout=30)
        """
    write(program, source)
    assert same_results(program, f"-n{workers}").last_line == "1 passed"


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


@pytest.mark.parametrize("release", [None, "pytest9.0"])
def test_a_subtest_that_passes_alone_leaves_no_failure(program, gpu, release):
    source = """
@needs(2)
def test_grown(subtests):
    with subtests.test("small"): pass
    with subtests.test("large"): outgrow()
"""
    assert alone_and_crowded(program, source, command=pytest_of(release)).status == 0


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
    assert same_results(program, "-n2").last_line == "1 failed"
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


def test_a_shared_fixture_that_mocks_the_library_changes_nothing(program, gpu):
    source = """
from unittest import mock

@pytest.fixture(scope="module")
def mocks():
    meet("both", 2)
    with mock.patch("builtins.open") as opened, mock.patch("json.dumps"), mock.patch("os.open") as os_opened:
        yield [opened, os_opened]

@pytest.mark.parametrize("size_gib", [pytest.param(size, marks=needs(size)) for size in (1, 9, 30)])
def test_it(mocks, size_gib): assert not any(each.called for each in mocks)
"""
    write(program, source)
    write(program, BESIDE, "test_other.py")
    assert same_results(program, "-n2", "--dist=loadfile").last_line == "4 passed"
