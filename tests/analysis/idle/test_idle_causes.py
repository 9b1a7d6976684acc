"""From samples of the host to causes, stretches and totals."""

import csv
import io
import json

import pytest

from ci_gpu.analysis.build_report import build_report
from ci_gpu.analysis.idle.cause import idle_cause
from ci_gpu.model.metrics import HostSample
from ci_gpu.model.units import GIB, KIB, MIB, NS_PER_S
from ci_gpu.report.formats import html, json_report, markdown, terminal
from ci_gpu.report.formats.csv_report import write_csv
from ci_gpu.settings.declarations import Settings
from tests.support.recordings import QUIET_HOST, Recording, on, rendered, summarize

COMPILING = on("cicc", 7.9, disk_written_bytes_per_s=8 * MIB)
DOWNLOADING = on("pip", 0.2, network_received_bytes_per_s=20 * MIB, disk_written_bytes_per_s=20 * MIB)
NO_OWN_NETWORK = {"network_received_bytes_per_s": None, "network_sent_bytes_per_s": None}
LOUD_HOST = NO_OWN_NETWORK | {"shared_network_bytes_per_s": 20 * MIB}
NO_DISK = {"disk_read_bytes_per_s": None, "disk_written_bytes_per_s": None, "disk_wait_percent": None}
CASES = {
    "cpu": [
        COMPILING,
        COMPILING | LOUD_HOST,
        COMPILING | NO_DISK,
        on("cc1", 0.4),
        on("cc1", 0.1, cpu_quota_cores=0.1, cpu_throttled_percent=100),
    ],
    "network": [
        DOWNLOADING,
        DOWNLOADING | LOUD_HOST,
        on("gzip", 0.03, network_received_bytes_per_s=340 * KIB, disk_written_bytes_per_s=3 * MIB),
        on("curl", 0.01, network_received_bytes_per_s=100 * KIB),
    ],
    "disk": [
        on("cat", 0.1, disk_read_bytes_per_s=100 * MIB),
        on("cat", 0.9, disk_read_bytes_per_s=GIB),
        on("find", 0.01, disk_read_bytes_per_s=300 * KIB, disk_wait_percent=95),
    ],
    "waiting": [{}, NO_OWN_NETWORK | {"shared_network_bytes_per_s": KIB}, LOUD_HOST | {"cpu_cores": 0}],
    "unknown": [
        {"cpu_cores": None},
        {"cpu_cores": 0.15},
        NO_DISK,
        NO_OWN_NETWORK,
        LOUD_HOST,
        LOUD_HOST | on("curl", 0.4),
        LOUD_HOST | on("tar", 0.1, disk_written_bytes_per_s=60 * MIB),
        LOUD_HOST | on("gzip", 0.03, shared_network_bytes_per_s=340 * KIB, disk_written_bytes_per_s=3 * MIB),
        {"misses_work": True},
        {"disk_wait_percent": 100},  # as in a driver, or on a network file system
        on("tar", 1, disk_written_bytes_per_s=60 * MIB),
        DOWNLOADING | {"cpu_cores": 4},
        DOWNLOADING | {"disk_read_bytes_per_s": 500 * MIB},
    ],
}


@pytest.mark.parametrize(("cause", "figures"), [(c, each) for c, listed in CASES.items() for each in listed])
def test_the_cause(cause, figures):
    assert idle_cause(HostSample(0, NS_PER_S, **QUIET_HOST | figures)) == cause


def as_json(run):
    return json.loads(rendered(json_report, summarize(run.records)))


def stretches(report):
    return [
        (s["start_s"], s["duration_s"], s["cause"], s["process"], s["phase"])
        for s in report["idle_stretches"]
    ]


def causes(report):
    return {cause: seconds for cause, seconds in report["idle_causes_s"].items() if seconds}


@pytest.mark.parametrize("interval_s", [1, 0.25])
def test_idle_time_is_split_by_cause_and_by_phase(interval_s):
    run, ticks = Recording(interval_s=interval_s), round(1 / interval_s)
    for seconds, utilization, host in (
        (6, 0, DOWNLOADING),
        (30, 0, COMPILING),
        (5, 90, COMPILING),
        (4, 0, {}),
    ):
        run.samples([utilization] * seconds * ticks, host=host)
    report = as_json(run.phase(0, "install").phase(16, "build").end())
    assert causes(report) == {"network": 6, "cpu": 30, "waiting": 4}
    assert stretches(report) == [
        (16, 20, "cpu", "cicc", "build"),
        (6, 10, "cpu", "cicc", "install"),
        (0, 6, "network", "pip", "install"),
        (41, 4, "waiting", None, "build"),
    ]


def test_a_short_break_ends_no_stretch_and_is_counted_as_what_it_is():
    report = as_json(Recording().samples([0] * 42, host=[COMPILING] * 20 + [{}] * 2 + [COMPILING] * 20).end())
    assert stretches(report) == [(0, 42, "cpu", "cicc", None)]
    assert causes(report) == {"cpu": 40, "waiting": 2}


def test_causes_that_take_turns_make_no_long_stretch():
    report = as_json(Recording().samples([0] * 40, host=[COMPILING, {}] * 20).end())
    assert {duration_s for _, duration_s, *_ in stretches(report)} == {1}


def test_only_time_in_which_every_device_is_known_to_be_idle_counts():
    run = Recording(2).samples([0] * 3, host=COMPILING).gap(4).samples([0] * 2, host=COMPILING)
    report = as_json(run.samples([{0: 0, 1: 50}, {0: 0, 1: None}], host=COMPILING).end())
    assert causes(report) == {"cpu": 5}
    assert [each[:2] for each in stretches(report)] == [(0, 3), (7, 2)]


def test_idle_time_without_the_host_is_of_unknown_cause():
    report = as_json(Recording().samples([0] * 50).samples([0] * 5, host=COMPILING).end())
    assert causes(report) == {"unknown": 50, "cpu": 5}
    assert as_json(Recording().samples([0]).end())["host"] is None
    assert as_json(Recording().samples([None], host={}).end())["idle_causes_s"] is None


def test_runs_side_by_side_do_not_know_when_all_were_idle():
    runs = [Recording(start_s=at).samples([0] * 20, host={}).end() for at in (0, 5)]
    assert summarize([*runs[0].records, *runs[1].records]).idle_causes_ns is None


def busy_job(process="cicc"):
    building = COMPILING | {"process": process, "memory_bytes": 20 * GIB}
    run = Recording().samples([0] * 4, host=building).samples([80] * 4, 8, host=DOWNLOADING)
    return run.phase(0, "build").phase(4, "test").test("long", 4.5, 7.5).test("short", 7.6, 7.9).end()


def test_the_job_each_phase_and_each_test_have_the_hosts_figures():
    report = as_json(busy_job())
    host = report["host"]
    assert (host["cpu_cores"], host["busiest_process"]) == ({"min": 0.2, "mean": 4.05, "max": 7.9}, "cicc")
    assert (host["memory_peak_bytes"], host["disk_written_bytes"]) == (20 * GIB, 112 * MIB)
    assert (host["network_received_bytes"], host["shared_network_bytes"], host["oom_kills"]) == (
        80 * MIB,
        None,
        None,
    )
    keys = ("cpu_cores_mean", "host_memory_peak_bytes", "disk_bytes_per_s", "network_bytes_per_s")
    assert [[each[key] for key in keys] for each in (*report["phases"], *report["tests"])] == [
        [7.9, 20 * GIB, 8 * MIB, 0],
        [0.2, GIB, 20 * MIB, 20 * MIB],
        [0.2, GIB, 20 * MIB, 20 * MIB],
        [None] * 4,
    ]


def test_a_total_that_was_seldom_read_is_unknown():
    host = as_json(Recording().samples([0] * 4, host=[COMPILING, NO_DISK, NO_DISK, NO_DISK]).end())["host"]
    assert (host["disk_written_bytes"], host["network_sent_bytes"]) == (None, 0)


def test_every_format_has_them_and_a_name_stays_text(tmp_path):
    segments = busy_job("=<b>`a|b").write(tmp_path)
    report = build_report(segments, Settings())
    pages = (
        terminal.render(report, terminal.Style(), is_whole=True),
        rendered(markdown, report),
        rendered(html, report),
    )
    for page in pages:
        assert "peak 20.0 GiB of 64.0 GiB" in page.replace("\\", "")
        assert "7.9 cores" in page.replace("\\", "")
    assert not any("<b>`" in page for page in pages[1:])
    write_csv(segments, text := io.StringIO())
    rows = list(csv.DictReader(io.StringIO(text.getvalue())))
    assert [row["host_cpu_cores"] for row in rows] == ["", *["7.9"] * 4, *["0.2"] * 3]
    assert rows[1]["host_process"] == "'=<b>`a|b"
    [read] = json_report.read(io.BufferedReader(io.BytesIO(rendered(json_report, report).encode())))
    assert (read.host[:14], read.idle_stretches) == (report.host[:14], report.idle_stretches)


@pytest.mark.parametrize(
    ("figures", "words"),
    [
        ({}, "on average 4% utilization, peak"),
        ({"sm_activity": 9}, "4% utilization, 9% of multiprocessors active, peak"),
    ],
)
def test_the_headline_does_not_praise_faint_work(figures, words):
    text = terminal.render(
        summarize(Recording().samples([4] * 5, 8, **figures).end().records), terminal.Style()
    )
    assert words in " ".join(text.partition("\n\n")[0].split())
