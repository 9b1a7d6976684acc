"""Streams a recording, whether it is finished, running, killed or damaged."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator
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
_SEARCH_ENDS_AT_BYTES = 8192  # The binary search stops once its range is this small.
_BUFFER_BYTES = 1 << 15
_TYPE_WITHIN_BYTES = 40  # A record's type appears within this many bytes of the start of its line.
_PAST_ANY_NUMBER = 1 << 62
Decode = Callable[[bytes], Entry | None]


class Segment:
    """One file of a recording, which has the records of one run of a sampler."""

    def __init__(self, path: str, limit: MemoryLimit | None = None) -> None:
        self.path = path
        self._limit = limit  # Limits memory growth while the segment is read.
        self.damaged_lines = 0  # Counted by the latest full pass. A torn last line does not count.
        self.cut_at_limit = False  # Whether reading stopped at MAX_RECORDING_BYTES.
        # Set by the sidecar that wrote the segment, in case the checkpoint file could not be written.
        self.final_delivery: Delivery | None = None

    @property
    def directory(self) -> str:
        """The directory of the recording that contains this segment."""
        return os.path.dirname(self.path)

    def is_being_written(self) -> bool:
        """Whether the sampler that writes this segment is still running."""
        directory = os.path.abspath(self.directory)
        live_run_ids = {sampler.run_id for sampler in live_samplers(directory)}
        if not live_run_ids:
            return False
        # On a full disk a sampler cannot store its run id, so assume that it writes the newest segment.
        if "" in live_run_ids:
            names = [os.path.basename(path) for path in segment_paths(directory).values()]
            if names[-1:] == [os.path.basename(self.path)]:
                return True
        run = self.run()
        return run is not None and run.run_id in live_run_ids

    def run(self) -> RunStart | None:
        """Returns the first record, which describes the run, or None if it was lost."""
        first = next(self.entries(), None)
        if first and isinstance(first.record, RunStart):
            return first.record
        return None

    def last_record(self) -> Record | None:
        """Returns the last record on disk, without reading the rest."""
        records = self.last_records()
        return records[-1] if records else None

    def last_records(self) -> list[Record]:
        """Returns the few records at the end of the file, without reading the rest."""
        with open(self.path, "rb") as stream:
            _seek_before(stream, _PAST_ANY_NUMBER)
            entries = filter(None, map(decode, read_lines(stream)))
            return [entry.record for entry in entries if not isinstance(entry.record, Unknown)]

    def notes(self) -> list[str]:
        """Returns the warnings that the run has recorded."""
        return [record.message for record in self._records_of(b'"note"') if isinstance(record, Note)]

    def uuids(self) -> set[str]:
        """Returns the UUIDs of the run's current devices."""
        latest_by_vendor = {}
        for record in self._records_of(b'"devices"'):
            if isinstance(record, Devices):
                latest_by_vendor[record.vendor] = record
        return {device.uuid for record in latest_by_vendor.values() for device in record.devices}

    def _records_of(self, kind: bytes) -> list[Record]:
        """Returns the records on disk whose lines name this type, without decoding the others."""
        lines = []
        with open(self.path, "rb") as stream:
            while block := stream.read(_BUFFER_BYTES) + stream.readline(MAX_LINE_BYTES):
                if kind in block:  # saves a look at each line of nearly every block
                    lines += [line for line in block.split(b"\n") if kind in line[:_TYPE_WITHIN_BYTES]]
        return [entry.record for entry in map(decode, lines) if entry]

    def entries(self, first: int = 0, last: int | None = None, decode: Decode = decode) -> Iterator[Entry]:
        """Yields the records numbered `first` to `last`, both included. It finds `first` by binary search."""
        try:
            with open(self.path, "rb", buffering=_BUFFER_BYTES) as stream:
                yield from self._entries_in(stream, first, _PAST_ANY_NUMBER if last is None else last, decode)
        except (NewerFormat, TooLarge) as error:
            raise type(error)(f"{self.path}: {error}") from None
        except OSError as error:
            raise UserError(f"cannot read {self.path}: {error.strerror}") from None

    def _entries_in(self, stream: BinaryIO, first: int, last: int, decode: Decode) -> Iterator[Entry]:
        if first > 0:
            _seek_before(stream, first)
        previous = first - 1
        damaged = 0
        offset = stream.tell()
        counted_offset = offset
        for line in read_lines(stream):
            offset = offset + len(line) if line else stream.tell()  # `tell` is too slow for every line
            if offset > MAX_RECORDING_BYTES:
                self.cut_at_limit = True
                break
            if offset - counted_offset >= _BUFFER_BYTES and self._limit:  # saves a call for each line
                self._limit.count(offset - counted_offset)
                counted_offset = offset
            entry = decode(line)
            if entry is None:
                damaged += _counts_as_damage(line)
                continue
            number = entry.number
            if number > last:
                return
            if number >= first and number != previous:  # some records are written twice
                previous = number
                yield entry
        if self._limit:
            self._limit.count(stream.tell() - counted_offset)
        if first == 0:
            self.damaged_lines = damaged


def _counts_as_damage(line: bytes) -> bool:
    """Whether an undecodable line counts as damaged. Blank and incomplete lines do not."""
    if not line:  # `read_lines` yields b"" for an overlong line.
        return True
    return line.endswith(b"\n") and not line.isspace()


def read_lines(stream: BinaryIO, give_up_at: int = MAX_RECORDING_BYTES) -> Iterator[bytes]:
    """Yields each line of a file, in bounded memory.

    A line longer than MAX_LINE_BYTES is yielded as b"". If such a line continues past the offset
    `give_up_at`, reading stops there.
    """
    while line := stream.readline(MAX_LINE_BYTES + 1):
        if len(line) <= MAX_LINE_BYTES:
            yield line
            continue
        while not line.endswith(b"\n") and stream.tell() <= give_up_at:
            line = stream.readline(MAX_LINE_BYTES)
            if not line:
                break
        yield b""
        if not line.endswith(b"\n"):
            return


def _seek_before(stream: BinaryIO, number: int) -> None:
    """Seeks to shortly before the record with this number, by binary search. It may land mid-line."""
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
    """Returns the path of a recording's segment of this number."""
    return os.path.join(directory, f"run-{number:04}.jsonl")


def segment_paths(directory: str) -> dict[int, str]:
    """Returns the paths of a recording's segments by number, oldest first. Any other directory has none."""
    try:
        names = os.listdir(directory)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    matches = filter(None, (re.fullmatch(_SEGMENT_NAME, name) for name in names))
    return dict(sorted((int(match[1]), os.path.join(directory, match[0])) for match in matches))


def open_recording(path: str, limit: MemoryLimit | None = None) -> list[Segment]:
    """Returns the segments of a recording's directory, oldest first, or the one segment that `path` names.

    Pass `limit` to share one memory limit between several files. By default the recording gets its own.
    """
    if limit is None:
        limit = MemoryLimit()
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
    """Returns a run's segment, or None until its first record is on disk.

    A `run_id` of "" selects the newest run.
    """
    for path in reversed(segment_paths(directory).values()):
        with contextlib.suppress(UserError):
            run = Segment(path).run()
            if run and run_id in ("", run.run_id):
                return Segment(path)
    return None
