"""Reads and changes a baseline's file: JSON, with a history for each job and kind of device."""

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

FORMAT = 2  # format 1 is read too; its own reader would take this format's least needs for enough
KIND = "ci-gpu baseline"
MAX_FILE_BYTES = 128 * MIB
PROBLEM_ENDING = ".problem"  # of a note, in place of a baseline, on why it could not be fetched
_MAX_PROBLEM_CHARACTERS = 1000
_KEPT_FOR = timedelta(days=90)  # a job that has not run for this long before the newest run is dropped
_END_BYTES = 256  # a baseline names its kind this close to its start or its end
_DAMAGE = (ValueError, TypeError, LookupError, AttributeError, RecursionError, zlib.error, WrongType)


class MissingBaseline(UserError):
    """There is no baseline yet."""


class Baseline:
    """The content of a baseline's file. A job's history is unpacked only when it is asked for."""

    def __init__(self, name: str) -> None:
        self.name = name  # for messages
        self._jobs: dict[tuple[str, str], JsonObject] = {}

    @classmethod
    def parse(cls, name: str, data: bytes) -> "Baseline":
        """Makes a baseline from the bytes of its file. Raises UserError if they cannot be used."""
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

    def kinds(self) -> list[tuple[str, str]]:
        """Lists the job's key and the kind of device of each history."""
        return list(self._jobs)

    def shards(self, key: str, devices: str) -> list[Shard]:
        """Returns a job's history on one kind of device. Raises UserError if it is damaged or too large."""
        if (key, devices) not in self._jobs:
            return []
        with _explaining_errors(self.name):
            return shards_from_json(self._jobs[key, devices])

    def replace(self, key: str, devices: str, shards: Sequence[Shard]) -> None:
        """Sets a job's history, without the oldest runs if they would take it past what can be read."""
        while sum(max(len(shard.tests), len(shard.fixtures)) for shard in shards) > MAX_RESULTS:
            _, *later = builds(shards)
            if not later:
                raise TooLarge(f"a run of over {MAX_RESULTS:,} tests does not fit into a baseline")
            shards = [shard for build in later for shard in build]
        self._jobs[key, devices] = {"key": key, "devices": devices, **shards_to_json(shards)}

    def to_bytes(self) -> bytes:
        """Returns the bytes of its file, which leaves out the jobs that have not run for a long time."""
        with _explaining_errors(self.name):
            jobs = _without_retired([self._jobs[kind] for kind in sorted(self._jobs)])
        return compact_json({"format": FORMAT, "kind": KIND, "jobs": jobs}).encode() + b"\n"


def is_baseline(path: str) -> bool:
    """Whether the path is a baseline's and not a report's, even if the baseline could not be fetched.

    It reads only the file's two ends, since a report can be large and another tool may have sorted the keys.
    """
    if not os.path.isfile(path):
        return os.path.isfile(path + PROBLEM_ENDING)
    with open(path, "rb") as file:
        ends = file.read(_END_BYTES)
        file.seek(max(0, os.path.getsize(path) - _END_BYTES))
        ends += file.read()
    text, _ = webencodings.decode(ends, "utf-8")
    return f'"{KIND}"' in text


def read_baseline(path: str) -> Baseline:
    """Reads a baseline's file. Raises Missing if there is none yet, and UserError if it cannot be used."""
    try:
        with open(path, "rb") as file:
            return Baseline.parse(path, file.read(MAX_FILE_BYTES + 1))
    except FileNotFoundError:
        with suppress(OSError), open(path + PROBLEM_ENDING, errors="replace") as note:
            raise UserError(note.read(_MAX_PROBLEM_CHARACTERS)) from None
        raise MissingBaseline(f"there is no baseline at {path} yet") from None
    except OSError as error:
        raise UserError(f"cannot read the baseline {path}: {error.strerror}") from None


@contextmanager
def changing(path: str) -> Iterator[Baseline]:
    """Opens a baseline, or begins one, and saves it afterwards if it has changed. Raises UserError.

    One process at a time can do this.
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
    """Turns whatever goes wrong with a baseline's content into a message that names the file."""
    try:
        yield
    except TooLarge as error:
        raise TooLarge(f"the baseline {name} is too large ({error}); remove it to start anew") from None
    except _DAMAGE as error:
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
    """Drops the jobs whose last run is long before the newest run of all. A job without a date stays."""
    last_days = [max(shard["start"][:10] for shard in job["shards"]) for job in jobs]
    try:
        newest_day = min(date.fromisoformat(max(last_days)), date.today())
    except ValueError:  # there are no jobs, or another tool has dropped or rewritten the times
        return jobs
    oldest_day = str(newest_day - _KEPT_FOR)
    return [job for job, day in zip(jobs, last_days, strict=True) if not day or day >= oldest_day]
