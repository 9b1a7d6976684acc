"""With no CI_GPU_DIR and no known CI system, `check` judges the caller's own run and no other."""

import subprocess

import pytest

from tests.ci.hold import hold
from tests.support.recordings import Recording
from tests.support.waiting import TIMEOUT_S

CHECK = "ci-gpu check --max-memory 10GiB --min-coverage 0"


def real_run(size_gib):
    return f"ci-gpu run -- {hold(size_gib, 2)}"


def fake_run(size_gib):
    """A run that is only made up, for a test of which runs are the caller's."""
    return f"python -m tests.gates.made_up_run used-{size_gib}"


def other_job(size_gib):
    return f"sh -c '{fake_run(size_gib)}; true'"


@pytest.fixture
def shell(program, nvidia):
    nvidia.add_gpu()
    del program.env["CI_GPU_DIR"]
    program.env["CI_GPU_HOST_METRICS"] = "0"
    for size_gib in (1, 20):
        Recording().samples([50] * 3, size_gib).end().write(program.cwd / f"used-{size_gib}")

    def shell(script):
        options = {"env": program.env, "cwd": program.cwd, "timeout": TIMEOUT_S}
        return subprocess.run(["bash", "-c", script], capture_output=True, text=True, **options)

    return shell


@pytest.mark.parametrize("ending", ["", "; exit $?"], ids=["the shell becomes check", "the shell waits"])
def test_a_later_run_of_another_job_is_not_checked(shell, ending):
    done = shell(f"{fake_run(1)}; {real_run(20)}; {other_job(1)}; {CHECK}{ending}")
    assert (done.returncode, "over the limit of 10.0 GiB" in done.stderr) == (1, True)


def test_a_job_that_has_no_run_cannot_tell_but_report_shows_the_latest(shell):
    done = shell(f"{other_job(1)}; {CHECK}")
    assert (done.returncode, "set CI_GPU_DIR" in done.stderr) == (3, True)
    assert shell("ci-gpu report").returncode == 0


def test_after_start_and_stop(shell):
    script = f"ci-gpu start; {real_run(20)}; ci-gpu stop; {other_job(1)}; answer=$({CHECK} 2>&1); exit $?"
    assert shell(script).returncode == 1


def test_a_runner_that_starts_the_steps_of_several_jobs_is_no_job(shell, program):
    program.run(*real_run(1).split()[1:])
    program.run(*CHECK.split()[1:])
    program.run(*real_run(1).split()[1:])
    program.run(*CHECK.split()[1:], status=3)


@pytest.mark.parametrize(
    "script",
    [
        f"{fake_run(1)}; timeout 100 {real_run(20)}; {CHECK}",
        f"{fake_run(1)}; ({fake_run(20)}; true); {CHECK}; exit $?",
        f"{fake_run(20)}; {fake_run(1)}; timeout 100 {CHECK}; exit $?",
        f"{fake_run(20)}; ci-gpu start; {CHECK}; exit $?",
    ],
    ids=["behind timeout", "in a subshell", "not the last", "before a live sampler"],
)
def test_every_run_of_the_shell_is_checked(shell, script):
    done = shell(script)
    assert (done.returncode, "over the limit of 10.0 GiB" in done.stderr) == (1, True)


def test_runs_within_budget_pass_wherever_the_shell_started_them(shell):
    assert shell(f"timeout 100 {fake_run(1)}; ({fake_run(1)}; true); {CHECK}").returncode == 0


def test_a_run_that_a_script_of_the_shell_started_may_be_its_own(shell):
    done = shell(f"{fake_run(1)}; {other_job(20)}; {CHECK}")
    assert (done.returncode, "may be this job's" in done.stderr) == (3, True)


def test_a_subshell_with_a_run_of_its_own_is_a_job(shell):
    assert shell(f"({fake_run(20)}; true); ({fake_run(1)}; {CHECK}; exit $?)").returncode == 0
