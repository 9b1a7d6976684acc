"""The table of known errors, which serves both exceptions and logs.

`locate` finds an error in a text. `fields_of` gives its kind and numbers for a `Failure`, but never the text.
"""

from __future__ import annotations

import re
from signal import Signals
from typing import Any, Dict, Pattern

Fields = Dict[str, Any]

# A download is from a public host, or else of a large file. Other requests go to the servers under test.
# Mocks answer for the names that are reserved for tests and examples.
_PRIVATE_HOST = r"[\w.-]*\.(?:local|localhost|internal|svc)\b"
_RESERVED_HOST = r"(?:[\w.-]*\.)?(?:test|invalid|example|example\.(?:com|net|org))(?![\w.-])"
_PUBLIC_HOST = rf"(?!{_PRIVATE_HOST}|{_RESERVED_HOST})[\w.-]+\.[a-z]{{2,}}(?![\w.-])"
_LARGE_FILE = r"\S{1,300}\.(?:safetensors|bin|pth?|ckpt|gguf|onnx|parquet|tar|t?gz|zip|whl)\b"
DOWNLOAD_URL = rf"https?://(?:{_PUBLIC_HOST}|{_LARGE_FILE})"
# A request from a function with such a name is a download too, whatever its address.
DOWNLOAD_FUNCTION = r"(?!test)(?:\w*_)?download\w*|urlretrieve"
BROKEN_TRANSFER = "Connection reset by peer|IncompleteRead|RemoteDisconnected|ContentTooShortError"
# vLLM and SGLang say this once a child has caught and logged the error on which it ends.
LOGGED_BY_CHILD = "Engine core initialization failed|Received sigquit from a child process"

# The texts of each kind. The first matching kind wins. Faults of kernels come first, because after such a
# fault any call may report that it is out of memory.
_TEXTS = {
    "gpu_hang": (r"HW Exception\b.{0,100}GPU Hang",),
    "illegal_access": (
        "illegal memory access",
        "CUDA_ERROR_ILLEGAL_ADDRESS|cudaErrorIllegalAddress",
        "CUDA error: misaligned address",
        "Memory access fault by GPU",
    ),
    "device_assert": ("device-side assert triggered", r"block: \[[\d,]+\], thread: \[[\d,]+\] Assertion"),
    "ecc_error": ("uncorrectable ECC error",),
    "kernel_resources": ("out of resource: ",),
    "host_out_of_memory": ("DefaultCPUAllocator: (?:can't allocate|not enough) memory",),
    "out_of_memory": (
        "(?:CUDA|HIP|XPU|NPU) out of memory",
        "(?:(?:CUDA|HIP|ROCm) error|(?:cuda|hip)Malloc failed): out of memory",
        "CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation|hipErrorOutOfMemory",
        "would exceed allowed memory",
        "OutOfMemoryError: Allocation on device",
        "NVML_SUCCESS == r INTERNAL ASSERT FAILED",
        r"CUDNN_STATUS_(?:ALLOC_FAILED|\w*DEVICE_ALLOCATION_FAILED)",
        "Cuda failure (?:2 )?'out of memory'|Failed to CUDA calloc",
        r"Test CUDA failure \S+ 'out of memory'",  # from nccl-tests
        "RESOURCE_EXHAUSTED: (?:Out of memory|Failed to allocate request for)",
        "Ran out of memory in memory space hbm",
        "OOM when allocating tensor",
        "Out of memory allocating",
        "std::bad_alloc: out_of_memory",
        "less than desired GPU memory utilization|No available memory for the cache blocks",
    ),
    "cublas_allocation": ("CUBLAS_STATUS_ALLOC_FAILED",),
    "driver_too_old": (
        "NVIDIA driver on your system is too old",
        "CUDA driver version is insufficient for CUDA runtime version",
        "PTX was compiled with an unsupported toolchain",
    ),
    "no_kernel_image": (
        "no kernel image is available",
        "CUDA_ERROR_NO_BINARY_FOR_GPU|hipErrorNoBinaryForGpu",
    ),
    "no_device": (
        "No (?:CUDA|HIP) GPUs are available",
        "Found no NVIDIA driver",
        "no (?:CUDA|ROCm)-capable device is detected",
    ),
    "device_busy": (
        r"device\(s\) is/are busy or unavailable",
        "CUDA-capable devices are busy or unavailable",
    ),
    "cuda_before_fork": ("Cannot re-initialize (?:CUDA|XPU) in forked subprocess",),
    "port_in_use": ("[Aa]ddress already in use|EADDRINUSE",),
    "shared_memory_full": (
        r"unable to allocate shared memory\(shm\).{0,200}(?:No space left|Success|temporarily unavailable)",
        "(?:</torch_|/dev/shm).{0,200}No space left on device|No space left on device.{0,20}/dev/shm",
        r"workers are out of shared memory|insufficient shared memory \(shm\)",
        "Error while creating shared memory segment /dev/shm",
    ),
    "disk_full": ("No space left on device", "Disk quota exceeded"),
    "download": (
        rf"\b[45]\d\d (?:Client|Server) Error: .{{0,60}} for url: {DOWNLOAD_URL}",
        rf"(?:Client|Server) error '[45]\d\d .{{0,60}}' for url '{DOWNLOAD_URL}",
        rf"HTTP [Ee]rror [45]\d\d\b.{{0,60}} {DOWNLOAD_URL}",
        rf"{DOWNLOAD_URL}.{{0,300}}(?:Connection reset by peer|returned error: [45]\d\d)",
    ),
    "collective_timeout": (
        "Watchdog caught collective operation timeout",
        "Received a dump signal due to a collective timeout",
        r"Timed out waiting \d+ms for (?:send|recv) operation",
        "failed to pass monitoredBarrier",
        r"Timed out after \d+ seconds waiting for clients",
    ),
    "peer_lost": (
        r"Connection closed by peer|gloo.{0,200}Connection reset by peer",
        "remote process exited|ncclRemoteError",
    ),
    "killed": ("is killed by signal: Killed", "(?:terminated with signal |\\()SIGKILL\\b"),
    "signal": (
        r"(?:terminated with signal |Signal \d+ \(|died with <Signals\.)SIG(?:SEGV|ABRT|BUS|FPE|ILL)\b",
        "(?:is killed by signal|Fatal Python error): (?:Segmentation|Aborted|Bus error|Floating|Illegal)",
        r"\*\*\*Exception: (?:SegFault|Illegal|Numerical)|Subprocess aborted\*\*\*",
        r"(?:Segmentation fault|Aborted|Bus error|Illegal instruction) +\(core dumped\)",
        r"line \d+: +\d+ (?:Segmentation fault|Aborted|Bus error|Illegal instruction)",  # from bash
    ),
    "child_failed": (
        "ChildFailedError|ProcessRaisedException|ProcessExitedException|CalledProcessError|BrokenProcessPool",
        LOGGED_BY_CHILD,
    ),
}
_SIGNAL_TEXTS = {
    Signals.SIGSEGV: "SIGSEGV|Segmentation fault|SegFault",
    Signals.SIGABRT: "SIGABRT|[Aa]borted",
    Signals.SIGBUS: "SIGBUS|Bus error",
    Signals.SIGFPE: "SIGFPE|Floating|Numerical",
    Signals.SIGILL: "SIGILL|Illegal",
}

_UNITS = {"b": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}
_SIZE = r"(\d[\d,]{0,25}(?:\.\d+)?) ?(bytes|B\b|[KMGT]i?B)"
_SIZE_TEXTS = {
    "requested_bytes": rf"(?:to allocate(?: request for)?|allocating|calloc(?: async)?|Requested *:"
    rf"|utilization \([\d.]+,) {_SIZE}",
    "total_bytes": rf"total capac(?:i)?ty of {_SIZE}|{_SIZE} total capacity|Device limit *: {_SIZE}",
    "free_bytes": rf"{_SIZE} (?:is )?free|Free \(according to CUDA\) *: {_SIZE}",
    "allowed_bytes": rf"{_SIZE} allowed",
    "live_bytes": rf"{_SIZE} (?:is allocated by PyTorch|already allocated)",
}
# The whole numbers that the text of a kind may give, by field.
_NUMBER_TEXTS = {
    "out_of_memory": {"ordinal": r"\b(?:GPU|NPU) (\d{1,4})(?: has|;)|on device (?:ordinal )?(\d{1,4})\b"},
    "driver_too_old": {"driver_cuda_version": r"found version (\d{4,6})\b"},
    "port_in_use": {"port": r"port:? (\d{1,5})\b|address \('[^']*', (\d{1,5})|[\d\]]:(\d{2,5}) \(errno"},
    "download": {"http_status": r"\b([45]\d\d) (?:Client|Server) Error|[Ee]rror:? '?([45]\d\d)\b"},
    "collective_timeout": {"timeout_ms": r"Timeout\(ms\)=(\d{1,12})|(?:waiting|Barrier in) (\d{1,12}) ?ms"},
}


def _compiled(texts: dict[Any, str]) -> dict[Any, Pattern[str]]:
    return {key: re.compile(text) for key, text in texts.items()}


# The patterns are compiled at import time, since a test may mock `re`.
_KINDS = _compiled({kind: "|".join(texts) for kind, texts in _TEXTS.items()})
_SIGNALS = _compiled(_SIGNAL_TEXTS)
_SIZES = _compiled(_SIZE_TEXTS)
_NUMBERS = {kind: _compiled(texts) for kind, texts in _NUMBER_TEXTS.items()}
_MISSING_RANKS = re.compile(r"Ranks? (\d{1,6}(?:, \d{1,6}){0,255}) failed to pass monitoredBarrier")


def locate(text: str) -> tuple[str, int] | None:
    """The kind of the known error in a text, and the position of its words. None if there is none."""
    for kind, pattern in _KINDS.items():
        if found := pattern.search(text):
            return kind, found.start()
    return None


def fields_of(kind: str, text: str) -> Fields:
    """The fields of an error of this kind, with the numbers that its text gives."""
    fields: Fields = {"failure": kind}
    for field, pattern in _NUMBERS.get(kind, {}).items():
        if found := pattern.search(text):
            fields[field] = int(next(filter(None, found.groups())))
    if kind in ("out_of_memory", "host_out_of_memory"):
        fields.update(_sizes(text))
    if kind == "signal":
        fields["signal"] = next(int(number) for number, name in _SIGNALS.items() if name.search(text))
    if missing := _MISSING_RANKS.search(text):
        fields["missing_ranks"] = [int(rank) for rank in missing[1].split(",")]
    return fields


def precedence(fields: Fields) -> int:
    """The place of an error's kind in the table. Of errors that come together, the lowest is the cause."""
    return list(_KINDS).index(fields["failure"])


def _sizes(text: str) -> dict[str, int]:
    sizes = {}
    for field, pattern in _SIZES.items():
        if found := pattern.search(text):
            number, unit = filter(None, found.groups())
            sizes[field] = round(float(number.replace(",", "")) * _UNITS[unit[0].lower()])
    return sizes
