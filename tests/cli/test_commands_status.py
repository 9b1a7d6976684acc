"""Whatever goes wrong in ci-gpu, status 0 means that the job's command ran and ended with 0."""

import json
import os
import subprocess
import sys

import pytest

from ci_gpu import packing
from ci_gpu.recording.inbox import INBOX
from tests.ci.test_options_and_docs import examples
from tests.support.program import need_program
from tests.support.waiting import wait_for

FAILS = ("--", "sh", "-c", "echo once >> ran; exit 7")


def with_each_step_broken(program, *args):
    """By the function that raised: the exit status, and how often the command ran."""
    command = [sys.executable, "-m", "tests.cli.failing_step", *args, *FAILS]
    done = subprocess.run(command, env=program.env, cwd=program.cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return {step: (status, runs) for step, status, runs in map(json.loads, done.stdout.splitlines())}


@pytest.mark.parametrize(
    ("name", "sampler_flags", "late_step"),
    [
        ("test", (), "ci_gpu.sidecar.job_command.follow_death"),
        ("test", ("--pack",), "ci_gpu.packing.outside.command.run_packed"),
        ("run", (), "ci_gpu.cli.record.run._retry_status"),
        ("pause", (), "ci_gpu.sidecar.job_command.follow_interrupt"),
    ],
)
def test_the_command_runs_once_and_its_status_is_passed_on(simulated, name, sampler_flags, late_step):
    simulated.run("start", "--pid", os.getpid(), *sampler_flags)
    results = with_each_step_broken(simulated, name)
    assert late_step in results
    assert {step: result for step, result in results.items() if result != (7, 1)} == {}


def test_pick_cannot_tell_or_passes_the_commands_status_on(program, nvidia, request):
    nvidia.add_gpu()
    program.env["READ_DEVICES_ONCE"] = "" if request.config.getoption("--long") else "1"
    results = with_each_step_broken(program, "pick", "--count", "1", "--lock-dir", str(program.folder / "l"))
    assert set(results.values()) == {(3, 0), (7, 1)}


@pytest.mark.parametrize("damage", ["", "[1, 2", '{"members": {"0": {"booked_bytes": []}}}', "[]"])
def test_a_packed_test_runs_with_a_damaged_ledger(simulated, damage):
    simulated.run("start", "--pid", os.getpid(), "--pack")
    ledger = simulated.recording / INBOX / packing.FOLDER / "ledger"
    wait_for(ledger.exists)
    ledger.write_text(damage)
    simulated.run("test", *FAILS, status=7)
    simulated.run("stop")
    assert [test["outcome"] for test in simulated.report()["tests"]] == ["failed"]


def test_ctests_failing_tests_all_run_and_fail_when_packed_on_a_slow_driver(program, nvidia):
    nvidia.add_gpu()
    nvidia.delay("*", 0.15)
    [recipe] = examples("tests.md", "cmake")
    tests = [f'add_gpu_test(fails_{n} sh -c "echo {n} >> ../ran && false")' for n in range(9)]
    head = ["cmake_minimum_required(VERSION 3.16)", "project(p NONE)", "enable_testing()"]
    lines = [*head, recipe.rpartition("add_gpu_test(")[0], *tests]
    (program.cwd / "CMakeLists.txt").write_text("\n".join(lines))
    subprocess.run([need_program("cmake"), "-B", "build"], cwd=program.cwd, env=program.env, check=True)
    done = program.run("run", "--pack", "--", need_program("ctest"), "--test-dir", "build", "-j3", status=8)
    assert "9 tests failed out of 9" in done.stdout
    assert set((program.cwd / "ran").read_text().split()) == set("012345678")
