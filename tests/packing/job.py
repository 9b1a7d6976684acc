"""What a packed suite's own tests call. It uses the driver without PyTorch, and so starts quickly."""

import contextlib
import ctypes
import json
import os
import time
from pathlib import Path

FOLDER = Path(os.environ.get("TEST_FOLDER", ""))


def note(event, **fields):
    test = os.environ.get("PYTEST_CURRENT_TEST", "").rpartition("::")[2].split(" ")[0]
    line = {"event": event, "test": test, "pid": os.getpid(), "mask": os.environ.get("CUDA_VISIBLE_DEVICES")}
    with open(FOLDER / "events", "a") as file:
        file.write(json.dumps({**line, **fields}) + "\n")


def events(folder=FOLDER):
    with contextlib.suppress(FileNotFoundError):
        return [json.loads(line) for line in (folder / "events").read_text().split("\n")[:-1]]
    return []


def wait_until(condition):
    deadline_s = time.monotonic() + 40
    while not condition():
        if time.monotonic() > deadline_s:
            note("timeout")
            raise TimeoutError
        time.sleep(0.01)


def meet(name, count):
    """Returns once so many tests have come here, and so have run at the same time."""
    note(name)
    wait_until(lambda: sum(each["event"] == name for each in events()) >= count)


def attempts(test):
    return sum(each["event"] == "start" and each["test"] == test for each in events())


def waiting():
    """How many of the job's processes wait for a booking."""
    ledger = Path(os.environ["CI_GPU_DIR"], "private/inbox", "pack", "ledger")
    return json.dumps(json.JSONDecoder().raw_decode(ledger.read_text())[0]).count('"waiting"')


def allocate(size_gib, device=0):
    cuda, context, pointer = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
    assert not cuda.cuInit(0)
    assert not cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
    assert not cuda.cuCtxSetCurrent(context)
    if cuda.cuMemAlloc_v2(ctypes.byref(pointer), ctypes.c_size_t(int(size_gib * 2**30))):
        note("refused")
        raise RuntimeError("CUDA error: out of memory")
    return lambda: cuda.cuMemFree_v2(pointer)


@contextlib.contextmanager
def using(size_gib, device=0):
    note("start", size_gib=size_gib)
    try:
        free = allocate(size_gib, device)
        try:
            yield
        finally:
            free()
    finally:
        note("end")


def use(size_gib, seconds=0.15, device=0):
    """The time is the test's work, which gives an overlap its chance."""
    with using(size_gib, device):
        time.sleep(seconds)
