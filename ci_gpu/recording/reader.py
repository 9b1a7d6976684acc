"""Streams a recording, whether it is finished, running, killed or damaged."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import BinaryIO

from ci_gpu.model.errors import UserError
from ci_gpu.model.job import Delivery
from ci_gpu.model.records import Devices, Note, Record, RunStart, Unknown
from ci_gpu.recording.codec import MAX_LINE_BYTES, Entry, NewerFormat, decode
from ci_gpu.recording.limits import MemoryLimit, TooLarge
from ci_gpu.recording.live_samplers import live_samplers

MAX_RECORDING_BYTES = 1 << 30
WHY_UNREADABLE = "it is empty, or its lines were changed after they were written"
_SEGMENT_NAME = r"run-(\d+)\.jsonl"
_SEARCH_ENDS_AT_BYTES = 8192
_BUFFER_BYTES = 1 << 15


class Segment:
    """One run of a sampler: one file of a recording."""

    def __init__(self, path: str, limit: MemoryLimit | None = None) -> None:
        self.path = path
        self._limit = limit  # on what its readers build from it
        self.damaged_lines = 0  # met by the latest whole pass; a torn last line does not count
        self.cut_at_limit = False
        self.final_delivery: Delivery | None = None  # left by its own sidecar, in case the disk failed

    @property
    def directory(self) -> str:
        return os.path.dirname(self.path)

    def is_being_written(self) -> bool:
        directory = self.directory or "."
        names = [os.path.basename(path) for path in segment_paths(directory).values()]
        run_ids = {sampler.run_id for sampler in live_samplers(directory)}
        if "" in run_ids and names[-1:] == [os.path.basename(self.path)]:
            return True
        return bool(run_ids) and (run := self.run()) is not None and run.run_id in run_ids

    def run(self) -> RunStart | None:
        """The first record, or None if it was lost."""
        first = next(self.entries(), None)
        return first.record if first and isinstance(first.record, RunStart) else None

    def last_record(self) -> Record | None:
        """The last one on disk, found without reading the rest."""
        with open(self.path, "rb") as stream:
            _seek_before(stream, 1 << 62)
            entries = list(filter(None, map(decode, read_lines(stream))))
        return next((e.record for e in reversed(entries) if not isinstance(e.record, Unknown)), None)

    def notes(self) -> list[str]:
        return [record.message for record in self._records_of(b'"note"') if isinstance(record, Note)]

    def uuids(self) -> set[str]:
        """Of the devices that it has now."""
        latest = {r.vendor: r for r in self._records_of(b'"devices"') if isinstance(r, Devices)}
        return {device.uuid for record in latest.values() for device in record.devices}

    def _records_of(self, kind: bytes) -> list[Record]:
        """Those on disk, found without decoding the samples."""
        with open(self.path, "rb") as stream:
            entries = (decode(line) for line in read_lines(stream) if kind in line[:40])
            return [entry.record for entry in entries if entry]

    def entries(self, first: int = 0, last: int | None = None) -> Iterator[Entry]:
        """The records numbered `first` to `last`, both included. Finding `first` takes a binary search."""
        try:
            with open(self.path, "rb", buffering=_BUFFER_BYTES) as stream:
                yield from self._entries_in(stream, first, last)
        except (NewerFormat, TooLarge) as error:
            raise type(error)(f"{self.path}: {error}") from None
        except OSError as error:
            raise UserError(f"cannot read {self.path}: {error.strerror}") from None

    def _entries_in(self, stream: BinaryIO, first: int, last: int | None) -> Iterator[Entry]:
        if first > 0:
            _seek_before(stream, first)
        previous = first - 1
        damaged = 0
        offset = stream.tell()
        for line in read_lines(stream):
            offset = offset + len(line) if line else stream.tell()
            if offset > MAX_RECORDING_BYTES:
                self.cut_at_limit = True
                break
            if self._limit:
                self._limit.count(len(line))
            entry = decode(line)
            if entry is None:
                damaged += not line or (line.endswith(b"\n") and not line.isspace())
            elif last is not None and entry.number > last:
                return
            elif entry.number >= first and entry.number != previous:  # some records are written twice
                previous = entry.number
                yield entry
        if first == 0:
            self.damaged_lines = damaged


def read_lines(stream: BinaryIO, give_up_at: int = MAX_RECORDING_BYTES) -> Iterator[bytes]:
    """Each line, in bounded memory. One that is over the limit comes as b"".

    Such a line is the last if it goes on past the offset `give_up_at`.
    """
    while line := stream.readline(MAX_LINE_BYTES + 1):
        if len(line) <= MAX_LINE_BYTES:
            yield line
            continue
        while line and not line.endswith(b"\n") and stream.tell() <= give_up_at:
            line = stream.readline(MAX_LINE_BYTES)
        yield b""
        if not line.endswith(b"\n"):
            return


def _seek_before(stream: BinaryIO, number: int) -> None:
    low = 0
    high = min(stream.seek(0, os.SEEK_END), MAX_RECORDING_BYTES)
    while high - low > _SEARCH_ENDS_AT_BYTES:
        middle = stream.seek((low + high) // 2)
        entry = next(filter(None, map(decode, read_lines(stream, high))), None)
        if entry and entry.number < number:
            low = middle
        else:
            high = middle
    stream.seek(low)


def segment_path(directory: str, number: int) -> str:
    return os.path.join(directory, f"run-{number:04}.jsonl")


def segment_paths(directory: str) -> dict[int, str]:
    """By number, oldest first; empty if the directory is no recording."""
    try:
        names = os.listdir(directory)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    matches = filter(None, (re.fullmatch(_SEGMENT_NAME, name) for name in names))
    return dict(sorted((int(match[1]), os.path.join(directory, match[0])) for match in matches))


def open_recording(path: str, limit: MemoryLimit | None = None) -> list[Segment]:
    """The segments of a recording's directory, oldest first, or the one segment that `path` names.

    Without a `limit` to share with other files, the recording has one of its own.
    """
    limit = limit or MemoryLimit()
    if os.path.isfile(path) and path.endswith(".jsonl"):
        return [Segment(path, limit)]
    if not os.path.exists(path):
        raise UserError(f"no recording at {path}: there is no such directory")
    try:
        paths = segment_paths(path)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    if not paths:
        raise UserError(f"no recording at {path}: it holds no run-*.jsonl")
    return [Segment(path, limit) for path in paths.values()]


def segment_of(directory: str, run_id: str) -> Segment | None:
    """None until that run's first record is on disk."""
    for path in reversed(segment_paths(directory).values()):
        with contextlib.suppress(UserError):
            if (run := Segment(path).run()) and run_id in ("", run.run_id):
                return Segment(path)
    return None
