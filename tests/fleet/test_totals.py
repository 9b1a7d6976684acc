"""The fast path of `rank` changes no ranking."""

import json

import pytest

from ci_gpu.fleet import finder
from ci_gpu.recording.limits import MemoryLimit
from ci_gpu.report.formats import json_report
from ci_gpu.report.formats.json_totals import read_totals
from tests.recording.damage import SAMPLE
from tests.support.recordings import Recording, on, rendered, summarize

CHANGES = {
    "none": lambda report: None,
    "an empty string for null": lambda report: report["job"].update(name=""),
    "no faults": lambda report: report.pop("faults"),
    "no peak": lambda report: report["devices"][0].pop("memory_peak_bytes"),
    "no expected time": lambda report: report["devices"][0].pop("expected_s"),
    "a bare device": lambda report: report.update(devices=report["devices"][0]),
    "NaN": lambda report: report["devices"][0].update(busy_s=float("nan")),
    "a wrong type": lambda report: report["devices"][0].update(busy_s="long"),
    "a newer format": lambda report: report.update(format=2),
    "no devices": lambda report: report.pop("devices"),
}


def failed_job():
    recording = Recording(2).samples([90, 0] * 10, 20, host=on("cc1", 1)).test("a", 1, 3).fault(3)
    return rendered(json_report, summarize(recording.end(exit_status=1).records))


def test_a_report_as_it_was_written_takes_the_fast_path(tmp_path):
    path = tmp_path / "report.json"
    path.write_text(failed_job())
    totals = read_totals(str(path), MemoryLimit())
    assert [device.busy_ns for device in totals.devices] == [10**10] * 2
    assert not totals.tests


@pytest.mark.parametrize("change", CHANGES)
def test_the_ranking_is_that_of_the_whole_reports(call, tmp_path, monkeypatch, change):
    report = json.loads(failed_job())
    CHANGES[change](report)
    (tmp_path / "report.json").write_text(json.dumps(report))
    command = ("rank", tmp_path, SAMPLE / "report.json", "--json", "--price-per-hour", "2")
    fast = call(*command)
    monkeypatch.setattr(finder, "read_totals", lambda *_: None)
    assert fast == call(*command)
