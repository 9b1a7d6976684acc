"""`check --fail-on hardware_fault` cannot tell where it could have seen none."""

import json

import pytest

from tests.support.recordings import Recording, gpu
from tests.vendors.layouts import CARDS

CHECK = ("check", "--fail-on", "hardware_fault", "--min-coverage", "0")
NOTICE = "hardware_fault: the source of GPU 0, {}, cannot see faults"
ECC_FILE = {"sys/class/drm/card1/device/ras/umc_err_count": "ue: 0\nce: 0\n"}


def record(program, *flags):
    sidecar = program.watch(*flags)
    program.wait_for_samples(3)
    program.stop(sidecar)


@pytest.mark.parametrize(
    ("case", "files", "sees"),
    [
        ("cnmon", {}, False),
        ("ixml", {}, False),
        ("xpu-smi", {}, False),
        ("amd-sysfs", {}, False),  # a card without ECC
        ("amd-sysfs", ECC_FILE, True),
        ("dcmi", {}, True),
        ("npu-smi", {}, True),
        ("mtml", {}, True),
    ],
)
def test_it_goes_by_what_the_source_gave(machine, case, files, sees):
    machine.install(case, CARDS[:1])
    machine.tree(files)
    record(machine.program)
    reason = json.loads(machine.program.run(*CHECK, "--json", status=0 if sees else 3).stdout)["reason"]
    assert reason == ("within budget" if sees else NOTICE.format(case))


@pytest.mark.parametrize(("files", "sees"), [({}, False), (ECC_FILE, True)])
def test_amdsmi_without_a_count_of_its_own_has_the_drivers(machine, files, sees):
    machine.install("amdsmi", CARDS[:1])
    machine.driver.set(0, amdsmi_get_gpu_total_ecc_count=2)
    machine.tree(files)
    record(machine.program)
    assert machine.program.run(*CHECK, status=None).returncode == (0 if sees else 3)


@pytest.mark.parametrize(("source", "sees"), [("nvml", True), ("nvidia-smi", False)])
def test_a_card_without_ecc_still_has_xids(program, nvidia, source, sees):
    nvidia.add_gpu()
    for calls in ("*EccErrors*", "*RemappedRows*", "*FieldValues*"):
        nvidia.unsupport(calls)
    record(program, "--source", source)
    assert program.run(*CHECK, status=None).returncode == (0 if sees else 3)


def test_a_recording_that_does_not_say_goes_by_its_source(program):
    Recording([gpu(0, source="mx-smi"), gpu(1)]).samples([50] * 5).end().write(program.recording)
    assert NOTICE.format("mx-smi") in program.run(*CHECK, program.recording, status=3).stderr
    assert "cannot see" in program.run("check", "--fail-on", "node_maintenance", status=3).stderr
    assert program.run("check", "--fail-on", "stall", program.recording).stderr == "ci-gpu: within budget\n"
