import os
import subprocess
import sys
from typing import NamedTuple

import pytest

from tests.pytorch.truth import CONTEXT_BYTES, Truth, copy_model_suite
from tests.support.nvidia import GIB, MIB
from tests.support.nvidia_driver.build import build_runtime
from tests.support.program import ROOT

collect_ignore = ["model_suite"]  # it is the job that the tests here run

MEASURE = """
import pynvml, torch
free_bytes, total_bytes = torch.cuda.mem_get_info()
pynvml.nvmlInit()
device = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(0).uuid}")
used_bytes = pynvml.nvmlDeviceGetMemoryInfo(device, pynvml.nvmlMemory_v2).used
print(total_bytes, used_bytes, pynvml.nvmlDeviceGetUUID(device))
"""


class Bench(NamedTuple):
    """The devices that a scenario runs on."""

    nvidia: object  # None on a real GPU
    unit_bytes: int = GIB
    context_bytes: int = CONTEXT_BYTES
    uuid: str = ""


@pytest.fixture(autouse=True, scope="session")
def _needs_pytorch(request):
    if not request.config.getoption("torch"):
        pytest.skip("run by scripts/test --torch")


@pytest.fixture(scope="session")
def real_gpu():
    output = subprocess.check_output([sys.executable, "-W", "ignore", "-c", MEASURE], text=True)
    total_bytes, used_bytes, uuid = output.split()
    return Bench(None, int(int(total_bytes) / 79.2) // MIB * MIB, int(used_bytes), uuid)


@pytest.fixture
def bench(request, program):
    """As yet with no GPU, unless it is the real one."""
    program.env |= {"CI_GPU_INTERVAL": "1", "PYTHONPATH": str(ROOT)}
    if request.config.getoption("real_gpu"):
        bench = request.getfixturevalue("real_gpu")
        own = {
            name: program.env[name] for name in ("CI_GPU_DIR", "CI_GPU_INTERVAL", "TEST_FOLDER", "PYTHONPATH")
        }
        program.env = {**os.environ, **own, "CUDA_VISIBLE_DEVICES": bench.uuid}
    else:
        bench = Bench(request.getfixturevalue("nvidia"))
        bench.nvidia.set(context_bytes=bench.context_bytes)
        program.env["LD_PRELOAD"] = str(build_runtime(bench.nvidia.folder))
    program.env["SCENARIO_UNIT_BYTES"] = str(bench.unit_bytes)
    return bench


@pytest.fixture
def stand_in(bench):
    """The simulated driver under the stand-in runtime, as yet with no GPU."""
    if not bench.nvidia:
        pytest.skip("it needs the simulated driver")
    return bench.nvidia


@pytest.fixture(scope="session")
def truth(tmp_path_factory):
    """What the tests of the model suite take, found without ci-gpu."""
    suite_folder = tmp_path_factory.mktemp("model_suite")
    copy_model_suite(suite_folder)
    with Truth(suite_folder, tmp_path_factory.mktemp("driver")) as truth:
        yield truth
