"""Unpacks the .zip and .gz files in which CI systems deliver artifacts."""

import gzip
import io
import os
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO

from ci_gpu.model.errors import UserError
from ci_gpu.model.units import GIB, MIB, format_size
from ci_gpu.recording.limits import MemoryLimit, TooLarge

MAX_UNPACKED_BYTES = GIB
ENDINGS = (".zip", ".gz", ".tgz")
_WANTED_ENDINGS = (".json", ".jsonl", *ENDINGS)
_MAX_MEMBERS = 100_000
_MAX_SKIPPED_BYTES = 8 * GIB
_MAX_ZIP_INDEX_BYTES = 16 * MIB
_CHUNK_BYTES = MIB
_Member = IO[bytes] | gzip.GzipFile
_BAD_ARCHIVE = (OSError, EOFError, RuntimeError, ValueError, zipfile.BadZipFile, tarfile.TarError, zlib.error)


def is_archive(path: str) -> bool:
    """Whether the path is a file with a supported archive extension."""
    return path.lower().endswith(ENDINGS) and os.path.isfile(path)


class Unpacker:
    """Unpacks an archive and any archives nested in it. The size and file limits apply to their total."""

    def __init__(self) -> None:
        self.memory = MemoryLimit()  # Shared by all reports that are read from the archive.
        self._remaining_bytes = MAX_UNPACKED_BYTES
        self._remaining_members = _MAX_MEMBERS
        self._skipped_bytes = 0

    def unpack(self, path: str, target: str) -> None:
        """Extracts the files that may be reports or recordings into the folder `target`.

        Nothing is written outside `target`, whatever the member names are. Raises UserError on failure.
        """
        try:
            for name, member in self._members(path):
                parts = [part for part in name.replace("\\", "/").split("/") if part not in ("", ".", "..")]
                # An archive can contain the same name twice.
                if os.path.exists(os.path.join(target, *parts)):
                    parts.insert(0, f"again-{self._remaining_members}")
                self._copy(member, os.path.join(target, *parts))
        except _BAD_ARCHIVE as error:
            cause = getattr(error, "strerror", None) or error
            raise UserError(f"cannot unpack it: {cause}") from None

    def _copy(self, member: _Member, path: str) -> None:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with member, open(path, "wb") as file:
            while chunk := member.read(_CHUNK_BYTES):
                self._remaining_bytes -= file.write(chunk)
                if self._remaining_bytes < 0:
                    raise TooLarge(f"it unpacks to over {format_size(MAX_UNPACKED_BYTES)}")

    def _members(self, path: str) -> Iterator[tuple[str, _Member]]:
        """Yields the name and an open stream for each file that should be extracted."""
        if path.lower().endswith(".zip"):
            yield from self._zip_members(path)
        elif path.lower().endswith((".tar.gz", ".tgz")):
            yield from self._tar_members(path)
        else:
            self._count_member()
            name, _, _ = os.path.basename(path).rpartition(".")
            if not name.lower().endswith(_WANTED_ENDINGS):
                name += ".json"
            yield name, gzip.GzipFile(path)

    def _zip_members(self, path: str) -> Iterator[tuple[str, _Member]]:
        with _ZipStream(path) as stream, zipfile.ZipFile(stream) as zipped:
            for entry in zipped.infolist():
                self._count_member()
                if not entry.filename.lower().endswith(_WANTED_ENDINGS):
                    continue
                # For other compression methods, zipfile does not limit how much a single read decompresses.
                if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    raise ValueError("it is compressed with another method than deflate")
                yield entry.filename, zipped.open(entry)

    def _tar_members(self, path: str) -> Iterator[tuple[str, _Member]]:
        with _TarStream(path) as stream, tarfile.open(fileobj=stream, mode="r:") as tar:
            for entry in tar:
                self._count_member()
                self.memory.count(entry.offset_data - entry.offset)  # tarfile keeps every header in memory.
                if entry.isfile() and entry.name.lower().endswith(_WANTED_ENDINGS):
                    if file := tar.extractfile(entry):
                        yield entry.name, file
                else:
                    self._count_skipped(entry.size)

    def _count_member(self) -> None:
        self._remaining_members -= 1
        if self._remaining_members < 0:
            raise TooLarge(f"it has over {_MAX_MEMBERS:,} files")

    def _count_skipped(self, size_bytes: int) -> None:
        """Counts a skipped file toward a limit, because a .tar.gz must decompress a file to get past it."""
        self._skipped_bytes += size_bytes
        if self._skipped_bytes > _MAX_SKIPPED_BYTES:
            raise TooLarge(f"it has over {format_size(_MAX_SKIPPED_BYTES)} of other files than reports")


class _ZipStream(io.FileIO):
    """A .zip file that rejects a huge central directory, which zipfile would read into memory at once."""

    def read(self, size: int | None = -1) -> bytes:
        if size is not None and size > _MAX_ZIP_INDEX_BYTES:
            raise TooLarge(f"its list of files is over {format_size(_MAX_ZIP_INDEX_BYTES)}")
        return super().read(size)


class _TarStream(gzip.GzipFile):
    """A .tar.gz file that rejects a huge header, which tarfile would read into memory at once."""

    def read(self, size: int | None = -1) -> bytes:
        if size is not None and not 0 <= size <= _CHUNK_BYTES:
            raise TooLarge(f"a file's header in it is over {format_size(_CHUNK_BYTES)}")
        return super().read(size)
