"""`check --fail-on hardware_fault` cannot tell where it could have seen none."""

import json

import pytest

from ci_gpu.model.records import Devices
from ci_gpu.recording import codec
from tests.devices.stand_ins.layouts import CARDS
from tests.support.recordings import Recording, gpu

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


@pytest.mark.parametrize(
    ("source", "unsupported"), [("nvidia-smi", None), ("nvml", "nvmlDeviceRegisterEvents")]
)
def test_counts_of_errors_do_not_make_up_for_xids(program, nvidia, source, unsupported):
    nvidia.add_gpu()
    if unsupported:
        nvidia.unsupport(unsupported)
    record(program, "--source", source)
    assert NOTICE.format(source) in program.run(*CHECK, status=3).stderr


def test_a_run_that_ended_before_it_knew_cannot_tell(program):
    Recording([gpu(0, inventory={})]).samples([50] * 5).end().write(program.recording)
    assert NOTICE.format("nvml") in program.run(*CHECK, status=3).stderr
    assert "cannot see" in program.run("check", "--fail-on", "node_maintenance", status=3).stderr
    assert program.run("check", "--fail-on", "stall", program.recording).stderr == "ci-gpu: within budget\n"


def test_a_better_source_does_not_make_up_for_the_time_before_it(program):
    run = Recording([gpu(0, source="nvidia-smi", inventory={"reports_faults": False})]).samples([50] * 5)
    run.add(Devices(run.ns(3), "nvidia", (gpu(0, inventory={"reports_faults": True}),)))
    run.end().write(program.recording)
    program.run(*CHECK, status=3)


@pytest.mark.parametrize(
    ("source", "inventory", "sees"),
    [
        ("mx-smi", {}, False),
        ("nvml", {}, True),
        ("amd-sysfs", {"reports_faults": False}, False),
        ("nvidia-smi", {"reports_faults": True}, False),
    ],
)
def test_an_earlier_releases_recording_goes_by_its_source(source, inventory, sees):
    device = gpu(0, source=source, inventory=inventory)._asdict()
    line = codec.seal({"n": 1, "type": "devices", "time_ns": 1, "vendor": "any", "devices": [device]})
    assert codec.decode(line).record.devices[0].inventory == {"reports_faults": sees}
