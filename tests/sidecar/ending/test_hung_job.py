"""--kill-on-stall, under each way to start a sampler."""

import subprocess

import pytest

from ci_gpu.system import procfs
from tests.ci.buildkite.agent import Job
from tests.ci.github.runner import Runner

# It holds memory, starts a rank that is deaf to polite signals in a session of its own, and hangs.
HANG = """
import os, signal, subprocess, sys, time
from tests.support.nvidia import GIB, Nvidia

def hang():
    command = ["sh", "-c", "trap '' INT TERM; exec sleep 600"]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    rank = subprocess.Popen(command, start_new_session=True, **quiet)
    with open("rank.pid", "w") as file:
        file.write(str(rank.pid))
    Nvidia.attach().gpus[0].hold(4 * GIB)
    time.sleep(600)

def test_hangs():
    hang()

if __name__ == "__main__":
    signal.signal(signal.SIGINT, lambda *_: os._exit(0))
    hang()
"""
OPTIONS = {"kill_on_stall": "true", "stall_after": "1s", "python_hook": "true"}
FLAGS = ("--kill-on-stall", "--stall-after", "1s")


@pytest.fixture
def hanging(program, nvidia):
    """A checkout with the job's program. The job must lose its rank, and a neighbour must survive."""
    nvidia.add_gpu()
    (program.cwd / "test_hang.py").write_text(HANG)
    program.env["CI_GPU_INTERVAL"] = "0.25"
    neighbour_pid = subprocess.check_output(
        "setsid sleep 600 >/dev/null & echo $!", shell=True, env=program.env
    )
    yield program
    assert procfs.running_stat(int(neighbour_pid))
    assert procfs.running_stat(int((program.cwd / "rank.pid").read_text())) is None


def test_pytest_writes_its_report_and_the_script_does_not_go_on(hanging):
    script = "pytest --junitxml report.xml; touch went-on"
    flags = (*FLAGS, "--tests", "--time-limit", "1h")
    done = hanging.run("run", *flags, "--", "bash", "-c", script, status=143)
    assert "</testsuites>" in (hanging.cwd / "report.xml").read_text()
    assert not (hanging.cwd / "went-on").exists()
    assert "verdict: stall" in done.stderr
    verdict = hanging.report()["verdict"]
    assert verdict["tests"] == ["test_hang.py::test_hangs"]
    assert verdict["message"].endswith("before its time limit.")


def test_the_job_fails_although_its_command_exits_with_0(hanging):
    hanging.run("run", *FLAGS, "--python-hook", "--", "python", "test_hang.py", status=1)
    report = hanging.report()
    assert (report["exit_status"], report["verdict"]["cause"]) == (1, "stall")
    assert report["verdict"]["message"].endswith("ci-gpu ended the job.")


def test_the_shell_that_started_the_sampler_survives_to_stop_it(hanging):
    script = f"ci-gpu start {' '.join(FLAGS)}; python test_hang.py; ci-gpu stop --exit-status $?; echo $?"
    done = subprocess.run(
        ["sh", "-c", script], env=hanging.env, cwd=hanging.cwd, capture_output=True, text=True
    )
    assert done.stdout.splitlines()[-1] == "1"
    assert "verdict: stall" in done.stderr


def test_the_action_fails_the_job_and_writes_its_summary(hanging):
    runner = Runner(hanging)
    main = runner.main(**OPTIONS)
    assert runner.shell("exec python test_hang.py").status == 0
    post = runner.post(main._replace(post_env=main.post_env | {"INPUT_GITHUB-JOB-STATUS": "success"}))
    assert post.status == 1
    assert "ci-gpu ended the job" in post.summary


def test_the_plugin_fails_the_job_and_annotates_it(hanging):
    job = Job(hanging)
    job.begin(**OPTIONS)
    assert job.command("exec python test_hang.py").status == 0
    assert job.end(0).status == 1
    [annotation] = job.calls("annotate")
    assert "ci-gpu ended the job" in annotation
