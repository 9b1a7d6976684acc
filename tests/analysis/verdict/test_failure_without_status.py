"""A failure in the recording gets its verdict, although the sampler was never told how the job ended."""

import pytest

from ci_gpu.analysis.build_report import build_report
from ci_gpu.model.records import Failure
from ci_gpu.settings.declarations import Settings
from tests.support.recordings import Recording


def job():
    return Recording().samples([50] * 9, 4)


def command(outcome):
    return job().phase(1, "train").mark(5, "phase_end", "train", outcome=outcome)


def out_of_memory():
    run = job().test("t", 1, 5, "failed")
    return run.add(Failure(run.ns(4), "out_of_memory", "t", "100:1"))


@pytest.mark.parametrize(
    ("run", "cause"),
    [
        pytest.param(command("failed").end(exit_status=None), "other", id="a command failed"),
        pytest.param(command("failed").fault(4).end(exit_status=None), "node_fault", id="on a fault"),
        pytest.param(out_of_memory().end(exit_status=None), "out_of_memory", id="a test failed"),
        pytest.param(command("passed").end(exit_status=None), None, id="the command passed"),
        pytest.param(command("failed").end(exit_status=0), None, id="the job passed all the same"),
        pytest.param(job().test("t", 1, 2, "failed").test("t", 3, 4).end(exit_status=None), None, id="rerun"),
    ],
)
def test_the_cause(tmp_path, run, cause):
    verdict = build_report(run.write(tmp_path), Settings()).verdict
    assert (verdict and verdict.cause) == cause


def test_start_a_run_that_fails_and_stop(program, nvidia):
    nvidia.add_gpu()
    program.run("start")
    program.run("run", "--name", "train", "false", status=1)
    summary = program.run("stop").stderr
    assert summary.startswith("ci-gpu: verdict: other")
    assert 'The command of phase "train" failed.' in summary
