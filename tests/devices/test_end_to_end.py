import json

from ci_gpu.model.records import Devices, Gap, Sample
from tests.devices.stand_ins import layouts, libraries
from tests.devices.stand_ins.layouts import CARDS
from tests.devices.stand_ins.machine import CASES, expected_figures
from tests.support.replay import HANG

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
