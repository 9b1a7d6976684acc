"""From a test's allocation on the simulated NVIDIA driver to its line in the report."""

import os

import pytest

from ci_gpu.model.records import Mark
from ci_gpu.model.units import GIB
from tests.pytest_plugin.suite import LEAN, PYTEST, write_tests

# Each step waits for the sampler's reads, so that the outcome does not depend on the machine's load.
PRELUDE = """
    import os, pathlib, signal, time
    from tests.support.nvidia import GIB, Nvidia
    from tests.support.waiting import wait_for

    nvidia = Nvidia.attach()

    def hold(size_bytes):
        nvidia.gpus[0].hold(size_bytes)
        reads = nvidia.calls("nvmlDeviceGetMemoryInfo") + 2
        wait_for(lambda: nvidia.calls("nvmlDeviceGetMemoryInfo") >= reads)

    def meet(name):
        pathlib.Path(f"{name}.{os.getpid()}").touch()
        wait_for(lambda: len(list(pathlib.Path().glob(name + ".*"))) == 2)
"""


@pytest.fixture
def job(program, nvidia, warm_pytest):
    """Ticks are so far apart that only the reads between them can see anything."""
    nvidia.add_gpu().hold(30 * GIB, os.getpid())  # a neighbour
    program.env["CI_GPU_INTERVAL"] = "1h"
    return program


def run(job, source, *args, status=0):
    write_tests(job, PRELUDE + source)
    return job.run("run", "--tests", "--", *PYTEST, *LEAN, *args, status=status)


def peaks(job):
    tests = job.report()["tests"]
    return {test["id"][-1]: (test["memory_peak_bytes"], test["memory_basis"]) for test in tests}


def test_a_short_allocation_goes_to_its_test_a_neighbours_to_none_and_a_killed_test_is_named(job):
    source = """
    def test_a(): hold(0)
    def test_b(): hold(8 * GIB), hold(0)
    def test_c(): hold(GIB), hold(0)
    def test_d(): hold(4 * GIB), os.kill(os.getpid(), signal.SIGKILL)
    """
    summary = " ".join(run(job, source, status=137).stderr.split())
    assert peaks(job) == {
        "a": (0, "process"),
        "b": (8 * GIB, "process"),
        "c": (GIB, "process"),
        "d": (4 * GIB, "process"),
    }
    assert job.report()["memory_peak_bytes"] == 38 * GIB
    assert 'Still running when the job or its process ended: "test_it.py::test_d"' in summary


def test_workers_that_hold_memory_at_once_are_told_apart(job):
    source = """
    def test_a(): hold(8 * GIB), meet("held"), hold(0)
    def test_b(): hold(2 * GIB), meet("held"), hold(0)
    """
    run(job, source, "-n2")
    assert peaks(job) == {"a": (8 * GIB, "process"), "b": (2 * GIB, "process")}
    assert sum(mark.kind == "test_start" for mark in job.records(Mark)) == 2


def test_a_killed_test_ends_with_its_process_though_the_job_goes_on(job):
    write_tests(job, PRELUDE + "\n    def test_a(): hold(4 * GIB), os.kill(os.getpid(), signal.SIGKILL)")
    job.run("start", "--pid", os.getpid())
    job.run("run", "--tests", "--", *PYTEST, *LEAN, status=137)
    job.wait_for_record(Mark, lambda mark: mark.kind == "test_end")
    job.run("mark", "afterwards")
    job.wait_for_record(Mark, lambda mark: mark.name == "afterwards")
    report = job.report()
    (test,), phase = report["tests"], report["phases"][-1]
    assert (test["outcome"], test["memory_peak_bytes"]) == (None, 4 * GIB)
    assert test["start_s"] + test["duration_s"] < phase["start_s"]
    assert report["unfinished_tests"] == ["test_it.py::test_a"]
    assert "Still running when the job or its process ended" in job.run("report").stdout


def test_a_crashed_workers_test_is_not_blamed_for_what_comes_later(job):
    source = """
    def test_a(): os.kill(os.getpid(), signal.SIGKILL)
    def test_b(): hold(48 * GIB), hold(0)
    """
    run(job, source, "-n1", status=1)
    report = job.report()
    a, b = report["tests"]
    assert a["start_s"] + a["duration_s"] < b["start_s"]
    assert report["unfinished_tests"] == [a["id"]]
    (near_oom,) = (finding for finding in report["findings"] if finding["code"] == "near_oom")
    assert 'in test "test_it.py::test_b",' in near_oom["message"]
