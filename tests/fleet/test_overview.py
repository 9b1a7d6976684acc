"""One page for a build, and the fleet over time."""

import gzip
import io
import json
import tarfile
import zipfile

import pytest

from ci_gpu.fleet import archives
from ci_gpu.settings.prices import parse_prices
from tests.baseline.runs import needs, run
from tests.fleet.reports import device
from tests.support.recordings import Recording, on

VERDICT = {"cause": "out_of_memory", "retry": False, "message": 'Test "<b>x" ran out of memory.'}


def job(key, *tests, idle_s=0, job=None, **keys):
    about = {"url": f"https://ci.example/{key}", "build_id": "b"} | (job or {})
    return run(*tests, key=key, job=about, devices=[device(3600 - idle_s, idle_s)], **keys)


@pytest.fixture
def build(call, save, tmp_path):
    call(
        "baseline", "add", tmp_path / "main", save(run(needs("a", 10), key="grows")), save(run(key="thrifty"))
    )
    reports = [
        job("thrifty"),
        job("grows", needs("a", 13.1), idle_s=900),
        job("idles", idle_s=3600),
        job("broken", exit_status=1, verdict=VERDICT),
        job("flaky", exit_status=1, job={"attempt": 1}),
        job("flaky", job={"attempt": 2}),
    ]
    paths = list(map(save, reports))
    return lambda *flags: call(
        "overview", *paths, "--baseline", tmp_path / "main", "--price-per-hour", "H100=2", *flags
    )[0]


@pytest.mark.parametrize("form", ["text", "markdown", "html"])
def test_failures_come_first_then_changes_then_waste(build, form):
    page = build("--format", form)
    assert "5 GPU jobs, 1 failed: 6.00 GPU-hours, 1.25 of them idle; cost 12.00, 2.50 of it idle." in page
    places = [page.index(words) for words in ("ran out of memory", "needs 31% more memory", "most waste")]
    assert places == sorted(places)
    waste = page[places[-1] :]
    assert waste.index("https://ci.example/idles") < waste.index("https://ci.example/grows")
    assert form == "text" or "<b>x" not in page


def test_as_json(build):
    page = json.loads(build("--json"))
    assert [(each["key"], each["verdict"]["cause"]) for each in page["failures"]] == [
        ("broken", "out_of_memory")
    ]
    assert (page["changes"][0]["key"], page["changes"][0]["change_count"]) == ("grows", 1)
    assert (page["total"]["gpu_hours"], page["total"]["cost"], page["jobs"][0]["key"]) == (6, 12, "idles")


@pytest.mark.parametrize("url", ["javascript:alert(1)", 'https://a.example/)[x](y"><script>'])
@pytest.mark.parametrize("form", ["markdown", "html"])
def test_an_address_cannot_act_on_the_page(call, save, url, form):
    page = call("overview", save(job("[a](b)", job={"url": url})), "--format", form)[0]
    assert not any(words in page for words in ("javascript:", "<script", "[x]"))
    assert form == "html" or "[a](b)" not in page


@pytest.mark.parametrize(
    ("name", "price"),
    [
        ("NVIDIA H100 80GB HBM3", 4.2),
        ("NVIDIA H100 PCIe", 3),
        ("NVIDIA H100 80GB HBM3 MIG 3g.40gb", 1.8),
        ("NVIDIA H100 80GB HBM3 MIG 1c.3g.40gb", 0.6),
        ("NVIDIA H100 80GB HBM3 MIG 1g.20gb", 1),
        ("NVIDIA A30 MIG 2g.12gb", 0.5),
        ("NVIDIA L4", 0.7),
        ("NVIDIA L40S", None),
    ],
)
def test_a_price_for_each_model(name, price):
    prices = parse_prices("h100 = $4.20, H100 PCIe=3,L4=0.70,A30=1,1g.20gb=1")
    assert prices.per_hour(name) == pytest.approx(price)
    assert parse_prices("L4=1,2.5").per_hour(name) == (1 if name == "NVIDIA L4" else 2.5)


def test_rank_goes_by_key_and_by_week_since_a_date(call, save):
    days = ("2026-02-01", "2026-03-01", "2026-03-02", "2026-03-08")
    paths = [
        save(run(key=f"ci/unit ({at % 2})", job={"start": f"{day}T23:00:00Z"})) for at, day in enumerate(days)
    ]
    ranked = json.loads(call("rank", *paths, "--since", "2026-03-01", "--json")[0])
    assert [(row["name"], row["key"], row["runs"]) for row in ranked["jobs"]] == [
        ("unit", "ci/unit (1)", 2),
        ("unit", "ci/unit (0)", 1),
    ]
    assert [(row["week"], row["gpu_hours"]) for row in ranked["weeks"]] == [
        ("2026-02-23", 1),
        ("2026-03-02", 2),
    ]
    assert "By week" in call("rank", *paths, "--format", "html")[0]
    recent = save(run())
    assert [
        len(json.loads(call("rank", recent, "--since", age, "--json")[0])["jobs"])
        for age in ("5w", "4 weeks")
    ] == [1, 0]


def test_rank_gives_the_causes_of_idleness(call, tmp_path):
    Recording(2).samples([0] * 90, host=on("cicc", 8)).samples([0] * 18, host={}).end().write(tmp_path)
    [row] = json.loads(call("rank", tmp_path, "--json")[0])["jobs"]
    assert row["idle_gpu_hours_by_cause"] == pytest.approx(
        {"cpu": 0.05, "disk": 0, "network": 0, "waiting": 0.01, "unknown": 0}
    )
    assert "cpu (0.05 h)" in call("rank", tmp_path)[0]


def test_archives_are_opened_within_a_limit(call, tmp_path, monkeypatch):
    def data(key):
        return json.dumps(run(key=key)).encode()

    folder = tmp_path / "artifacts"
    [segment] = Recording().samples([0] * 3).end().write(tmp_path / "recording")
    folder.mkdir()
    (folder / "a.json.GZ").write_bytes(gzip.compress(data("gz")))
    with zipfile.ZipFile(folder / "b.zip", "w", zipfile.ZIP_DEFLATED) as zipped:
        zipped.writestr("../../outside.json", data("zip"))
        zipped.writestr("deep/inner.json.gz", gzip.compress(data("nested")))
        zipped.write(segment.path, "recording/run-0001.jsonl")
    with tarfile.open(folder / "c.tar.gz", "w:gz") as tar:
        entry = tarfile.TarInfo("report.json")
        entry.size = len(text := data("tar"))
        tar.addfile(entry, io.BytesIO(text))
    (folder / "cut.zip").write_bytes((folder / "b.zip").read_bytes()[:99])
    (folder / "huge.gz").write_bytes(gzip.compress(b" " * 3_000_000))
    monkeypatch.setattr(archives, "MAX_UNPACKED_BYTES", 1 << 20)
    ranked = json.loads(call("rank", folder, "--json")[0])
    assert sorted(row["key"] for row in ranked["jobs"]) == ["gz", "nested", "tar", "unit tests", "zip"]
    assert [
        "cut.zip: cannot unpack" in ranked["skipped"][0],
        "unpacks to over 1 MiB" in ranked["skipped"][1],
    ] == [True] * 2


@pytest.mark.parametrize("form", ["text", "markdown", "html"])
def test_what_may_hide_a_failure_is_named_before_anything_else(call, save, tmp_path, form):
    (tmp_path / "broken.json").write_text(json.dumps(job("broken", exit_status=1))[:99])
    paths = [save(job("fine")), save(job("vanished", exit_status=None)), tmp_path / "broken.json"]
    top = call("overview", *paths, "--format", form)[0].partition("most waste")[0]
    assert "2 GPU jobs, none known to have failed, 1 with an unknown end, 1 file not read" in top
    assert ("vanished" in top, "broken.json" in top) == (True, True)
    assert "1 GPU job, none failed:" in call("overview", paths[0], "--format", form)[0]


@pytest.mark.parametrize(
    ("name", "flags", "start"),
    [
        ("new/page.HTML", (), "<!doctype html>"),
        ("page.md", (), "1 GPU job"),
        ("page.json", (), "{"),
        ("page.txt", ("--format", "html"), "<!doctype html>"),
    ],
)
def test_the_output_gets_the_format_of_its_ending(call, save, tmp_path, name, flags, start):
    path = save(job("unit"))
    for _ in range(2):  # the second replaces the first
        assert call("overview", path, "--output", tmp_path / name, *flags)[0] == ""
    assert (tmp_path / name).read_text().startswith(start)


def test_the_output_never_replaces_a_report(call, save):
    path = save(job("unit"))
    assert "it holds a job's report" in call("overview", path, "-o", path, status=1)[1]
    assert "1 GPU job" in call("overview", path)[0]


@pytest.mark.parametrize(
    ("outcome", "ends"),
    [("passed", "none known to have failed, 1 with an unknown end"), ("failed", "1 failed")],
)
def test_a_killed_sampler_alone_is_an_unknown_end_and_no_failure(call, tmp_path, outcome, ends):
    Recording().samples([50] * 5, 9).test("t", 1, 2, outcome).write(tmp_path / "recording")
    path = tmp_path / "job.json"
    call("report", tmp_path / "recording", "--output", path)
    for source in (path, tmp_path / "recording"):
        assert f"1 GPU job, {ends}:" in call("overview", source)[0]
