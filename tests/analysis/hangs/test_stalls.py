"""Which periods without progress are stalls, which cannot be told, and what the verdict says."""

import io
import json

import pytest

from ci_gpu.analysis.build_report import build_report
from ci_gpu.cli.main import main
from ci_gpu.model.job import TimeLimit
from ci_gpu.model.records import End, Failure, PythonProcess, Termination
from ci_gpu.model.stacks import Frame, OtherThread
from ci_gpu.model.units import MIB, NS_PER_S
from ci_gpu.report.formats import html, json_report, markdown
from ci_gpu.settings.declarations import Settings
from tests.analysis.hangs.stacks import looked, process
from tests.support.recordings import Recording, on, rendered

KILLED = 143
WAITING_KERNEL = {"sm_activity": 9, "tensor_activity": 0, "dram_activity": 0}


@pytest.fixture
def load(tmp_path):
    return lambda run, **settings: build_report(run.write(tmp_path), Settings(**settings))


def flat(utilization=0, memory_gib=8, ticks=20, host=None, run=None, **figures):
    recording = Recording(stall_after_ns=10 * NS_PER_S, **run or {})
    return recording.samples([utilization] * ticks, memory_gib, host=host or {}, **figures)


AMBIGUOUS = {
    "full load at low power": lambda: flat(100, power_w=90),
    "full load at high power": lambda: flat(100, power_w=600),
    "full load at unknown power": lambda: flat(100),
    "a busy CPU": lambda: flat(host=on("python", 1)),
    "no memory held": lambda: flat(memory_gib=0),
}


@pytest.mark.parametrize("make", AMBIGUOUS.values(), ids=AMBIGUOUS)
@pytest.mark.parametrize(
    ("outcome", "exit_status", "gate_status"),
    [
        ("still", KILLED, 1),
        ("moving", KILLED, 0),
        ("unknown", KILLED, 3),
        (None, KILLED, 3),
        ("still", 0, 0),
        (None, 0, 0),
    ],
)
def test_only_stacks_settle_an_ambiguous_period(
    tmp_path, capfd, load, make, outcome, exit_status, gate_status
):
    run = looked(make(), 11.5, outcome) if outcome else make()
    report = load(run.end(exit_status=exit_status))
    assert (report.stall is not None) == (gate_status == 1)
    assert (report.verdict is not None and report.verdict.cause == "stall") == (gate_status == 1)
    assert main(["check", str(tmp_path), "--fail-on", "stall"], {}) == gate_status
    assert ("--python-hook" in capfd.readouterr().err) == (gate_status == 3)


WORK = {
    "a compile": lambda: flat(host=on("cc1plus", 1)),
    "a download": lambda: flat(memory_gib=0, host={"network_received_bytes_per_s": 5 * MIB}),
    "a long kernel": lambda: flat(100, **WAITING_KERNEL | {"tensor_activity": 60}),
    "power that varies": lambda: flat(100, power_w=[300, 400] * 10),
}


@pytest.mark.parametrize("make", WORK.values(), ids=WORK)
def test_work_is_no_hang_though_the_stacks_stand_still(load, make):
    report = load(looked(make(), 11.5, "still").end(exit_status=KILLED))
    assert (report.stall, report.possible_stall, report.stacks) == (None, None, ())


@pytest.mark.parametrize(
    ("run", "stall_s"),
    [
        (flat().end(exit_status=KILLED), (0, 19)),
        (flat(100, host=on("python", 1), **WAITING_KERNEL).end(exit_status=KILLED), (0, 19)),
        (flat(), (0, 19)),
        (flat().end(exit_status=None), (0, 19)),
        (flat().test("t", 0, 20, "failed").end(), (0, 19)),
        (flat().end(), None),
        (flat().test("t", 0, 20).end(exit_status=1), None),
        (flat().samples([50, 60] * 10, 8).end(exit_status=None), None),
        (looked(flat(), 12.5, "moving").end(exit_status=KILLED), None),
        (looked(looked(flat(), 12.5, "still"), 16.5, "moving").end(exit_status=KILLED), (0, 16)),
        (looked(flat(ticks=8), 5.5, "still").end(exit_status=KILLED), None),
        (looked(flat(ticks=8), 5.5, "still", is_overdue=True).end(exit_status=KILLED), (0, 7)),
        (looked(flat(host=on("python", 1)), 15.5, "still", since_s=5).end(exit_status=KILLED), (5, 19)),
    ],
    ids=[
        "idle",
        "counters show a wait",
        "still running",
        "until an end of unknown result",
        "in a test that failed",
        "a rest before success",
        "a rest in a test that passed",
        "a rest before more work",
        "stacks move",
        "stacks move again",
        "too short",
        "short, but overdue",
        "from when the stacks were followed",
    ],
)
def test_the_time_of_a_stall(load, run, stall_s):
    stall = load(run).stall
    assert (stall and (stall.start_ns / NS_PER_S, stall.end_ns / NS_PER_S)) == stall_s


def test_the_verdict_on_a_job_that_was_ended(load):
    run = flat(100, ticks=302, run={"time_limit": TimeLimit(3421 * NS_PER_S, 0, "slurm")})
    looked(run, 300.5, "still").test("tests/test_ddp.py::test_step", 0)
    report = load(run.add(Termination(run.ns(301), "stall")).end(exit_status=KILLED))
    assert report.verdict.message == (
        'Test "tests/test_ddp.py::test_step" hung for 5m01s. Ranks 0, 1 and 3 wait in all_reduce '
        "(train.py:41), and rank 2 never got there: it is in load_batch (data.py:88). "
        "ci-gpu ended the job, 52m00s before its time limit."
    )
    assert (report.verdict.kind, report.verdict.ranks) == ("collective", (2,))
    assert report.findings[0].tests == ("tests/test_ddp.py::test_step",)


@pytest.mark.parametrize(("later_work", "is_shown"), [([], True), ([50, 60] * 10, False)])
def test_stacks_from_just_before_a_time_limit_are_kept_without_a_stall(load, later_work, is_shown):
    report = load(looked(flat(ticks=8), 5.5, "unknown").samples(later_work, 8).end(exit_status=124))
    assert (report.verdict.cause, bool(report.stacks)) == ("timeout", is_shown)


def test_every_format_has_the_stacks_as_text(load):
    frames = (Frame("<b>`x`.py", 7, "<script>"),)
    run = looked(
        flat(), 11.5, "still", process(5, frames, other_threads=(OtherThread((Frame("io.py", 3, "pump"),)),))
    )
    report = load(run.end(exit_status=KILLED))
    page = rendered(html, report)
    assert "&lt;script&gt; (&lt;b&gt;`x`.py:7)" in page
    assert "pump (io.py:3)" in page
    assert "\n<script> (<b>`x`.py:7)\n```" in rendered(markdown, report)
    text = rendered(json_report, report)
    assert json.loads(text)["stacks"][0]["frames"] == [
        {"file": "<b>`x`.py", "line": 7, "function": "<script>"}
    ]
    assert next(json_report.read(io.BytesIO(text.encode()))).stacks == report.stacks


def timed_out(run, world_size, *waiting_ranks, **fields):
    for rank in waiting_ranks:
        run.add(PythonProcess(run.ns(0), f"{rank}:1", rank=rank, world_size=world_size))
        error = Failure(run.ns(run.now_s), "collective_timeout", "", f"{rank}:1", seen_in="exit", rank=rank)
        run.add(error._replace(timeout_ms=5000, **fields))
    return run.add(End(run.ns(run.now_s + 0.5), "stop", 1))


@pytest.mark.parametrize(
    ("run", "ranks", "says"),
    [
        (timed_out(flat(ticks=5), 2, 0), (1,), "timed out after 5.0s. Rank 1 did not join it in time."),
        (timed_out(flat(ticks=5), 4, 0), None, "--python-hook with a --stall-after below"),
        (timed_out(flat(ticks=5), 2, 0, 1), None, "gave up on a collective"),
        (timed_out(flat(ticks=5), 4, 0, missing_ranks=(3, 1)), (1, 3), "Ranks 1 and 3 did not join"),
        (timed_out(looked(flat(), 11.5, "still"), 4, 0), (2,), "rank 2 never got there"),
    ],
    ids=["the only other rank", "any of three", "all waited", "named by the error", "shown by the stacks"],
)
def test_a_collective_that_times_out(load, run, ranks, says):
    verdict = load(run).verdict
    assert (verdict.cause, verdict.kind, verdict.ranks) == ("stall", "collective_timeout", ranks)
    assert says in verdict.message
