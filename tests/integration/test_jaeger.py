"""Jobs as the real Jaeger's query API returns them."""

import re
from collections import Counter

import pytest

from ci_gpu.export.options import wire_options
from ci_gpu.model.records import Sample
from ci_gpu.settings.declarations import Settings
from tests.integration.servers import Jaeger
from tests.support.program import ROOT
from tests.support.recordings import Recording

SUITE = """
def test_passes():
    pass

def test_fails():
    assert False
"""
HOUR_S = 3600
GPU_COUNT = 8
TEST_COUNT = 100


@pytest.fixture
def jaeger(tmp_path):
    with Jaeger(tmp_path) as jaeger:
        yield jaeger


def values(pairs):
    return {pair["key"]: pair["value"] for pair in pairs}


def by_name(trace):
    return {span["operationName"]: span for span in trace["spans"]}


def failed_names(trace):
    return {name for name, span in by_name(trace).items() if values(span["tags"]).get("error")}


def event_counts(*traces):
    logs = [log for trace in traces for span in trace["spans"] for log in span["logs"]]
    return Counter(values(log["fields"])["event"] for log in logs)


def assert_is_one_tree(trace):
    job = by_name(trace)["ci.gpu.job"]
    for span in trace["spans"]:
        parents = [(each["refType"], each["spanID"]) for each in span["references"]]
        assert parents == ([] if span is job else [("CHILD_OF", job["spanID"])])
        assert not span["warnings"]


def variables_of_the_recipe():
    section = (ROOT / "docs" / "export.md").read_text().split("## Look at a job in Jaeger")[1]
    return dict(re.findall(r"(CI_GPU_\w+)=(\S+)", section.split("```")[1]))


def test_the_manuals_recipe_shows_a_failed_job_as_one_trace(simulated, jaeger):
    (simulated.cwd / "test_it.py").write_text(SUITE)
    simulated.env |= variables_of_the_recipe() | {"CI_GPU_ENDPOINT": jaeger.url}
    simulated.run("run", "--tests", "--", "sh", "-c", "ci-gpu mark tests && pytest", status=1)
    simulated.run("flush")

    (trace,) = jaeger.search({"cicd.pipeline.task.run.result": "failure"})
    spans = by_name(trace)
    assert spans.keys() == {
        "ci.gpu.job",
        "ci.gpu.samples",
        "ci.gpu.phase tests",
        "ci.gpu.test test_it.py::test_passes",
        "ci.gpu.test test_it.py::test_fails",
    }
    assert_is_one_tree(trace)
    assert failed_names(trace) == {"ci.gpu.job", "ci.gpu.test test_it.py::test_fails"}
    verdict = simulated.report()["verdict"]
    assert values(spans["ci.gpu.job"]["tags"])["ci.gpu.verdict.message"] == verdict["message"]
    reading_count = sum(len(sample.readings) for sample in simulated.records(Sample))
    assert event_counts(trace)["ci.gpu.sample"] == reading_count


def send_an_hour(program, jaeger, **settings):
    """Sends a job whose last test fails after a fault, and returns its traces."""
    wire = wire_options(Settings(named_spans=True, test_spans=True, **settings), {}, pytest.fail)
    run = Recording(GPU_COUNT, wire=wire)
    run.samples([90] * (HOUR_S - 5), memory_gib=40, temperature_c=60, power_w=500).gap(5)
    run.phase(0, "build").mark(1800, "phase_end", "build").phase(1800, "tests")
    for number in range(TEST_COUNT):
        start_s = 1801 + 17 * number
        run.test(f"test_{number}", start_s, start_s + 16)
    run.test("test_last", 3550, 3590, "failed").fault(3589).end(exit_status=1)
    run.write(program.recording)
    program.run("flush", "--timeout", "150", CI_GPU_ENDPOINT=jaeger.url)
    return jaeger.search({"ci.gpu.run.id": run.records[0].run_id})


def assert_has_every_event(*traces):
    samples = GPU_COUNT * (HOUR_S - 5)
    expected = {"ci.gpu.sample": samples, "ci.gpu.gap": 1, "ci.gpu.fault": 1, "ci.gpu.device": GPU_COUNT}
    assert event_counts(*traces) == expected


def assert_has_the_outline(trace):
    assert_is_one_tree(trace)
    assert by_name(trace).keys() >= {"ci.gpu.phase build", "ci.gpu.phase tests"}
    assert failed_names(trace) == {"ci.gpu.job", "ci.gpu.test test_last"}
    assert values(by_name(trace)["ci.gpu.job"]["tags"])["ci.gpu.verdict.cause"] == "node_fault"


def test_without_a_budget_an_hour_on_eight_gpus_is_one_trace(program, jaeger):
    (trace,) = send_an_hour(program, jaeger, trace_budget_bytes=0)
    assert_has_the_outline(trace)
    assert_has_every_event(trace)
    assert sum(name.startswith("ci.gpu.test") for name in by_name(trace)) == TEST_COUNT + 1


def test_by_default_the_jobs_trace_has_its_outline_and_the_others_link_to_it(program, jaeger):
    traces = send_an_hour(program, jaeger)
    (first,) = [trace for trace in traces if "ci.gpu.job" in by_name(trace)]
    assert_has_the_outline(first)
    assert_has_every_event(*traces)
    later_spans = [span for trace in traces if trace is not first for span in trace["spans"]]
    linked_ids = {span["references"][0]["spanID"] for span in later_spans}
    assert linked_ids == {by_name(first)["ci.gpu.job"]["spanID"]}
