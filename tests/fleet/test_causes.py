"""`rank` and `overview` group failed jobs by the cause and the kind of their verdicts."""

import csv
import json

import pytest

from tests.fleet.reports import report


@pytest.fixture(autouse=True)
def _failed_jobs(save):
    def failed(name, host, kind, retry):
        verdict = {"cause": "environment", "kind": kind, "retry": retry, "message": f"About {name}."}
        save(report(name, host=host, exit_status=1, verdict=verdict))

    failed("a", "node-1", "download", retry=True)
    failed("b", "node-1", "disk_full", retry=False)
    failed("c", "node-2", "download", retry=False)
    save(report("d", exit_status=2))
    save(report("e", exit_status=0))


@pytest.mark.parametrize("command", ["rank", "overview"])
def test_the_rows(call, tmp_path, command):
    rows = json.loads(call(command, tmp_path, "--json")[0])["causes"]
    keys = ("cause", "kind", "failures", "retries_advised", "hosts", "gpu_hours")
    assert [tuple(row[key] for key in keys) for row in rows] == [
        ("environment", "download", 2, 1, 2, 2),
        ("environment", "disk_full", 1, 0, 1, 1),
        (None, None, 1, 0, 1, 1),
    ]


def test_the_rows_of_the_csv(call, tmp_path):
    rows = csv.DictReader(call("rank", tmp_path, "--format", "csv")[0].splitlines())
    keys = ("name", "verdict_kind", "failures", "retries_advised")
    assert [tuple(row[key] for key in keys) for row in rows if row["kind"] == "cause"] == [
        ("environment", "download", "2", "1"),
        ("environment", "disk_full", "1", "0"),
        ("", "", "1", "0"),
    ]


def test_the_pages(call, tmp_path):
    page = call("overview", tmp_path)[0]
    in_order = ("environment (download), 2 jobs", "About a.", "About c.", "(disk_full), 1 job", "About b.")
    places = [page.index(words) for words in in_order]
    assert places == sorted(places)
    assert "environment (download) 2 1 2 2.00" in " ".join(call("rank", tmp_path)[0].split())
