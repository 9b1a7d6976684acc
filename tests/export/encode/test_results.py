"""How a job and its tests ended, on the wire."""

import pytest

from ci_gpu.model.records import Failure, Fault
from tests.export.rig import at, uuid

RESULT = "cicd.pipeline.task.run.result"


@pytest.mark.parametrize(
    ("exit_status", "has_fault", "result", "cause"),
    [
        (0, True, "success", None),
        (None, False, None, None),
        (1, False, "failure", "other"),
        (1, True, "error", "node_fault"),
    ],
)
def test_the_job_span(receiver, rig_for, exit_status, has_fault, result, cause):
    rig = rig_for(receiver)
    rig.sample(3)
    if has_fault:
        rig.add(Fault(at(2), uuid(1), "xid", "hardware", "fell off the bus", 79))
    rig.finish(exit_status=exit_status)
    (job,) = receiver.spans("ci.gpu.job")
    found = [job.attributes.get(name) for name in (RESULT, "error.type", "ci.gpu.verdict.cause")]
    assert (found, job.is_error) == ([result, cause, cause], bool(cause))
    assert ("fell off the bus" in job.attributes.get("ci.gpu.finding.hardware_fault", "")) == has_fault
    assert not any(span.is_error for span in receiver.spans("ci.gpu.samples"))


def test_the_verdict_has_its_kind_and_ranks(receiver, rig_for):
    rig = rig_for(receiver)
    rig.sample(3)
    for rank in (3, 1):
        rig.add(Failure(at(2), "disk_full", seen_in="exit", rank=rank))
    rig.finish(exit_status=1)
    attributes = receiver.spans("ci.gpu.job")[0].attributes
    assert (attributes["ci.gpu.verdict.kind"], attributes["ci.gpu.verdict.ranks"]) == ("disk_full", "1,3")


def test_the_verdict_names_its_test_also_without_test_spans(receiver, rig_for):
    rig = rig_for(receiver)
    for name, outcome in (("flaky", "failed"), ("flaky", "passed"), ("bad", "failed")):
        rig.sample()
        rig.mark("test_start", name)
        rig.mark("test_end", name, offset_s=-0.4, outcome=outcome)
    rig.finish(exit_status=1)
    assert receiver.spans("ci.gpu.job")[0].attributes["ci.gpu.verdict.test"] == "bad"
    assert not receiver.spans("ci.gpu.test")


@pytest.mark.parametrize("named_spans", [False, True])
def test_a_tests_span_has_its_result_and_its_name(receiver, rig_for, named_spans):
    rig = rig_for(receiver, test_spans=True, named_spans=named_spans)
    results = {
        "passed": "success",
        "failed": "failure",
        "error": "failure",
        "skipped": "skip",
        "died": "failure",
    }
    for outcome in results:
        rig.sample()
        rig.mark("test_start", outcome)
        rig.mark("test_end", outcome, offset_s=-0.4, outcome=outcome)
    rig.finish()
    spans = [span for span in receiver.spans() if span.attributes["ci.span.kind"] == "gpu-test"]
    assert [(s.name, s.attributes["display.name"], s.attributes[RESULT], s.is_error) for s in spans] == [
        ("ci.gpu.test" + f" {name}" * named_spans, name, result, result == "failure")
        for name, result in results.items()
    ]


def test_each_rank_has_its_own_span_with_its_own_error(receiver, rig_for):
    rig = rig_for(receiver, test_spans=True)
    rig.sample(2)
    for rank in range(3):
        rig.mark("test_start", "t", offset_s=-0.9 + rank / 100, process=f"{rank}:1", rank=rank)
    rig.add(Failure(at(rig.now_s - 0.7), "out_of_memory", "t", "1:1", rank=1))
    for rank, outcome in enumerate(["passed", "failed", "failed"]):
        rig.mark("test_end", "t", process=f"{rank}:1", outcome=outcome)
    rig.finish(exit_status=1)
    spans = receiver.spans("ci.gpu.test")
    errors = {span.attributes["ci.gpu.test.rank"]: span.attributes.get("error.type") for span in spans}
    assert errors == {0: None, 1: "out_of_memory", 2: "failed"}
