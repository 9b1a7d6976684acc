import json
import os

import pytest

from ci_gpu.devices.capture import write_capture
from ci_gpu.devices.scrub import Scrubber
from ci_gpu.model.errors import UserError
from ci_gpu.model.records import Devices, Gap, Sample
from tests.devices.vendors import layouts, libraries
from tests.devices.vendors.layouts import CARDS
from tests.devices.vendors.machine import CASES, expected_figures
from tests.support.program import Program
from tests.support.replay import HANG, replay

KEYS = ("utilization", "memory_used_bytes", "memory_total_bytes", "temperature_c", "power_w")


def listed(program, **variables):
    found = {}
    for device in json.loads(program.run("devices", "--json", **variables).stdout)["devices"]:
        found.setdefault((device["vendor"], device["source"]), []).append(tuple(device[key] for key in KEYS))
    return found


def expected(cases):
    return {CASES[case][:2]: [expected_figures(case, card) for card in CARDS] for case in cases}


def test_each_vendor_is_read_through_its_best_source(machine):
    best = ("amdsmi", "dcmi", "ixml", "mtml")
    for case in (*best, "rocm-smi", "npu-smi", "ixsmi", "mthreads-gmi"):
        machine.install(case)
    assert listed(machine.program) == expected(best)


def test_vendors_that_hang_do_not_stop_the_others(machine):
    program = machine.program
    for case in ("amd-sysfs", "dcmi", "cnmon"):
        machine.install(case)
    machine.tool("mx-smi").answer("", before=HANG)
    sidecar = program.watch()
    found = {
        v: program.wait_for_record(Devices, lambda r, v=v: r.vendor == v).devices
        for v in ("amd", "ascend", "cambricon")
    }
    stuck = found["ascend"][1].uuid
    machine.driver.set(1, dcmi_get_device_temperature=libraries.HANG)
    machine.tool("cnmon").answer("", before=HANG)
    gaps = [
        program.wait_for_record(Gap, lambda gap, uuid=uuid: uuid in gap.uuids and gap.reason == "timeout")
        for uuid in (stuck, found["cambricon"][0].uuid)
    ]
    since_ns = max(gap.time_ns + gap.duration_ns for gap in gaps)
    for uuid in (found["amd"][0].uuid, found["ascend"][2].uuid):
        program.wait_for_record(
            Sample, lambda s, uuid=uuid: s.time_ns > since_ns and uuid in (r.uuid for r in s.readings)
        )
    program.stop(sidecar)
    assert {device["vendor"] for device in program.report()["devices"]} == found.keys()


def test_doctor_names_an_unknown_layout(machine):
    machine.tool("npu-smi").answer("info", layouts.npu_smi(CARDS).replace("NPU   Name", "Unit  Name"))
    assert "npu-smi printed an unknown layout" in machine.program.run("doctor", status=None).stdout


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


def test_hygons_rocm_smi_is_no_broken_amd_tool(machine):
    machine.install("hygon rocm-smi")
    assert "ready" in machine.program.run("wait", "--timeout", "0", "--max-utilization", "100").stderr
