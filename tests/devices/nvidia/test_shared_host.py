"""The real program, on a host that has more GPUs than the job."""

import os
import sys

import pytest

from ci_gpu.model.records import Gap, OutsideMask, Sample
from tests.support.nvidia import GIB
from tests.support.waiting import wait_for

HOLD = """
import os, sys, time
from tests.support.nvidia import GIB, Nvidia

Nvidia.attach().gpus[int(sys.argv[1])].hold(2 * GIB)
while not os.path.exists("done"):
    time.sleep(0.02)
sys.exit(int(sys.argv[2]))
"""
DROP_MASK = ("env", "-u", "CUDA_VISIBLE_DEVICES")


def holding(index, status=0):
    return sys.executable, "-c", HOLD, index, status


def finish(program, job, status=0):
    (program.cwd / "done").touch()
    return " ".join(program.finish(job, status).stderr.split())


def test_a_neighbours_fault_and_work_change_no_status_and_hide_no_hang(program, nvidia):
    _, theirs = nvidia.add_gpus(2)
    theirs.hold(77 * GIB, os.getpid())
    theirs.set(utilization=100, power_mw=600_000)
    commands = ("--stall-after", "1s", "--on-stall", "touch stalled", "--on-fault", "touch drained")
    job = program.start("run", "--exit-on-node-fault", 75, *commands, "--", *holding(0, status=1))
    wait_for((program.cwd / "stalled").exists)
    theirs.raise_xid(79)
    wait_for((program.cwd / "drained").exists)
    assert "GPU 1 was left out" in finish(program, job, status=1)
    assert program.report()["memory_peak_bytes"] == 2 * GIB
    program.run("check", "--max-memory", "4GiB", "--min-coverage", 0)


@pytest.mark.parametrize(
    "launcher", [DROP_MASK, ("env", "CUDA_VISIBLE_DEVICES=0,1")], ids=["dropped", "wider"]
)
def test_work_outside_the_mask_is_seen_without_a_plugin(program, nvidia, launcher):
    *_, theirs = nvidia.add_gpus(3)
    theirs.hold(77 * GIB, os.getpid())
    job = program.start("run", "--", *launcher, *holding(0), CUDA_VISIBLE_DEVICES=1)
    program.wait_for_record(OutsideMask)
    assert "outside its mask, on GPU 0" in finish(program, job)
    assert [finding["code"] for finding in program.report()["findings"]] == ["outside_mask"]
    assert theirs.uuid not in str(program.records())
    program.run("check", "--fail-on", "outside_mask", status=1)
    assert "outside its mask" in program.run("check", "--max-memory", "1GiB", status=3).stderr


def test_a_job_that_loses_its_mask_and_keeps_to_its_gpu_is_not_blamed_for_a_neighbour(program, nvidia):
    _, theirs = nvidia.add_gpus(2)
    theirs.hold(77 * GIB, os.getpid())
    job = program.start("run", "--", *DROP_MASK, *holding(0), CUDA_VISIBLE_DEVICES=0)
    wait_for(lambda: nvidia.calls("nvmlDeviceGetMemoryInfo", theirs) >= 3)
    finish(program, job)
    assert nvidia.calls("*RunningProcesses*", theirs) == 1  # its memory never changed
    program.run("check", "--fail-on", "outside_mask")


def test_a_process_that_sets_its_own_mask_is_seen_outside_the_jobs(program, nvidia):
    nvidia.add_gpus(2)
    script = f"import os; os.environ['CUDA_VISIBLE_DEVICES'] = '0'\n{HOLD}"
    job = program.start("run", "--", sys.executable, "-c", script, 0, 0, CUDA_VISIBLE_DEVICES=1)
    program.wait_for_record(OutsideMask)
    finish(program, job)
    assert [finding["code"] for finding in program.report()["findings"]] == ["outside_mask"]
    program.run("check", "--max-memory", "1GiB", status=3)


def test_an_empty_gpu_outside_the_mask_costs_no_lock(program, nvidia):
    _, theirs = nvidia.add_gpus(2)
    job = program.start("run", "--", *holding(0), CUDA_VISIBLE_DEVICES=0)
    wait_for(lambda: nvidia.calls("nvmlDeviceGetMemoryInfo", theirs) >= 3)
    finish(program, job)
    assert nvidia.calls("*RunningProcesses*", theirs) == 0


def test_a_hung_gpu_outside_the_mask_stops_no_sampling(program, nvidia):
    _, theirs = nvidia.add_gpus(2)
    rule = nvidia.hang("nvmlDeviceGetMemoryInfo", theirs)
    job = program.start("run", "--", *DROP_MASK, *holding(0), CUDA_VISIBLE_DEVICES=0)
    wait_for(lambda: rule.hits)
    until_ns = program.wait_for_samples()[-1].time_ns + 2_500_000_000  # past a call's deadline
    program.wait_for_record(Sample, lambda sample: sample.time_ns > until_ns)
    finish(program, job)
    assert "timeout" not in {gap.reason for gap in program.records(Gap)}


def test_the_gate_cannot_tell_where_nothing_watches_the_mask(program, nvidia):
    nvidia.add_gpus(2)
    program.run("run", "--source", "nvidia-smi", "--", "true", CUDA_VISIBLE_DEVICES=0)
    assert "could not be watched" in program.run("check", "--fail-on", "outside_mask", status=3).stderr
