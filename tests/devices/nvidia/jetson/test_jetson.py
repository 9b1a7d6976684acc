import json
import os
import shutil

import pytest

from ci_gpu.analysis.devices.framework_devices import uuid_for
from ci_gpu.devices.source import Absent
from ci_gpu.devices.vendors import VENDORS_BY_NAME
from ci_gpu.model.records import Counters, Sample
from ci_gpu.sampler.supervisor.quarantine import Backoff
from ci_gpu.sampler.supervisor.snapshot import SnapshotReader
from ci_gpu.settings.declarations import Settings
from tests.devices.nvidia.jetson.jetson_host import (
    AGX_ORIN,
    AGX_XAVIER,
    HWMON,
    NANO,
    NVML_UUID,
    ORIN_NANO,
    SERIAL,
    THOR,
    ZONE,
    board_files,
)
from tests.devices.stand_ins.layouts import CARDS
from tests.support.sources import read_inventory, read_whole

GIB = 1 << 30
KEYS = ("source", "utilization", "memory_used_bytes", "memory_total_bytes", "temperature_c", "power_w")
PCI = "sys/bus/pci/devices"


def figures(machine):
    source, (devices, _) = machine.open("jetson-sysfs")
    (reading,) = read_whole(source, devices)
    return reading[1:6]


def listed(machine, **variables):
    (device,) = json.loads(machine.look("devices", "--json", **variables).stdout)["devices"]
    return tuple(device[key] for key in KEYS), device


@pytest.mark.parametrize(
    ("module", "load", "watts"),
    [(NANO, 63, 4.5), (AGX_XAVIER, 63, 4.5), (ORIN_NANO, 63, None), (AGX_ORIN, 63, None), (THOR, None, 4.5)],
)
def test_each_module_gives_only_what_is_the_gpus(machine, module, load, watts):
    machine.tree(board_files(module))
    assert figures(machine) == (load, None, None, 53.5, watts)
    machine.tree(board_files(module, used_kib=2048))
    assert figures(machine)[1:3] == (2 << 20, None)


def test_identity_and_what_a_container_hides(machine):
    machine.tree(board_files(ORIN_NANO))
    source, ((device,), _) = machine.open("jetson-sysfs")
    assert (device.uuid, device.name) == (f"jetson-{SERIAL}", "NVIDIA Jetson Developer Kit")
    assert read_inventory(source, device) == {"driver_version": "L4T 36.4.3", "unified_memory": True}
    assert read_whole(source, [device])[0].clock_mhz == 625
    assert uuid_for(Counters("torch", NVML_UUID), {device.uuid: device}) == device.uuid
    for hidden in ("proc/device-tree", "etc"):
        shutil.rmtree(machine.program.sysroot / hidden)
    assert machine.open("jetson-sysfs")[1].devices[0][:3] == ("jetson-0", 0, "NVIDIA Jetson")


def test_a_gpu_that_is_off_has_no_temperature_until_it_works(machine):
    machine.tree(board_files(AGX_XAVIER, load=0, celsius=-256, watts=0))
    source, (devices, _) = machine.open("jetson-sysfs")
    assert read_whole(source, devices)[0][1:6] == (0, None, None, None, 0)
    machine.tree({ZONE: None, f"{HWMON}/curr2_input": None, AGX_XAVIER.load_file: "4294967295\n"})
    assert read_whole(source, devices)[0][1:6] == (None,) * 5
    for unreadable in (ZONE, f"{HWMON}/curr2_input"):
        (machine.program.sysroot / unreadable).rmdir()
    machine.tree(board_files(AGX_XAVIER))
    assert read_whole(source, devices)[0][1:6] == (63, None, None, 53.5, 4.5)


def test_other_hosts_keep_to_nvml(machine):
    def sources():
        return VENDORS_BY_NAME["nvidia"].sources_on(str(machine.program.sysroot))

    def add_function(address, pci_class):
        machine.tree({f"{PCI}/{address}/vendor": "0x10de\n", f"{PCI}/{address}/class": f"{pci_class}\n"})

    machine.tree({"sys/devices/soc0/family": "Tegra\n"})  # one without a GPU of its own
    assert sources() == ("nvml", "nvidia-smi")
    with pytest.raises(Absent):
        machine.open("jetson-sysfs")
    machine.tree(board_files(THOR))
    add_function("0000:00:00.0", "0x060400")  # a bridge
    add_function("0000:01:00.0", "0x030200")  # Thor's own
    assert sources() == ("jetson-nvml", "jetson-sysfs")
    add_function("0005:01:00.0", "0x030000")  # a discrete card
    assert sources() == ("nvml", "nvidia-smi")


def test_an_nvml_that_knows_nothing_or_fails_does_not_hide_sysfs(machine, nvidia):
    machine.tree(board_files(ORIN_NANO, used_kib=1 << 20))
    nvidia.add_gpu(uuid=NVML_UUID, name="Orin (nvgpu)")
    for call in ("Utilization", "MemoryInfo", "Temperature", "Power", "TotalEnergy", "Clock"):
        nvidia.unsupport(f"nvmlDeviceGet{call}*")
    found, device = listed(machine, CUDA_VISIBLE_DEVICES=f"GPU-{NVML_UUID}")
    assert (found, device["uuid"], device["processes"]) == (
        ("jetson-nvml", 63, GIB, None, 53.5, None),
        NVML_UUID,
        None,
    )
    starts = nvidia.calls("nvmlInit")
    assert listed(machine, CI_GPU_SOURCE="jetson-sysfs")[0][:2] == ("jetson-sysfs", 63)
    assert nvidia.calls("nvmlInit") == starts
    nvidia.unsupport("nvmlDeviceGetUUID")
    assert listed(machine)[1]["uuid"] == f"jetson-{SERIAL}"
    nvidia.fail("nvmlInit")
    assert listed(machine)[0][:2] == ("jetson-sysfs", 63)


def test_thor_has_its_load_and_processes_from_nvml_and_never_the_systems_memory(machine, nvidia):
    machine.tree(board_files(THOR) | {ZONE: None})
    nvidia.add_gpu(uuid=NVML_UUID, name="NVIDIA Thor", utilization=88, temperature_c=61).hold(
        GIB, os.getpid()
    )
    found, device = listed(machine)
    assert found == ("jetson-nvml", 88, None, None, 61, 4.5)
    assert [(p["pid"], p["memory_bytes"]) for p in device["processes"]] == [(os.getpid(), GIB)]


def test_nvml_gives_no_temperature_to_a_thor_that_is_off(machine):
    machine.install("jetson-nvml", CARDS[:1])
    machine.tree({ZONE: "-256000\n"})
    source, (devices, _) = machine.open("jetson-nvml")
    assert read_whole(source, devices)[0].temperature_c is None


def test_an_nvml_that_crashes_as_it_starts_does_not_hide_sysfs_from_a_look(machine, nvidia, monkeypatch):
    monkeypatch.setattr(Backoff, "fail", lambda *_: None)
    machine.tree(board_files(ORIN_NANO))
    nvidia.add_gpu(uuid=NVML_UUID)
    nvidia.crash("nvmlInit")
    with SnapshotReader(Settings(sysroot=str(machine.program.sysroot)), machine.env) as reader:
        (state,) = reader.look().devices
    assert (state.device.source, state.reading.utilization) == ("jetson-sysfs", 63)


def test_a_vendor_with_no_card_does_not_stop_a_gate_on_a_jetson(machine):
    machine.tree(board_files(ORIN_NANO, used_kib=1024))
    machine.tree({f"{PCI}/0001:00:00.0/vendor": "0x10de\n", f"{PCI}/0001:00:00.0/class": "0x060400\n"})
    machine.tool("cnmon").answer("*", stderr="Error: cannot start\n", status=1)
    machine.look("wait", "--timeout", "0")


def test_a_whole_job_with_no_nvml(machine):
    program = machine.program
    machine.tree(board_files(AGX_XAVIER, used_kib=1 << 20))
    other_zone = program.sysroot / "sys/class/thermal/thermal_zone2/temp"
    other_zone.unlink()
    os.mkfifo(other_zone)  # reading it would hang the probe
    sidecar = program.watch()
    program.wait_for_record(Sample, lambda sample: sample.readings[0].temperature_c == 53.5)
    program.stop(sidecar)
    assert "reached 1.0 GiB" in program.run("check", "--max-memory", "512MiB", status=1).stderr
    assert "jetson-sysfs in use" in program.run("doctor").stdout
    machine.look("wait", "--timeout", "0", "--max-utilization", "50", status=1)
    share = machine.look("wait", "--timeout", "0", "--used-below", "50%", status=3)
    assert "does not give its total memory" in share.stderr
    assert "does not give its free memory" in program.run("pick", "--count", "1", status=3).stderr
