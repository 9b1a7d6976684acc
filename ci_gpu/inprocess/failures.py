"""Recognizes the errors of GPU frameworks. It returns an error's kind and numbers, but never its text."""

from __future__ import annotations

import re
from contextlib import suppress
from signal import SIGKILL
from subprocess import CalledProcessError
from typing import Any, Callable, Iterator

from .real import read_bytes

_MAX_TEXT_CHARACTERS = 200_000  # only the end of a longer text is searched
_MAX_GROUP_MEMBERS = 20  # the most errors that are taken from one exception group
_MAX_CHAINED_ERRORS = 40  # the search stops once it has queued this many errors
# When an `except` block raises one of these, that is a bug in the handler. The new error does not wrap the
# error that was caught, so its context is ignored.
_PROGRAMMING_ERRORS = (ArithmeticError, AttributeError, ImportError, LookupError, TypeError)

# The first matching kind wins. Kernel faults come first, because after such a fault any call may report that
# it is out of memory.
_KINDS = (
    ("illegal_access", r"illegal memory access"),
    ("device_assert", r"device-side assert triggered|block: \[[\d,]+\], thread: \[[\d,]+\] Assertion"),
    ("ecc_error", r"uncorrectable ECC error"),
    ("kernel_resources", r"out of resource: "),
    ("host_out_of_memory", r"DefaultCPUAllocator: (?:can't allocate|not enough) memory"),
    ("killed", r"is killed by signal: Killed|terminated with signal SIGKILL"),
    (
        "out_of_memory",
        r"(?:CUDA|HIP|XPU|NPU) out of memory|would exceed allowed memory|(?:CUDA|HIP) error: out of memory"
        r"|NVML_SUCCESS == r INTERNAL ASSERT FAILED|CUDNN_STATUS_(?:ALLOC_FAILED|\w*DEVICE_ALLOCATION_FAILED)"
        r"|Cuda failure (?:2 )?'out of memory'|Failed to CUDA calloc|RESOURCE_EXHAUSTED: Out of memory"
        r"|OOM when allocating tensor|Out of memory allocating|std::bad_alloc: out_of_memory"
        r"|less than desired GPU memory utilization|No available memory for the cache blocks",
    ),
    ("cublas_allocation", r"CUBLAS_STATUS_ALLOC_FAILED"),
)
_UNITS = {"b": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}
_SIZE = r"(\d[\d,]{0,25}(?:\.\d+)?) ?(bytes|B\b|[KMGT]i?B)"
_SIZES = {
    "requested_bytes": rf"(?:to allocate|allocating|calloc(?: async)?|Requested *:"
    rf"|utilization \([\d.]+,) {_SIZE}",
    "total_bytes": rf"total capac(?:i)?ty of {_SIZE}|{_SIZE} total capacity|Device limit *: {_SIZE}",
    "free_bytes": rf"{_SIZE} (?:is )?free|Free \(according to CUDA\) *: {_SIZE}",
    "allowed_bytes": rf"{_SIZE} allowed",
    "live_bytes": rf"{_SIZE} (?:is allocated by PyTorch|already allocated)",
}
_ORDINAL = re.compile(r"\b(?:GPU|NPU) (\d{1,4})(?: has|;)|on device (\d{1,4}) would")
_HAS_PRINTED_CAUSE = re.compile("Engine core initialization failed|CUBLAS_STATUS_ALLOC_FAILED")
# The patterns are compiled at import time, since a test may mock `re`.
_KIND_PATTERNS = {kind: re.compile(pattern) for kind, pattern in _KINDS}
_SIZE_PATTERNS = {field: re.compile(pattern) for field, pattern in _SIZES.items()}


def recognize(error: BaseException, output: Callable[[], str]) -> dict[str, Any] | None:
    """Returns the kind and the numbers of a known error, or None for any other error.

    The result has the fields of a `Failure` record, plus the device's `ordinal` and the `live_bytes` that the
    message states. `output` returns what the test printed.
    """
    errors = list(_chain(error))
    texts = [_text(chained) for chained in errors]
    if any(_HAS_PRINTED_CAUSE.search(text) for text in texts):
        # vLLM's engine and CUDA kernels print the real cause, so search the test's output too.
        texts.append(output()[-_MAX_TEXT_CHARACTERS:])
    for kind, pattern in _KIND_PATTERNS.items():
        if text := next((text for text in texts if pattern.search(text)), None):
            is_pinned = "error: out of memory" in text and any(map(_was_pinning, errors))
            return {"failure": "host_out_of_memory" if is_pinned else kind, **_numbers(text)}
    if any(isinstance(chained, MemoryError) for chained in errors):
        return {"failure": "host_out_of_memory", "ordinal": None}
    if any(_was_killed(chained) for chained in errors):
        return {"failure": "killed", "ordinal": None}
    return None


def _chain(error: BaseException) -> Iterator[BaseException]:
    """Yields the error, its causes, and the members of any exception group among them.

    A failed assertion is skipped, and so are its causes, because the test may have provoked such an error on
    purpose in order to check it.
    """
    queue = [error]
    for current in queue:
        if len(queue) >= _MAX_CHAINED_ERRORS:
            return
        if isinstance(current, AssertionError):
            continue
        if isinstance(current, Exception):  # This skips `pytest.fail`, whose text the test wrote.
            yield current
        members = getattr(current, "exceptions", ())
        if isinstance(members, tuple):
            queue += members[:_MAX_GROUP_MEMBERS]
        if (cause := _cause(current)) is not None:
            queue.append(cause)


def _cause(error: BaseException) -> BaseException | None:
    """Returns the error that led to this error, or None if there is none."""
    if error.__cause__ is not None:
        return error.__cause__
    is_unrelated = error.__suppress_context__ or isinstance(error, _PROGRAMMING_ERRORS)
    return None if is_unrelated else error.__context__


def _text(error: BaseException) -> str:
    """The end of an error's message, or of a failed subprocess's output."""
    if isinstance(error, CalledProcessError):
        return str(error.stderr or error.output)[-_MAX_TEXT_CHARACTERS:]
    return str(error)[-_MAX_TEXT_CHARACTERS:]


def _was_pinning(error: BaseException) -> bool:
    """Whether the error came from allocating pinned memory.

    Pinned memory is host memory, although the message reads like a device's out-of-memory error.
    """
    return "pin_memory" in _innermost_code(error) or "pin memory" in str(error)


def _innermost_code(error: BaseException) -> str:
    """Returns the name of the function that raised the error, and the source line that raised it."""
    traceback = error.__traceback__
    if traceback is None:
        return ""
    while traceback.tb_next:
        traceback = traceback.tb_next
    code = traceback.tb_frame.f_code
    with suppress(OSError, IndexError):
        line = read_bytes(code.co_filename).splitlines()[traceback.tb_lineno - 1]
        return f"{code.co_name} {line!r}"
    return code.co_name


def _was_killed(error: BaseException) -> bool:
    statuses = (-SIGKILL, 128 + SIGKILL)
    return isinstance(error, CalledProcessError) and error.returncode in statuses


def _numbers(text: str) -> dict[str, int | None]:
    """Extracts the device's ordinal and the sizes from an error message."""
    found = _ORDINAL.search(text)
    numbers = {"ordinal": int(found[1] or found[2]) if found else None}
    for field, pattern in _SIZE_PATTERNS.items():
        if found := pattern.search(text):
            number, unit = filter(None, found.groups())
            numbers[field] = round(float(number.replace(",", "")) * _UNITS[unit[0].lower()])
    return numbers
