"""Which frameworks a job has loaded, as its processes' memory maps tell."""

import mmap
import threading

import pytest

from ci_gpu.host.frameworks import LoadedFrameworks, frameworks_in
from ci_gpu.model.metrics import HostSample, Reading
from ci_gpu.system import procfs
from tests.host.job import python
from tests.support.waiting import wait_for

JOB = """
import mmap
from tests.support.nvidia import Nvidia

files = [open(path, "rb") for path in sys.argv[1:]]
maps = [mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) for file in files]
be_seen(0.5)
gpu = Nvidia.attach().gpus[0]
gpu.hold(int(gpu.memory_total_bytes * 0.9))
be_seen(1)
"""


@pytest.mark.parametrize(
    ("path", "names"),
    [
        ("/venv/site-packages/torch/lib/libtorch_cuda.so", {"torch"}),
        ("/venv/site-packages/vllm/_C.abi3.so", {"vllm"}),
        ("/venv/site-packages/jaxlib/libjax_common.so", {"jax"}),
        ("/venv/site-packages/tensorflow/libtensorflow_framework.so.2", {"tensorflow"}),
        ("/builds/vllm/.venv/site-packages/numpy/_multiarray.so", set()),
        ("/data/tensorflow/weights.bin", set()),
    ],
)
def test_a_framework_is_known_by_its_library(path, names):
    assert frameworks_in(f"7f00-7f01 r-xp 00000000 08:01 42   {path}\n".encode()) == names


@pytest.mark.parametrize(
    ("libraries", "fires"),
    [
        (["vllm/_C.abi3.so", "torch/libtorch.so"], True),
        (["tensorflow/libtensorflow_cc.so.2", "torch/libtorch.so"], False),
    ],
)
def test_only_the_names_are_recorded_and_the_finding_goes_by_them(idle, libraries, fires):
    paths = [idle.folder / "private-folder" / library for library in libraries]
    for path in paths:
        path.parent.mkdir(parents=True)
        path.write_bytes(bytes(mmap.PAGESIZE))
    idle.run("run", "--", *python(JOB), *paths)
    named = [set(sample.frameworks) for sample in idle.records(HostSample) if sample.frameworks]
    assert named == [{path.parent.name for path in paths}]
    assert ("preallocated" in [finding["code"] for finding in idle.report()["findings"]]) == fires
    assert not any("private-folder" in path.read_text() for path in idle.recording.glob("*.jsonl"))


def test_maps_are_read_only_after_a_jump_and_a_stuck_read_holds_up_nothing(monkeypatch):
    class Process:
        stat = procfs.stat(1)

    reads = []
    is_released = threading.Event()

    def read_slowly(pid, file):
        reads.append(file)
        is_released.wait()
        return b"/jaxlib/_jax.so\n"

    def tick(*levels):
        for used_bytes in levels:
            frameworks.notice([Reading("GPU-0", 0, used_bytes, 100)])
            frameworks.scan([Process])

    monkeypatch.setattr(procfs, "read", read_slowly)
    frameworks = LoadedFrameworks()
    tick(0, 50, 70, 90, 90, 0, 75, 0, 75, 75)
    assert frameworks.take_names() == ()
    is_released.set()
    assert wait_for(frameworks.take_names) == ("jax",)
    assert reads == ["maps"]
