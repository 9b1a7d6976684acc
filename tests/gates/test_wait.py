import json
import os

import pytest

from ci_gpu.model.units import GIB, MIB


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        ("--free 60GiB --used-below 20% --max-utilization 30", 0, "2 GPUs ready"),
        ("--free 70GiB", 1, "GPU 1 has 69.2 GiB free, less than 70.0 GiB, in use by"),
        ("--used-below 10GiB", 1, f"pid {os.getpid()}"),
        ("--used-below 12%", 1, "12.6% of its memory"),
        ("--max-utilization 29", 1, "GPU 1 is at 30% utilization"),
        ("", 1, "GPU 1 has 10.0 GiB used"),
    ],
    ids=lambda value: str(value).partition("pid")[0],
)
def test_one_look(program, nvidia, flags, status, words):
    nvidia.add_gpu(memory_used_bytes=4 * MIB)
    nvidia.add_gpu(utilization=30).hold(10 * GIB)
    done = program.run("wait", "--timeout", 0, *flags.split(), status=status)
    assert words in done.stderr
    assert (done.stdout, done.stderr.count("\n")) == ("", 1)


def test_it_shows_progress_until_the_memory_is_freed(program, nvidia):
    gpu = nvidia.add_gpu()
    gpu.hold(70 * GIB)
    waiting = program.start("wait", "--free", "40 gb", "--json")
    assert "waiting" in waiting.stderr.readline()
    gpu.hold(0)
    answer = json.loads(program.finish(waiting).stdout)
    assert (answer["result"], answer["devices"][0]["memory_used_bytes"]) == ("yes", 0)
    assert not program.probes()


def test_it_gives_up_at_the_timeout(program, nvidia):
    nvidia.add_gpu(utilization=90)
    done = program.run("wait", "--max-utilization", "5", "--timeout", "500ms", status=None)
    assert done.returncode == (3 if "has not answered" in done.stderr else 1)  # 3 on an overloaded machine
    assert "after" in done.stderr.splitlines()[-1]


def test_a_neighbours_device_is_not_waited_for(program, nvidia):
    ours = nvidia.add_gpu()
    nvidia.add_gpu(memory_used_bytes=70 * GIB)
    program.run("wait", CUDA_VISIBLE_DEVICES=ours.uuid)


@pytest.mark.parametrize(("percent", "status"), [(0, 0), (90, 1)])
def test_one_look_is_enough_for_a_slices_utilization(program, nvidia, percent, status):
    nvidia.add_gpu().add_slice(utilization=percent)
    program.run("wait", "--max-utilization", 5, "--timeout", 0, status=status)


def test_it_does_not_wait_for_more_than_a_device_has(program, nvidia):
    nvidia.add_gpu()
    assert "cannot help" in program.run("wait", "--free", "100GiB", status=1).stderr


@pytest.mark.parametrize(
    "failure",
    [
        lambda nvidia, gpu: gpu.lose(),
        lambda nvidia, gpu: nvidia.crash("nvmlDeviceGetMemoryInfo", gpu),
        lambda nvidia, gpu: nvidia.hang("nvmlDeviceGetMemoryInfo", gpu),
        lambda nvidia, gpu: nvidia.unsupport("nvmlDeviceGetUtilizationRates", gpu),
        lambda nvidia, gpu: nvidia.fail("nvmlInit"),
    ],
    ids=["lost", "crashing", "silent", "unsupported", "no driver"],
)
def test_unknown_never_passes(program, nvidia, failure):
    failure(nvidia, nvidia.add_gpus(2)[1])
    done = program.run("wait", "--max-utilization", 100, "--timeout", 0, "--source", "nvml", status=3)
    assert "cannot tell" in done.stderr


def test_with_no_device_it_cannot_tell_at_once(program, nvidia):
    nvidia.add_gpu()
    assert "no GPU" in program.run("wait", CUDA_VISIBLE_DEVICES="", status=3).stderr


@pytest.mark.parametrize(
    "flags",
    [
        "--used-below 5",
        "--used-below 0%",
        "--free 40000",
        "--used-below 101%",
        "--timeout soon",
        "--source nope",
    ],
)
def test_bad_usage(program, flags):
    assert program.run("wait", *flags.split(), status=2).stderr
