"""The inbox, through which a job sends messages to its sampler: `private/inbox/` in the recording.

The inbox is the only part of a recording that is shared with a container. Any user in the container may
write to it, so the `private` folder above it keeps the host's other users out.

A sender appends one line of JSON to `inbox/messages` in one write, then writes any byte to the FIFO
`inbox/wake`. Every line has `steady_ns` (CLOCK_BOOTTIME), and is one of these messages:

- A mark: the fields of a `Mark` except its time, with each of its `counters` as a list.
- A failure: `kind` = `failure` and the fields of a `Failure`, with its test as `name`.
- `kind` = `collected` or `test_timer`, and the fields of a `Collected` or a `TestTimer`.
- From the start-up hook: `kind` = `python_process` or `child_memory`, and the fields of that record.
- `kind` = `task`, and the fields of a `Task`.
- A stop request: `kind` = `stop`, with an optional `exit_status` and `job_status`.
"""

import contextlib
import json
import os
from collections.abc import Iterator
from typing import Any

from ci_gpu.system.clock import steady_ns

INBOX = "private/inbox"
MESSAGES = "messages"
WAKE = "wake"
VARIABLE = "CI_GPU_INBOX"  # `inprocess/constants.py` has this name too.
STOP_BYTE = b"s"  # stops the sampler even when the disk is too full for a message
_READ_BYTES = 65536
_MAX_MESSAGE_BYTES = 1 << 20
_decode = json.JSONDecoder().raw_decode
_MAX_TEXT_CHARACTERS = 10_000  # The sampler truncates long names further, with a warning.


def send(directory: str, kind: str, **fields: str | int | None) -> None:
    """Leaves a message for the sampler of a directory, which may still be starting. Raises OSError."""
    send_to(_make_inbox(directory), kind, **fields)


def send_to(inbox: str, kind: str, **fields: str | int | None) -> None:
    """Leaves a message in an inbox that exists. Raises OSError."""
    for name, value in fields.items():
        if isinstance(value, str):
            fields[name] = value[:_MAX_TEXT_CHARACTERS]
    line = json.dumps({"steady_ns": steady_ns(), "kind": kind, **fields}).encode()
    descriptor = _open_messages(inbox, os.O_WRONLY | os.O_APPEND)
    try:
        os.write(descriptor, b"\n" + line + b"\n")  # the first newline ends any torn line
    finally:
        os.close(descriptor)
    _wake(inbox, b".")


def wake(directory: str, byte: bytes = b".") -> None:
    """Wakes a directory's sampler, so that it checks its inbox and its locks."""
    _wake(os.path.join(directory, INBOX), byte)


def _wake(inbox: str, byte: bytes) -> None:
    # Either no sampler is listening, or the FIFO is already full of wake-ups.
    with contextlib.suppress(OSError):
        descriptor = os.open(os.path.join(inbox, WAKE), os.O_WRONLY | os.O_NONBLOCK)
        try:
            os.write(descriptor, byte)
        finally:
            os.close(descriptor)


def _make_inbox(directory: str) -> str:
    """Creates a directory's inbox if need be, and returns its path."""
    inbox = os.path.join(directory, INBOX)
    private = os.path.dirname(inbox)
    for folder in (directory, private, inbox):
        os.makedirs(folder, mode=0o700, exist_ok=True)
    if os.stat(private).st_mode & 0o077:  # Restore the permissions, as after a `chmod -R`.
        os.chmod(private, 0o700)
    return inbox


def _open_messages(inbox: str, flags: int) -> int:
    path = os.path.join(inbox, MESSAGES)
    return os.open(path, flags | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)


class Inbox:
    """The receiving end of an inbox. Its `descriptor` becomes readable when a sender wakes the sampler."""

    def __init__(self, directory: str) -> None:
        inbox = _make_inbox(directory)
        self._wake_path = os.path.join(inbox, WAKE)
        with contextlib.suppress(FileExistsError):
            os.mkfifo(self._wake_path, 0o600)
        # Open the FIFO for writing too, so that a read never returns end-of-file.
        self.descriptor = os.open(self._wake_path, os.O_RDWR | os.O_NONBLOCK | os.O_NOFOLLOW)
        try:
            self._messages = _open_messages(inbox, os.O_RDONLY)
        except OSError:
            os.close(self.descriptor)
            raise
        self._partial = b""  # a line whose end has not been written yet

    def clear_wake(self) -> bool:
        """Drains the pending wake-ups, and returns whether any of them requests a stop."""
        try:
            return STOP_BYTE in os.read(self.descriptor, _READ_BYTES)
        except BlockingIOError:
            return False

    def messages(self) -> Iterator[dict[str, Any]]:
        """Yields the new messages. Anyone in the job can write them, so their fields cannot be trusted."""
        while chunk := os.read(self._messages, _READ_BYTES):
            *lines, partial = (self._partial + chunk).split(b"\n")
            self._partial = partial if len(partial) <= _MAX_MESSAGE_BYTES else b""
            for line in filter(None, lines):
                try:
                    message = _decode(line.decode())[0]
                except (ValueError, RecursionError):
                    continue
                if isinstance(message, dict) and isinstance(message.get("steady_ns"), int):
                    yield message

    def remove_fifo(self) -> None:
        """Removes the FIFO, unless a container shares it, so a finished recording has only plain files."""
        with contextlib.suppress(OSError):
            is_shared = os.fstat(self.descriptor).st_mode & 0o077
            if not is_shared:
                os.unlink(self._wake_path)

    def close(self) -> None:
        """Closes the inbox's descriptors."""
        os.close(self.descriptor)
        os.close(self._messages)
