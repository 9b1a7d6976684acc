"""`srun ci-gpu run` on a real Slurm cluster."""

import json

import pytest

from ci_gpu.model.records import End, RunStart, Sample, Task
from ci_gpu.model.units import NS_PER_S
from tests.ci.test_options_and_docs import examples
from tests.integration.slurm_cluster import NODES, Cluster
from tests.support.nvidia import GIB
from tests.support.program import Program
from tests.support.waiting import TIMEOUT_S, wait_for

# A task holds memory until the test tells it how to end.
TASK = """
import os, pathlib, sys
from tests.support.nvidia import GIB, Nvidia
from tests.support.waiting import wait_for

rank = os.environ["SLURM_PROCID"]
first_gpu = int(os.environ["CUDA_VISIBLE_DEVICES"].split(",")[0])
Nvidia.attach().gpus[first_gpu].hold(GIB)
ballast = b"x" * (100 << 20)
pathlib.Path(f"started-{rank}").touch()
ending = pathlib.Path(f"end-{rank}")
exec(wait_for(lambda: ending.exists() and ending.read_text(), timeout_s=600))
"""
TESTS = """
import os, pathlib
from tests.support.waiting import wait_for

def test_all_ranks_meet():
    pathlib.Path(f"started-{os.environ['SLURM_PROCID']}").touch()
    wait_for(lambda: len(list(pathlib.Path().glob("started-*"))) == 4)
"""


@pytest.fixture(scope="module")
def cluster(network, tmp_path_factory):
    return Cluster(tmp_path_factory.mktemp("slurm"), network)


@pytest.fixture(scope="module", autouse=True)
def job_at_its_limit(cluster, tmp_path_factory):
    """Slurm's shortest limit is a minute, so this job runs beside the other tests. It takes no GPU."""
    program = Program(tmp_path_factory.mktemp("limit"))
    program.env |= {"CI_GPU_SOURCE": "simulated", "CI_GPU_INTERVAL": "1"}
    return program, cluster.start(program, "srun --ntasks=2 --time=1 ci-gpu run -- sleep 600")


class Step:
    """An `srun` of TASK, whose tasks have all started."""

    def __init__(self, cluster, program, task_count, flags, ci_gpu_flags=""):
        self._folder = program.cwd
        (program.cwd / "task.py").write_text(TASK)
        command = f"ci-gpu run {ci_gpu_flags} -- python task.py"
        self._srun = cluster.start(
            program, f"exec srun --job-name=gpus --ntasks={task_count} {flags} {command}"
        )
        wait_for(lambda: len(list(program.cwd.glob("started-*"))) == task_count, "the tasks")

    def end_task(self, rank, code="sys.exit(0)"):
        (self._folder / f"end-{rank}").write_text(code)

    def finish(self):
        self.output = self._srun.communicate(timeout=TIMEOUT_S)[0]
        print(self.output)  # pytest shows it if the test fails
        assert "internal error" not in self.output
        return self._srun.returncode


def uuids(report):
    return sorted(device["uuid"] for device in report["devices"])


def test_two_tasks_share_a_sampler_that_outlasts_the_first(cluster, program):
    step = Step(cluster, program, 2, "--nodelist=node1 --gpus=1 --time=45")
    job_id = cluster.ask("squeue", "--noheader", "--name=gpus", "--format=%A")
    program.wait_for_samples(3)
    assert len(program.probes()) == 1
    starter = program.records(Task)[0]
    rank = next(each for each in program.processes() if each.pid == starter.pid).environ()["SLURM_PROCID"]
    step.end_task(rank)
    program.wait_for_record(Task, lambda task: task.exit_status == 0)
    wait_for(lambda: starter.pid not in [each.pid for each in program.processes()], "the first task's end")
    program.wait_for_samples(3)
    step.end_task(1 - int(rank))
    assert step.finish() == 0
    assert step.output.count("ci-gpu: 1 GPU for") == 1

    [run] = program.records(RunStart)
    assert (run.job.system, run.job.id, run.job.name, run.job.host) == ("slurm", job_id, "gpus", "node1")
    assert (run.time_limit.duration_ns, run.time_limit.origin) == (45 * 60 * NS_PER_S, "slurm")
    report = program.report()
    assert (report["exit_status"], report["verdict"], report["warnings"]) == (0, None, [])
    assert uuids(report) == [cluster.drivers["node1"].gpus[0].uuid]
    assert report["memory_peak_bytes"] == 2 * GIB
    assert report["host"]["memory_peak_bytes"] > 200 << 20  # the ballast of both tasks
    program.wait_for_no_process()


def test_tasks_with_a_gpu_each_are_each_sampled_once(cluster, program):
    step = Step(cluster, program, 2, "--nodelist=node2 --gpus-per-task=1")
    program.wait_for_samples(10)
    step.end_task(0)
    step.end_task(1)
    assert step.finish() == 0
    assert {len(sample.readings) for sample in program.records(Sample)} == {1}
    assert [run.time_limit for run in program.records(RunStart)] == [None, None]
    report = program.report()
    assert uuids(report) == [gpu.uuid for gpu in cluster.drivers["node2"].gpus]
    assert "outside_mask" not in json.dumps(report["findings"])


def test_the_manuals_recipe_makes_one_report_of_two_nodes(cluster, program):
    [recipe] = [text for text in examples("other-ci.md", "sh") if "#SBATCH" in text]
    (program.cwd / "job.sh").write_text(recipe)
    (program.cwd / "tests").mkdir()
    (program.cwd / "tests/test_ranks.py").write_text(TESTS)
    del program.env["CI_GPU_DIR"]
    job_id = cluster.start(program, "sbatch --parsable job.sh").communicate(timeout=TIMEOUT_S)[0].strip()

    def ask_state():
        return cluster.ask("squeue", "--noheader", "--states=all", f"--jobs={job_id}", "--format=%T")

    wait_for(lambda: ask_state() in ("COMPLETED", "FAILED"), "the job's end", 2 * TIMEOUT_S)
    assert ask_state() == "COMPLETED", (program.cwd / f"slurm-{job_id}.out").read_text()
    all_uuids = [gpu.uuid for node in NODES for gpu in cluster.drivers[node].gpus]
    page = (program.cwd / "gpu.html").read_text()
    assert all(uuid in page for uuid in all_uuids)
    report = program.report(program.cwd / f"ci-gpu-{job_id}")
    assert uuids(report) == all_uuids
    assert sorted(run["job"]["host"] for run in report["runs"]) == list(NODES)
    outcomes = sorted((test["rank"], test["outcome"]) for test in report["tests"])
    assert outcomes == [(rank, "passed") for rank in range(4)]
    assert (report["job"]["id"], report["exit_status"], report["verdict"]) == (job_id, 0, None)


def test_the_task_that_fails_is_blamed_and_not_those_that_slurm_then_ends(cluster, program):
    flags = "--nodes=2 --gpus-per-node=2 --kill-on-bad-exit"
    step = Step(cluster, program, 4, flags, "--python-hook")
    last_node = max(program.records(RunStart), key=lambda run: run.time_ns).job.host
    rank = 2 * NODES.index(last_node)
    step.end_task(rank, "raise RuntimeError('CUDA error: device-side assert triggered')")
    assert step.finish() != 0
    assert "verdict: crash" in step.output
    report = program.report()
    verdict = report["verdict"]
    assert (report["exit_status"], verdict["kind"], verdict["ranks"]) == (1, "device_assert", [rank])


@pytest.mark.parametrize("task_count", [1, 2])
def test_a_cancelled_job_is_reported_as_cancelled(cluster, program, task_count):
    step = Step(cluster, program, task_count, "--nodes=1 --gpus=1 --time=45")
    program.wait_for_samples()
    cluster.ask("scancel", "--name=gpus")
    assert step.finish() != 0
    program.wait_for_record(End)
    report = program.report()
    assert "was cancelled" in report["verdict"]["message"]
    assert report["warnings"] == []


def test_all_tasks_of_a_job_that_hangs_are_ended(cluster, program):
    cluster.drivers["node1"].gpus[0].set(utilization=0)
    try:
        (program.cwd / "end-0").write_text("import signal; signal.pause()")
        (program.cwd / "end-1").write_text("import signal; signal.pause()")
        step = Step(cluster, program, 2, "--nodelist=node1 --gpus=1", "--kill-on-stall --stall-after=2")
        assert step.finish() != 0
    finally:
        cluster.drivers["node1"].gpus[0].set(utilization=50)
    assert program.report()["verdict"]["cause"] == "stall"


@pytest.mark.timeout(5 * TIMEOUT_S)
def test_a_job_that_slurm_ends_at_its_limit_gets_the_verdict_timeout(job_at_its_limit):
    program, srun = job_at_its_limit
    output = srun.communicate(timeout=3 * TIMEOUT_S)[0]
    assert "DUE TO TIME LIMIT" in output
    program.wait_for_record(End)
    verdict = program.report()["verdict"]
    assert (verdict["cause"], verdict["kind"]) == ("timeout", "job_timeout")
    assert "1m00s in Slurm" in verdict["message"]
