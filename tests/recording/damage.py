"""Stored files in which one value has been swapped for a value of another type."""

import base64
import itertools
import json
import shutil
import zlib

from ci_gpu.recording.codec import seal
from tests.compatibility.interface import SAMPLES

SAMPLE = SAMPLES / "897173d"
OTHER_VALUES = (None, True, -1.5, "text", [[]], {"key": {}})


def _places(value, path=()):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*path, key), value[key]
            yield from _places(value[key], (*path, key))


class Swapper:
    """Makes every `stride`th of the possible swaps, counted over all the documents that it is given."""

    def __init__(self, other_values, stride):
        self._other_values = other_values
        self._stride = stride
        self._numbers = itertools.count()

    def swaps(self, document, seen, label=""):
        """Each place and a copy of the document with another value there. A list's objects count as one."""
        for path, value in _places(document):
            is_in_a_row = isinstance(path[-1], int)
            names = (key for key in path if isinstance(key, str))
            shape = (label, *names, len(path), is_in_a_row and path[-1])
            if shape in seen:
                continue
            seen.add(shape)
            for other in self._other_values:
                is_a_change = type(value) is not type(other) or isinstance(other, list | dict)
                if is_a_change and next(self._numbers) % self._stride == 0:
                    yield (label, path, other), _replaced(document, path, other)


def _replaced(document, path, value):
    """Copies only the lists and objects on the path, and shares the rest."""
    if not path:
        return value
    key, *rest = path
    copied = document.copy()
    copied[key] = _replaced(document[key], rest, value)
    return copied


def damaged_files(kind, folder, other_values, stride=1):
    """Writes each damaged file in turn. Yields what was swapped, and the commands that read it."""
    write_each = {"report": _reports, "baseline": _baselines, "recording": _recordings}[kind]
    return write_each(folder, Swapper(other_values, stride))


def _passing_run(folder):
    shutil.copy(SAMPLE / "recording/run-0001.jsonl", folder)
    return folder / "run-0001.jsonl"


def _reports(folder, swapper):
    path = folder / "report.json"
    report = json.loads((SAMPLE / "report.json").read_text())
    passed = report | {"state": "ended", "exit_status": 0, "verdict": None, "runs": report["runs"][:1]}
    commands = [
        ("rank", path, "--price-per-hour", "1"),
        ("overview", path, "--baseline", SAMPLE / "baseline.json"),
        ("compare", path, path, "--max-memory-growth", "1%"),
        ("baseline", "add", folder / "baseline.json", path),
    ]
    seen = set()
    for document in (passed, report):
        for where, swapped in swapper.swaps(document, seen):
            path.write_text(json.dumps(swapped))
            (folder / "baseline.json").unlink(missing_ok=True)
            yield where, commands


def _baselines(folder, swapper):
    path = folder / "baseline.json"
    run = _passing_run(folder)
    commands = [
        ("compare", path, run, "--max-memory-growth", "1%"),
        ("plan", path, "--shards", "2"),
        ("overview", run, "--baseline", path),
        ("report", run, "--baseline", path),
        ("baseline", "add", path, run),
    ]
    baseline = json.loads((SAMPLE / "baseline.json").read_text())
    [job] = baseline["jobs"]
    job["shards"][0] |= {"build_id": "earlier", "run_ids": ["earlier"]}
    for where, swapped in swapper.swaps(baseline, set()):
        path.write_text(json.dumps(swapped))
        yield where, commands
    tests = json.loads(zlib.decompress(base64.b64decode(job["tests"])))
    [table] = tests["tables"]
    for column in range(len(table)):
        for where, swapped in swapper.swaps(table[column], set(), f"column {column}"):
            changed = tests | {"tables": [[*table[:column], swapped, *table[column + 1 :]]]}
            _write_baseline(path, baseline, changed)
            yield where, commands
    for where, swapped in swapper.swaps(tests, set()):
        _write_baseline(path, baseline, swapped)
        yield where, commands


def _write_baseline(path, baseline, tests):
    packed = base64.b64encode(zlib.compress(json.dumps(tests).encode())).decode()
    path.write_text(json.dumps(baseline | {"jobs": [baseline["jobs"][0] | {"tests": packed}]}))


def _recordings(folder, swapper):
    recording = shutil.copytree(SAMPLE / "recording", folder / "recording")
    seen = set()
    for path in sorted(recording.iterdir(), reverse=True):
        segment = path.with_suffix(".jsonl")
        commands = [("report", segment, "--format", form) for form in ("html", "csv")]
        whole = path.read_bytes()
        lines = whole.splitlines(keepends=True)
        for line in lines:
            fields = json.loads(line)
            del fields["crc"]
            for where, swapped in swapper.swaps(fields, seen, fields.get("type", "delivery")):
                path.write_bytes(whole.replace(line, seal(swapped)))
                yield where, commands
        path.write_bytes(whole)
