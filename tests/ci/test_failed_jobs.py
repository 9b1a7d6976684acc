"""A failed job under each CI system: its verdict, its retry, and the examples of a retry in integrations/."""

import os
import shlex
import subprocess
import sys

import pytest
import yaml

from ci_gpu.host.cgroup import Cgroups
from ci_gpu.model.records import End, Fault, OomKill, Sample
from tests.ci.buildkite.agent import Job
from tests.ci.github.runner import Runner
from tests.ci.sidecars import follow
from tests.support.program import ROOT

BUILDKITE = (ROOT / "integrations/buildkite/retry.yml").read_text()
GITLAB = (ROOT / "integrations/gitlab/retry.yml").read_text()


def command(status, xid=0):
    """It ends at once after the fault, as a job does."""
    fault = f"from tests.support.nvidia import Nvidia; Nvidia.attach().gpus[0].raise_xid({xid}); " * bool(xid)
    return [sys.executable, "-c", f"{fault}exit({status})"]


@pytest.mark.parametrize("joins", [False, True])
@pytest.mark.parametrize(("status", "xid", "expected"), [(1, 79, 75), (0, 79, 0), (1, 0, 1), (1, 13, 1)])
def test_run_ends_with_the_status_for_a_retry(program, nvidia, joins, status, xid, expected):
    nvidia.add_gpu()
    if joins:
        program.run("start", "--pid", os.getpid())
        program.wait_for_samples()
    program.run("run", "--exit-on-node-fault", 75, "--", *command(status, xid), status=expected)
    if joins:
        program.run(
            "stop", "--exit-status", status, CI_GPU_EXIT_ON_NODE_FAULT=75, status=75 * (expected == 75)
        )


def test_without_the_setting_a_fault_changes_no_status(program, nvidia):
    nvidia.add_gpu()
    assert "verdict: node_fault" in program.run("run", "--", *command(3, 79), status=3).stderr


def test_the_gitlab_recipe(program, nvidia):
    nvidia.add_gpu()
    job = yaml.safe_load(GITLAB)["tests"]
    words = shlex.split(job["script"][0].partition(" -- ")[0])
    program.run(*words[1:], "--", *command(1, 79), status=job["retry"]["exit_codes"])


@pytest.mark.parametrize(("status", "xid", "is_retried"), [(1, 79, True), (0, 79, False), (1, 0, False)])
def test_the_buildkite_recipe(program, nvidia, status, xid, is_retried):
    nvidia.add_gpu()
    [step], job = yaml.safe_load(BUILDKITE)["steps"], Job(program)
    job.begin(**next(iter(step["plugins"][0].values())))
    follow(program, job.env)
    job.command(shlex.join(command(status, xid)))
    expected = step["retry"]["automatic"][0]["exit_status"] if is_retried else status
    assert job.end(status).status == (expected if is_retried else 0)
    assert job.env["BUILDKITE_COMMAND_EXIT_STATUS"] == str(expected)
    assert ("verdict" in job.calls("annotate")[0]) == bool(status)


@pytest.mark.parametrize(
    ("job_status", "verdict", "retry"), [("failure", "node_fault", "true"), ("success", "", "false")]
)
def test_the_action_gives_the_verdict_as_outputs(program, nvidia, job_status, verdict, retry):
    nvidia.add_gpu()
    runner = Runner(program)
    main = runner.main(github_job_status="success")
    follow(program, runner.env)
    runner.shell(shlex.join(command(1, 79)))
    outputs = runner.main(command="stop", github_job_status=job_status).outputs
    assert (outputs["verdict"], outputs["retry"]) == (verdict, retry)
    assert ("XID 79" in outputs["verdict-message"]) == bool(verdict)
    assert runner.post(main).summary.startswith("### ci-gpu: verdict: node_fault") == bool(verdict)


LOGS_A_HANG = "echo 'HW Exception by GPU node-2 reason :GPU Hang' > rank.log; exit 1"


def test_the_action_searches_logs(simulated):
    runner = Runner(simulated)
    runner.main(logs="none.txt\n*.log", github_job_status="success")
    follow(simulated, runner.env)
    runner.shell(shlex.join(["sh", "-c", LOGS_A_HANG]))
    outputs = runner.main(command="stop", github_job_status="failure").outputs
    assert (outputs["verdict"], outputs["retry"]) == ("node_fault", "true")


def test_the_buildkite_plugin_searches_logs(simulated):
    job = Job(simulated)
    job.begin(logs=["none.txt", "*.log"])
    follow(simulated, job.env)
    job.command(shlex.join(["sh", "-c", LOGS_A_HANG]))
    job.end(1)
    assert "verdict: node_fault" in job.calls("annotate")[0]


def test_on_fault_runs_once_and_outlives_the_job(program, nvidia):
    gpu, log, gate = nvidia.add_gpu(), program.folder / "log", program.folder / "gate"
    drain = (
        f'until [ -e {gate} ]; do sleep 0.05; done; echo "$CI_GPU_FAULT_UUID $CI_GPU_FAULT_MESSAGE" >>{log}'
    )
    sidecar = program.watch("--on-fault", drain)
    program.wait_for_samples()
    for xid in (13, 48, 79):
        gpu.raise_xid(xid)
    program.wait_for_record(Fault, lambda fault: fault.code == 79)
    assert program.stop(sidecar).stderr == ""
    gate.touch()
    program.wait_for_no_process()
    [line] = log.read_text().splitlines()
    assert line.startswith(f"{gpu.uuid} XID 48")


@pytest.mark.parametrize(("kills", "cause"), [(4, "host_out_of_memory"), (3, "other")])
def test_a_sigkill_is_the_hosts_lack_of_memory_only_if_the_cgroup_counted_it(simulated, kills, cause):
    cgroup = Cgroups(os.getpid(), str(simulated.sysroot)).find("memory") or pytest.skip(
        "no cgroup is mounted"
    )
    os.makedirs(cgroup.folder)
    path = f"{cgroup.folder}/{'memory.events' if cgroup.version == 2 else 'memory.oom_control'}"
    write = "printf 'oom_kill_disable 0\\nunder_oom 0\\noom_kill %s\\n' {} 1<>" + path
    subprocess.run(write.format(3), shell=True, check=True)
    simulated.run("run", "--", "sh", "-c", write.format(kills) + "; kill -9 $$", status=137)
    assert (simulated.report()["verdict"]["cause"], len(simulated.records(OomKill))) == (cause, kills - 3)


HOLD = "from tests.support.nvidia import *; Nvidia.attach().gpus[0].hold(4 * GIB); os.read(0, 1); exit(1)"


def test_a_run_that_is_killed_has_failed(program, nvidia):
    nvidia.add_gpu()
    run = program.start("run", "--", sys.executable, "-c", HOLD, stdin=subprocess.PIPE)
    program.wait_for_record(Sample, lambda sample: sample.readings[0].memory_used_bytes)
    run.kill()
    program.wait_for_record(End)
    report = program.report()
    assert (report["verdict"]["cause"], report["findings"]) == ("other", [])


@pytest.mark.parametrize(("flags", "findings"), [((), []), (("--exit-status", "0"), ["fits_smaller"])])
def test_a_command_that_failed_inside_a_job_of_unknown_end_gets_no_advice_to_shrink(
    program, nvidia, flags, findings
):
    nvidia.add_gpu()
    program.run("start", "--pid", os.getpid())
    run = program.start("run", "--", sys.executable, "-c", HOLD, stdin=subprocess.PIPE)
    program.wait_for_record(Sample, lambda sample: sample.readings[0].memory_used_bytes)
    program.wait_for_samples(20)
    program.finish(run, status=1)
    program.run("stop", *flags)
    assert [finding["code"] for finding in program.report()["findings"]] == findings
