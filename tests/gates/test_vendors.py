"""The gates on a stand-in for each vendor other than NVIDIA."""

import json
import sys

import pytest

from tests.devices.stand_ins.machine import CASES

INSIDE = (sys.executable, "-m", "ci_gpu", "devices", "--json")


@pytest.mark.parametrize(
    "case",
    ["amd-sysfs", "dcmi", "hygon-sysfs", "ixsmi", "mthreads-gmi", "xpu-smi", "hl-smi", "cnmon", "mx-smi"],
)
def test_a_command_gets_the_emptiest_of_the_jobs_devices(machine, case):
    machine.install(case)
    done = machine.program.run("pick", "--count", "1", "--", *INSIDE, **{CASES[case].mask: "1,2"})
    assert [device["index"] for device in json.loads(done.stdout)["devices"]] == [1]


def test_a_yes_tells_of_a_sources_warning(machine):
    machine.install("hl-smi")
    done = machine.program.run("wait", "--free", "1GiB", HABANA_VISIBLE_MODULES="1")
    assert "1 GPU ready (hl-smi gave no module ids" in done.stderr


def test_a_vendor_that_fails_is_unknown_until_it_is_left_out(machine, nvidia):
    machine.install("amd-sysfs")
    nvidia.fail("nvmlInit")
    wait = ("wait", "--free", "1GiB", "--timeout", "0")
    assert "--source" in machine.program.run(*wait, status=3).stderr
    machine.program.run(*wait, "--source", "amd-sysfs")
