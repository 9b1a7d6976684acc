"""Searches the job's log files for known errors, once the job has failed.

Only the end of what was written during the job is read. The result is kinds and numbers, never a line.
"""

import contextlib
import glob
import os
import stat
import struct
import time
from binascii import crc32
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from ci_gpu.model.errors import Warn
from ci_gpu.model.units import KIB, MIB, NS_PER_S
from ci_gpu.recording import inbox

_MAX_MATCHES = 10_000  # of one pattern
_MAX_LOGS = 64  # the logs that were written last
# The search takes about half a second for each MiB, and the job waits for it.
_MAX_TOTAL_BYTES = MIB
_MAX_ERRORS = 200
# A log that ended this shortly before the job did is taken for the output of the program that failed.
_ENDS_WITH_JOB_NS = 10 * NS_PER_S
_OWN_STATUSES = range(1, 124)  # From 124, a timeout or a signal has ended the job.
_CHECKED_BYTES = 4 * KIB
# For statx(2).
_CURRENT_DIRECTORY = -100
_BIRTH_TIME_MASK = 0x800
_STATX_BYTES = 256
_BIRTH_TIME_OFFSET = 80


class _Log(NamedTuple):
    """The state of a log file at one moment."""

    path: str
    inode: int
    size_bytes: int
    modified_ns: int


class _Earlier(NamedTuple):
    """A log from before the job, with a checksum of its end, which shows whether it is only appended to."""

    log: _Log
    checksum: int | None


class LogSearch:
    """Notes how long the logs are when the job starts, and later searches what has been added."""

    def __init__(self, patterns: Iterable[str], command: Sequence[str] = ()) -> None:
        """`command` is the job's command, if it is known."""
        self._command = command
        self._patterns = tuple(patterns)
        self._earlier = {
            log.inode: _Earlier(log, _checksum_before(log.path, log.size_bytes))
            for log in _matching(self._patterns)
        }

    def errors(self, warn: Warn, exit_status: int | None = None) -> list[dict[str, Any]]:
        """The fields of a `Failure` for each known error that was logged until the job ended, just now."""
        logs = _matching(self._patterns)
        if not logs:
            _warn_of_no_match(warn)
        return _search({log: self._first_new_byte(log) for log in logs}, warn, exit_status, self._command)

    def _first_new_byte(self, log: _Log) -> int:
        earlier = self._earlier.get(log.inode)
        if earlier is None:
            return 0
        old_size_bytes = earlier.log.size_bytes
        if log.size_bytes == old_size_bytes:
            was_rewritten = log.modified_ns != earlier.log.modified_ns
            return 0 if was_rewritten else old_size_bytes
        was_appended_to = _checksum_before(log.path, old_size_bytes) == earlier.checksum
        return old_size_bytes if was_appended_to else 0


def errors_in_new_logs(patterns: Iterable[str], start_ns: int, warn: Warn) -> list[dict[str, Any]]:
    """Like `LogSearch.errors`, for logs that were named only after the job. It began at the Unix time given.

    A file that may be older than the job is left out, since it is unknown where the job's part begins.
    """
    logs = _matching(patterns)
    if not logs:
        _warn_of_no_match(warn)
    written = [log for log in logs if log.modified_ns >= start_ns]
    new = [log for log in written if _was_created_since(log.path, start_ns)]
    if len(new) < len(written):
        warn("a log that may be older than the job was not searched; give --logs when the sampler starts")
    return _search(dict.fromkeys(new, 0), warn, None, ())


def send_errors(errors: Iterable[dict[str, Any]], control_dir: str) -> None:
    """Gives errors from logs to a running sampler, which records them. Raises OSError."""
    for fields in errors:
        inbox.send(control_dir, "failure", **fields)


def _warn_of_no_match(warn: Warn) -> None:
    warn("no file matches --logs, so no log was searched")


def _matching(patterns: Iterable[str]) -> list[_Log]:
    """The regular files that match. Opening anything else, such as a pipe, could take the job's data."""
    logs = {}
    for pattern in patterns:
        # The name of a file may itself have brackets.
        paths = [pattern] if os.path.isfile(pattern) else glob.iglob(pattern, recursive=True)
        for path in islice(paths, _MAX_MATCHES):
            with contextlib.suppress(OSError):
                status = os.stat(path)
                if stat.S_ISREG(status.st_mode):
                    log = _Log(path, status.st_ino, status.st_size, status.st_mtime_ns)
                    logs[status.st_dev, status.st_ino] = log
    return list(logs.values())


def _search(
    first_new_bytes: dict[_Log, int], warn: Warn, exit_status: int | None, command: Sequence[str]
) -> list[dict[str, Any]]:
    """Searches each log from the given offset. The log that ended first comes first."""
    from ci_gpu.inprocess.error_evidence import evidence_for
    from ci_gpu.inprocess.printed_errors import find_errors
    from ci_gpu.sidecar.last_words import LastWords

    new_bytes = {
        log: log.size_bytes - start for log, start in first_new_bytes.items() if start < log.size_bytes
    }
    logs = sorted(new_bytes, key=lambda log: log.modified_ns)[-_MAX_LOGS:]
    lengths_bytes = dict(_share_budget({log: new_bytes[log] for log in logs}))
    recent = [log for log in logs if time.time_ns() - log.modified_ns <= _ENDS_WITH_JOB_NS]
    of_failed_program = recent[-1] if recent and exit_status in _OWN_STATUSES else None
    last_words = LastWords(command, exit_status)
    errors = []
    for log in logs:
        try:
            tail = _read_before(log.path, log.size_bytes, lengths_bytes[log])
        except OSError as error:
            warn(f"cannot read a file of --logs: {error.strerror}")
            continue
        if lengths_bytes[log] < new_bytes[log]:
            tail = tail.partition(b"\n")[2]  # The first line is cut, and may have lost a word like "assert".
        has_outlived_log = log not in recent and exit_status in _OWN_STATUSES
        judge = partial(last_words.judge, has_outlived_log=has_outlived_log)
        errors += find_errors(tail.decode(errors="replace"), has_failed=log is of_failed_program, judge=judge)
    if logs and not errors:
        errors = [{"failure": "unrecognized"}]  # so that the verdict does not advise searching the logs
    return [{**error, **evidence_for(error["failure"]), "seen_in": "log"} for error in errors[:_MAX_ERRORS]]


def _share_budget(wanted_bytes: dict[_Log, int]) -> Iterator[tuple[_Log, int]]:
    """Gives each log an equal share of the bytes to read. Long logs get what short logs do not use."""
    left_bytes = _MAX_TOTAL_BYTES
    for index, log in enumerate(sorted(wanted_bytes, key=wanted_bytes.__getitem__)):
        length_bytes = min(wanted_bytes[log], left_bytes // (len(wanted_bytes) - index))
        left_bytes -= length_bytes
        yield log, length_bytes


def _read_before(path: str, end: int, length_bytes: int) -> bytes:
    """Reads up to `length_bytes` that end at the offset `end`."""
    start = max(0, end - length_bytes)
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        return os.pread(descriptor, end - start, start)
    finally:
        os.close(descriptor)


def _checksum_before(path: str, end: int) -> int | None:
    with contextlib.suppress(OSError):
        return crc32(_read_before(path, end, _CHECKED_BYTES))
    return None


def _was_created_since(path: str, time_ns: int) -> bool:
    """Whether a file is known to be no older than a Unix time. Python's `stat` has no time of creation."""
    import ctypes

    statx = getattr(ctypes.CDLL(None), "statx", None)
    result = ctypes.create_string_buffer(_STATX_BYTES)
    if statx is None or statx(_CURRENT_DIRECTORY, os.fsencode(path), 0, _BIRTH_TIME_MASK, result):
        return False
    if not struct.unpack_from("I", result)[0] & _BIRTH_TIME_MASK:
        return False
    seconds, rest_ns = struct.unpack_from("qI", result, _BIRTH_TIME_OFFSET)
    return bool(seconds * NS_PER_S + rest_ns >= time_ns)
