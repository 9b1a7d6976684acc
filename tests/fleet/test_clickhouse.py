"""The shipped SQL, run by ClickHouse's own engine on spans that ci-gpu exported."""

import json
import re
from itertools import groupby

import pytest
import yaml

from ci_gpu.model.job import Job, WireOptions
from ci_gpu.model.records import Failure
from ci_gpu.model.units import GIB, NS_PER_S
from tests.support.program import ROOT, Program
from tests.support.receiver import Receiver
from tests.support.recordings import START_NS, Recording, gpu, on
from tests.support.waiting import wait_for

FOLDER = ROOT / "clickhouse"
# The columns of the exporter's table that the SQL may use, with the exporter's types.
TABLE = """
CREATE TABLE otel_traces (
    Timestamp DateTime64(9), TraceId String, SpanId String, SpanName LowCardinality(String),
    ServiceName LowCardinality(String), Duration UInt64,
    ResourceAttributes Map(LowCardinality(String), String),
    SpanAttributes Map(LowCardinality(String), String),
    Events Nested (
        Timestamp DateTime64(9), Name LowCardinality(String), Attributes Map(LowCardinality(String), String)
    )
) ENGINE = MergeTree PARTITION BY toDate(Timestamp) ORDER BY (ServiceName, SpanName, toDateTime(Timestamp))
"""
NEVER_FLUSHED = "killed"  # its runs' closing spans are withheld, as if the host had vanished


def run(name, number, host="node-1", devices=1, **wire):
    resource = {"cicd.pipeline.task.name": name, "cicd.pipeline.task.run.id": str(number)}
    options = WireOptions(exporting=True, batch_interval_ns=10 * NS_PER_S, **wire)
    job = Job(host, id=str(number), name=name, resource=resource)
    return Recording(devices, start_s=1000 * number, job=job, wire=options)


def made_up_runs():
    slices = [gpu(index, memory_pool="pool", parent_uuid="GPU-9") for index in range(2)]
    return [
        run("train", 1, devices=2)
        .samples([{0: 90, 1: 0}] * 30, {0: 60, 1: 1})
        .gap(5)
        .samples([0] * 9, 2)
        .end(),
        run("train", 2, "node-2", 2).samples([50, 0] * 20, 70).fault(3).fault(4, "application").end(),
        run("lint", 3, "node-2").samples([0] * 100).fault(7, device=0).end(),
        run("mig", 4, devices=slices).samples([None] * 20, 3, 10, status="mig_memory_only").end(),
        run("blind", 5).samples([None] * 20, None, None, status="error").end(),
        run("patchy", 6).samples([0] * 3, 1).gap(30).end(),
        run("flushed", 7).samples([0, 0, 40] * 9, 5),
        run(NEVER_FLUSHED, 8, "node-3", 2).samples([0, 70, None] * 9, 5).gap(3).samples([0] * 12, 9).fault(2),
        run("downsampled", 9, export_interval_ns=5 * NS_PER_S)
        .samples([0, 80] * 11, 4)
        .gap(2)
        .samples([0] * 9)
        .end(),
        run(NEVER_FLUSHED, 10, export_interval_ns=5 * NS_PER_S)
        .samples([0] * 7, 2)
        .gap(9)
        .samples([0] * 6, 2),
        run("just known", 11, export_interval_ns=30 * NS_PER_S).samples([0] * 41, 3).gap(9).end(),
        run("just unknown", 12, export_interval_ns=30 * NS_PER_S).samples([0] * 39, 3).gap(11).end(),
        run("slow start", 13).gap(30, "starting").samples([5] * 10, 6).end(),
        run("compiles", 14, devices=2, test_spans=True)
        .samples([0] * 36, host=on("cicc", 8))
        .samples([50] * 9, 6, host={})
        .test("fits", 37, 40)
        .test("fails", 41, 44, "failed")
        .add(Failure(run("compiles", 14).ns(43), "disk_full", "fails"))
        .end(exit_status=1),
    ]


def row(span):
    """As the Collector's exporter writes it: every value is a string."""

    def strings(attributes):
        return {k: str(v).lower() if isinstance(v, bool) else str(v) for k, v in attributes.items()}

    def moment(time_ns):
        return f"{time_ns // NS_PER_S}.{time_ns % NS_PER_S:09}"

    return {
        "Timestamp": moment(span.start_ns),
        "TraceId": span.trace_id,
        "SpanId": span.span_id,
        "SpanName": span.name,
        "ServiceName": span.resource["service.name"],
        "Duration": span.end_ns - span.start_ns,
        "ResourceAttributes": strings(span.resource),
        "SpanAttributes": strings(span.attributes),
        "Events.Timestamp": [moment(event.time_ns) for event in span.events],
        "Events.Name": [event.name for event in span.events],
        "Events.Attributes": [strings(event.attributes) for event in span.events],
    }


class Fleet:
    def __init__(self, program, spans, database):
        self.program, self.spans, self._database = program, spans, database
        database.query(TABLE)
        for _ in range(2):
            database.query(
                "INSERT INTO otel_traces FORMAT JSONEachRow " + "\n".join(map(json.dumps, map(row, spans)))
            )
        database.query((FOLDER / "views.sql").read_text())

    def query(self, name, **parameters):
        return self.select((FOLDER / name).read_text(), **parameters)

    def select(self, sql, since="2020-01-01 00:00:00", **parameters):
        result = self._database.query(sql, "JSONEachRow", params={"since": since, **parameters})
        return [json.loads(line) for line in str(result).splitlines()]

    def rank(self, *args):
        return json.loads(self.program.run("rank", self.program.folder / "runs", "--json", *args).stdout)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    from chdb.session import Session

    program = Program(tmp_path_factory.mktemp("fleet"))
    folders = [program.folder / "runs" / str(number) for number, _ in enumerate(made_up_runs())]
    for folder, recording in zip(folders, made_up_runs(), strict=True):
        recording.write(folder)
    try:
        with Receiver() as receiver:
            program.run("flush", *folders, CI_GPU_ENDPOINT=receiver.url)
            live = {"CI_GPU_DIR": program.folder / "runs" / "live", "CI_GPU_ENDPOINT": receiver.url}
            sidecar = program.watch("--source", "simulated", "--batch-interval", "0.3", **live)
            wait_for(lambda: sum(s.attributes["gpu.scope"] == "simulated" for s in receiver.spans()) > 2)
            program.stop(sidecar)
            program.run("flush", **live)
            spans = [
                span
                for span in receiver.spans()
                if (span.name, span.resource.get("cicd.pipeline.task.name")) != ("ci.gpu.job", NEVER_FLUSHED)
            ]
        with Session(str(program.folder / "clickhouse")) as database:
            database.query("SET output_format_json_quote_64bit_integers = 0")
            yield Fleet(program, spans, database)
    finally:
        program.close()


def assert_same(rows, ranked, key):
    assert [row[key] for row in rows] == [entry["name"] for entry in ranked]
    for row, entry in zip(rows, ranked, strict=True):
        shared = row.keys() & entry.keys()
        assert len(shared) >= 4
        expected = {name: entry[name] for name in shared} | {"simulated": int(entry["simulated"])}
        assert {name: row[name] for name in shared} == pytest.approx(expected, abs=0.005 / 3600), row[key]


def test_wasteful_jobs_agree_with_rank(fleet):
    rows = fleet.query("wasteful_jobs.sql")
    assert_same(rows, fleet.rank()["jobs"], "job")
    by_job = {row["job"]: row for row in rows}
    assert by_job["lint"]["idle_gpu_hours"] == pytest.approx(100 / 3600)
    assert by_job["mig"]["idle_gpu_hours"] is None
    assert by_job["mig"]["unknown_gpu_hours"] == pytest.approx(40 / 3600)
    assert by_job[None]["simulated"]


def test_right_sizing_agrees_with_rank(fleet):
    rows = fleet.query("right_sizing.sql")
    assert_same(rows, fleet.rank("--by", "memory")["jobs"], "job")
    unused = {row["job"]: row["unused_memory_bytes"] for row in rows}
    assert [unused[job] for job in ("train", "mig", "blind", "patchy")] == [20 * GIB, 7 * GIB, None, None]
    assert [unused[job] for job in ("just known", "just unknown", "slow start")] == [77 * GIB, None, None]


def test_only_runs_without_a_closing_span_are_sorted_in_memory(fleet):
    assert fleet.select("SELECT DISTINCT job FROM ci_gpu_open_run_events(since = {since:DateTime})") == [
        {"job": NEVER_FLUSHED}
    ]


def test_sick_hosts_agree_with_rank(fleet):
    rows = fleet.query("sick_hosts.sql")
    assert_same(rows, fleet.rank()["hosts"], "host")
    assert [
        (row["host"], row["hardware_faults"], row["faults"], row["sick_devices"]) for row in rows[:2]
    ] == [
        ("node-2", 2, 3, ["GPU-0"]),
        ("node-3", 1, 1, ["GPU-0"]),
    ]


def test_a_timeline_has_each_event_once_and_unknown_as_null(fleet):
    rows = fleet.query("timeline.sql", id="8")
    samples = [row for row in rows if row["kind"] == "sample" and row["uuid"] == "GPU-1"]
    assert [row["utilization"] for row in samples] == [0, 70, None] * 9 + [0] * 12
    assert {row["power_w"] for row in samples} == {None}
    assert {row["note"] for row in rows} == {None, "timeout", "XID 79: the GPU fell off the bus"}
    assert sum(row["gap_s"] or 0 for row in rows) == 3


def test_since_leaves_out_older_runs(fleet):
    assert fleet.query("wasteful_jobs.sql", since="2100-01-01 00:00:00") == []


def test_the_collector_keeps_what_it_accepts_and_fills_the_table_that_the_sql_reads():
    config = yaml.safe_load((FOLDER / "collector.yaml").read_text())
    service, exporter = config["service"], config["exporters"]["clickhouse"]
    unbatched = {"receivers": ["otlp"], "exporters": ["clickhouse"]}
    assert service["pipelines"] == {"traces": unbatched, "metrics": unbatched}
    assert exporter["sending_queue"]["storage"] in set(service["extensions"]) & config["extensions"].keys()
    assert re.search(rf"FROM {exporter['traces_table_name']}\b", (FOLDER / "views.sql").read_text())


def test_verdicts_needs_and_causes(fleet):
    [failure] = [row for row in fleet.query("failures.sql") if row["job_key"] == "compiles"]
    keys = ("verdict", "verdict_kind", "runs", "most_named_test")
    assert [failure[key] for key in keys] == ["environment", "disk_full", 1, "fails"]
    [test] = fleet.query("test_needs.sql")
    assert [test[key] for key in ("test", "most_need_bytes", "basis")] == ["fits", 6 * GIB, "sampled"]
    [causes] = [row for row in fleet.query("idle_causes.sql") if not row["simulated"]]
    [ranked] = [row["idle_gpu_hours_by_cause"] for row in fleet.rank()["jobs"] if row["name"] == "compiles"]
    assert {cause: causes[cause] for cause in ranked} == pytest.approx(ranked)
    assert ranked["cpu"] == pytest.approx(0.02)


PANELS = {
    p["title"]: p for p in json.loads((FOLDER / "dashboard.json").read_text())["panels"] if p["type"] != "row"
}


def panel_rows(fleet, title, job_id, end_s=4_000_000_000):
    [target] = PANELS[title]["targets"]
    # As Grafana and its ClickHouse plugin expand them.
    sql = (
        target["rawSql"]
        .replace("$__fromTime", "toDateTime(1600000000)")
        .replace("$__toTime", f"toDateTime({end_s})")
        .replace("${job:sqlstring}", f"'{job_id}'")
    )
    return fleet.select(sql)


@pytest.mark.parametrize("title", PANELS)
def test_every_panel_of_the_dashboard_has_rows(fleet, title):
    assert panel_rows(fleet, title, 14 if "CPU" in title else 1)


@pytest.mark.parametrize("title", PANELS)
def test_no_panel_shows_what_came_after_the_time_range(fleet, title):
    assert panel_rows(fleet, title, 14 if "CPU" in title else 1, end_s=1_700_000_000) == []


def test_a_table_counts_the_runs_that_began_within_the_time_range(fleet):
    between_the_first_two_s = START_NS // NS_PER_S + 1500
    rows = panel_rows(fleet, "Jobs by idle GPU-hours", 1, end_s=between_the_first_two_s)
    assert [(row["job"], row["runs"]) for row in rows if not row["simulated"]] == [("train", 1)]


def test_the_dashboard_shows_a_gap_as_a_gap(fleet):
    rows = panel_rows(fleet, "Utilization", 1)
    values = [row["utilization"] for row in rows if row["gpu"] == "GPU-0"]
    assert [value for value, _ in groupby(values)] == [90, None, 0]
    assert PANELS["Utilization"]["fieldConfig"]["defaults"]["custom"]["spanNulls"] is False
