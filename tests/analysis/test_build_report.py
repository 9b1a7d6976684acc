"""What the Report holds besides its totals."""

import json

from ci_gpu.analysis.build_report import build_report
from ci_gpu.model.records import Failure
from ci_gpu.model.units import GIB
from ci_gpu.report.formats import json_report
from ci_gpu.settings.declarations import Settings
from tests.support.recordings import Recording, holder, rendered

NEIGHBOUR = holder(7, 70, owner="foreign", name="train", user="intern")


def as_json(run, directory, **settings):
    return json.loads(rendered(json_report, build_report(run.write(directory), Settings(**settings))))


def test_a_stall_and_the_time_of_its_finding_are_in_the_json_though_it_is_ignored(tmp_path):
    run = Recording().samples([0] * 20, 9).end(exit_status=143)
    report = as_json(run, tmp_path, stall_after_s=10, ignore=("stall",))
    when = {"start_s": 0, "end_s": 19}
    assert report["stall"] == {**when, "uuid": "GPU-0", "memory_used_bytes": 9 * GIB, "utilization": 0}
    assert [(finding["code"], finding["when"]) for finding in report["ignored_findings"]] == [("stall", when)]


def test_only_the_messages_in_the_json_name_a_neighbours_process(tmp_path):
    run = Recording().samples([50] * 5, 79).holders(0, NEIGHBOUR).began(0.5).end()
    report = as_json(run, tmp_path)
    assert "intern" in json.dumps(report.pop("findings"))
    assert "intern" not in json.dumps(report)


def test_a_run_can_be_judged_by_an_exit_status_that_it_does_not_record(tmp_path):
    run = Recording().samples([50] * 5, 79).holders(0, NEIGHBOUR, holder(100, 9)).test("t", 1, 3, "failed")
    run.add(Failure(run.ns(2.5), "out_of_memory", "t", "100:1", 20 * GIB, 80 * GIB, GIB))
    segments = run.end(exit_status=0).write(tmp_path)
    assert build_report(segments, Settings()).verdict is None
    verdict = build_report(segments, Settings(), exit_status=1).verdict
    assert (verdict.cause, verdict.retry) == ("out_of_memory", True)
