"""Recognizes the errors of GPU frameworks. Only their kind and their numbers leave this module."""

from __future__ import annotations

import re
from contextlib import suppress
from signal import SIGKILL
from subprocess import CalledProcessError
from typing import Any, Callable, Iterator

from .real import read_bytes

_MOST_CHARACTERS = 200_000  # of each text, from its end
_MOST_CHAINED = 20
# One of these inside an `except` is the handler's own, and no wrapper of the error that it had caught.
_MISTAKES = (ArithmeticError, AttributeError, ImportError, LookupError, TypeError)

# The first that matches wins: after a bad kernel, any call may claim to lack memory.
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
# Compiled now, since a test may mock `re`.
_KIND_PATTERNS = {kind: re.compile(pattern) for kind, pattern in _KINDS}
_SIZE_PATTERNS = {field: re.compile(pattern) for field, pattern in _SIZES.items()}


def recognize(error: BaseException, output: Callable[[], str]) -> dict[str, Any] | None:
    """Returns the kind and the figures of a known error, or None for any other.

    They are the fields of a `Failure` record, with `ordinal` and `live_bytes`. `output` gives what the
    test printed.
    """
    errors = list(_chain(error))
    texts = [_text(each) for each in errors]
    if any(_HAS_PRINTED_CAUSE.search(text) for text in texts):
        texts.append(output()[-_MOST_CHARACTERS:])  # the cause is printed by vLLM's engine, or by the kernel
    for kind, pattern in _KIND_PATTERNS.items():
        if text := next((text for text in texts if pattern.search(text)), None):
            is_pinned = "error: out of memory" in text and any(map(_was_pinning, errors))
            return {"failure": "host_out_of_memory" if is_pinned else kind, **_numbers(text)}
    if any(isinstance(each, MemoryError) for each in errors):
        return {"failure": "host_out_of_memory", "ordinal": None}
    if any(_was_killed(each) for each in errors):
        return {"failure": "killed", "ordinal": None}
    return None


def _chain(error: BaseException) -> Iterator[BaseException]:
    """Yields the error, and those that it groups or that led to it.

    A failed assertion is left out with all behind it, since it may only have been looking for such an error.
    """
    waiting = [error]
    for current in waiting:
        if len(waiting) >= 2 * _MOST_CHAINED:
            return
        if isinstance(current, AssertionError):
            continue
        if isinstance(current, Exception):  # the text of `pytest.fail` is the test's own
            yield current
        members = getattr(current, "exceptions", ())
        if isinstance(members, tuple):
            waiting += members[:_MOST_CHAINED]
        if (cause := _cause(current)) is not None:
            waiting.append(cause)


def _cause(error: BaseException) -> BaseException | None:
    if error.__cause__ is not None:
        return error.__cause__
    is_unrelated = error.__suppress_context__ or isinstance(error, _MISTAKES)
    return None if is_unrelated else error.__context__


def _text(error: BaseException) -> str:
    """The end of an error's message, or of a failed subprocess's output."""
    if isinstance(error, CalledProcessError):
        return str(error.stderr or error.output)[-_MOST_CHARACTERS:]
    return str(error)[-_MOST_CHARACTERS:]


def _was_pinning(error: BaseException) -> bool:
    """Whether it asked for pinned memory. That is the host's, though the error sounds like a device's."""
    return "pin_memory" in _innermost_code(error) or "pin memory" in str(error)


def _innermost_code(error: BaseException) -> str:
    """The name of the function that raised it, and the source of that line."""
    place = error.__traceback__
    if place is None:
        return ""
    while place.tb_next:
        place = place.tb_next
    code = place.tb_frame.f_code
    with suppress(OSError, IndexError):
        line = read_bytes(code.co_filename).splitlines()[place.tb_lineno - 1]
        return f"{code.co_name} {line!r}"
    return code.co_name


def _was_killed(error: BaseException) -> bool:
    statuses = (-SIGKILL, 128 + SIGKILL)
    return isinstance(error, CalledProcessError) and error.returncode in statuses


def _numbers(text: str) -> dict[str, int | None]:
    """The device's number and the sizes that an error's text gives."""
    found = _ORDINAL.search(text)
    numbers = {"ordinal": int(found[1] or found[2]) if found else None}
    for field, pattern in _SIZE_PATTERNS.items():
        if found := pattern.search(text):
            number, unit = filter(None, found.groups())
            numbers[field] = round(float(number.replace(",", "")) * _UNITS[unit[0].lower()])
    return numbers
