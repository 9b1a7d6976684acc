"""The baseline's file: JSON, in which each job's tests are one compressed text."""

import fcntl
import hashlib
import io
import json
import os
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import date, timedelta
from typing import Any

from ci_gpu.baseline.figures import Figures
from ci_gpu.baseline.history import Shard, builds
from ci_gpu.baseline.rows import migrated_stretch
from ci_gpu.baseline.tables import MAX_RESULTS, pack_tests, unpack_tests
from ci_gpu.model.errors import UserError
from ci_gpu.model.units import MIB, format_size
from ci_gpu.recording.limits import MemoryLimit, TooLarge
from ci_gpu.recording.locks import try_lock, wait_until
from ci_gpu.report.formats.json_stream import JsonReader
from ci_gpu.report.formats.json_values import WrongType, from_json
from ci_gpu.settings.timeouts import BASELINE_LOCK_S

FORMAT = 2  # format 1 is read too; its reader would take today's least needs for enough
KIND = "ci-gpu baseline"
MAX_FILE_BYTES = 128 * MIB
PROBLEM_ENDING = ".problem"  # of a note, in place of a baseline, on why it could not be fetched
_MAX_PROBLEM_CHARACTERS = 1000
_KEPT_FOR = timedelta(days=90)  # a job that has not run for this long, by the newest run's date
_PLAIN_FIELDS = Shard._fields[: Shard._fields.index("job")]
_DAMAGE = (ValueError, TypeError, LookupError, AttributeError, RecursionError, zlib.error, WrongType)


class Missing(UserError):
    """There is no baseline yet."""


class Baseline:
    """A job's history is unpacked only when it is asked for."""

    def __init__(self, name: str) -> None:
        self.name = name  # for messages
        self._jobs: dict[tuple[str, str], dict[str, Any]] = {}

    @classmethod
    def parse(cls, name: str, data: bytes) -> "Baseline":
        """A baseline from the bytes of its file. Raises UserError."""
        baseline = cls(name)
        with _reading(name):
            if len(data) > MAX_FILE_BYTES:
                raise TooLarge(f"it is over {format_size(MAX_FILE_BYTES)}")
            document = _document(data)
            version = from_json(float, document.get("format"), "format")
            if version > FORMAT and (document.get("kind") == KIND or "jobs" in document):
                raise UserError(
                    f"{name} has baseline format {version:g}, and this ci-gpu reads {FORMAT}: upgrade it"
                )
            if document.get("kind") != KIND:
                raise UserError(f"{name} is no baseline of ci-gpu's")
            for job in document["jobs"]:
                kind = (from_json(str, job["key"], "key"), from_json(str, job["devices"], "devices"))
                if not all(isinstance(shard["start"], str) for shard in job["shards"]):
                    raise ValueError("a run's start is not text")
                baseline._jobs[kind] = job
        return baseline

    def kinds(self) -> list[tuple[str, str]]:
        """The key and the kind of device of each history."""
        return list(self._jobs)

    def shards(self, key: str, devices: str) -> list[Shard]:
        """Raises UserError."""
        if not (job := self._jobs.get((key, devices))):
            return []
        with _reading(self.name):
            tests = unpack_tests(job["tests"])
            fixtures = unpack_tests(job["fixtures"]) if "fixtures" in job else [{}] * len(tests)
            return [_shard_from(*parts) for parts in zip(job["shards"], tests, fixtures, strict=True)]

    def replace(self, key: str, devices: str, shards: Sequence[Shard]) -> None:
        """Sets a job's history, without the oldest runs if they would take it past what can be read."""
        while sum(max(len(shard.tests), len(shard.fixtures)) for shard in shards) > MAX_RESULTS:
            _, *later = builds(shards)
            if not later:
                raise TooLarge(f"a run of over {MAX_RESULTS:,} tests does not fit into a baseline")
            shards = [shard for build in later for shard in build]
        self._jobs[key, devices] = {
            "key": key,
            "devices": devices,
            "shards": list(map(_shard_members, shards)),
            "tests": pack_tests([shard.tests for shard in shards]),
            "fixtures": pack_tests(list(map(_fixtures_by_worker, shards))),
        }

    def to_bytes(self) -> bytes:
        with _reading(self.name):
            days = {
                kind: max(shard["start"][:10] for shard in job["shards"]) for kind, job in self._jobs.items()
            }
        try:
            oldest = str(min(date.fromisoformat(max(days.values())), date.today()) - _KEPT_FOR)
        except ValueError:  # another tool has dropped or rewritten the times
            oldest = ""
        jobs = [job for kind, job in sorted(self._jobs.items()) if not "" < days[kind] < oldest]
        return (
            json.dumps({"format": FORMAT, "kind": KIND, "jobs": jobs}, separators=(",", ":")).encode() + b"\n"
        )


def is_baseline(path: str) -> bool:
    """By its two ends, since a report can be large and another tool may have sorted the keys."""
    if not os.path.isfile(path):
        return os.path.isfile(path + PROBLEM_ENDING)  # one that could not be fetched
    with open(path, "rb") as file:
        head = file.read(256)
        file.seek(max(0, os.path.getsize(path) - 256))
        return f'"{KIND}"' in (head + file.read()).replace(b"\0", b"").decode(errors="replace")


def read_baseline(path: str) -> Baseline:
    """Raises UserError."""
    try:
        with open(path, "rb") as file:
            return Baseline.parse(path, file.read(MAX_FILE_BYTES + 1))
    except FileNotFoundError:
        with suppress(OSError), open(path + PROBLEM_ENDING, errors="replace") as note:
            raise UserError(note.read(_MAX_PROBLEM_CHARACTERS)) from None
        raise Missing(f"there is no baseline at {path} yet") from None
    except OSError as error:
        raise UserError(f"cannot read the baseline {path}: {error.strerror}") from None


@contextmanager
def changing(path: str) -> Iterator[Baseline]:
    """One process at a time, and a reader sees the old file or the new. Raises UserError."""
    path = os.path.realpath(path)
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with _locked(f"{path}.lock"):
            try:
                baseline = read_baseline(path)
            except Missing:
                baseline = Baseline(path)
            digest_before = hashlib.sha256(baseline.to_bytes()).digest()
            yield baseline
            data = baseline.to_bytes()
            if len(data) > MAX_FILE_BYTES:
                size = format_size(MAX_FILE_BYTES)
                raise TooLarge(f"the baseline {path} would grow past {size}; give some jobs another file")
            if hashlib.sha256(data).digest() != digest_before:
                _write(path, data)
    except OSError as error:
        raise UserError(f"cannot write the baseline {path}: {error.strerror}") from None


@contextmanager
def _locked(path: str) -> Iterator[None]:
    """The lock's file is removed afterwards, so whoever was waiting on it must open it again."""
    descriptor = -1

    def is_taken() -> bool:
        nonlocal descriptor
        # NFS locks only what is open for writing, which another user's file may not allow.
        flags = os.O_RDONLY if os.path.exists(path) and not os.access(path, os.W_OK) else os.O_RDWR
        descriptor = os.open(path, flags | os.O_CREAT, 0o666)
        if not (has_it := try_lock(descriptor, fcntl.LOCK_EX) and os.fstat(descriptor).st_nlink > 0):
            os.close(descriptor)
        return has_it

    if not wait_until(is_taken, BASELINE_LOCK_S):
        raise UserError(f"another process has held {path} for {BASELINE_LOCK_S} s")
    try:
        yield
    finally:
        os.unlink(path)
        os.close(descriptor)


def _write(path: str, data: bytes) -> None:
    folder, name = os.path.split(path)
    with tempfile.TemporaryDirectory(prefix=f".{name}.", dir=folder) as scratch:
        with open(new_path := os.path.join(scratch, name), "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if os.path.exists(path):
            os.chmod(new_path, os.stat(path).st_mode)
        os.replace(new_path, path)


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except TooLarge as error:
        raise TooLarge(f"the baseline {name} is too large ({error}); remove it to start anew") from None
    except _DAMAGE as error:
        raise UserError(f"the baseline {name} is damaged ({error}); remove it to start anew") from None


def _document(data: bytes) -> dict[str, Any]:
    """The file's JSON, read a job at a time so that the limits hold."""
    reader = JsonReader(io.BufferedReader(io.BytesIO(data)), MemoryLimit())
    if not reader.take("{"):
        raise ValueError("it is not a JSON object")
    document = {}
    for key in reader.keys():  # noqa: SIM118 - it is no dict
        if key == "jobs" and reader.take("["):
            document[key] = [reader.value() for _ in reader.items()]
        else:
            document[key] = reader.value()
    if reader.peek():
        raise ValueError("text follows its end")
    return document


def _fixtures_by_worker(shard: Shard) -> dict[str, Figures]:
    """A table has each name once."""
    return {f"{name} {fixture.worker}": fixture for name, fixture in shard.fixtures}


def _shard_members(shard: Shard) -> dict[str, Any]:
    members = {name: getattr(shard, name) for name in _PLAIN_FIELDS}
    phases = {name: _members(each) for name, each in shard.phases.items()}
    return members | {"job": _members(shard.job), "phases": phases, "tests": len(shard.tests)}


def _members(figures: Figures) -> dict[str, Any]:
    return {name: value for name, value in figures._asdict().items() if value is not None}


def _shard_from(members: dict[str, Any], tests: dict[str, Figures], fixtures: dict[str, Figures]) -> Shard:
    def stretch(figures: object, name: str) -> Figures:
        return migrated_stretch(from_json(Figures, figures, name), is_packed=bool(members.get("is_packed")))

    return Shard(
        **{name: from_json(Shard.__annotations__[name], members.get(name), name) for name in _PLAIN_FIELDS},
        job=stretch(members["job"], "job"),
        phases={name: stretch(each, name) for name, each in members["phases"].items()},
        tests=tests,
        fixtures=[(name.rpartition(" ")[0], fixture) for name, fixture in fixtures.items()],
    )
