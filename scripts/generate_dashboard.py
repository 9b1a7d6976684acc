"""Writes clickhouse/dashboard.json, for Grafana's ClickHouse plugin. With --check it only compares."""

import re
import sys
from pathlib import Path
from typing import Any

from grafana_foundation_sdk.builders import common, dashboard, table, timeseries
from grafana_foundation_sdk.cog import builder, variants
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.common import GraphDrawStyle, StackingMode, VisibilityMode
from grafana_foundation_sdk.models.dashboard import (
    DashboardCursorSync,
    DataSourceRef,
    DataTransformerConfig,
    DynamicConfigValue,
)

FOLDER = Path(__file__).parent.parent / "clickhouse"
PLUGIN = "grafana-clickhouse-datasource"
SOURCE = DataSourceRef(PLUGIN, "${source}")
SINCE = "since = $__fromTime"
# For each view, the column that must not be later than the end of the chosen time range.
TIME_COLUMNS = {
    "ci_gpu_events": "time",
    "ci_gpu_device_runs": "start",
    "ci_gpu_runs": "start",
    "ci_gpu_tests": "start",
}
OF_THE_JOB = "${job:sqlstring} IN (job_id, run_id)"

BY_DAY = f"""
SELECT toStartOfDay(start) AS time, COLUMNS
FROM ci_gpu_runs({SINCE}) WHERE NOT simulated GROUP BY time ORDER BY time
"""
# A gap has a row of NULL for each device that it is about.
OF_EACH_DEVICE = f"""
WITH (SELECT groupUniqArray(uuid) FROM ci_gpu_events({SINCE}) WHERE {OF_THE_JOB}) AS devices
SELECT time, concat(if(simulated, 'SIMULATED ', ''), device) AS gpu, COLUMNS
FROM ci_gpu_events({SINCE})
ARRAY JOIN if(uuid IS NULL, devices, [assumeNotNull(uuid)]) AS device
WHERE {OF_THE_JOB} AND event IN ('ci.gpu.sample', 'ci.gpu.gap')
ORDER BY time, gpu
"""
HOST_CPU = f"""
SELECT time, toInt64OrNull(attributes['host.cpu.usage_millicores']) / 1000 AS cores
FROM ci_gpu_events({SINCE}) WHERE {OF_THE_JOB} AND event = 'ci.gpu.host' ORDER BY time
"""
GAPS_AND_FAULTS = """
SELECT time, kind, uuid, gap_s, note FROM ({}) WHERE kind != 'sample' ORDER BY time
"""
LATEST_RUNS = f"""
SELECT start, job_key, coalesce(job_id, run_id) AS id, simulated, host, result, verdict, duration_s
FROM ci_gpu_runs({SINCE}) ORDER BY start DESC LIMIT 200
"""
HARDWARE_FAULTS = f"""
SELECT time, host, simulated, uuid, attributes['gpu.fault.message'] AS fault, job_key
FROM ci_gpu_events({SINCE}) WHERE attributes['gpu.fault.blame'] = 'hardware' ORDER BY time DESC LIMIT 200
"""


class Query(variants.Dataquery, builder.Builder["Query"]):
    """A query for the ClickHouse plugin, for which Grafana's SDK has no builder."""

    def __init__(self, sql: str, *, is_series: bool = False) -> None:
        self._sql = within_time_range(sql.strip())
        self._is_series = is_series

    def build(self) -> "Query":
        """Returns itself, so that it can stand where the SDK wants a builder."""
        return self

    def to_json(self) -> dict[str, Any]:
        """The query as the plugin stores it."""
        return {
            "refId": "A",
            "editorType": "sql",
            "queryType": "timeseries" if self._is_series else "table",
            "format": 0 if self._is_series else 1,
            "rawSql": self._sql,
        }


def within_time_range(sql: str) -> str:
    """Cuts each view in the query at the end of Grafana's time range. The views take only its start."""

    def cut(view: re.Match[str]) -> str:
        return f"(SELECT * FROM {view[0]} WHERE {TIME_COLUMNS[view[1]]} <= $__toTime)"

    return re.sub(rf"(\w+)\({re.escape(SINCE)}\)", cut, sql)


def shipped(name: str) -> str:
    """Reads one of the queries in clickhouse/, and puts Grafana's macros in place of its parameters."""
    sql = re.sub(r"(?m)^--.*\n", "", (FOLDER / name).read_text()).strip().removesuffix(";")
    return sql.replace("{since:DateTime}", "$__fromTime").replace("{id:String}", "${job:sqlstring}")


def table_of(title: str, sql: str, span: int = 12) -> table.Panel:
    """Makes a table, whose columns get their units from the endings of their names."""
    panel = table.Panel().title(title).datasource(SOURCE).with_target(Query(sql)).span(span).height(9)
    for ending, unit in (("_bytes", "bytes"), ("_s", "s")):
        panel.override_by_regexp(f".*{ending}", [DynamicConfigValue("unit", unit)])
    return panel.no_value("unknown")


def chart(title: str, sql: str, unit: str) -> timeseries.Panel:
    """Makes a chart over time, in which no line crosses an unknown value."""
    panel = timeseries.Panel().title(title).datasource(SOURCE).with_target(Query(sql, is_series=True))
    return panel.unit(unit).min(0).span(12).height(8).span_nulls(False)


def bars(title: str, columns: dict[str, str]) -> timeseries.Panel:
    """Makes stacked bars of hours by day. `columns` has each bar's name, and its seconds in SQL."""
    sums = [f"sum({seconds}) / 3600 AS {name}" for name, seconds in columns.items()]
    sql = BY_DAY.replace("COLUMNS", ", ".join(sums))
    panel = chart(title, sql, "none").draw_style(GraphDrawStyle.BARS).fill_opacity(80)
    return panel.stacking(common.StackingConfig().mode(StackingMode.NORMAL))


def of_each_device(title: str, column: str, unit: str) -> timeseries.Panel:
    """Makes a chart of one job, with a line for each device.

    Grafana splits a table by device: the plugin's own series would have NULL at each other device's times.
    """
    split = DataTransformerConfig("partitionByValues", options={"fields": ["gpu"], "keepFields": False})
    panel = chart(title, "", unit).targets([Query(OF_EACH_DEVICE.replace("COLUMNS", column))])
    return panel.with_transformation(split).show_points(VisibilityMode.AUTO)


def build() -> dashboard.Dashboard:
    """Makes the whole dashboard."""
    board = (
        dashboard.Dashboard("ci-gpu")
        .uid("ci-gpu")
        .time("now-7d", "now")
        .tooltip(DashboardCursorSync.CROSSHAIR)
    )
    board.with_variable(dashboard.DatasourceVariable("source").label("ClickHouse").type(PLUGIN))
    board.with_variable(dashboard.TextBoxVariable("job").label("Job or run id").default_value(""))
    causes = ("cpu", "disk", "network", "waiting", "unknown")
    rows: dict[str, list[Any]] = {
        "The fleet": [
            bars("GPU-hours by day", {name: f"{name}_s" for name in ("busy", "idle", "unknown")}),
            bars("Idle GPU-hours by cause", {name: f"idle_{name}_s * device_count" for name in causes}),
            table_of("Jobs by idle GPU-hours", shipped("wasteful_jobs.sql")),
            table_of("Each job's idle GPU-hours by cause", shipped("idle_causes.sql")),
            table_of("Failures by cause", shipped("failures.sql")),
            table_of("Jobs by memory never used", shipped("right_sizing.sql")),
            table_of("Tests by need", shipped("test_needs.sql")),
            table_of("Latest runs", LATEST_RUNS),
        ],
        "One job": [
            of_each_device("Utilization", "utilization", "percent").max(100),
            of_each_device("Memory", "memory_peak_bytes", "bytes"),
            chart("The job's CPU, in cores", HOST_CPU, "none").draw_style(GraphDrawStyle.POINTS),
            table_of("Gaps and faults", GAPS_AND_FAULTS.format(shipped("timeline.sql"))),
        ],
        "Sick hosts": [
            table_of("Hosts by faults", shipped("sick_hosts.sql")),
            table_of("Latest hardware faults", HARDWARE_FAULTS),
        ],
    }
    for title, panels in rows.items():
        board.with_row(dashboard.Row(title))
        for panel in panels:
            board.with_panel(panel)
    return board


def main() -> None:
    """Writes the dashboard's file, or with --check fails if that is out of date."""
    path = FOLDER / "dashboard.json"
    text = JSONEncoder(indent=1).encode(build().build()) + "\n"
    if "--check" not in sys.argv:
        path.write_text(text)
    elif path.read_text() != text:
        sys.exit(
            "clickhouse/dashboard.json is out of date: run .venv/bin/python scripts/generate_dashboard.py"
        )


if __name__ == "__main__":
    main()
