"""References to standard library functions, saved at import time before any test can mock them.

A shared fixture may patch `open`, `os`, `time` or `json` across many tests. If ci-gpu called such a mock, a
test that counts the mock's calls could fail. So code that runs between tests calls only these functions,
and those of `mailbox.py`, which the start-up hook needs without this module's imports.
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

from .mailbox import read_bytes, read_to_end

# The functions are kept in a namespace object, because pyfakefs and freezegun also patch module globals.
calls = SimpleNamespace(
    open=os.open,
    pwrite=os.pwrite,
    close=os.close,
    lockf=fcntl.lockf,
    getpid=os.getpid,
    getrusage=resource.getrusage,
    waitid=os.waitid,
    sleep=time.sleep,
    collect_garbage=gc.collect,
    load_library=ctypes.CDLL,
)
encode_text = json.encoder.encode_basestring_ascii
encode_json = json.JSONEncoder(default=vars, check_circular=False).encode
_decode_json = json.JSONDecoder().raw_decode


def load(descriptor: int) -> Any:
    """Reads the first JSON value in an open file."""
    return _decode_json(read_to_end(descriptor).decode())[0]


def store(descriptor: int, value: object) -> None:
    """Writes JSON at the start of an open file, in one write. Raises OSError if the write is incomplete."""
    data = encode_json(value).encode()
    if calls.pwrite(descriptor, data, 0) < len(data):
        raise OSError("the disk is full")


def read_json(path: str, default: Any) -> Any:
    """Reads the first JSON value in a file, or returns `default` if there is none."""
    try:
        return _decode_json(read_bytes(path).decode())[0]
    except (OSError, ValueError):
        return default
