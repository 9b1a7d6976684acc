"""A real pytest job on the simulated driver, from its marks and its memory to the report."""

import sys

from tests.support.nvidia import GIB

JOB = """
import os, signal

from ci_gpu.model.records import Sample
from ci_gpu.recording.reader import open_recording
from tests.support.nvidia import GIB, Nvidia
from tests.support.waiting import wait_for


def samples():
    (segment,) = open_recording(os.environ["CI_GPU_DIR"])
    return sum(isinstance(entry.record, Sample) for entry in segment.entries())


def hold(*sizes_gib):
    for size_gib in sizes_gib:
        Nvidia.attach().gpus[0].hold(size_gib * GIB)
        wanted = samples() + 2  # the first may have been under way
        wait_for(lambda: samples() >= wanted)


def test_tidy():
    hold(1, 20, 1)


def test_leaky():
    hold(1, 5)


def test_killed():
    hold(5, 78)
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_the_report_tells_what_each_test_did(program, nvidia, warm_pytest):
    nvidia.add_gpu(utilization=30)
    (program.cwd / "test_job.py").write_text(JOB)
    pytest = (sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "test_job.py")
    assert "test_job.py::test_killed" in program.run("run", "--tests", "--", *pytest, status=137).stderr

    report = program.report()
    assert [(t["outcome"], t["memory_basis"], t["memory_peak_bytes"]) for t in report["tests"]] == [
        ("passed", "process", 20 * GIB),
        ("passed", "process", 5 * GIB),
        (None, "process", 78 * GIB),
    ]
    messages = {finding["code"]: finding["message"] for finding in report["findings"]}
    assert 'test_leaky" ended holding 4.0 GiB' in messages["memory_left_behind"]
    assert "test_killed" in messages["near_oom"]
