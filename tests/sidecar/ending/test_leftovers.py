"""--kill-leftovers, on the simulated driver."""

import subprocess

import psutil
import pytest

from ci_gpu.model.records import MemoryReads, RunStart, Termination
from ci_gpu.model.units import GIB
from ci_gpu.system import procfs
from tests.support.waiting import wait_for

# It leaves a server that ignores SIGTERM, and a daemon that holds nothing.
JOB = """
setsid sh -c 'trap "" TERM; exec {server}' >/dev/null 2>&1 & echo $!
setsid sleep 600 >/dev/null 2>&1 & echo $!
read go
"""


def is_running(pid):
    return procfs.running_stat(pid) is not None


def start_job(program, *flags, server="sleep 600"):
    job = program.start("run", *flags, "--", "sh", "-c", JOB.format(server=server), stdin=subprocess.PIPE)
    pids = [int(job.stdout.readline()) for _ in range(2)]
    wait_for(lambda: all(psutil.Process(pid).name() == "sleep" for pid in pids))
    return job, *pids


def let_end(job):
    print(file=job.stdin, flush=True)


def test_only_the_jobs_holders_are_ended_and_their_memory_is_awaited(program, nvidia):
    gpu = nvidia.add_gpu()
    job, server, daemon = start_job(program, "--kill-leftovers", "--strict")
    neighbour = subprocess.Popen(["sleep", "600"], env=program.env)  # it even has the job's CI_GPU_DIR
    gpu.hold(GIB // 4, neighbour.pid)
    gpu.hold(60 * GIB, server, mortal=False)  # the driver is late in freeing it
    program.wait_for_samples(2)
    let_end(job)
    wait_for(lambda: not is_running(server))
    read_count = len(program.records(MemoryReads))
    wait_for(lambda: len(program.records(MemoryReads)) > read_count + 2)
    assert job.poll() is None
    gpu.hold(0, server)
    summary = " ".join(program.finish(job).stderr.split())
    assert f'left running on its devices: "sleep" (pid {server}, 60.0 GiB)' in summary
    assert is_running(daemon)
    assert is_running(neighbour.pid)
    report = program.report()
    assert report["runs"][0]["ended_leftovers"] == [
        {"pid": server, "name": "sleep", "memory_bytes": 60 * GIB}
    ]
    assert "memory_left_behind" not in [finding["code"] for finding in report["findings"]]
    job_ns = program.records(Termination)[0].time_ns - program.records(RunStart)[0].time_ns
    assert report["duration_s"] == pytest.approx(job_ns / 1e9, abs=0.001)  # the wait is no gap in the job
    assert "sleep" in program.run("report", "--format", "html").stdout


@pytest.mark.parametrize(("flags", "survives"), [(["--kill-leftovers"], False), (["--kill-on-stall"], True)])
def test_an_unlisted_holder_is_known_by_its_open_device_node(program, nvidia, flags, survives):
    nvidia.add_gpu()
    node = program.sysroot / "dev/nvidia-uvm"
    node.parent.mkdir()
    node.touch()
    job, server, daemon = start_job(program, *flags, server=f"sleep 600 7<{node}")
    let_end(job)
    program.finish(job)
    assert (is_running(server), is_running(daemon)) == (survives, True)
