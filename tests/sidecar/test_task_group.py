"""Tasks that share a sampler, with this process as their launcher. tests/integration has the real Slurm."""

import subprocess

import pytest

from ci_gpu.model.records import End, OutsideMask, RunStart, Task
from tests.support.nvidia import GIB
from tests.support.waiting import wait_for

# As Slurm does, it tells the task its own pid. The task's command ends with the status that it reads.
_AS_TASK = 'export SLURM_TASK_PID=$$; exec "$@"'
_COMMAND = 'read status; exit "$status"'


@pytest.fixture
def start_task(simulated):
    def start(node="node1", command=_COMMAND, **variables):
        count = len(simulated.records(Task))
        slurm = {"SLURM_JOB_ID": "7", "SLURM_GTIDS": "0,1", "SLURMD_NODENAME": node}
        argv = ["sh", "-c", _AS_TASK, "sh", "ci-gpu", "run", "--", "sh", "-c", command]
        pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
        task = subprocess.Popen(argv, env=simulated.env | slurm | variables, text=True, **pipes)
        wait_for(lambda: len(simulated.records(Task)) > count, "the task")
        return task

    return start


def end(task, status):
    """Returns what the task has printed."""
    stderr = task.communicate(f"{status}\n")[1]
    assert task.returncode == status, stderr
    return stderr


def test_the_last_task_stops_the_sampler_with_the_first_failure(simulated, start_task):
    first = start_task()
    second = start_task(command=f"ci-gpu run --name inner -- true; {_COMMAND}")
    third = start_task()
    assert "exit status 3" in end(first, 3)
    assert end(third, 4) == ""
    simulated.wait_for_samples(2)
    assert "exit status 3" in end(second, 0)
    assert [record.exit_status for record in simulated.records(End)] == [3]
    assert [phase["name"] for phase in simulated.report()["phases"]] == ["inner"]


def test_a_task_that_is_killed_fails_the_run(simulated, start_task):
    first = start_task()
    second = start_task()
    first.kill()
    first.wait()
    end(second, 0)
    assert [record.exit_status for record in simulated.records(End)] == [137]


def test_a_task_on_another_node_or_confined_to_other_gpus_has_its_own_sampler(simulated, start_task):
    tasks = [start_task(), start_task("node2")]
    (simulated.sysroot / "dev").mkdir()
    (simulated.sysroot / "dev/nvidia1").symlink_to("nowhere")  # like a cgroup's denial, it fails access(2)
    tasks.append(start_task())
    assert len(simulated.records(RunStart)) == 3
    for ended_count, task in enumerate(tasks, start=1):
        end(task, 0)
        assert len(simulated.records(End)) == ended_count


def test_each_task_of_a_sampler_is_watched_outside_the_mask_and_no_other(simulated, nvidia, start_task):
    _, given_to_other, strayed_to = nvidia.add_gpus(3)
    del simulated.env["CI_GPU_SOURCE"]

    def start_holding(gpu, mask):
        pid_file = simulated.folder / gpu.uuid
        task = start_task(command=f"echo $$ >{pid_file}; {_COMMAND}", CUDA_VISIBLE_DEVICES=mask)
        pid = wait_for(lambda: pid_file.exists() and pid_file.read_text(), "the task's command")
        gpu.hold(2 * GIB, int(pid))
        return task

    tasks = [start_task(CUDA_VISIBLE_DEVICES="0"), start_holding(given_to_other, "1")]
    tasks.append(start_holding(strayed_to, "0"))
    simulated.wait_for_record(OutsideMask)
    for task in tasks:
        end(task, 0)
    assert [found.uuid for found in simulated.records(OutsideMask)] == [strayed_to.uuid]
    simulated.run("check", "--fail-on", "outside_mask", status=1)
