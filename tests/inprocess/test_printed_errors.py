"""Errors in printed output count only where they can have failed the job."""

import pytest

from ci_gpu.inprocess.printed_errors import find_errors
from ci_gpu.model.units import MIB

OOM = "CUDA out of memory. Tried to allocate 20.00 MiB."
LLAMA = "ggml_backend_cuda_buffer_type_alloc_buffer: allocating 96.00 MiB on device 1: cudaMalloc failed: out of memory"  # noqa: E501
LLAMA_GIVES_UP = (
    "alloc_tensor_range: failed to allocate CUDA0 buffer of size 100663296\n"
    "llama_model_load: error loading model: unable to allocate CUDA0 buffer\n"
    "main: exiting due to model loading error"
)
ADVICE = (
    "CUDA kernel errors might be asynchronously reported at some other API call.\n"
    "For debugging consider passing CUDA_LAUNCH_BLOCKING=1\n"
    "Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.\n"
)
HANG = "HW Exception by GPU node-2 (Agent handle: 0x55) reason :GPU Hang"
WATCHDOG = (
    "[rank2]:[E101 ProcessGroupNCCL.cpp:629] [Rank 2] Watchdog caught collective operation timeout: "
    "WorkNCCL(SeqNum=7, OpType=ALLREDUCE, NumelIn=1, NumelOut=1, Timeout(ms)=600000) ran for 600011 ms"
)

NCCL_TESTS = (
    "node7: Test {} failure common.cu:1111 '{}'\n .. node7 pid 51: Test failure common.cu:915\n"
    "mpirun detected that one or more processes exited with non-zero status, thus causing\n"
    "the job to be terminated. The first process to do so was:\n\n  Exit code:    2\n"
)
UNHANDLED = "unhandled cuda error (run with NCCL_DEBUG=INFO for details) / "
NCCL_WARNING = "node7:51:51 [0] allocator.cc:90 NCCL WARN Cuda failure 2 'out of memory'\n"
NCCL_RESULTS = "  8  2  float  sum  -1  9.1  0.00\n# Out of bounds values : 0 OK\n"


def traceback(first_frame, last_line, prefix=""):
    lines = ["Traceback (most recent call last):", f'  File "a.py", line 1, in {first_frame}', "    go()"]
    return "".join(f"{prefix}{line}\n" for line in [*lines, last_line])


UNCAUGHT = traceback("<module>", f"torch.OutOfMemoryError: {OOM}")
CAUGHT = traceback("find_batch_size", f"torch.OutOfMemoryError: {OOM}")
STEPS = "step done\n" * 100
DOWNLOAD_FRAME = '  File "request.py", line 241, in urlretrieve\n'
HTTP_503 = "urllib.error.HTTPError: HTTP Error 503: Service Unavailable"
SURE = ["out_of_memory"]
DOUBTFUL = ["out_of_memory?"]
OUTPUTS = {
    "a script's end": (UNCAUGHT, SURE),
    "in colour, with Buildkite's times and CRLF": (
        traceback("<module>", f"\x1b[31mRuntimeError: {OOM}\x1b[0m\r", "\x1b_bk;t=1\x07"),
        SURE,
    ),
    "a logged traceback": (CAUGHT, DOUBTFUL),
    "a bare line": (OOM, DOUBTFUL),
    "a line after which the program went on": (f"{OOM}\n{STEPS}", DOUBTFUL),
    "the same, and the line again": (f"{OOM}\n{STEPS}{OOM}", DOUBTFUL),
    "a failed test's last line, before others": (f"{OOM}\nTest Failed.\n{STEPS}", SURE),
    "the same in CTest's own log": (
        f"1/1 Testing: a\n{OOM}\n<end of output>\nTest time =   0.01 sec\n-----\nTest Failed.",
        SURE,
    ),
    "the same with --output-log": (
        f"1: {OOM}\n[HANDLER_OUTPUT] \n1/1 Test #1: a ....\n***Failed    0.01 sec",
        SURE,
    ),
    "one line before a failed test's end": (f"{OOM}\nerror: the loss is too high\nTest Failed.", DOUBTFUL),
    "before GoogleTest's assertion": (
        f"[ RUN      ] A.b\n{LLAMA}\na.cc:5: Failure\nExpected equality\n[  FAILED  ] A.b",
        DOUBTFUL,
    ),
    "GoogleTest's exception": (
        f'C++ exception with description "{OOM}" thrown in the test body.\nfreeing\n[  FAILED  ] A.b',
        SURE,
    ),
    "llama.cpp gives up": (f"{LLAMA}\n{LLAMA_GIVES_UP}", SURE),
    "llama.cpp has no room for its cache": (
        f"{LLAMA}\nllama_new_context_with_model: llama_kv_cache_init() failed\n\nreal\t0m3.1s\nuser\t0m1.0s",
        SURE,
    ),
    "llama.cpp asserts": (f"{LLAMA}\nggml.c:120: GGML_ASSERT(buffer != NULL) failed", SURE),
    "llama.cpp crashes, without a core": (
        f"{LLAMA}\nrun.sh: line 3:  4711 Segmentation fault      ./llama-cli",
        [*SURE, "signal"],
    ),
    "an abort, and a debugger's threads": (HANG + "\n[New LWP 12]" * 20, ["gpu_hang"]),
    "an abort, and MPI's stack": (HANG + "\n[node:12] [ 0] libc.so.6(+0x425)[0x7f1a]" * 20, ["gpu_hang"]),
    "a script's end, and its libraries'": (f"{UNCAUGHT}wandb: Find logs\nn:1:1 [0] NCCL INFO Destroy", SURE),
    "a script's end, and its finalizers'": (
        f"{UNCAUGHT}Exception ignored in: <function A.__del__>\n" + traceback("__del__", "KeyError: 1"),
        SURE,
    ),
    "a finalizer's error, and then a script's end": (
        "Exception ignored in: <function A.__del__>\n" + traceback("__del__", "KeyError: 1") + UNCAUGHT,
        SURE,
    ),
    "a script's end, and a trace of its shell's": (f"{UNCAUGHT}+ status=1\n+ exit 1", SURE),
    "a script's end, and a trace of the next command": (f"{UNCAUGHT}+ true\n+ test -f model", DOUBTFUL),
    "a script's end, before GitHub's later steps": (
        f"{UNCAUGHT}##[error]Process completed with exit code 1.\n{STEPS}",
        SURE,
    ),
    "a command's last line, before Buildkite's hooks": (
        f"{OOM}\n🚨 Error: The command exited with status 1\n{STEPS}",
        SURE,
    ),
    "an abort, before Buildkite's hooks": (
        f"{HANG}\n🚨 Error: The command was interrupted by a signal\n{STEPS}",
        ["gpu_hang"],
    ),
    "a line before Buildkite ends the command": (
        f"{OOM}\n🚨 Error: The command was interrupted by a signal",
        DOUBTFUL,
    ),
    "a module's end, and its buffered output": (
        traceback("_run_module_as_main", f"RuntimeError: {OOM}") + "step done\n" * 3,
        SURE,
    ),
    "an engine's end, and its server's": (
        traceback("_bootstrap", f"RuntimeError: {OOM}") + 'INFO: "POST /v1" 500\nINFO: Shutting down',
        SURE,
    ),
    "SGLang's scheduler": (
        f"{CAUGHT}\n[12:00] Received sigquit from a child process.",
        [*SURE, "child_failed"],
    ),
    "llama.cpp tries again": (f"{LLAMA}\nW retrying without pipeline parallelism", DOUBTFUL),
    "llama.cpp goes on": (f"{LLAMA}\nmain: server is listening", DOUBTFUL),
    "a traceback that a script's top level printed, and one more line": (UNCAUGHT + "step done", DOUBTFUL),
    "a script's end, with PyTorch's advice and make's": (
        traceback("<module>", f"RuntimeError: CUDA error: out of memory\n{ADVICE}\nmake: *** [a] Error 1"),
        SURE,
    ),
    "a script's end, before Buildkite's hooks": (
        f"{UNCAUGHT}^^^ +++\n🚨 Error: The command exited with status 1\n{STEPS}",
        SURE,
    ),
    "a script's end, and the launcher's after its peers' output": (
        UNCAUGHT + "step done\n" * 20 + traceback("<module>", "api.ChildFailedError: "),
        [*SURE, "child_failed"],
    ),
    "a rank's end, before its peers' output": (
        traceback("<module>", f"RuntimeError: {OOM}", "[rank1]: ") + STEPS,
        SURE,
    ),
    "a probe's end, and then another known error": (
        traceback("<module>", "RuntimeError: No CUDA GPUs are available") + UNCAUGHT,
        ["no_device?", *SURE],
    ),
    "a loader's worker": (
        traceback(
            "<module>", f"torch.OutOfMemoryError: Caught OutOfMemoryError in a worker\nOriginal {CAUGHT}"
        ),
        SURE,
    ),
    "NCCL's last error": (
        traceback("<module>", "DistBackendError: NCCL error\nLast error:\nCuda failure 2 'out of memory'"),
        SURE,
    ),
    "NCCL's watchdog, before the other ranks' output": (f"{WATCHDOG}\n{STEPS}", ["collective_timeout"]),
    "a timeout that was caught": (
        "Timed out waiting 100ms for recv operation\nok so far",
        ["collective_timeout?"],
    ),
    "an abort, and then a run that went well": (f"{HANG}\n{STEPS}", ["gpu_hang?"]),
    "an abort, and then another exception": (
        f"{HANG}\n" + traceback("<module>", "ValueError: bad"),
        ["gpu_hang?"],
    ),
    "a KeyError": (traceback("<module>", f"KeyError: '{OOM}'"), []),
    "an exception that looked for it": (traceback("<module>", f"RuntimeError: no '{OOM}' in the log"), []),
    "pytest.raises with another pattern": (
        f"=== FAILURES ===\nE   RuntimeError: {OOM}\n\nDuring handling of the above exception, another "
        "exception occurred:\n\nE   AssertionError: Regex pattern did not match.",
        DOUBTFUL,
    ),
    "a subprocess of a test that failed otherwise": (
        f"=== FAILURES ===\nE   assert 1 == 2\n--- Captured stderr call ---\n{UNCAUGHT}",
        DOUBTFUL,
    ),
    "the same without capture": (f"a.py::t {UNCAUGHT}FAILED\n=== FAILURES ===\nE   assert 1 == 2", DOUBTFUL),
    "a server of a test that lost it": (
        f"=== FAILURES ===\nE   ConnectionRefusedError: no\n--- Captured stderr call ---\n{UNCAUGHT}1 failed",
        SURE,
    ),
    "a script's end, before another's output": (UNCAUGHT + STEPS, DOUBTFUL),
    "an engine's logged error, and its server's long traceback": (
        CAUGHT + traceback("<module>", f"{STEPS}RuntimeError: Engine core initialization failed", "(API) "),
        [*SURE, "child_failed"],
    ),
    "urllib's download": (traceback("<module>", DOWNLOAD_FRAME + HTTP_503), ["download"]),
    "urllib's other requests": (traceback("<module>", HTTP_503), []),
    "a request after a download's error": (
        traceback("fetch", f"{DOWNLOAD_FRAME}OSError: no file") + traceback("<module>", HTTP_503),
        [],
    ),
    "caught, and then another error": (CAUGHT + traceback("<module>", "ValueError: bad"), DOUBTFUL),
    "a probe's end, and then another error": (UNCAUGHT + traceback("<module>", "ValueError: bad"), DOUBTFUL),
    "a server's end, and then its client's": (UNCAUGHT + traceback("<module>", "EOFError"), SURE),
    "the cause of another error": (
        f"{CAUGHT}\nThe above exception was the direct cause of the following exception:\n\n"
        + traceback("<module>", "RuntimeError: cannot load"),
        SURE,
    ),
    "a warning": (f"WARNING: {OOM}", []),
    "PyTorch's warning": ("a.py:1: UserWarning: The NVIDIA driver on your system is too old", []),
    "c10d's warning": (
        "[W101 socket.cpp:464] failed to bind (errno: 98 - Address already in use).",
        [],
    ),
    "an error that says it was caught": (f"caught {OOM}", []),
    "an error with another try": (f"{OOM} Retrying with a batch of 4", []),
    "an assertion": (traceback("<module>", f"AssertionError: {OOM}"), []),
    "pytest's assertion": (f"E       assert '{OOM}' in ''\nFAILED a.py::t - assert '{OOM}' in ''", []),
    "the later lines of pytest's assertion": (f"E   AssertionError: bad output:\nE     {OOM}", []),
    "source code": (f'    with pytest.raises(RuntimeError, match="{OOM}"):', []),
    "pytest's report": (f"=== FAILURES ===\nE       torch.OutOfMemoryError: {OOM}", SURE),
    "printed by a test that failed otherwise": (
        f"=== FAILURES ===\nE       assert 1 == 2\n--- Captured stdout call ---\n{OOM}",
        DOUBTFUL,
    ),
    "unittest's report": (f"ERROR: test_a (a.A.test_a)\n{CAUGHT}FAILED (errors=1)", SURE),
    "a test of pytest that passed": (f"a.py::t {UNCAUGHT}PASSED\n", []),
    "a session of pytest that passed": (f"{UNCAUGHT}===== 3 passed in 0.12s =====\n", []),
    "GoogleTest passed": (f"[ RUN      ] A.b\n{LLAMA}\n[       OK ] A.b\n[  FAILED  ] A.c", []),
    "GoogleTest failed": (f"[ RUN      ] A.b\n{LLAMA}\n[  FAILED  ] A.b\n[       OK ] A.c", SURE),
    "CTest's own log, passed": (f"1/2 Testing: a\n{LLAMA}\nTest Passed.\n2/2 Testing: b\nTest Failed.", []),
    "CTest's output on failure": (
        f"1/2 Test #1: a ....***Failed    0.01 sec\n{LLAMA}\n2/2 Test #2: b ....   Passed    0.01 sec",
        SURE,
    ),
    "CTest's tests side by side": (
        f"2: {LLAMA}\n1/2 Test #1: a ....***Failed    0.01 sec\n2/2 Test #2: b ....   Passed    0.01 sec",
        [],
    ),
    "CTest's failed test beside a pass": (
        f"1: {LLAMA}\n1/2 Test #2: b ....   Passed    0.01 sec\n2/2 Test #1: a ....***Failed    0.01 sec",
        SURE,
    ),
    "a test that aborts after a failure and a pass": (f"[  FAILED  ] A.a\n[       OK ] A.b\n{LLAMA}", SURE),
    "nccl-tests": (NCCL_TESTS.format("CUDA", "out of memory"), SURE),
    "nccl-tests, and the failures of its other ranks": (
        NCCL_TESTS.format("CUDA", "out of memory") + NCCL_TESTS.format("NCCL", UNHANDLED) * 20,
        SURE,
    ),
    "nccl-tests with NCCL's last error": (
        NCCL_TESTS.format("NCCL", f"{UNHANDLED}Cuda failure 2 'out of memory'"),
        SURE,
    ),
    "nccl-tests after NCCL's warning": (NCCL_WARNING + NCCL_TESTS.format("NCCL", UNHANDLED), SURE),
    "nccl-tests with a kernel's fault": (
        NCCL_TESTS.format("CUDA", "an illegal memory access was encountered"),
        ["illegal_access"],
    ),
    "nccl-tests without a reason": (NCCL_TESTS.format("NCCL", UNHANDLED), []),
    "nccl-tests gets over NCCL's warning": (NCCL_WARNING + NCCL_RESULTS, []),
    "nccl-tests makes do with less": (
        f"# Reducing maxBytes to 9 due to memory limitation\n{NCCL_RESULTS}",
        [],
    ),
    "a script that looks for nccl-tests' error": (
        "+ grep \"Test CUDA failure common.cu:1111 'out of memory'\" nccl.log",
        [],
    ),
    "ROCm": (HANG, ["gpu_hang"]),
    "a C++ exception": (
        "  what():  CUDA error: an illegal memory access was encountered",
        ["illegal_access"],
    ),
    "a thousand times": (UNCAUGHT * 1000, SURE),
    "binary data": ("\x00\ufffd" * 5000, []),
}


@pytest.mark.parametrize(("output", "expected"), OUTPUTS.values(), ids=OUTPUTS)
def test_which_errors_count(output, expected):
    assert [error["failure"] + "?" * ("may_be_caught" in error) for error in find_errors(output)] == expected


def test_a_client_that_waited_in_vain_confirms_its_servers_end():
    (error,) = find_errors(UNCAUGHT + "no answer yet\n" * 20, has_victim=True)
    assert "may_be_caught" not in error
    (error,) = find_errors(CAUGHT + "no answer yet\n", has_victim=True)
    assert "may_be_caught" in error


def test_an_error_says_whether_it_is_in_a_failed_test_of_ctest():
    test = (
        f"    Start 1: a\n1/1 Test #1: a ....***Failed    0.01 sec\n{LLAMA}\n0% tests passed, 1 tests failed"
    )
    errors = find_errors(f"{WATCHDOG}\n{test}\n{UNCAUGHT}")
    assert [error.get("is_in_failed_test") for error in errors] == [None, True, None]


def test_an_error_has_its_numbers_and_its_rank():
    summary = (
        "Root Cause (first observed failure):\n[0]:\n  rank      : 5 (local_rank: 1)\n"
        "  exitcode  : -11 (pid: 7)\n  traceback : Signal 11 (SIGSEGV) received by PID 7"
    )
    assert find_errors(f"{LLAMA}\n{WATCHDOG}\n{summary}") == [
        {"failure": "out_of_memory", "ordinal": 1, "requested_bytes": 96 * MIB},
        {"failure": "collective_timeout", "timeout_ms": 600_000, "rank": 2},
        {"failure": "signal", "signal": 11, "rank": 5},
    ]
