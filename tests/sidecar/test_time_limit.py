"""Where a job's time limit comes from, and what a real job that runs out of time is told."""

import subprocess

import pytest

from ci_gpu.model.job import TimeLimit
from ci_gpu.model.records import Stacks
from ci_gpu.model.units import NS_PER_S
from ci_gpu.settings.declarations import Settings
from ci_gpu.sidecar.plan import plan_session
from ci_gpu.sidecar.time_limit import find_time_limit, wrapper_limit_s
from tests.ci.buildkite.agent import Job
from tests.pytest_plugin.suite import PYTEST
from tests.support.recordings import START_NS

START_S = START_NS // NS_PER_S
GITLAB = "GITLAB_CI=true CI_JOB_ID=5 CI_JOB_TIMEOUT=3600 CI_JOB_STARTED_AT=2026-01-01T00:00:00Z"
SLURM = f"SLURM_JOB_ID=7 SLURM_JOB_START_TIME={START_S + 40} SLURM_JOB_END_TIME="


@pytest.mark.parametrize(
    ("variables", "given_s", "expected"),
    [
        ("", None, None),
        ("BUILDKITE_JOB_ID=1 BUILDKITE_TIMEOUT=false", None, None),
        ("BUILDKITE_TIMEOUT=45", None, None),
        ("BUILDKITE_JOB_ID=1 BUILDKITE_TIMEOUT=45", None, (2700, 0, "buildkite")),
        (GITLAB, None, (3600, 100, "gitlab")),
        (GITLAB.replace("00:00:00Z", "02:00:30+02:00"), None, (3600, 70, "gitlab")),
        (GITLAB.replace("2026", "soon"), None, (3600, 0, "gitlab")),
        (GITLAB, 9000, (9000, 0, "setting")),
        (SLURM, None, None),
        (f"{GITLAB} {SLURM}{START_S + 640}", None, (600, 60, "slurm")),
        (f"{GITLAB} {SLURM}{START_S + 3640}", None, (3600, 100, "gitlab")),
    ],
)
def test_the_limit(variables, given_s, expected):
    environ = dict(entry.split("=") for entry in variables.split())
    plan = plan_session("", Settings(time_limit_s=given_s), environ, None)
    if expected:
        duration_s, used_s, origin = expected
        expected = TimeLimit(duration_s * NS_PER_S, used_s * NS_PER_S, origin)
    assert find_time_limit(plan, START_NS + 100 * NS_PER_S) == expected


@pytest.mark.parametrize(
    ("command", "limit_s"),
    [
        ("timeout 90 pytest", 90),
        ("/usr/bin/timeout -k 5 --signal INT --foreground 1.5m pytest", 90),
        ("timeout --kill-after=5 -sKILL 2h pytest", 7200),
        ("timeout soon pytest 5", None),
        ("timeout -k", None),
        ("sleep 90", None),
    ],
)
def test_the_duration_of_the_command_timeout(command, limit_s):
    assert wrapper_limit_s(command.split()) == limit_s


def test_a_timeout_around_ci_gpu_is_the_limit(simulated):
    subprocess.run(["timeout", "1h", "ci-gpu", "run", "--", "true"], env=simulated.env, check=True)
    limit = simulated.report()["runs"][0]["time_limit"]
    assert (limit["duration_s"], limit["origin"]) == (3600, "timeout")
    assert limit["used_before_s"] > 0


SUITE = """
import os, signal, time, pytest

def test_quick(): pass

def test_deselected(): pass

{mark}
def test_slow():
    {action}
    time.sleep(600)

def test_last(): pass
"""


@pytest.mark.parametrize("method", ["signal", "thread"])
@pytest.mark.usefixtures("warm_pytest")
def test_pytest_timeout_is_known_by_both_methods(simulated, method):
    mark = f"@pytest.mark.timeout(0.3, method={method!r}, func_only=True)"
    (simulated.cwd / "test_it.py").write_text(SUITE.format(mark=mark, action=""))
    simulated.run("run", "--tests", "--", *PYTEST, status=1)
    verdict = simulated.report()["verdict"]
    assert (verdict["kind"], verdict["tests"]) == ("test_timeout", ["test_it.py::test_slow"])
    assert "timeout of 0.3s" in verdict["message"]


def test_the_test_that_timeout_interrupts_has_not_failed(simulated):
    action = "os.kill(os.getppid(), signal.SIGALRM)"  # makes the time be up now
    (simulated.cwd / "test_it.py").write_text(SUITE.format(mark="", action=action))
    done = simulated.run(
        "run", "--tests", "--", "timeout", "1h", "pytest", "-k", "not deselected", status=124
    )
    report = simulated.report()
    assert "verdict: timeout" in done.stderr
    assert "finished 1 of 3 tests" in report["verdict"]["message"]
    assert "failed" not in report["verdict"]["message"]
    assert report["unfinished_tests"] == ["test_it.py::test_slow"]


UNITTEST_SUITE = """
import os, signal, time, unittest

class Tests(unittest.TestCase):
    def test_a(self): pass
    def test_b(self):
        os.kill(os.getppid(), signal.SIGALRM)
        time.sleep(600)
    def test_c(self): pass

unittest.main()
"""


def test_unittests_tests_are_counted_too(simulated):
    (simulated.cwd / "test_it.py").write_text(UNITTEST_SUITE)
    simulated.run("run", "--tests", "--", "timeout", "1h", "python", "test_it.py", status=124)
    assert "finished 1 of 3 tests" in simulated.report()["verdict"]["message"]


def test_the_stacks_are_taken_before_the_limit(program, nvidia):
    nvidia.add_gpu()
    (program.cwd / "job.py").write_text("import time\ndef load_batch(): time.sleep(600)\nload_batch()")
    job = program.start("run", "--python-hook", "--time-limit", "3s", "--", "python", "job.py")
    program.wait_for_record(Stacks, lambda stacks: "load_batch" in str(stacks.groups))
    program.stop(job, status=143)
    assert "in load_batch (job.py:2)" in program.report()["verdict"]["message"]


def test_buildkite_tells_its_limit_and_a_timeout(simulated):
    job = Job(simulated, BUILDKITE_TIMEOUT="45")
    job.begin()
    job.env |= {"BUILDKITE_JOB_CANCELLED": "true", "BUILDKITE_JOB_TIMED_OUT": "true"}
    assert "verdict: timeout" in job.end(-1).log
    [run] = simulated.report(job.env["CI_GPU_DIR"])["runs"]
    assert (run["job_status"], run["time_limit"]["duration_s"]) == ("timed_out", 2700)
