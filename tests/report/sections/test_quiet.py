"""What keeps a summary short."""

import pytest

from ci_gpu.analysis.build_report import build_report
from ci_gpu.model.units import GIB
from ci_gpu.report.formats import markdown, terminal
from ci_gpu.settings.declarations import Settings
from tests.support.recordings import Recording, holder

STRANGER = holder(7, 6, owner="foreign", name="train")


@pytest.fixture
def load(tmp_path):
    return lambda run: build_report(run.end().write(tmp_path), Settings())


@pytest.mark.parametrize(
    ("run", "is_warning"),
    [
        (Recording(narrowed_by=None).samples([50] * 3, 6), False),
        (Recording(2, narrowed_by=None).samples([50] * 3, 6), True),
        (Recording(narrowed_by=None).samples([50] * 3, 6).holders(0, STRANGER), True),
        (Recording(narrowed_by=None).samples([50] * 3, 6).began(0.5), True),
    ],
    ids=["one GPU", "two", "a neighbour's process", "memory from before"],
)
def test_that_nothing_narrowed_the_devices_is_a_warning_only_where_there_may_be_a_neighbour(
    load, run, is_warning
):
    report = load(run)
    assert ("No GPUs were assigned" in terminal.render(report, terminal.Style())) == is_warning
    assert ("> No GPUs were assigned" in markdown.render(report)) == is_warning


def test_a_neighbour_that_was_there_before_is_told_of_once(load):
    text = terminal.render(
        load(Recording().samples([50] * 3, 6).holders(0, STRANGER).began(0.5)), terminal.Style()
    )
    assert (text.count('"train"'), "warning: foreign_process, dirty_start" in text) == (1, True)


def test_an_ignored_finding_is_in_no_report_or_span_and_a_gate_still_sees_it(program, nvidia, receiver):
    nvidia.add_gpu(memory_used_bytes=79 * GIB)
    done = program.run("run", "--ignore", " Near-OOM, unused_device", "--endpoint", receiver.url, "true")
    assert ("dirty_start" in done.stderr, "near_oom" in done.stderr) == (True, False)
    assert [finding["code"] for finding in program.report()["findings"]] == ["dirty_start"]
    assert receiver.spans("ci.gpu.job")[0].attributes["ci.gpu.findings"] == "dirty_start"
    assert "near_oom" in [f["code"] for f in program.report("--ignore", "dirty_start")["findings"]]
    program.run("check", "--fail-on", "near_oom", status=1)
    assert "no finding 'near'" in program.run("report", "--ignore", "near", status=2).stderr
