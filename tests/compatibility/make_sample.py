"""Makes a release's samples of its stored formats, on the simulated driver.

The recording has a passing run with packed tests, a failing run whose batches stay unsent, and a killed
run with faults. The baseline holds the passing run, and the plan is made from the baseline.

The host's name is recorded, so give it a neutral one:

    unshare -Ur --uts sh -c 'hostname gpu-host && python -m tests.compatibility.make_sample FOLDER'
"""

import shutil
import sys
import tempfile
from pathlib import Path

from tests.ci.jobs import BUILDKITE
from tests.support.nvidia import GIB, Nvidia
from tests.support.program import ROOT, Program
from tests.support.receiver import Receiver
from tests.support.waiting import wait_for

# A PyTorch that caches nothing, and books its memory in the simulated driver.
TORCH = """
import time, types
from tests.support.nvidia import Nvidia

CONTEXT_BYTES = 300 << 20
gpu = Nvidia.attach().gpus[0]
sizes = {"current": 0, "peak": 0, "allocated": 0, "freed": 0}
counts = dict(sizes)

def use(size_bytes):
    for stat, amount in ((sizes, size_bytes), (counts, 1)):
        stat["peak"] = max(stat["peak"], amount)
        stat["allocated"] += amount
        stat["freed"] += amount
    gpu.hold(CONTEXT_BYTES + size_bytes)
    time.sleep(0.6)
    gpu.hold(CONTEXT_BYTES)
    time.sleep(0.3)

def pools(stat):
    return {"all": dict(stat), "large_pool": dict(stat), "small_pool": dict.fromkeys(stat, 0)}

def stats(device):
    size, count = pools(sizes), pools(counts)
    return {"allocated_bytes": size, "reserved_bytes": size, "allocation": count, "segment": count}

def reset(device):
    sizes["peak"] = counts["peak"] = 0

cuda = types.SimpleNamespace(
    is_initialized=lambda: counts["allocated"] > 0,
    device_count=lambda: 1,
    memory_stats_as_nested_dict=stats,
    reset_peak_memory_stats=reset,
    max_memory_allocated=lambda device: sizes["peak"],
    empty_cache=lambda: None,
)
"""
SUITE = """
import os, torch

def test_small():
    torch.use(1 << 30)

def test_large():
    torch.use(30 << 30)
    assert not os.environ.get("FAIL")

def test_cpu():
    pass
"""
JOB = "ci-gpu mark build; sleep 0.5; ci-gpu mark tests; pytest -q -p no:cacheprovider"


def record(program, nvidia, receiver, folder):
    first, second = nvidia.add_gpus(2, utilization=63)
    (program.cwd / "torch.py").write_text(TORCH)
    (program.cwd / "test_it.py").write_text(SUITE)
    program.env |= BUILDKITE | {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    program.env |= {"CI_GPU_ENDPOINT": receiver.url, "CI_GPU_BATCH_INTERVAL": "2", "CI_GPU_INTERVAL": "0.5"}
    program.env |= {"CI_GPU_METRICS": "1", "CI_GPU_TEST_SPANS": "1"}
    program.run("run", "--pack", "--", "sh", "-c", JOB)
    program.run("baseline", "add", "--strict", folder / "baseline.json", program.recording)

    receiver.always = 503
    paused_job = f"ci-gpu pause -- sleep 0.6; {JOB}"
    program.run("run", "--torch-peak", "--", "sh", "-c", paused_job, FAIL="1", status=1)

    sampler = program.watch()
    program.wait_for_samples(2)
    first.raise_xid(31)
    second.set(memory_used_bytes=GIB, ecc_uncorrected=2)
    wait_for(lambda: len(program.report()["faults"]) == 2)
    sampler.kill()
    sampler.wait()


def main(folder):
    recording = folder / "recording"
    recording.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch, Receiver() as receiver:
        program = Program(scratch)
        nvidia = Nvidia(Path(scratch, "nvidia"))
        nvidia.install(program.env)
        record(program, nvidia, receiver, folder)
        for path in program.recording.glob("run-*"):
            shutil.copyfile(path, recording / path.name)
        baseline = folder / "baseline.json"
        report = program.run("report", recording, "--format", "json")
        (folder / "report.json").write_text(report.stdout)
        plan = program.run("plan", baseline, "--sizes", "L4=22GiB", "--shards", "2", "--json")
        (folder / "plan.json").write_text(plan.stdout)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
