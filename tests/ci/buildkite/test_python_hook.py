"""The plugin's option `python-hook`."""

import shlex
import sys

from ci_gpu.model.records import PythonProcess
from tests.ci.buildkite.agent import Job
from tests.ci.sidecars import follow


def test_the_command_gets_the_hook(simulated):
    job = Job(simulated)
    assert job.begin(python_hook=True) == (0, "")
    follow(simulated, job.env)
    assert job.command(f"RANK=1 WORLD_SIZE=2 {shlex.quote(sys.executable)} -c ''") == (0, "")
    assert job.end().status == 0
    assert 1 in [record.rank for record in simulated.records(PythonProcess)]
