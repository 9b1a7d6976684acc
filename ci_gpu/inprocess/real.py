"""The library's real functions, taken before any test can mock them.

A shared fixture may patch `open`, `os`, `time` or `json` for many tests on end. A call through such a mock
could fail the test that counts its calls, so code that runs between tests calls only what is here.
"""

from __future__ import annotations

import ctypes
import fcntl
import gc
import json
import os
import resource
import time
from types import SimpleNamespace
from typing import Any

# In a namespace, since pyfakefs and freezegun also replace a module's own references.
calls = SimpleNamespace(
    open=os.open,
    read=os.read,
    write=os.write,
    pwrite=os.pwrite,
    close=os.close,
    lockf=fcntl.lockf,
    getpid=os.getpid,
    getrusage=resource.getrusage,
    waitid=os.waitid,
    clock_gettime_ns=time.clock_gettime_ns,
    sleep=time.sleep,
    collect_garbage=gc.collect,
    load_library=ctypes.CDLL,
)
encode_json = json.JSONEncoder(default=vars, check_circular=False).encode
_decode_json = json.JSONDecoder().raw_decode
_CLOCK = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)
_CHUNK_BYTES = 1 << 16


def now_ns() -> int:
    """The time since boot, which is the same for all processes and containers of a host."""
    time_ns: int = calls.clock_gettime_ns(_CLOCK)
    return time_ns


def read_bytes(path: str) -> bytes:
    """Reads a whole file. Raises OSError."""
    descriptor = calls.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        return _read_rest(descriptor)
    finally:
        calls.close(descriptor)


def load(descriptor: int) -> Any:
    """Reads the first JSON value in an open file."""
    return _decode_json(_read_rest(descriptor).decode())[0]


def store(descriptor: int, value: object) -> None:
    """Writes JSON over a file's start, in one write. Raises OSError unless all of it was written."""
    data = encode_json(value).encode()
    if calls.pwrite(descriptor, data, 0) < len(data):
        raise OSError("the disk is full")


def read_json(path: str, default: Any) -> Any:
    """Reads the first JSON value in a file, or returns `default` if there is none."""
    try:
        return _decode_json(read_bytes(path).decode())[0]
    except (OSError, ValueError):
        return default


def write_json(path: str, value: object) -> None:
    """Replaces a file's contents. Raises OSError."""
    descriptor = calls.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
    try:
        store(descriptor, value)
    finally:
        calls.close(descriptor)


def _read_rest(descriptor: int) -> bytes:
    chunks = []
    while chunk := calls.read(descriptor, _CHUNK_BYTES):
        chunks.append(chunk)
    return b"".join(chunks)
