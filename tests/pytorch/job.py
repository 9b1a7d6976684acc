"""What the scenarios' own tests call. A size is in GiB of an 80 GiB device, or scaled to the real one."""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

from ci_gpu.model.records import MemoryReads, Sample
from ci_gpu.recording.reader import open_recording
from tests.support.waiting import wait_for

UNIT_BYTES = int(os.environ.get("SCENARIO_UNIT_BYTES", 1 << 30))
# It needs no PyTorch, and so starts quickly.
SERVER = """
import ctypes, sys
cuda, context, pointer = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
assert not (cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0))
assert not cuda.cuCtxSetCurrent(context)
assert not cuda.cuMemAlloc_v2(ctypes.byref(pointer), ctypes.c_size_t(int(sys.argv[1])))
print(flush=True)
sys.stdin.read()
"""


def take(size, device=0):
    import torch

    return torch.empty(int(size * UNIT_BYTES), dtype=torch.uint8, device=f"cuda:{device}")


def use(size, device=0):
    """Holds it until the sampler has seen it."""
    tensor = take(size, device)
    be_seen()
    del tensor


def be_seen():
    """Waits for reads enough that the list of processes has had its turn too."""
    if os.environ.get("CI_GPU_DISABLED"):
        return
    since_ns = time.time_ns()

    def count_reads():
        records = [e.record for e in open_recording(os.environ["CI_GPU_DIR"])[-1].entries()]
        reads = [r for r in records if isinstance(r, Sample | MemoryReads)]
        return sum(ns > since_ns for r in reads for ns in (r.time_ns, *getattr(r, "repeats_ns", ())))

    wait_for(lambda: count_reads() >= 3)


def start_server(size_bytes, **options):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = subprocess.Popen([sys.executable, "-c", SERVER, str(int(size_bytes))], **pipes, **options)
    assert process.stdout.readline()
    return process


@contextlib.contextmanager
def server(size):
    with start_server(size * UNIT_BYTES):
        yield


def tell(event):
    Path(os.environ["TEST_FOLDER"], event).touch()


def wait(event):
    wait_for(Path(os.environ["TEST_FOLDER"], event).exists, event)
