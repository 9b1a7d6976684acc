"""Small files that unpack to huge ones are refused, by a process that may have only 1 GiB.

Reaching some limits takes seconds. Without --long, the tests of those divide the program's limits by 16.
"""

import base64
import gzip
import io
import json
import random
import resource
import subprocess
import sys
import tarfile
import zipfile
import zlib

import pytest

from ci_gpu.baseline.figures import Figures
from ci_gpu.baseline.storage import file as baseline_file
from ci_gpu.baseline.storage.file import Baseline, edit_baseline, read_baseline
from ci_gpu.model.errors import UserError
from ci_gpu.model.records import Note
from ci_gpu.model.units import GIB, MIB
from ci_gpu.recording.codec import encode
from ci_gpu.recording.limits import MemoryLimit, TooLarge
from ci_gpu.report.formats import json_reader, json_report
from ci_gpu.report.formats.json_stream import JsonFile
from tests.recording.damage import SAMPLE

RUN = SAMPLE / "recording" / "run-0001.jsonl"
REPORT = b'{"duration_s":1,"devices":[]'
KIND = ("tests/unit", "NVIDIA H100 80GB HBM3")
WITH_DIVIDED_LIMITS = """
from ci_gpu.baseline.storage import file, tables
from ci_gpu.cli.main import console
from ci_gpu.recording import limits
from ci_gpu.report.formats import json_stream

file.MAX_FILE_BYTES //= {divisor}
tables.MAX_RESULTS //= {divisor}
tables._MAX_UNPACKED_BYTES //= {divisor}
limits.MAX_GROWTH_BYTES //= {divisor}
json_stream._MAX_STRING_BYTES //= {divisor}
json_stream.JsonFile.__init__.__defaults__ = (json_stream._MAX_VALUE_ITEMS // {divisor},)
console()
"""


@pytest.fixture
def divisor(request):
    return 1 if request.config.getoption("--long") else 16


def cap_memory():
    resource.setrlimit(resource.RLIMIT_AS, (GIB, GIB))


def run_capped(program, *args, divisor=1, status=0):
    """Runs the program in a new process, since a used heap would hide its growth."""
    command = [sys.executable, "-c", WITH_DIVIDED_LIMITS.format(divisor=divisor), *args]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    process = subprocess.Popen(command, env=program.env, cwd=program.cwd, preexec_fn=cap_memory, **pipes)
    return program.finish(process, status)


def gzipped(*parts):
    """A part is bytes, or bytes and how often they come. Joined gzip members are one file."""
    pairs = [part if isinstance(part, tuple) else (part, 1) for part in parts]
    return b"".join(gzip.compress(data) * count for data, count in pairs)


def long_id():
    return b'{"id":"%s"},' % (b"x" * MIB)


def long_notes():
    return b"".join(encode(number, Note(1, "x" * 500_000)) for number in (100, 101))


def tar_header(size_bytes, kind=tarfile.REGTYPE):
    header = tarfile.TarInfo("weights.bin")
    header.size = size_bytes
    header.type = kind
    return header.tobuf(tarfile.GNU_FORMAT)


ARCHIVES = {
    "devices.json.gz": (
        lambda: gzipped(b'{"duration_s":1,"devices":[', b"{}," * 900_000, b"{}]}"),
        "length <= 100000",
    ),
    "header.tgz": (lambda: gzipped(tar_header(2 * GIB, tarfile.XHDTYPE), (bytes(MIB), 2048)), "header in it"),
    "other.tgz": (lambda: gzipped(tar_header(9 * GIB), (bytes(MIB), 9)), "8.0 GiB of other files"),
}
# The start, a piece of about 1 MiB and how often it comes, the message, and the limit in MiB.
SLOW_ARCHIVES = {
    "text.json.gz": ('{"a":"😀'.encode(), lambda: b"x" * MIB, 300, "larger than {} MiB", 32),
    "ids.json.gz": (REPORT + b',"tests":[', long_id, 500, "over {} MiB of memory", 384),
    "run-0001.jsonl.gz": (RUN.read_bytes(), long_notes, 500, "over {} MiB of memory", 384),
}


def why_rank_skips(program, name, data, divisor=1):
    (program.cwd / name).write_bytes(data)
    done = run_capped(program, "rank", "--json", name, SAMPLE / "report.json", divisor=divisor)
    ranked = json.loads(done.stdout)
    assert [job["key"] for job in ranked["jobs"]] == ["tests/unit"]
    [skipped] = ranked["skipped"]
    return skipped


@pytest.mark.parametrize("name", ARCHIVES)
def test_rank_skips_what_is_too_large_and_reads_the_rest(program, name):
    make, words = ARCHIVES[name]
    assert words in why_rank_skips(program, name, make())


def test_rank_skips_a_list_of_too_many_items(program, divisor):
    data = gzipped(b'{"devices":[', (b"{}," * 350_000, 300))
    assert f"{2_000_000 // divisor:,} items" in why_rank_skips(program, "items.json.gz", data, divisor)


@pytest.mark.parametrize("name", SLOW_ARCHIVES)
def test_rank_skips_what_takes_too_much_memory_and_reads_the_rest(program, name, divisor):
    start, make_piece, count, words, limit_mib = SLOW_ARCHIVES[name]
    data = gzipped(start, (make_piece(), count // divisor))
    assert words.format(limit_mib // divisor) in why_rank_skips(program, name, data, divisor)


@pytest.mark.parametrize(
    ("start", "item"), [(b'{"devices":[', b"{},"), (b"{", b'"a":0,')], ids=["items", "keys"]
)
def test_a_lists_items_and_an_objects_keys_are_both_counted(start, item):
    """The count goes on from one read to the next."""
    file = JsonFile(io.BytesIO(start + item * 200_000), MemoryLimit(), long_lists=(), max_value_items=100_000)
    with pytest.raises(TooLarge, match="100,000 items"):
        dict(next(file.objects()))


def test_a_zip_that_cannot_be_unpacked_piece_by_piece_is_refused(program):
    with zipfile.ZipFile(program.cwd / "a.zip", "w", zipfile.ZIP_BZIP2) as zipped:
        zipped.write(SAMPLE / "report.json", "report.json")
    with zipfile.ZipFile(program.cwd / "b.zip", "w") as zipped:
        for number in range(300):
            zipped.writestr(str(number).ljust(60_000, "x"), "")
    said = program.run("rank", "a.zip", "b.zip", SAMPLE / "report.json").stderr
    assert "another method than deflate" in said
    assert "list of files is over 16 MiB" in said


@pytest.mark.parametrize(
    ("limit", "words"), [("MAX_REPORTS", "over 3 reports"), ("MAX_TESTS", "over 3 tests")]
)
def test_reports_and_tests_are_counted_over_a_whole_file(tmp_path, monkeypatch, limit, words):
    monkeypatch.setattr(json_reader, limit, 3)
    path = tmp_path / "many.json"
    path.write_bytes((REPORT + b',"tests":[{"id":"a"}]}') * 4)
    with path.open("rb") as stream:
        reports = json_report.read(stream)
        assert [len(next(reports).tests) for _ in range(3)] == [1, 1, 1]
        with pytest.raises(UserError, match=words):
            next(reports)


def baseline_with(tests_text):
    baseline = json.loads((SAMPLE / "baseline.json").read_text())
    baseline["jobs"][0]["tests"] = base64.b64encode(zlib.compress(tests_text, 1)).decode()
    return json.dumps(baseline).encode()


BASELINES = {
    "results": (
        lambda: baseline_with(b'{"ids":["a"],"tables":[[[' + b"0," * 1_600_000 + b"0]]]}"),
        "over 1,500,000 results",
    ),
    "shards": (lambda: baseline_with(b'{"tables":[' + b"[[]]," * MIB), "over 20,000 shards"),
}


def why_compare_cannot_tell(program, data, divisor=1):
    path = program.cwd / "baseline.json"
    path.write_bytes(data)
    done = run_capped(program, "compare", path, RUN, "--max-memory-growth", "1%", divisor=divisor, status=3)
    path.unlink()
    assert "is too large" in done.stderr
    return done.stderr


@pytest.mark.parametrize("name", BASELINES)
def test_compare_cannot_tell_by_a_baseline_that_is_too_large(program, name):
    make, words = BASELINES[name]
    assert words in why_compare_cannot_tell(program, make())


def test_compare_cannot_tell_by_a_baseline_that_unpacks_to_too_much(program, divisor):
    data = baseline_with(b'{"ids":[' + b"[]," * (45 * MIB // divisor))
    assert f"unpack to over {128 // divisor} MiB" in why_compare_cannot_tell(program, data, divisor)


def test_compare_cannot_tell_by_a_baseline_whose_items_take_too_much_memory(program, divisor):
    data = baseline_with(b'{"ids":[[' + b"[]," * (30 * MIB // divisor))
    assert f"over {384 // divisor} MiB of memory" in why_compare_cannot_tell(program, data, divisor)


def test_compare_cannot_tell_by_a_baseline_whose_file_is_too_long(program, divisor):
    limit_mib = 128 // divisor
    data = b'{"kind":"ci-gpu baseline"'.ljust(limit_mib * MIB + 1)
    assert f"it is over {limit_mib} MiB" in why_compare_cannot_tell(program, data, divisor)


def history(test_count, run_count):
    """Runs whose ids and noisy figures compress no better than real ones."""
    [shard] = read_baseline(str(SAMPLE / "baseline.json")).shards(*KIND)
    chance = random.Random(1)
    usual = {
        f"tests/kernels/test_attention_{n // 500}.py::test_paged[{chance.getrandbits(64):x}-float16-{n}]": (
            chance.lognormvariate(0, 2),
            chance.uniform(0.5, 70) * GIB,
        )
        for n in range(test_count)
    }

    def noisy(time_s, size_bytes):
        need_bytes = int(size_bytes * chance.gauss(1, 0.01))
        return Figures(None, time_s * chance.gauss(1, 0.1), None, None, need_bytes, "exact")

    return [
        shard._replace(
            build_id=str(run),
            start=f"2026-01-{run + 1:02}T00:00:00Z",
            tests={name: noisy(*figures) for name, figures in usual.items()},
        )
        for run in range(run_count)
    ]


def test_ten_runs_of_50000_tests_take_under_10_mib_and_are_within_the_limits(program, divisor):
    test_count = 50_000 // divisor
    baseline = Baseline("large")
    baseline.replace(*KIND, history(test_count, 10))
    assert (program.cwd / "baseline.json").write_bytes(baseline.to_bytes()) < 10 * MIB // divisor
    plan = json.loads(run_capped(program, "plan", "baseline.json", "--json", divisor=divisor).stdout)
    assert sum(len(size["tests"]) for size in plan["sizes"]) == test_count


def test_a_baseline_is_never_written_past_its_limits(tmp_path, monkeypatch):
    path = tmp_path / "baseline.json"
    monkeypatch.setattr(baseline_file, "MAX_RESULTS", 25)
    with edit_baseline(str(path)) as baseline:
        baseline.replace(*KIND, history(10, 4))
    assert [shard.build_id for shard in read_baseline(str(path)).shards(*KIND)] == ["2", "3"]
    written = path.read_bytes()
    shards = history(10, 1)
    monkeypatch.setattr(baseline_file, "MAX_FILE_BYTES", len(written))
    with pytest.raises(UserError, match="would grow past"), edit_baseline(str(path)) as baseline:
        baseline.replace("another job", KIND[1], shards)
    assert path.read_bytes() == written
