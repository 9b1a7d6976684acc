"""What a packed suite's own tests call. It uses the driver without PyTorch, and so starts quickly."""

import contextlib
import ctypes
import fcntl
import json
import os
import time
from pathlib import Path

FOLDER = Path(os.environ.get("TEST_FOLDER", ""))
CONTEXT_ERRORS = {2: "out of memory", 46: "CUDA-capable device(s) is/are busy or unavailable"}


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
        time.sleep(0.03)


def meet(name, count):
    """Returns once so many tests have come here, and so have run at the same time."""
    note(name)
    wait_until(lambda: sum(each["event"] == name for each in events()) >= count)


def attempts(test):
    return sum(each["event"] == "start" and each["test"] == test for each in events())


def members():
    """The job's processes, as its bookings have them."""
    with open(Path(os.environ["CI_GPU_DIR"], "private/inbox/pack/ledger")) as ledger:
        fcntl.lockf(ledger, fcntl.LOCK_SH)
        return json.JSONDecoder().raw_decode(ledger.read())[0].get("members", {}).values()


def waiting():
    """How many of the job's processes wait for a booking."""
    return sum(member["state"] == "waiting" for member in members())


def gets_company():
    """Whether another test has run beside this one. It is given a moment to."""
    time.sleep(0.05)
    [own] = (member for member in members() if member["identity"].startswith(f"{os.getpid()}:"))
    return own["ran_concurrently"]


def allocate(size_gib, device=0):
    cuda, context, pointer = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
    assert not cuda.cuInit(0)
    if error := cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), device):
        note("refused")
        raise RuntimeError(f"CUDA error: {CONTEXT_ERRORS[error]}")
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


def crowd():
    """Holds 30 GiB until another test has been refused memory."""
    with using(30):
        meet("crowded", 2)
        wait_until(lambda: any(each["event"] == "refused" for each in events()))


def outgrow():
    """Asks for more than fits beside `crowd`."""
    meet("crowded", 2)
    use(60, 0)
