"""Appends records to a recording, and buffers them in bounded memory while the disk cannot be written.

Lines are not synced, so SIGKILL loses at most one sample, but a power cut can lose more.
"""

import contextlib
import errno
import os
import threading
from collections import deque
from collections.abc import Iterator

from ci_gpu.model.errors import UserError, Warn
from ci_gpu.model.records import Devices, Record, RunStart, Sample
from ci_gpu.recording import reader
from ci_gpu.recording.codec import MAX_LINE_BYTES, Entry, decode, encode
from ci_gpu.recording.reader import Decode, Segment, segment_path, segment_paths

MAX_HELD_BYTES = 8 << 20
_WRITE_BYTES = 1 << 14
_PRIVATE_APPEND = os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_APPEND
# All other records depend on these, so they are written twice to survive one damaged line.
_WRITTEN_TWICE = (RunStart, Devices)
# The export need not decode cached records from disk. The cache has more than a batch's ticks, and more than
# the marks with which a suite of quick tests wakes the export.
_RECENT_TICKS = 48
_RECENT_RECORDS = 1024


class LiveSegment(Segment):
    """A new segment that is being written.

    One thread appends. Any thread may read, and reads include the records that are still only in memory.
    """

    def __init__(self, directory: str, warn: Warn) -> None:
        try:
            earlier = segment_paths(directory)
            earlier_bytes = sum(map(os.path.getsize, earlier.values()))
        except OSError:
            earlier = {}
            earlier_bytes = 0
        super().__init__(segment_path(directory, max(earlier, default=0) + 1))
        self.last_number = -1
        self._warn = warn
        self._room_bytes = reader.MAX_RECORDING_BYTES - earlier_bytes
        self._descriptor: int | None = None
        self._written_bytes = 0
        self._held: deque[tuple[int, bytes]] = deque()  # lines that are not on disk yet, with their numbers
        self._held_bytes = 0
        self._recent: deque[tuple[int, Record]] = deque(maxlen=_RECENT_RECORDS)
        self._tick_numbers: deque[int] = deque(maxlen=_RECENT_TICKS)  # of the latest samples
        # The RunStart (key "") and each vendor's latest Devices, once they have been evicted from `_held`.
        self._kept: dict[str, tuple[int, bytes]] = {}
        self._lock = threading.Lock()
        self._warned: set[str] = set()

    def append(self, record: Record, *, more_follow: bool = False) -> None:
        """Writes a record. With `more_follow`, the write may be deferred to a later `append` or `flush`."""
        line = encode(self.last_number + 1, record)
        if len(line) > MAX_LINE_BYTES:
            self._warn_once(f"a {type(record).__name__} record was over the limit of 1 MiB and is left out")
            return
        copies = 2 if type(record) in _WRITTEN_TWICE else 1
        if not more_follow and copies == 1 and self._write_at_once(line):
            copies = 0
        with self._lock:
            self.last_number += 1
            number = self.last_number
            self._recent.append((number, record))
            if type(record) is Sample:
                self._tick_numbers.append(number)
                self._drop_records_before_recent_ticks()
            for _ in range(copies):
                self._held.append((number, line))
                self._held_bytes += len(line)
        if self._held_bytes > (_WRITE_BYTES if more_follow else 0):
            self.flush()

    def _write_at_once(self, line: bytes) -> bool:
        """Writes a line if all is well with the file, which saves buffering it. Returns whether it did."""
        if self._held or self._kept or self._descriptor is None:
            return False
        try:
            if os.fstat(self._descriptor).st_nlink == 0:
                return False
            self._write(line)
        except OSError:
            return False
        return True

    def _drop_records_before_recent_ticks(self) -> None:
        if len(self._tick_numbers) < _RECENT_TICKS:
            return
        oldest_tick_number = self._tick_numbers[0]
        while self._recent[0][0] < oldest_tick_number:
            self._recent.popleft()

    def flush(self) -> None:
        """Writes the buffered records. If the write fails, it warns and keeps them in memory."""
        if not self._held:
            return
        try:
            self._write_held()
        except OSError as error:
            self._warn_once(f"cannot write {self.directory}: {error.strerror}; going on in memory")
            self._bound_held()

    def close(self) -> None:
        """Closes the file."""
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def entries(self, first: int = 0, last: int | None = None, decode: Decode = decode) -> Iterator[Entry]:
        """Yields the records numbered `first` to `last`, and decodes only those that are not cached."""
        # Copy the buffers first. A record that is flushed after this point can then be read from disk.
        with self._lock:
            held = [*sorted(self._kept.values()), *self._held]
            is_whole = first == 0 and last is None  # Such a read counts the file's damaged lines too.
            last = self.last_number if last is None else last
            descriptor = self._descriptor
            recent = [] if is_whole else list(self._recent)
        first_recent = recent[0][0] if recent else last + 1
        if first < first_recent:
            yield from self._decoded_entries(held, descriptor, first, min(last, first_recent - 1), decode)
        yield from [Entry(number, record) for number, record in recent if first <= number <= last]

    def _decoded_entries(
        self, held: list[tuple[int, bytes]], descriptor: int | None, first: int, last: int, decode: Decode
    ) -> Iterator[Entry]:
        """Decodes the lines numbered `first` to `last`, from the disk and then from those that are held."""
        if self._written_bytes:
            for entry in self._entries_on_disk(descriptor, first, last, decode):
                first = entry.number + 1
                yield entry
        for number, line in held:
            from_memory = decode(line) if first <= number <= last else None
            if from_memory:
                first = number + 1
                yield from_memory

    def _entries_on_disk(
        self, descriptor: int | None, first: int, last: int, decode: Decode
    ) -> Iterator[Entry]:
        try:
            yield from super().entries(first, last, decode)
        except UserError:  # The file was removed and is not restored yet, so read the open descriptor.
            if descriptor is None:
                raise
            yield from Segment(f"/proc/self/fd/{descriptor}").entries(first, last, decode)

    def _write_held(self) -> None:
        if self._descriptor is None or os.fstat(self._descriptor).st_nlink == 0:
            self._create_file()
        while self._kept:
            key = min(self._kept, key=self._kept.__getitem__)
            self._write(self._kept[key][1])
            with self._lock:
                del self._kept[key]
        while self._held:
            # Write a large backlog line by line, so that a nearly full disk stores as much as it can.
            count = len(self._held) if self._held_bytes <= 2 * _WRITE_BYTES else 1
            lines = self._held[0][1] if count == 1 else b"".join([line for _, line in self._held])
            self._write(lines)
            with self._lock:
                self._held_bytes -= len(lines)
                for _ in range(count):
                    self._held.popleft()

    def _write(self, line: bytes) -> None:
        assert self._descriptor is not None
        if self._written_bytes + len(line) > self._room_bytes:
            raise OSError(errno.EFBIG, "the recording has reached its limit of 1 GiB")
        if os.write(self._descriptor, line) < len(line):
            os.ftruncate(self._descriptor, self._written_bytes)  # A partial line would corrupt the next line.
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        self._written_bytes += len(line)

    def _create_file(self) -> None:
        """Creates the segment's file, or restores a removed file from the descriptor that is still open."""
        os.makedirs(self.directory, mode=0o700, exist_ok=True)
        while self._descriptor is None:
            try:
                self._descriptor = os.open(self.path, _PRIVATE_APPEND, 0o600)
                return
            except FileExistsError:  # another sampler has begun a segment meanwhile
                self.path = segment_path(self.directory, max(segment_paths(self.directory), default=0) + 1)
        created = os.open(self.path, _PRIVATE_APPEND, 0o600)
        try:
            offset = 0
            while chunk := os.pread(self._descriptor, 1 << 20, offset):
                offset += os.write(created, chunk)
            os.dup2(created, self._descriptor, inheritable=False)
        except OSError:
            with contextlib.suppress(OSError):
                os.unlink(self.path)
            raise
        finally:
            os.close(created)
        self._warn_once(f"the recording in {self.directory} was removed, and has been put back")

    def _bound_held(self) -> None:
        """Evicts the oldest buffered lines down to the limit, keeping those that other records depend on."""
        while self._held_bytes > MAX_HELD_BYTES:
            with self._lock:
                number, line = self._held.popleft()
                self._held_bytes -= len(line)
                entry = decode(line)
                if entry and isinstance(entry.record, RunStart | Devices):
                    self._kept[getattr(entry.record, "vendor", "")] = (number, line)
            self._warn_once("8 MiB of samples could not be written; the oldest are dropped from memory")

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            self._warn(message)
