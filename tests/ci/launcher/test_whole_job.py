"""From a fresh checkout to a real collector, on a slow driver."""

import re
import subprocess

from tests.pytest_plugin.suite import PYTEST, QUIET, write_tests
from tests.support.collector import Collector
from tests.support.nvidia import GIB
from tests.support.waiting import wait_for

SUITE = """
    import time
    import pytest
    from tests.support.nvidia import GIB, Nvidia

    @pytest.mark.parametrize("gib", [30, 1, 12])
    def test_it(gib):
        gpu = Nvidia.attach().gpus[5]
        gpu.hold(gib * GIB)
        time.sleep(2.5)
        gpu.hold(0)
"""


def test_eight_gpus_at_25_ms_a_call(simulated, launched, nvidia):
    gpus = nvidia.add_gpus(8, utilization=40)
    nvidia.delay("nvml*", 0.025)
    write_tests(simulated, SUITE)
    with Collector(simulated.folder) as collector:
        env = simulated.env | {"CI_GPU_SOURCE": "", "CI_GPU_INTERVAL": ""}
        env["CI_GPU_ENDPOINT"] = collector.urls["http/protobuf"]
        command = [launched / "scripts/ci-gpu", "run", "--tests", "--", *PYTEST, *QUIET]
        done = subprocess.run(command, env=env, cwd=simulated.cwd, capture_output=True, text=True, check=True)
        received = wait_for(lambda: "ci.gpu.job" in (output := collector.output()) and output)
    report = simulated.run("report").stdout
    assert re.findall(r"test_it\[(\d+)\] +passed +about ([\d.]+) GiB", report) == [
        ("30", "30.0"),
        ("12", "12.0"),
        ("1", "1.0"),
    ]
    assert done.stderr.count("  40%  ") == 8
    assert "1 batch sent." in report
    assert [gpu for gpu in gpus if gpu.uuid not in received] == []
    assert str(30 * GIB) in received
