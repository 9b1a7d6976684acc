import json
import subprocess
import sys

import pytest

from tests.support.program import ROOT
from tests.support.receiver import Receiver

WEEK_TICKS = 7 * 86400
QUICK_TICKS = 20 * 60


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("receiver_is_up", [True, False], ids=["receiver up", "receiver down"])
def test_memory_descriptors_and_processes_stay_flat(program, nvidia, receiver_is_up, request):
    nvidia.add_gpus(2, utilization=50)
    ticks = WEEK_TICKS if request.config.option.long else QUICK_TICKS
    with Receiver(keep=False) as receiver:
        if not receiver_is_up:
            receiver.go_down()
        env = program.env | {"CI_GPU_INTERVAL": "1", "CI_GPU_ENDPOINT": receiver.url}
        command = [sys.executable, "-m", "tests.faults.fast_sidecar", str(ticks)]
        done = subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True, check=True)
    print(done.stdout)
    settled = [json.loads(line) for line in done.stdout.splitlines()][4:]  # past the imports
    assert len(settled) == 6
    for name, slack in {"processes": 0, "threads": 1, "descriptors": 4, "bytes": 2 << 20}.items():
        assert settled[-1][name] - settled[0][name] <= slack, name
    assert bool(receiver.requests) == receiver_is_up
    assert {device["samples"] for device in program.report()["devices"]} == {ticks}
