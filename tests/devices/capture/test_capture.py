import json
import os

import pytest

from ci_gpu.devices.capture import write_capture
from ci_gpu.devices.capture.scrub import Scrubber
from ci_gpu.model.errors import UserError
from tests.devices.neuron.neuron_host import INSTANCE_ID
from tests.devices.nvidia.jetson.jetson_host import SERIAL
from tests.devices.stand_ins import layouts
from tests.devices.stand_ins.layouts import CARDS
from tests.devices.test_end_to_end import expected, listed
from tests.support.program import Program
from tests.support.replay import replay

KEYS = ("vendor", "name", "memory_used_bytes", "temperature_c", "power_w")


def test_a_capture_replays_as_the_same_machine_without_its_serials_or_instance_id(machine, tmp_path):
    for case in ("tpu-runtime", "jetson-sysfs", "neuron-monitor"):
        machine.install(case)
    path, other = tmp_path / "capture.json", Program(tmp_path / "elsewhere")
    machine.program.run("doctor", "--capture", path)
    assert [text for text in (SERIAL, "7a000000000000a", INSTANCE_ID) if text in path.read_text()] == []

    def listed(program):
        devices = json.loads(program.run("devices", "--json").stdout)["devices"]
        return [[device[key] for key in KEYS] for device in devices]

    replay(path, other)  # with the masks comes the port of this test's runtime
    assert other.env["TPU_RUNTIME_METRICS_PORTS"] == machine.env["TPU_RUNTIME_METRICS_PORTS"]
    try:
        assert listed(other) == listed(machine.program)
    finally:
        other.close()


def test_a_capture_replays_as_the_same_machine_and_tells_nothing_private(machine, tmp_path):
    cases = ("nvidia-smi", "amd-sysfs", "npu-smi", "hy-smi table", "mthreads-gmi", "xpu-smi", "cnmon")
    for case in cases:
        machine.install(case)
    machine.install("amd-smi")
    chatter = f"on {os.uname().nodename} at 10.1.2.3 with hunter2-token\n"
    machine.tool("cnmon").answer("", chatter + layouts.cnmon(CARDS))
    path = tmp_path / "capture.json"
    machine.program.run("doctor", "--capture", path, status=None, API_TOKEN="hunter2-token")

    text = path.read_text().lower()
    serials = (f"{CARDS[0].serial:x}", str(CARDS[0].serial), CARDS[0].uuid, "mx77zz")
    for private in ("hunter2", "10.1.2.3", "kim", "train.py", "farm-7", *serials):
        assert private not in text
    assert "on private at" in text

    other = Program(tmp_path / "elsewhere")
    replay(path, other)
    try:
        assert listed(other) == expected(set(cases) - {"hy-smi table"})  # these cards are AMD's
        assert listed(other, CI_GPU_SOURCE="amd-smi") == expected(["amd-smi"])
    finally:
        other.close()


@pytest.mark.parametrize(
    "layout", [layouts.npu_smi, layouts.hl_smi, layouts.ixsmi, layouts.mx_smi, layouts.gmi_table]
)
def test_scrubbing_a_table_takes_out_only_the_commands(layout):
    scrubbed = Scrubber({}).text(layout(CARDS))
    assert (
        scrubbed.split()
        == layout(CARDS)
        .replace(" --lr 3", "")
        .replace(layouts.COMMAND, "process")
        .replace(" C  ", "  ")
        .split()
    )


def test_commands_are_taken_out_of_a_process_table_with_a_new_title():
    scrubbed = Scrubber({}).text(layouts.cnmon(CARDS).replace("Processes:", "Tasks"))
    assert (layouts.COMMAND in scrubbed, str(CARDS[0].pid) in scrubbed) == (False, True)


def test_a_capture_that_cannot_be_written_says_so(machine):
    with pytest.raises(UserError, match="cannot write"):
        write_capture(str(machine.program.folder / "no" / "file"), machine.env, str(machine.program.sysroot))
