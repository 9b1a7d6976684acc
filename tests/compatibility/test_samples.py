"""What a release wrote opens whole, and gives its figures. Later releases may add to them freely."""

import json
import shutil

import pytest

from ci_gpu.model.units import GIB
from ci_gpu.recording.codec import seal
from tests.compatibility.interface import SAMPLES
from tests.pytest_plugin.suite import PYTEST, write_tests

# What was measured. What is concluded from it, as needs and findings are, may improve.
FIGURES = {
    "devices": ("uuid", "name", "samples", "busy_s", "idle_s", "memory_peak_bytes", "energy_j"),
    "phases": ("name", "start_s", "duration_s", "memory_peak_bytes", "cpu_cores_mean"),
    "tests": ("id", "outcome", "duration_s", "memory_peak_bytes", "framework_peak_bytes", "packing"),
    "gaps": ("start_s", "duration_s", "reason"),
    "faults": ("time_s", "uuid", "kind", "code"),
    "runs": ("run_id", "duration_s", "exit_status"),
}


def each_sample(file):
    folders = sorted(path.parent for path in SAMPLES.glob(f"*/{file}"))
    assert folders
    return pytest.mark.parametrize("sample", folders, ids=lambda folder: folder.name)


def stored(sample, name):
    return json.loads((sample / name).read_text())


@each_sample("recording")
def test_a_recording_gives_the_figures_that_it_gave(program, sample):
    old = stored(sample, "report.json")
    new = program.report(sample / "recording")
    assert new["damaged_lines"] == 0
    assert new["delivery"]["unsent"] == old["delivery"]["unsent"] > 0
    for key, names in FIGURES.items():
        assert old[key]
        for old_item, new_item in zip(old[key], new[key], strict=True):
            expected = {name: old_item[name] for name in names if name in old_item}
            assert {name: new_item[name] for name in expected} == expected
    if old.get("host"):
        assert new["host"]["cpu_cores"] == old["host"]["cpu_cores"]
    if old.get("packing"):  # such a sample has counters
        assert max(test["memory_need_bytes"] or 0 for test in new["tests"]) == pytest.approx(
            30 * GIB, abs=GIB
        )
    assert "hardware_fault" in [finding["code"] for finding in new["findings"]]


@each_sample("recording")
@pytest.mark.parametrize("form", ["text", "markdown", "html", "csv"])
def test_a_recording_opens_in_every_format(call, sample, form):
    page, complaints = call("report", sample / "recording", "--format", form)
    assert "NVIDIA H100 80GB HBM3" in page
    assert complaints == ""


@each_sample("recording")
def test_a_recordings_unsent_batches_can_be_flushed(program, receiver, sample):
    old = stored(sample, "report.json")
    shutil.copytree(sample / "recording", program.recording)
    program.run("flush", CI_GPU_ENDPOINT=receiver.url)
    delivery = program.report()["delivery"]
    assert (delivery["sent"], delivery["unsent"]) == (old["delivery"]["sent"] + old["delivery"]["unsent"], 0)
    peaks = [span.attributes["gpu.memory.peak"] for span in receiver.spans("ci.gpu.job")]
    assert max(peaks) == old["memory_peak_bytes"]
    assert len(receiver.events("ci.gpu.fault")) == len(old["faults"])


@each_sample("report.json")
def test_a_json_report_gives_its_figures(call, sample):
    path = sample / "report.json"
    old = stored(sample, "report.json")
    ranked = json.loads(call("rank", "--json", path)[0])
    [job] = ranked["jobs"]
    assert job["busy_gpu_hours"] * 3600 == pytest.approx(sum(d["busy_s"] for d in old["devices"]), abs=0.01)
    assert job["memory_peak_bytes"] == old["memory_peak_bytes"]
    assert ranked["hosts"][0]["faults"] == len(old["faults"])
    compared = json.loads(call("compare", path, sample / "recording", "--format", "json")[0])
    assert {test["id"] for test in compared["tests"]} == {test["id"] for test in old["tests"]}


@each_sample("baseline.json")
def test_a_baseline_gives_the_same_shards_and_no_size_by_live_memory(call, sample):
    old = stored(sample, "plan.json")
    new = json.loads(
        call("plan", sample / "baseline.json", "--sizes", "L4=22GiB", "--shards", 2, "--json")[0]
    )
    assert new["shards"] == old["shards"]
    assert new["rest_reasons"] == {test: "old_baseline" for size in old["sizes"] for test in size["tests"]}


@each_sample("plan.json")
@pytest.mark.parametrize(("group", "tests"), [("L4", ["test_small"]), ("2", ["test_large", "test_cpu"])])
@pytest.mark.usefixtures("warm_pytest")
def test_a_plan_selects_its_tests(simulated, sample, group, tests):
    write_tests(simulated, "def test_small(): pass\ndef test_large(): pass\ndef test_cpu(): pass")
    flags = ("--plan", sample / "plan.json", "--plan-group", group)
    simulated.run("run", *flags, "--", *PYTEST, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert [test["id"] for test in simulated.report()["tests"]] == [f"test_it.py::{name}" for name in tests]


def test_a_record_of_an_unknown_type_is_no_damage(program, receiver):
    shutil.copytree(SAMPLES / "0.1.0" / "recording", program.recording)
    whole = program.report()
    path = program.recording / "run-0001.jsonl"
    lines = path.read_bytes().splitlines(keepends=True)
    place = next(at for at, line in enumerate(lines) if b'"type":"processes"' in line and b"[]" in line)
    lines[place] = seal({"n": json.loads(lines[place])["n"], "type": "from_a_later_release", "time_ns": 1})
    path.write_bytes(b"".join(lines))
    assert program.report() == whole
    assert whole["damaged_lines"] == 0
    assert program.run("flush", CI_GPU_ENDPOINT=receiver.url).stderr == ""
