"""Each framework's errors, as their sources and public logs word them."""

import contextlib
import shutil
import subprocess
import sys
from urllib.error import HTTPError

import pytest

from ci_gpu.inprocess.failures import recognize
from ci_gpu.inprocess.real import calls
from ci_gpu.model.records import Failure
from ci_gpu.model.units import GIB, MIB
from tests.pytest_plugin.suite import LEAN, PYTEST, write_tests


@pytest.fixture(autouse=True)
def _no_failed_child(monkeypatch):
    """Another test may have left one, which would link an error to what its test has printed."""
    monkeypatch.setattr(calls, "waitid", lambda *_: None)


OOM, HOST = "out_of_memory", "host_out_of_memory"
TORCH = (
    "{} out of memory. Tried to allocate 2.50 GiB. GPU 1 has a total capacity of 80.00 GiB "
    "of which 512.00 MiB is free."
)
NUMBERS = {"requested_bytes": 2560 * MIB, "ordinal": 1, "total_bytes": 80 * GIB, "free_bytes": 512 * MIB}
ERRORS = [
    *((RuntimeError(TORCH.format(name)), OOM, NUMBERS) for name in ("CUDA", "HIP", "XPU")),
    (
        RuntimeError(
            "NPU out of memory. Tried to allocate 2.50 GiB (NPU 1; 80.00 GiB total capacity; "
            "70.00 GiB already allocated; 512.00 MiB free; 71.00 GiB reserved in total by PyTorch)"
        ),
        OOM,
        NUMBERS | {"live_bytes": 70 * GIB},
    ),
    (
        RuntimeError(
            "Allocation on device 1 would exceed allowed memory. (out of memory)\nCurrently allocated     : "
            "70.00 GiB\nRequested               : 2.50 GiB\nDevice limit            : 80.00 GiB\n"
            "Free (according to CUDA): 512.00 MiB"
        ),
        OOM,
        NUMBERS,
    ),
    (RuntimeError("CUDA error: out of memory"), OOM, {}),
    (RuntimeError('NVML_SUCCESS == r INTERNAL ASSERT FAILED at "CUDACachingAllocator.cpp":830'), OOM, {}),
    (
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate"),
        "cublas_allocation",
        {},
    ),
    (RuntimeError("cuDNN error: CUDNN_STATUS_ALLOC_FAILED"), OOM, {}),
    (RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"), OOM, {}),
    (RuntimeError("NCCL error: unhandled cuda error\nCuda failure 2 'out of memory'"), OOM, {}),
    (RuntimeError("unhandled cuda error\nFailed to CUDA calloc 4096 bytes"), OOM, {"requested_bytes": 4096}),
    (RuntimeError("NCCL error: unhandled cuda error"), None, {}),
    (
        RuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1.5GiB."),
        OOM,
        {"requested_bytes": 1536 * MIB},
    ),
    (
        ValueError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 8 bytes."),
        OOM,
        {"requested_bytes": 8},
    ),
    (Exception("OOM when allocating tensor with shape[8,8] and type float"), OOM, {}),
    (
        MemoryError("Out of memory allocating 8,000,000 bytes (allocated so far"),
        OOM,
        {"requested_bytes": 8e6},
    ),
    (MemoryError("std::bad_alloc: out_of_memory: CUDA error"), OOM, {}),
    (
        ValueError("Free memory on device is less than desired GPU memory utilization (0.9, 72.0 GiB)."),
        OOM,
        {"requested_bytes": 72 * GIB},
    ),
    (ValueError("No available memory for the cache blocks."), OOM, {}),
    (
        RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 99 bytes."),
        HOST,
        {"requested_bytes": 99},
    ),
    (MemoryError(), HOST, {}),
    (RuntimeError("CUDA error: an illegal memory access was encountered"), "illegal_access", {}),
    (RuntimeError("CUDA error: device-side assert triggered"), "device_assert", {}),
    (RuntimeError("CUDA error: uncorrectable ECC error encountered"), "ecc_error", {}),
    (Exception("out of resource: shared memory, Required: 9, Hardware limit: 8"), "kernel_resources", {}),
    (RuntimeError("DataLoader worker (pid 7) is killed by signal: Killed."), "killed", {}),
    (subprocess.CalledProcessError(-9, "train"), "killed", {}),
    (subprocess.CalledProcessError(1, "train", stderr=TORCH.format("CUDA").encode()), OOM, NUMBERS),
    (subprocess.CalledProcessError(1, "grep 'CUDA out of memory'"), "child_failed", {}),
    (AssertionError(TORCH.format("CUDA")), None, {}),
    (RuntimeError("Engine core initialization failed"), "child_failed", {}),
    (KeyError("memory"), None, {}),
    (type("OutOfMemoryError", (RuntimeError,), {})("Allocation on device"), OOM, {}),
    (
        RuntimeError("RESOURCE_EXHAUSTED: Failed to allocate request for 2.00GiB"),
        OOM,
        {"requested_bytes": 2 * GIB},
    ),
    (RuntimeError("XLA:TPU compile permanent error. Ran out of memory in memory space hbm."), OOM, {}),
    (RuntimeError("CUDA error: no kernel image is available for execution"), "no_kernel_image", {}),
    (
        RuntimeError("The NVIDIA driver on your system is too old (found version 12020)."),
        "driver_too_old",
        {"driver_cuda_version": 12020},
    ),
    (RuntimeError("No CUDA GPUs are available"), "no_device", {}),
    (RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable"), "device_busy", {}),
    (RuntimeError("Cannot re-initialize CUDA in forked subprocess."), "cuda_before_fork", {}),
    (RuntimeError("port: 29500, useIpv6: 0, code: -98, name: EADDRINUSE"), "port_in_use", {"port": 29500}),
    (OSError(98, "Address already in use"), "port_in_use", {}),
    (OSError(28, "No space left on device", "/no/such/folder/file"), "disk_full", {}),
    (
        RuntimeError("Ranks 1, 3 failed to pass monitoredBarrier in 5000 ms"),
        "collective_timeout",
        {"timeout_ms": 5000, "missing_ranks": [1, 3]},
    ),
    (RuntimeError("[pair.cc:534] Connection closed by peer [127.0.0.1]:4"), "peer_lost", {}),
    (subprocess.CalledProcessError(-11, "train"), "signal", {"signal": 11}),
    (Exception("process 1 terminated with signal SIGBUS"), "signal", {"signal": 7}),
    (Exception("process 1 terminated with signal SIGTERM"), None, {}),
    (
        OSError("503 Server Error: Unavailable for url: https://huggingface.co/m"),
        "download",
        {"http_status": 503},
    ),
    (OSError("500 Server Error: Oops for url: http://localhost:8000/v1/chat"), None, {}),
    (HTTPError("http://10.0.0.1/model.gguf", 429, "Slow down", {}, None), "download", {"http_status": 429}),
    (HTTPError("http://127.0.0.1:8000/health", 503, "Loading", {}, None), None, {}),
    (HTTPError("https://api.example.com/users", 500, "Mocked", {}, None), None, {}),
    (OSError("500 Server Error: Mocked for url: http://service.test/users"), None, {}),
    (ConnectionResetError(104, "Connection reset by peer"), None, {}),
    (
        Exception(f"Traceback (most recent call last):\n  File\nAssertionError: {TORCH.format('CUDA')}"),
        None,
        {},
    ),
]


def kind_of(error, output=""):
    return (recognize(error, lambda: output) or {}).get("failure")


@pytest.mark.parametrize(("error", "kind", "numbers"), ERRORS, ids=[str(row[0])[:40] for row in ERRORS])
def test_an_error_gives_its_kind_and_numbers_and_nothing_else(error, kind, numbers):
    assert recognize(error, str) == (kind and {"failure": kind, **numbers})


def raised(error):
    """The error as a `raise` in the job's own code makes it."""
    try:
        raise error
    except BaseException as caught:
        return caught


@pytest.mark.parametrize(("error", "kind", "_"), ERRORS, ids=[str(row[0])[:40] for row in ERRORS])
def test_the_job_may_raise_a_frameworks_words_itself(error, kind, _):
    assert kind_of(raised(error)) == kind
    error.__traceback__ = None


WORDS = "CUDA out of memory"
LOGGED = f'Traceback (most recent call last):\n  File "a.py", line 1, in step\nRuntimeError: {WORDS}\n'
MESSAGES = [
    (ValueError(f"expected '{WORDS}' in the log"), None),
    (ValueError(WORDS), None),
    (KeyError(WORDS), None),
    (TypeError(f"bad label: {WORDS}"), None),
    (FileNotFoundError(2, "No such file or directory", f"logs/{WORDS}.txt"), None),
    (RuntimeError(f'the log has no line "{WORDS}"'), None),
    (RuntimeError(f"the log never mentions {WORDS}"), None),
    (RuntimeError(f"missing from the log: {WORDS}"), None),
    (RuntimeError(f"{WORDS} was not raised"), None),
    (RuntimeError("the docs explain Address already in use badly"), None),
    (RuntimeError(f"the loss is too high:\n{WORDS}\nstep done"), None),
    (RuntimeError(f"the loss is too high:\n{LOGGED}"), None),
    (RuntimeError(f"expected a clean log:\n{LOGGED}"), None),
    (subprocess.CalledProcessError(1, "train", stderr=f"{LOGGED}step done\nbad loss"), "child_failed"),
    (RuntimeError(f"cannot load the model: {WORDS}"), OOM),
    (RuntimeError(f"cannot load the model: RuntimeError('{WORDS}')"), OOM),
    (RuntimeError(f"Worker failed with error '{WORDS}', please check the stack trace"), OOM),
    (RuntimeError("cuMemAlloc failed with CUDA_ERROR_OUT_OF_MEMORY"), OOM),
    (RuntimeError("CUDA error: <CUresult.CUDA_ERROR_OUT_OF_MEMORY: 2>"), OOM),
    (RuntimeError(f"step 3 - {WORDS}"), OOM),
    (RuntimeError(f"Error code: 500 - {{'error': {{'message': '{WORDS}'}}}}"), OOM),
    (OSError("Can't write data (errno = 28, error message = 'No space left on device')"), "disk_full"),
    (Exception('IoError(Os { code: 28, message: "No space left on device" })'), "disk_full"),
    (RuntimeError(LOGGED), OOM),
    (RuntimeError(f"Error in rank 1:\n{LOGGED}"), OOM),
    (RuntimeError(f"Worker raised:\n{LOGGED}"), OOM),
    (RuntimeError(f"Command failed with code 1\nstderr:\n{LOGGED}"), OOM),
    (RuntimeError(f"the server exited:\nloading\n{WORDS}"), OOM),
    (RuntimeError(f"Process 0 exited with error code 10 and exception:\n{LOGGED}\nTo run this test"), OOM),
    (
        OSError(98, "error while attempting to bind on address ('', 80): address already in use"),
        "port_in_use",
    ),
]


@pytest.mark.parametrize(("error", "kind"), MESSAGES, ids=[str(row[0])[:50] for row in MESSAGES])
def test_an_exception_that_only_speaks_of_an_error_is_not_that_error(error, kind):
    assert kind_of(raised(error)) == kind


def test_a_check_that_wanted_other_words_is_no_cause():
    with pytest.raises(BaseException, match="did not match") as caught:  # noqa: SIM117
        with pytest.raises(RuntimeError, match="bad shape"):
            allocate()
    assert kind_of(caught.value) is None
    with pytest.raises(ValueError, match="invalid literal") as caught:
        int(WORDS)
    assert kind_of(caught.value) is None


def test_what_a_test_printed_counts_only_for_errors_that_leave_their_cause_there():
    printed = TORCH.format("CUDA")
    assert kind_of(RuntimeError("Engine core initialization failed"), printed) == OOM
    assert kind_of(RuntimeError("no such model"), printed) is None
    bad_index = "Indexing.cu:1: block: [3,0,0], thread: [64,0,0] Assertion `srcIndex < size` failed."
    assert kind_of(RuntimeError("CUBLAS_STATUS_ALLOC_FAILED"), bad_index) == "device_assert"


def test_what_a_test_printed_counts_if_a_process_ended_on_it():
    last_lines = f"    take()\ntorch.OutOfMemoryError: {TORCH.format('CUDA')}"
    for first_frame, kind in [("<module>", OOM), ("test_recovers", None)]:
        printed = f'Traceback (most recent call last):\n  File "a.py", line 1, in {first_frame}\n{last_lines}'
        assert kind_of(AssertionError("the server is gone"), printed) == kind
        assert kind_of(AssertionError("the loss is too high"), printed) is None


def test_a_reset_counts_during_a_download():
    def download_model():
        raise ConnectionResetError(104, "Connection reset by peer")

    with pytest.raises(ConnectionResetError) as caught:
        download_model()
    assert recognize(caught.value) == {"failure": "download"}


def test_full_shared_memory_comes_with_its_size():
    fields = recognize(RuntimeError("unable to write to file </torch_1_2_0>: No space left on device (28)"))
    assert (fields["failure"], fields["total_bytes"]) == (
        "shared_memory_full",
        shutil.disk_usage("/dev/shm").total,
    )


@pytest.mark.parametrize(("outer", "kind"), [(ValueError, OOM), (AssertionError, None)])
def test_a_cause_counts_unless_an_assertion_was_looking_at_it(outer, kind):
    error = outer("loading failed")
    error.__context__ = RuntimeError(TORCH.format("CUDA"))
    error.__context__.__context__ = error
    assert kind_of(error) == kind


def allocate():
    raise RuntimeError(TORCH.format("CUDA"))


def refuse(*_):
    raise ValueError("bad shape")


def wraps():
    try:
        allocate()
    except RuntimeError:
        raise ValueError("loading failed")  # noqa: B904


def falls_back():
    try:
        allocate()
    except RuntimeError:
        refuse()


def cleans_up():
    with contextlib.ExitStack() as stack:
        stack.callback(refuse)
        allocate()


@pytest.mark.parametrize(("work", "kind"), [(wraps, OOM), (falls_back, None), (cleans_up, OOM)])
def test_an_error_that_was_caught_is_not_the_cause_of_its_fallbacks_error(work, kind):
    with pytest.raises(ValueError, match=r"failed|bad") as caught:
        work()
    assert kind_of(caught.value) == kind


LOST_SERVER = """
import os, resource, subprocess
from ci_gpu.inprocess.failures import describe_error
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
for ending in "kill -SEGV $$", "exit 11", "kill -TERM $$", "exit 0":
    server = subprocess.Popen(["sh", "-c", ending])
    os.waitid(os.P_PID, server.pid, os.WEXITED | os.WNOWAIT)
    lost, other = describe_error(ConnectionError()), describe_error(AssertionError())
    print(lost.get("signal"), other.get("signal"), "is_about_other_process" in other, server.wait())
"""


def test_a_failure_is_linked_to_a_server_that_has_failed_unnoticed():
    output = subprocess.check_output([sys.executable, "-c", LOST_SERVER], text=True)
    expected = ["11 None True -11", "None None True 11", "None None False -15", "None None False 0"]
    assert output.splitlines() == expected


def test_pinned_memory_is_the_hosts():
    def pin_memory():
        raise RuntimeError("CUDA error: out of memory")

    def fail():
        raise RuntimeError("CUDA error: out of memory")  # as tensor.pin_memory() does, which has no frame

    kinds = []
    for function in (pin_memory, fail):
        with pytest.raises(RuntimeError) as caught:
            function()
        kinds.append(kind_of(caught.value))
    assert kinds == [HOST, HOST]


RAISE = f"raise RuntimeError({TORCH.format('CUDA') + ' token='!r} + 'very' + '-secret')"
IN_TEST_AND_FIXTURE = f"""
    import pytest

    @pytest.fixture
    def model(): {RAISE}

    def test_a(): {RAISE}
    def test_b(model): pass
"""


@pytest.mark.parametrize(
    ("source", "status", "ids"),
    [(IN_TEST_AND_FIXTURE, 1, ["test_it.py::test_a", "test_it.py::test_b"]), (RAISE, 2, ["test_it.py"])],
    ids=["test and fixture", "import"],
)
def test_the_verdict_has_the_numbers_and_no_output_has_the_text(simulated, receiver, source, status, ids):
    write_tests(simulated, source)
    flags = ("--tests", "--test-spans", "--endpoint", receiver.url)
    done = simulated.run("run", *flags, "--", *PYTEST, *LEAN, status=status, WARM_PYTEST=1)
    verdict = simulated.report()["verdict"]
    assert (verdict["cause"], verdict["tests"]) == (OOM, ids)
    assert "asking for 2.5 GiB when 512 MiB of 80.0 GiB was free" in verdict["message"]
    sizes = {f.test: (f.requested_bytes, f.free_bytes, f.total_bytes) for f in simulated.records(Failure)}
    assert sizes == dict.fromkeys(ids, (2560 * MIB, 512 * MIB, 80 * GIB))
    simulated.run("flush", "--endpoint", receiver.url)  # on a busy machine, the last export runs out of time
    assert {span.attributes["error.type"] for span in receiver.spans() if span.is_error} == {OOM}
    files = [path.read_bytes() for path in simulated.recording.rglob("*") if path.is_file()]
    assert "very-secret" not in f"{files}{receiver.requests}{done.stderr}"
