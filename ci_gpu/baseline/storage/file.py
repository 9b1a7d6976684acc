"""Reads and updates a baseline file.

Format 2 is one JSON object with the members `format`, `kind` and `jobs`. `jobs` has one history for each
job key and kind of device, with the members `key`, `devices`, `shards`, `tests` and `fixtures`. A shard is
one stored run, and the shards of one CI pipeline make a build. `shards` lists the runs as plain JSON: their
ids, start times, and job and phase figures (see `shards.py`). `tests` and `fixtures` are base64 strings of
zlib-compressed JSON, which holds one table of figures for each entry of `shards` (see `tables.py` and
`columns.py`).

Format 1 has no `fixtures` and has different table columns. `format_1.py` converts its data on reading.
"""

import hashlib
import io
import os
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import date, timedelta

import webencodings

from ci_gpu.baseline.history import Shard, builds
from ci_gpu.baseline.storage.safe_write import locked, replace_file
from ci_gpu.baseline.storage.shards import JsonObject, shards_from_json, shards_to_json
from ci_gpu.baseline.storage.tables import MAX_RESULTS, compact_json
from ci_gpu.model.errors import UserError
from ci_gpu.model.units import MIB, format_size
from ci_gpu.recording.limits import MemoryLimit, TooLarge
from ci_gpu.report.formats.json_stream import JsonFile
from ci_gpu.report.formats.json_values import WrongType, from_json

# Format 1 can be read too. The number was raised because format 2 stores a test's minimum need, which a
# reader of format 1 would mistake for enough memory to run the test.
FORMAT = 2
KIND = "ci-gpu baseline"
MAX_FILE_BYTES = 128 * MIB
# If a baseline could not be fetched, a file with this suffix added to its path holds the reason.
FETCH_ERROR_SUFFIX = ".problem"
_MAX_PROBLEM_CHARACTERS = 1000
# A job is dropped when its last run is this much older than the newest run in the file.
_RETENTION = timedelta(days=90)
_END_BYTES = 256  # The `kind` member is within this many bytes of the file's start or end.
_DAMAGE_ERRORS = (ValueError, TypeError, LookupError, AttributeError, RecursionError, zlib.error, WrongType)


class MissingBaseline(UserError):
    """There is no baseline yet."""


class Baseline:
    """The contents of a baseline file. A job's history is decompressed only on request."""

    def __init__(self, name: str) -> None:
        self.name = name  # Names the file in messages.
        self._jobs: dict[tuple[str, str], JsonObject] = {}

    @classmethod
    def parse(cls, name: str, data: bytes) -> "Baseline":
        """Parses the bytes of a baseline file. Raises UserError if they are not a usable baseline."""
        baseline = cls(name)
        with _explaining_errors(name):
            document = _read_document(data)
            _check_kind_and_format(name, document)
            for job in document["jobs"]:
                job["key"] = from_json(str, job["key"], "key")
                job["devices"] = from_json(str, job["devices"], "devices")
                for shard in job["shards"]:
                    shard["start"] = from_json(str, shard["start"], "start")
                baseline._jobs[job["key"], job["devices"]] = job
        return baseline

    def history_keys(self) -> list[tuple[str, str]]:
        """Lists the (job key, kind of device) pair of each history."""
        return list(self._jobs)

    def shards(self, key: str, devices: str) -> list[Shard]:
        """Returns a job's history on one kind of device. Raises UserError if it is damaged or too large."""
        if (key, devices) not in self._jobs:
            return []
        with _explaining_errors(self.name):
            return shards_from_json(self._jobs[key, devices])

    def replace(self, key: str, devices: str, shards: Sequence[Shard]) -> None:
        """Replaces a job's history, dropping the oldest builds as needed to stay within `MAX_RESULTS`."""
        while sum(max(len(shard.tests), len(shard.fixtures)) for shard in shards) > MAX_RESULTS:
            _, *later = builds(shards)
            if not later:
                raise TooLarge(f"a run of over {MAX_RESULTS:,} tests does not fit into a baseline")
            shards = [shard for build in later for shard in build]
        self._jobs[key, devices] = {"key": key, "devices": devices, **shards_to_json(shards)}

    def to_bytes(self) -> bytes:
        """Serializes the baseline, leaving out jobs that have not run for a long time."""
        with _explaining_errors(self.name):
            jobs = _without_retired([self._jobs[kind] for kind in sorted(self._jobs)])
        return compact_json({"format": FORMAT, "kind": KIND, "jobs": jobs}).encode() + b"\n"


def is_baseline(path: str) -> bool:
    """Whether the path names a baseline rather than a report, including a baseline that failed to fetch.

    A report can be large, so only the start and end of the file are read. Both are needed because another
    tool may have sorted the JSON keys.
    """
    if not os.path.isfile(path):
        return os.path.isfile(path + FETCH_ERROR_SUFFIX)
    with open(path, "rb", buffering=0) as file:  # a buffer would read far more than the ends
        ends = file.read(_END_BYTES)
        file.seek(max(0, os.path.getsize(path) - _END_BYTES))
        ends += file.read()
    text, _ = webencodings.decode(ends, "utf-8")
    return f'"{KIND}"' in text


def read_baseline(path: str) -> Baseline:
    """Reads a baseline file. Raises MissingBaseline if there is none, and UserError if it is unusable."""
    try:
        with open(path, "rb") as file:
            return Baseline.parse(path, file.read(MAX_FILE_BYTES + 1))
    except FileNotFoundError:
        with suppress(OSError), open(path + FETCH_ERROR_SUFFIX, errors="replace") as note:
            raise UserError(note.read(_MAX_PROBLEM_CHARACTERS)) from None
        raise MissingBaseline(f"there is no baseline at {path} yet") from None
    except OSError as error:
        raise UserError(f"cannot read the baseline {path}: {error.strerror}") from None


@contextmanager
def edit_baseline(path: str) -> Iterator[Baseline]:
    """Opens or creates a baseline, and saves it on exit if it was changed.

    A lock admits one process at a time. Raises UserError if the file cannot be read or written.
    """
    path = os.path.realpath(path)
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with locked(f"{path}.lock"):
            try:
                baseline = read_baseline(path)
            except MissingBaseline:
                baseline = Baseline(path)
            digest_before = hashlib.sha256(baseline.to_bytes()).digest()
            yield baseline
            data = baseline.to_bytes()
            if len(data) > MAX_FILE_BYTES:
                size = format_size(MAX_FILE_BYTES)
                raise TooLarge(f"the baseline {path} would grow past {size}; give some jobs another file")
            if hashlib.sha256(data).digest() != digest_before:
                replace_file(path, data)
    except OSError as error:
        raise UserError(f"cannot write the baseline {path}: {error.strerror}") from None


@contextmanager
def _explaining_errors(name: str) -> Iterator[None]:
    """Converts errors caused by a baseline's content into a UserError that names the file."""
    try:
        yield
    except TooLarge as error:
        raise TooLarge(f"the baseline {name} is too large ({error}); remove it to start anew") from None
    except _DAMAGE_ERRORS as error:
        raise UserError(f"the baseline {name} is damaged ({error}); remove it to start anew") from None


def _read_document(data: bytes) -> JsonObject:
    if len(data) > MAX_FILE_BYTES:
        raise TooLarge(f"it is over {format_size(MAX_FILE_BYTES)}")
    documents = []
    for members in JsonFile(io.BytesIO(data), MemoryLimit(), long_lists=("jobs",)).objects():
        documents.append({key: list(value) if key == "jobs" else value for key, value in members})
    if len(documents) != 1:
        raise ValueError("it is not one JSON object")
    return documents[0]


def _check_kind_and_format(name: str, document: JsonObject) -> None:
    version = from_json(float, document.get("format"), "format")
    has_kind = document.get("kind") == KIND
    if version > FORMAT and (has_kind or "jobs" in document):
        raise UserError(f"{name} has baseline format {version:g}, and this ci-gpu reads {FORMAT}: upgrade it")
    if not has_kind:
        raise UserError(f"{name} is no baseline of ci-gpu's")


def _without_retired(jobs: list[JsonObject]) -> list[JsonObject]:
    """Drops the jobs whose last run is `_RETENTION` older than the newest run. Undated jobs are kept."""
    last_days = [max(shard["start"][:10] for shard in job["shards"]) for job in jobs]
    try:
        newest_day = min(date.fromisoformat(max(last_days)), date.today())
    except ValueError:  # There are no jobs, or another tool has removed or reformatted the times.
        return jobs
    oldest_day = str(newest_day - _RETENTION)
    return [job for job, day in zip(jobs, last_days, strict=True) if not day or day >= oldest_day]
