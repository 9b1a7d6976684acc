"""Jobs and commands that share a recording's directory, a sampler or a host."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from ci_gpu.model.records import End, Mark, RunStart, Sample
from ci_gpu.recording.live_samplers import live_samplers
from tests.ci.jobs import BUILDKITE, GITHUB, GITLAB
from tests.pytest_plugin.suite import PYTEST, QUIET, write_tests
from tests.support.nvidia import GIB
from tests.support.program import need_program
from tests.support.waiting import wait_for

OTHER_JOBS = {
    "buildkite": (BUILDKITE, {"BUILDKITE_JOB_ID": "job-2"}),
    "github retry": (GITHUB, {"GITHUB_RUN_ATTEMPT": "2"}),
    "github matrix": (GITHUB, {"RUNNER_NAME": "gpu-2", "RUNNER_TRACKING_ID": "github_2"}),
    "gitlab": (GITLAB, {"CI_JOB_ID": "100"}),
}
two_jobs = pytest.mark.parametrize(
    ("first", "second"), [(job, job | changes) for job, changes in OTHER_JOBS.values()], ids=OTHER_JOBS
)
SERVER = """
    import os, subprocess, sys, time
    from tests.support.nvidia import GIB, Nvidia

    SERVE = "from tests.support.nvidia import *; Nvidia.attach().gpus[0].hold(60 * GIB); time.sleep(1)"

    def test_server():
        environ = {{k: v for k, v in os.environ.items() if {keeps_environment} or "CI_GPU" not in k}}
        subprocess.run(["setsid", "--fork", sys.executable, "-c", SERVE], env=environ, stdout=subprocess.PIPE)

    def test_small():
        time.sleep(0.2)
        Nvidia.attach().gpus[0].hold(GIB)
        time.sleep(0.5)
"""


def uuids(report):
    return {device["uuid"] for device in report["devices"]}


@pytest.mark.parametrize(
    "choice", [{"CUDA_VISIBLE_DEVICES": 1}, {"CI_GPU_DEVICES": 1}], ids=["mask", "setting"]
)
@pytest.mark.usefixtures("lean")
def test_a_command_with_other_devices_than_the_jobs_sampler_has_them_sampled(program, nvidia, choice):
    gpus = nvidia.add_gpus(3)
    program.run("start", "--pid", os.getpid(), CUDA_VISIBLE_DEVICES=0)
    done = program.run("run", "--", "sh", "-c", "ci-gpu mark inside; sleep 0.3", **choice)
    assert ("GPU 1" in done.stderr, "GPU 0" in done.stderr) == (True, False)
    program.wait_for_samples(2)
    program.run("stop")
    report = program.report()
    assert uuids(report) == {gpus[0].uuid, gpus[1].uuid}
    assert ([phase["name"] for phase in report["phases"]], report["state"]) == (["sh", "inside"], "ended")


@pytest.mark.parametrize("mask", ["1", "1,0", "", None])
@pytest.mark.usefixtures("lean")
def test_a_command_whose_devices_are_sampled_already_joins(program, nvidia, mask):
    nvidia.add_gpus(3)
    program.run("start", "--pid", os.getpid(), CUDA_VISIBLE_DEVICES="0,1")
    program.wait_for_samples()
    assert program.run("run", "--", "true", CUDA_VISIBLE_DEVICES=mask).stderr == ""
    assert len(program.records(RunStart)) == 1


@two_jobs
@pytest.mark.usefixtures("lean")
def test_each_job_starts_and_stops_only_its_own(program, nvidia, first, second):
    gpus = nvidia.add_gpus(2)
    jobs = [first | {"CUDA_VISIBLE_DEVICES": 0}, second | {"CUDA_VISIBLE_DEVICES": 1}]
    for job in (*jobs, *jobs):
        program.run("start", "--pid", os.getpid(), **job)
    program.run("mark", "second's", **jobs[1])
    assert len(live_samplers(str(program.recording))) == 2
    assert "GPU 1" not in program.run("stop", **jobs[0]).stderr
    program.run("stop", **jobs[0])
    assert {r.uuid for r in program.wait_for_samples(3)[-1].readings} == {gpus[1].uuid}
    assert [program.report(**job)["state"] for job in jobs] == ["ended", "running"]
    program.run("stop", **jobs[1])
    assert [len(program.report(**job)["phases"]) for job in jobs] == [0, 1]
    assert [uuids(program.report(**job)) for job in (*jobs, {})] == [
        {gpus[0].uuid},
        {gpus[1].uuid},
        {g.uuid for g in gpus},
    ]


@pytest.mark.usefixtures("lean")
def test_jobs_that_start_at_once_each_get_a_segment(simulated):
    jobs = [BUILDKITE | {"BUILDKITE_JOB_ID": f"job-{number}"} for number in range(4)]
    for start in [simulated.start("start", "--pid", os.getpid(), **job) for job in jobs]:
        assert simulated.finish(start).stderr == ""
    for job in jobs:
        simulated.run("stop", **job)
    assert (len({run.job.id for run in simulated.records(RunStart)}), len(simulated.records(End))) == (4, 4)


@two_jobs
@pytest.mark.usefixtures("lean")
def test_a_retry_is_not_judged_by_the_earlier_job(program, nvidia, first, second):
    gpu = nvidia.add_gpu(memory_used_bytes=60 * GIB)
    budget = ("--max-memory", "10GiB", "--min-coverage", 0)
    program.run("run", "--", "sleep", "0.2", **first)
    assert "recorded nothing" in program.run("check", *budget, status=3, **second).stderr
    program.run("check", program.recording, *budget, status=1, **second)
    gpu.set(memory_used_bytes=GIB)
    program.run("run", "--", "sleep", "0.2", **second)
    program.run("check", *budget, **second)
    program.run("check", program.recording, *budget, **second)
    assert [program.report(**job)["memory_peak_bytes"] for job in (first, second, {})] == [
        60 * GIB,
        GIB,
        60 * GIB,
    ]


@pytest.mark.parametrize(("keeps_environment", "basis"), [(True, "process"), (False, "device")])
@pytest.mark.usefixtures("lean", "warm_pytest")
def test_a_detached_servers_memory_breaches_the_tests_budget(program, nvidia, keeps_environment, basis):
    nvidia.add_gpu()
    write_tests(program, SERVER.format(keeps_environment=keeps_environment))
    program.run("run", "--tests", "--", *PYTEST, *QUIET)
    server, small = program.report()["tests"]
    assert (server["memory_peak_bytes"], server["memory_basis"], small["memory_peak_bytes"]) == (
        60 * GIB,
        basis,
        GIB,
    )
    assert "test_server" in program.run("check", "--max-test-memory", "10GiB", status=1).stderr


@pytest.mark.parametrize(
    ("command", "phase"),
    [
        ("./deploy --key=hunter2", "deploy"),
        ("deploy --key=a/hunter2", "deploy"),
        ("KEY=hunter2 ./deploy", "KEY"),
    ],
)
def test_no_argument_is_recorded_or_shown(simulated, command, phase):
    simulated.run("start", "--pid", os.getpid())
    done = simulated.run("run", "--", command, status=127)
    simulated.run("stop")
    assert [mark.name for mark in simulated.records(Mark) if mark.kind == "phase"] == [phase]
    assert "hunter2" not in done.stderr + "".join(
        p.read_text() for p in simulated.recording.rglob("*") if p.is_file()
    )


@pytest.mark.parametrize(
    "prefix", [(), ("unshare", "--map-root-user", "--net")], ids=["same host", "container"]
)
def test_a_hold_outlasts_a_cleaner(simulated, prefix):
    locks = simulated.folder / "locks"
    simulated.env["CI_GPU_LOCK_DIR"] = str(locks)
    holder = simulated.start("pick", "--count", 2, "--", "sh", "-c", "echo; read line", stdin=subprocess.PIPE)
    holder.stdout.readline()
    if prefix:  # which has only the files to go by
        need_program("unshare")
        shutil.rmtree(locks, ignore_errors=True)
        wait_for(lambda: len(list(locks.glob("*.lock"))) == 2)
    else:
        for process in simulated.processes():  # so that nothing is put back in time
            process.suspend()
        shutil.rmtree(locks)
    pick = [*prefix, sys.executable, "-m", "ci_gpu", "pick", "--count", "1"]
    assert subprocess.run(pick, env=simulated.env, capture_output=True).returncode == 1
    for process in simulated.processes():
        process.resume()
    holder.communicate("\n")
    assert subprocess.run(pick, env=simulated.env, capture_output=True).returncode == 0


def test_a_finished_recording_has_no_fifo(simulated):
    simulated.run("run", "--", "true")
    assert [path for path in simulated.recording.rglob("*") if path.is_fifo()] == []


def test_a_name_is_never_a_command_to_a_ci_system(program, nvidia):
    names = ["##vso[task.setvariable]x", "a ##teamcity[buildStop]", "##[error]x", "##VSO[x]"]
    for name in names:
        nvidia.add_gpu(name=name, memory_used_bytes=GIB)
    job = GITLAB | {"CI_JOB_NAME": " ".join(names)}
    mark_each = 'for name; do ci-gpu mark "$name"; sleep 0.3; done'
    outputs = [program.run("run", "--", "sh", "-c", mark_each, "sh", *names, **job).stderr]
    commands = [("report", "--format", form) for form in ("text", "json", "markdown", "csv", "html")]
    commands += [
        ("rank", program.recording, "--format", form) for form in ("text", "json", "markdown", "csv")
    ]
    commands += [
        ("devices",),
        ("devices", "--json"),
        ("doctor",),
        ("compare", program.recording, program.recording),
    ]
    outputs += [program.run(*command).stdout for command in commands]
    for prefix in ("##vso[", "##teamcity[", "##[", "##VSO["):
        assert [output for output in outputs if prefix in output] == []
    assert [phase["name"] for phase in json.loads(outputs[2])["phases"]] == names


def test_run_prints_the_summary_of_very_many_tests(simulated, request):
    count = 500_000 if request.config.option.long else 5000
    script = f"""if True:
        import os
        from ci_gpu.inprocess.sender import Sender
        sender = Sender(os.environ["CI_GPU_INBOX"])
        for number in range({count}):
            for kind in ("test_start", "test_end"):
                try:
                    sender.send(kind=kind, name=f"test_it.py::test[{{number}}]", process=sender.identity())
                except BlockingIOError:  # the sampler has wake-ups waiting
                    pass
    """
    done = simulated.start("run", "--tests", "--", sys.executable, "-c", script).communicate()[1]
    assert (f"{count:,}" in done, "did not finish" in done) == (True, False)
    assert simulated.records(Sample)


@pytest.mark.usefixtures("lean")
def test_shards_that_start_together_each_have_their_own_gpu_sampled(program, nvidia):
    gpus = nvidia.add_gpus(4)
    wait = "until [ -e done ]; do sleep 0.1; done"
    shards = [program.start("run", "--", "sh", "-c", wait, CUDA_VISIBLE_DEVICES=index) for index in range(4)]
    wanted = {gpu.uuid for gpu in gpus}
    wait_for(lambda: {r.uuid for sample in program.records(Sample) for r in sample.readings} == wanted)
    (program.cwd / "done").touch()
    for index, shard in enumerate(shards):
        assert f"GPU {index} " in program.finish(shard).stderr


def test_a_usage_error_repeats_no_command_to_a_ci_system(program):
    assert "##vso[" not in program.run("report", "--format", "##vso[task.x]", status=2).stderr.lower()
