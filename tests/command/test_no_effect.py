"""A setting that has no effect where it is given says so, and fails nothing."""

import os

import pytest

from ci_gpu.model.records import Mark
from tests.pytest_plugin.suite import PYTEST, QUIET, write_tests
from tests.support.program import ROOT

RECORDING = ROOT / "tests/compatibility/samples/0.1.0/recording"


@pytest.mark.parametrize(
    ("args", "variables", "named"),
    [
        (("report", RECORDING, "--format", "csv", "--sizes", "1GiB"), {}, "--sizes"),
        (("start", "--strict"), {"CI_GPU_TESTS": "1"}, "CI_GPU_TESTS"),
        (("start", "--strict", "--python-hook"), {}, "--python-hook"),
        (("start", "--strict"), {"CI_GPU_TORCH_PEAK": "0"}, "CI_GPU_TORCH_PEAK"),
        (("start", "--strict"), {"CI_GPU_HEADERS": "a=hunter2"}, "CI_GPU_HEADERS"),
        (
            ("start", "--headers", "a=hunter2"),
            {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1"},
            "--headers",
        ),
        (("run", "--strict", "--name", "a", "true"), {}, "--name"),
    ],
)
def test_it_is_named_in_one_line(simulated, args, variables, named):
    said = simulated.run(*args, **variables).stderr
    assert [line.split()[1] for line in said.splitlines() if "has no effect" in line] == [named]
    assert "hunter2" not in said


def test_under_watch_tests_have_no_effect(simulated):
    sidecar = simulated.watch(CI_GPU_TESTS=1, CI_GPU_STRICT=1)
    simulated.wait_for_samples()
    assert "CI_GPU_TESTS has no effect" in simulated.stop(sidecar).stderr


def test_a_command_that_joins_a_sampler_tells_only_of_what_differs(simulated):
    simulated.run("start", "--pid", os.getpid(), "--metrics")
    assert simulated.run("run", "--metrics", "--tests", "true").stderr == ""
    assert "--interval has no effect" in simulated.run("run", "--strict", "--interval", 5, "true").stderr
    assert simulated.run("mark", "a", CI_GPU_TESTS=1, CI_GPU_SIZES="1GiB").stderr == ""


def test_torch_peak_implies_tests(simulated):
    write_tests(simulated, "def test_it(): pass")
    simulated.run("run", "--torch-peak", "--", *PYTEST, *QUIET)
    assert "test_end" in [mark.kind for mark in simulated.records(Mark)]


@pytest.mark.parametrize(
    "args", [("rank", ".", "--sizes=16GiB"), ("report", "--interval=5"), ("stop", "--tests")]
)
def test_a_command_refuses_a_flag_that_it_does_not_use(program, args):
    assert f"unrecognized arguments: {args[-1]}" in program.run(*args, status=2).stderr
