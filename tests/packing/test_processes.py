"""Packing without xdist: plain pytest processes, and commands under `ci-gpu test`."""

import os
import shlex
import signal
import subprocess
import sys

from ci_gpu.model.records import Mark
from tests.baseline.runs import needs, run
from tests.fleet.reports import device
from tests.packing import job
from tests.packing.suite import CROWD, PYTEST, company, events, learn, pack, starts, summary, write
from tests.support.nvidia import GIB, H100, MIB
from tests.support.program import ROOT, need_program
from tests.support.waiting import wait_for

BOTH = ("sh", "-c", '"$@" test_a.py & a=$!; "$@" test_b.py && wait $a', "sh", *PYTEST)


def test_plain_processes_side_by_side_share_the_bookings(program, gpu):
    for name in "ab":
        source = f"""
            @needs(3)
            def test_small_{name}():
                with using(2):
                    meet("both", 2)

            @needs(61)
            def test_large_{name}(): use(60, 0.3)

            def test_new_{name}(): use(1, 0.3)
            """
        write(program, source, f"test_{name}.py")
    pack(program, command=BOTH)
    assert len(starts(program)) == 6
    assert not events(program, "refused")
    assert company(program)["test_new_a"] == company(program)["test_new_b"] == set()


def test_a_plain_process_runs_a_refused_test_again_with_a_new_instance_and_fixture(program, gpu):
    source = """
        @pytest.fixture(scope="module")
        def model():
            outgrow()

        @needs(2)
        class TestIt:
            @pytest.fixture(autouse=True, scope="class")
            def earlier(self): note("earlier")

            def test_grown(self, request):
                assert not hasattr(self, "was_here")
                self.was_here = True
                request.getfixturevalue("model")

            def test_next(self, model): pass
        """
    write(program, source, "test_a.py")
    write(program, CROWD, "test_b.py")
    done = pack(program, "-x", command=BOTH)
    assert "2 passed" in done.stdout
    assert len(events(program, "refused")) == len(events(program, "earlier")) == 1
    assert 'Passed only alone: "test_a.py::TestIt::test_grown".' in summary(done)


def test_workers_of_dist_each_run_a_test_again_and_wait_for_none_that_has_finished(program, gpu):
    write(program, "@needs(31)\ndef test_it(worker_id): crowd() if worker_id == 'gw0' else outgrow()")
    assert "2 passed" in pack(program, "--dist", "each", "--tx", "2*popen").stdout
    assert len(starts(program)) == 3
    tests = program.report()["tests"]  # Their times leave out the workers' start, which load can stretch.
    assert tests[-1]["start_s"] + tests[-1]["duration_s"] - tests[0]["start_s"] < 10


def test_a_pytest_within_a_test_and_the_ranks_of_one_run_never_wait_for_each_other(program, gpu):
    write(program, "def test_inner(): pass", "inner.py")
    write(program, f"def test_outer(): subprocess.run({[*PYTEST, 'inner.py']}, check=True, timeout=40)")
    pack(program)
    for name in "ab":
        write(program, "def test_rank(): meet('both', 2)", f"test_{name}.py")
    pack(program, command=BOTH, WORLD_SIZE=2)
    assert len(events(program, "both")) == 2


def test_a_markers_size_is_read_as_any_other_and_one_that_is_refused_runs_alone(program, gpu):
    source = """
        @pytest.mark.parametrize("n", [
            pytest.param(n, marks=pytest.mark.ci_gpu(need=size))
            for n, size in enumerate([" 1.5 gb", "2Gi", 2**30, 0, 20, "40000", "lots"])
        ])
        def test_it(n): pass
        """
    write(program, source)
    done = pack(program, "-W", "error")
    assert "need=20: give a unit, as in 16GiB or 512MiB" in done.stdout
    assert "need='40000': give a unit" in done.stdout
    assert "need='lots': expected a size such as 16GiB" in done.stdout
    assert "3 tests ran alone" in summary(done)
    booked_bytes = [test["booked_need_bytes"] for test in program.report()["tests"]]
    assert booked_bytes == [1_500_000_000, 2 * GIB, GIB, 0, None, None, None]


def command(source):
    return [sys.executable, "-c", f"from tests.packing.job import *; {source}"]


def learn_commands(program, **sizes_gib):
    program.env |= {"PYTHONPATH": str(ROOT), "CI_GPU_JOB_NAME": "unit"}
    tests = [needs(name, size_gib) for name, size_gib in sizes_gib.items()]
    return learn(program, run(*tests, key="unit", devices=[device(name=H100["name"])]))


def run_ctest(program, sources, flags, **options):
    lines = ["cmake_minimum_required(VERSION 3.16)", "project(p NONE)", "enable_testing()"]
    for name, source in sources.items():
        words = [sys.executable, "-m", "ci_gpu", "test", "--name", name, "--", *command(source)]
        (program.cwd / f"{name}.sh").write_text(f"exec {shlex.join(words)}")
        lines.append(f"add_test({name} sh {program.cwd}/{name}.sh)")
    (program.cwd / "CMakeLists.txt").write_text("\n".join(lines))
    subprocess.run([need_program("cmake"), "-B", "build"], cwd=program.cwd, env=program.env, check=True)
    ctest = [need_program("ctest")]
    return pack(program, "--test-dir", "build", "-j4", command=ctest, flags=flags, **options)


def test_ctest_packs_through_ci_gpu_test_and_spreads_over_the_gpus(program, nvidia):
    nvidia.set(context_bytes=520 * MIB)
    nvidia.add_gpus(2)
    sources = {f"large{n}": "allocate(60); meet('two', 2); time.sleep(0.2)" for n in range(3)}
    run_ctest(program, sources, learn_commands(program, **dict.fromkeys(sources, 61)))
    assert not events(program, "refused")
    assert {each["mask"] for each in events(program, "two")} == {None, "1,0"}


def test_a_command_runs_again_only_if_it_printed_a_refusal(program, gpu):
    sources = {
        "crowd": "meet('all', 3); crowd()",
        "grown": "meet('all', 3); outgrow()",
        "wrong": "meet('all', 3); note('wrong'); assert 1 == 2",
    }
    done = run_ctest(program, sources, learn_commands(program, crowd=31, grown=2, wrong=2), status=8)
    assert "1 tests failed out of 3" in done.stdout
    assert len(events(program, "wrong")) == 1
    assert 'Passed only alone: "grown".' in summary(done)
    log = (program.cwd / "build/Testing/Temporary/LastTest.log").read_text()
    assert "CUDA error: out of memory" in log
    assert "AssertionError" in log


def test_a_command_that_is_cancelled_while_it_waits_never_starts(program, gpu, monkeypatch):
    program.run("start", "--pid", os.getpid(), *learn_commands(program, first=61, second=61))
    first = program.start("test", "--name", "first", "--", *command("meet('go', 2)"))
    program.wait_for_record(Mark, lambda mark: mark.name == "first")
    second = program.start("test", "--name", "second", "--", *command("note('start')"))
    monkeypatch.setenv("CI_GPU_DIR", str(program.recording))
    wait_for(job.waiting)
    program.stop(second, -signal.SIGTERM)
    program.run("stop")
    program.stop(first, -signal.SIGTERM)
    assert not starts(program)
