import csv
import gzip
import json
import zipfile

import pytest

from ci_gpu.model.units import GIB
from tests.fleet.reports import device, report
from tests.support.recordings import Recording


@pytest.fixture
def rank(call, tmp_path):
    return lambda *flags: json.loads(call("rank", tmp_path, "--json", *flags)[0])


def column(rows, key):
    return [(row["name"], row[key]) for row in rows]


def test_the_three_orders(save, rank):
    save(report("idle", device(0, 3600, peak_gib=70)))
    save(report("roomy", device(3600, 0, peak_gib=5)))
    save(report("big", device(2700, 900, peak_gib=60), device(2700, 0, 900, peak_gib=70, uuid="GPU-1")))
    save(report("big", device(2700, 900, peak_gib=50), device(3600, 0, peak_gib=50, uuid="GPU-1")))
    assert column(rank()["jobs"], "idle_gpu_hours") == [("idle", 1), ("big", 0.5), ("roomy", 0)]
    by_memory = column(rank("--by", "memory")["jobs"], "unused_memory_bytes")
    assert by_memory == [("roomy", 75 * GIB), ("big", 30 * GIB), ("idle", 10 * GIB)]
    big = rank("--by", "cost", "--price-per-hour", "$2.50")["jobs"][0]
    assert [big[key] for key in ("runs", "cost", "idle_cost", "unknown_gpu_hours")] == [2, 10, 1.25, 0.25]


def test_unknown_is_never_zero(save, rank, call, tmp_path):
    save(report("blind", device(0, 0, 3600, peak_gib=None), faults=None))
    save(report("nulls", device(None, None, None, coverage=0.1), faults=None))
    jobs = rank()["jobs"]
    for key in ("idle_gpu_hours", "unused_memory_bytes", "cost"):
        assert [job[key] for job in jobs] == [None, None]
    assert [job["unknown_gpu_hours"] for job in jobs] == [1, 1]
    assert rank()["hosts"][0]["faults"] is None
    row = next(csv.DictReader(call("rank", tmp_path, "--format", "csv")[0].splitlines()))
    assert (row["idle_gpu_hours"], row["unknown_gpu_hours"]) == ("", "1.0")
    assert call("rank", tmp_path)[0].splitlines()[2].split()[:5] == ["blind", "1", "1.00", "unknown", "1.00"]


def test_a_table_says_when_it_is_cut_short(save, call, tmp_path):
    for name in "abc":
        save(report(name))
    title, _headers, *rows, _meanings = (
        call("rank", tmp_path, "--top", "2")[0].partition("\n\n")[0].splitlines()
    )
    assert (title, len(rows)) == ("Jobs by idle GPU-hours (the first 2 of 3)", 2)


def test_a_patchy_run_can_show_that_memory_was_used(save, rank):
    save(report("unit", device(peak_gib=10)))
    save(report("unit", device(peak_gib=75, coverage=0.1)))
    assert rank()["jobs"][0]["unused_memory_bytes"] == 5 * GIB


def test_hosts_by_faults(save, rank, call, tmp_path):
    save(report(host="sound"))
    save(report(host="buggy", faults=[{"blame": "application"}] * 3))
    save(report(host="sick", faults=[{"uuid": "GPU-0", "blame": "hardware"}]))
    hosts = [(host["name"], host["hardware_faults"], host["faults"]) for host in rank()["hosts"]]
    assert hosts == [("sick", 1, 1), ("buggy", 0, 3), ("sound", 0, 0)]
    assert "No fault was seen on 1 other host." in call("rank", tmp_path)[0]


def test_one_run_counts_once_in_all_its_forms(tmp_path, save, rank, call):
    Recording().samples([0] * 9).write(tmp_path / "early-copy")
    Recording().samples([0] * 36).end().write(tmp_path / "recording")
    alone = json.loads(call("report", tmp_path / "recording", "--format", "json")[0])
    save(alone)
    save({key: alone[key] for key in ("format", "duration_s", "job", "devices")})
    assert (column(rank()["jobs"], "idle_gpu_hours"), rank()["repeats"]) == ([("unit tests", 0.01)], 3)
    Recording(start_s=100).samples([0] * 36).end().write(tmp_path / "recording")
    save(json.loads(call("report", tmp_path / "recording", "--format", "json")[0]))
    assert [(job["runs"], job["idle_gpu_hours"]) for job in rank()["jobs"]] == [(2, 0.02)]


def test_runs_that_look_alike_are_told_apart_by_their_ids(tmp_path, rank):
    for name in "ab":
        Recording(run_id=name * 32).samples([0] * 36).end().write(tmp_path / name)
    assert rank()["jobs"][0]["runs"] == 2


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: ("\ufeff" + text).encode("utf-16-be"),
        lambda text: text.replace(": null", ": NaN").encode(),
        lambda text: text.replace('"unknown_s": 0', '"unknown_s": ""').encode(),
        lambda text: f"[{text}]".encode(),
        lambda text: text.replace(": 1800", ': "1800"').encode(),
        lambda text: text.replace('"format": 1', '"format": 1.0, "later": {}').encode(),
    ],
)
def test_other_tools_spellings(tmp_path, rank, rewrite):
    (tmp_path / "REPORT.JSON").write_bytes(rewrite(json.dumps(report("é"), indent=2, ensure_ascii=False)))
    assert column(rank()["jobs"], "idle_gpu_hours") == [("é", 0.5)]


@pytest.mark.parametrize(("name", "indent"), [("all.json", 2), ("all.jsonl", None)])
def test_reports_joined_into_one_file(tmp_path, call, name, indent):
    texts = [json.dumps(report(job), indent=indent) + "\n" for job in "ab"]
    (tmp_path / name).write_bytes(b"".join(text.encode("utf-8-sig" if indent else "utf-8") for text in texts))
    jobs = json.loads(call("rank", tmp_path / name, "--json")[0])["jobs"]
    assert column(jobs, "idle_gpu_hours") == [("a", 0.5), ("b", 0.5)]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "it is empty"),
        (b'{"format": 1, "dur', "not JSON"),
        (gzip.compress(b"{}"), "unpack it"),
        (b"[" * 100_000, "not JSON"),
        (b"[]", "it is empty"),
        (b"[7]", "expected an object"),
        (b'{"devices": []}', "lacks 'duration_s'"),
        (json.dumps(report(format=2)).encode(), "format 2"),
        (json.dumps(report("x", device(idle_s=-1))).encode(), "devices[0].idle_s"),
        (json.dumps(report("x", device(idle_s="a lot"))).encode(), "devices[0].idle_s"),
        (json.dumps(report(job="x")).encode(), "got `str` - at `$.job`"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_and_skipped(tmp_path, save, call, content, cause):
    (tmp_path / "bad.json").write_bytes(content)
    call("rank", tmp_path, status=1)
    save(report())
    out, err = call("rank", tmp_path, "--json")
    assert f"skipped {tmp_path / 'bad.json'}" in err
    assert cause in err
    assert [len(json.loads(out)[key]) for key in ("jobs", "skipped")] == [1, 1]


@pytest.mark.parametrize("form", ["text", "markdown", "csv", "json"])
def test_names_stay_text_and_simulated_runs_are_labelled(program, save, form):
    name = "=cmd|<img src=x>\n::error::\x1b[2J##[group]\ud800"
    path = save(report(name, device(vendor="simulated"), host="::error::x", faults=[{}]))
    out = program.run("rank", path, save(report(name)), "--format", form).stdout
    assert "##[" not in out
    assert "\x1b" not in out
    assert not any(line.lstrip().startswith("::") for line in out.splitlines())
    if form == "json":
        assert sorted(job["simulated"] for job in json.loads(out)["jobs"]) == [False, True]
    elif form == "csv":
        jobs = [row for row in csv.DictReader(out.splitlines()) if row["kind"] == "job"]
        assert sorted((job["name"][:2], job["simulated"]) for job in jobs) == [
            ("'=", ""),
            ("'=", "simulated"),
        ]
    else:
        assert out.count("SIMULATED =cmd") == 1
        assert form == "text" or ("<img" not in out and "cmd|" not in out)


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_an_archive_with_one_name_twice_loses_neither(tmp_path, rank):
    with zipfile.ZipFile(tmp_path / "artifact.zip", "w") as archive:
        for name in ("a", "b"):
            archive.writestr("ci-gpu.json", json.dumps(report(name)))
    assert sorted(row["name"] for row in rank()["jobs"]) == ["a", "b"]
