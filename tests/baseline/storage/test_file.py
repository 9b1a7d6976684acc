"""`ci-gpu baseline add`, and the file that it keeps."""

import base64
import json
import shutil
import subprocess
import sys
import zlib

import pytest

from ci_gpu.baseline.figures import FIGURES, Figures
from ci_gpu.baseline.history import added_up, builds
from ci_gpu.baseline.storage.columns import from_columns, to_columns
from ci_gpu.baseline.storage.file import read_baseline
from ci_gpu.baseline.storage.tables import pack_tests, unpack_tests
from ci_gpu.model.units import GIB, MIB
from tests.baseline.runs import needs, run
from tests.fleet.reports import device
from tests.support.program import ROOT
from tests.support.recordings import Recording

H100 = "NVIDIA H100"


@pytest.fixture
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("kept") / "baseline.json"


@pytest.fixture
def add(call, save, path):
    return lambda *reports, **options: call("baseline", "add", path, *map(save, reports), **options)[1]


def runs_in(path, key="ci/unit", devices=H100):
    return list(map(added_up, builds(read_baseline(str(path)).shards(key, devices))))


def test_it_keeps_the_last_ten_runs_once_each_and_old_tests_drop_out(add, path):
    reports = [run(needs(f"test_{number}", 1)) for number in range(12)]
    add(*reversed(reports[5:]))
    add(*reports, reports[-1])
    before = path.read_bytes()
    assert "added 0 runs" in add(*reports)
    assert path.read_bytes() == before
    assert [list(each.tests) for each in runs_in(path)] == [[f"test_{number}"] for number in range(2, 12)]
    assert list(path.parent.iterdir()) == [path]


def test_each_key_and_kind_of_device_has_its_own_history_until_it_is_long_gone(add, path):
    add(run(), run(key="other"), run(devices=[device(name="NVIDIA L4")]), run(simulated=True))
    add(run(key="retired", job={"start": "2020-01-01T00:00:00Z"}))
    kinds = [("ci/unit", H100), ("ci/unit", "NVIDIA L4"), ("ci/unit", f"simulated {H100}"), ("other", H100)]
    assert read_baseline(str(path)).history_keys() == kinds


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"exit_status": 1}, "the run failed"),
        ({"exit_status": None}, "is not known to have passed"),
        ({"state": "killed"}, "lost its sampler"),
        ({"unfinished_tests": ["a"]}, "left 1 test unfinished"),
    ],
)
def test_only_a_run_that_is_known_to_have_passed_goes_in(call, add, save, path, keys, words):
    assert words in add(run(**keys))
    call("baseline", "add", "--strict", path, save(run(**keys)), status=1)
    assert not path.exists()


def shard(name, *tests, attempt=1, **keys):
    return run(*tests, job={"build_id": "b", "shard": name, "attempt": attempt}, **keys)


@pytest.mark.parametrize("names", [("one", "two"), (None, None)])
def test_shards_add_up_and_a_later_attempt_replaces_an_earlier(add, path, names):
    add(shard(names[0], needs("a", 1), duration_s=10), shard(names[1], needs("b", 2), duration_s=20))
    add(shard(names[1], needs("b", 3), attempt=2, duration_s=25))
    add(shard(names[1], needs("b", 9)))
    [whole] = runs_in(path)
    assert whole.job.duration_s == 35
    assert {name: each.memory_need_bytes for name, each in whole.tests.items()} == {"a": GIB, "b": 3 * GIB}


def test_a_build_with_a_failed_shard_is_no_run_unless_that_was_made_good(add, path):
    reports = [shard("one", needs("a", 1)), shard("two", exit_status=1)]
    assert "did not all pass" in add(*reports)
    assert not path.exists()
    add(*reports, shard("two", needs("b", 1), attempt=2))
    assert list(runs_in(path)[0].tests) == ["a", "b"]


def test_a_tests_need_is_kept_for_each_device(add, path):
    both = needs("a", 5, uuid="GPU-0", memory_needs_bytes={"GPU-0": GIB, "GPU-1": 5 * GIB})
    add(
        run(
            both,
            needs("b", 2, uuid="GPU-1"),
            needs("c", 2, uuid="GPU-0"),
            devices=[device(), device(uuid="GPU-1")],
        )
    )
    assert [each.held_bytes for each in runs_in(path)[0].tests.values()] == [
        (GIB, 5 * GIB),
        (0, 2 * GIB),
        (2 * GIB,),
    ]


# Adds each report in a process of its own. They are forked after the imports, so they start together.
ADD_AT_ONCE = """
import multiprocessing, os, sys
import ci_gpu.cli.history.baseline
from ci_gpu.cli.main import main

def add(report):
    barrier.wait()
    sys.exit(main(["baseline", "add", path, report], os.environ))

path, *reports = sys.argv[1:]
forking = multiprocessing.get_context("fork")
barrier = forking.Barrier(len(reports))
adders = [forking.Process(target=add, args=[report]) for report in reports]
for adder in adders:
    adder.start()
for adder in adders:
    adder.join()
sys.exit(any(adder.exitcode for adder in adders))
"""


def test_jobs_that_add_at_once_lose_nothing(program, save, path):
    reports = [save(run(key=f"job {n % 4}")) for n in range(12)]
    command = [sys.executable, "-c", ADD_AT_ONCE, path, *reports]
    program.finish(subprocess.Popen(command, env=program.env, cwd=program.cwd, stderr=subprocess.PIPE))
    assert [len(runs_in(path, f"job {n}")) for n in range(4)] == [3] * 4


def with_text_for_a_size(text):
    document = json.loads(text)
    tests = json.loads(zlib.decompress(base64.b64decode(document["jobs"][0]["tests"])))
    tests["tables"][0][2] = ["1"]
    document["jobs"][0]["tests"] = base64.b64encode(zlib.compress(json.dumps(tests).encode())).decode()
    return json.dumps(document)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda text: text[:-40], "is damaged"),
        (lambda text: "", "is damaged"),
        (lambda text: text[:-14] + "AAAAAAAA" + text[-6:], "is damaged"),
        (lambda text: text.replace('"format":2', '"format":3'), "baseline format 3"),
        (lambda text: '{"kind": "ci-gpu baseline", "format": 3}', "baseline format 3"),
        (with_text_for_a_size, "is damaged"),
        (lambda text: json.dumps(run()), "is no baseline"),
    ],
)
def test_a_file_that_cannot_be_used_is_left_as_it_is_and_fails_only_a_gate(
    call, path, tmp_path, spoil, words
):
    recording = tmp_path / "recording"
    Recording().samples([50] * 20, 4).test("a", 1, 9).end().write(recording)
    call("baseline", "add", path, recording)
    path.write_text(spoiled := spoil(path.read_text()))
    summary, _ = call("report", recording, "--baseline", path)
    assert words in " ".join(summary.split())
    assert words in call("baseline", "add", path, recording)[1]
    assert words in call("check", recording, "--baseline", path, "--max-memory-growth", "5%", status=3)[1]
    assert path.read_text() == spoiled


def test_a_damaged_file_does_not_fail_the_job_itself(simulated, path):
    path.write_text("{")
    summary = simulated.run("run", "--baseline", path, "--", "sleep", "0.5").stderr
    assert "is damaged" in " ".join(summary.split())
    assert path.read_text() == "{"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_was_sorted_and_saved_on_windows_opens(call, add, save, path, encoding):
    add(run(needs("é", 1), key="ключ"))
    text = json.dumps(json.loads(path.read_text()), indent=2, sort_keys=True, ensure_ascii=False)
    path.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    call("compare", path, save(run(needs("é", 2), key="ключ")), "--max-memory-growth", "5%", status=1)


def test_every_figure_with_a_column_comes_back():
    examples = {
        "bytes": 3 * MIB,
        "sizes": (0, MIB),
        "count": 7,
        "counts": (0, 1),
        "number": 0.25,
        "text": "word",
    }
    test = Figures(**{name: examples[figure.column] for name, figure in FIGURES.items() if figure.column})
    assert unpack_tests(pack_tests([{"a": test}, {}])) == [{"a": test}, {}]


def test_large_tables_are_streamed_with_the_same_result(monkeypatch):
    shards = [{"a": Figures(duration_s=1.5), "b": Figures(MIB, memory_basis="device")}, {"b": Figures()}]
    assert unpack_tests(pack_tests(shards)) == shards
    monkeypatch.setattr("ci_gpu.baseline.storage.tables._MOST_BYTES_AT_ONCE", 0)
    monkeypatch.delattr("msgspec.json.decode")
    assert unpack_tests(pack_tests(shards)) == shards


def test_a_figure_that_is_younger_than_a_table_is_unknown_in_it():
    test = Figures(duration_s=1.5, memory_own_bytes=MIB, outcome="passed", memory_lasting_bytes=MIB)
    older_columns = to_columns([test])[:10]
    assert list(from_columns(older_columns)) == [test._replace(memory_lasting_bytes=None)]


def test_a_file_of_format_1_opens_whole_and_takes_more(add, path):
    shutil.copy(ROOT / "tests/baseline/format-1.json", path)
    add(run(needs("a", 1), job={"start": "2026-01-03T00:00:00Z"}))
    first, second, _ = runs_in(path)
    assert (first.job.duration_s, first.phases["build"].duration_s, second.job_count) == (3600, 7, 2)
    assert first.tests == {
        "a": Figures(None, 5, None, None, GIB, "exact", held_bytes=(GIB,), held_basis="live"),
        "b": Figures(None, 0.25, None, None, 2 * GIB, "lower_bound", None, None, (GIB, 8 * GIB), "live"),
    }


def test_a_file_of_format_2_opens_whole():
    [shard] = read_baseline(str(ROOT / "tests/baseline/format-2.json")).shards("ci/unit", H100)
    test = shard.tests["a"]
    assert (test.duration_s, test.memory_need_bytes, test.held_bytes) == (5, 3 * GIB, (4 * GIB,))
    assert (test.memory_own_bytes, test.memory_kept_bytes) == (2 * GIB, 512 * MIB)
    assert dict(shard.fixtures)["model"].memory_kept_bytes == 5 * GIB
