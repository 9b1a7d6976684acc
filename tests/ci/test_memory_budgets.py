"""A memory budget that is given at the start sees a spike between two ticks."""

import pytest

from tests.ci.buildkite.agent import Job
from tests.ci.github.runner import Runner

SPIKE = """
import os, time
from ci_gpu.model.records import MemoryReads, Sample
from ci_gpu.recording.reader import open_recording
from tests.support.nvidia import GIB, Nvidia
from tests.support.waiting import wait_for

def records(kind):
    entries = open_recording(os.environ["CI_GPU_DIR"])[-1].entries()
    return [entry.record for entry in entries if isinstance(entry.record, kind)]

wait_for(lambda: records(Sample))
Nvidia.attach().gpus[0].hold(20 * GIB)
wait_for(lambda: any(max(each.used_bytes.values()) > 10 * GIB for each in records(MemoryReads)))
"""
OPTIONS = {"interval": "1h", "max_memory": "10GiB"}  # no tick can see it


@pytest.fixture
def spike(program, nvidia):
    nvidia.add_gpu()
    (program.cwd / "spike.py").write_text(SPIKE)
    return "python spike.py"


def test_in_the_action(program, spike):
    runner = Runner(program)
    main = runner.main(**OPTIONS)
    assert runner.shell(spike).status == 0
    assert "Budget exceeded" in runner.post(main).summary


def test_in_the_buildkite_plugin(program, spike):
    job = Job(program)
    job.begin(**OPTIONS)
    job.command(spike)
    assert job.end().status == 1
    assert "Budget exceeded" in job.calls("annotate")[-1]
