"""The job that is measured. It takes one order a line on stdin, and answers each with a number."""

import os
import sys
import time

from benchmarks.hardware.cuda import Cuda
from ci_gpu.model.units import MIB
from ci_gpu.recording import inbox
from ci_gpu.system import procfs

SHAPES = {"launch-bound": (200, 1, 1), "compute-bound": (2, 1024, 50_000)}  # launches, blocks, steps
CHURN = "allocation-bound"  # it takes the same locks as a list of processes
WORKLOADS = (*SHAPES, CHURN)
SPIKE_BYTES = 256 * MIB
SPIKE_S = 0.2
_CALM_S = 0.3


def churn(cuda: Cuda, batch: int) -> None:
    """The sizes vary, so that hardly two readings of memory are the same."""
    pointers = [cuda.allocate((2 + 2 * ((batch + number) % 32)) * MIB) for number in range(4)]
    for pointer in pointers:
        cuda.free(pointer)


def batches_per_s(cuda: Cuda, shape: str, duration_s: float) -> float:
    start_s = time.perf_counter()
    batches = 0
    while (elapsed_s := time.perf_counter() - start_s) < duration_s:
        churn(cuda, batches) if shape == CHURN else cuda.spin(*SHAPES[shape])
        batches += 1
    return batches / elapsed_s


def run_test(cuda: Cuda, name: str, recording: str) -> None:
    """Marks itself as the pytest plugin does. Only a test named `spike...` allocates."""
    own = procfs.stat(os.getpid())
    process = procfs.identity(own) if own else None
    inbox.send(recording, "test_start", name=name, process=process)
    time.sleep(_CALM_S)
    if name.startswith("spike"):
        pointer = cuda.allocate(SPIKE_BYTES)
        time.sleep(SPIKE_S)
        cuda.free(pointer)
        time.sleep(_CALM_S)
    inbox.send(recording, "test_end", name=name, process=process, outcome="passed")


def main() -> None:
    cuda = Cuda()
    print(0, flush=True)
    for line in sys.stdin:
        order, *arguments = line.rstrip("\n").split("\t")
        if order == "test":
            run_test(cuda, *arguments)
        print(batches_per_s(cuda, order, float(arguments[0])) if order in WORKLOADS else 0, flush=True)


if __name__ == "__main__":
    main()
