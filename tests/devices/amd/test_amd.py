import errno
import json
import shutil
import time

import pytest

from ci_gpu.devices.amd.amd_smi import parse_metric
from ci_gpu.devices.common import sysfs
from ci_gpu.devices.source import Absent, SourceError
from ci_gpu.model.devices import Container, Process
from tests.devices.stand_ins import layouts, trees
from tests.devices.stand_ins.layouts import CARDS, HELD_MIB, MIB
from tests.devices.stand_ins.machine import HYGON, ROCM_SMI, figures_of, read_all
from tests.support.sources import (
    read_faults,
    read_inventory,
    read_memory,
    read_processes,
    read_whole,
)

SOURCES = ("amdsmi", "amd-sysfs", "amd-smi", "rocm-smi")
KFD_ORDER = (CARDS[2], CARDS[0], CARDS[1])
FIRST = "sys/class/drm/card1/device"


def uuid_of(card):
    return f"GPU-{card.serial:016x}"


@pytest.mark.parametrize("case", SOURCES)
def test_masks_count_in_kfd_order_among_the_cards_that_open(machine, case):
    machine.install(case)
    machine.tree(trees.amd_tree(KFD_ORDER))
    source, (devices, _) = machine.open(case, HIP_VISIBLE_DEVICES="0")
    assert [(device.uuid, device.index) for device in devices] == [(uuid_of(CARDS[2]), 2)]
    assert figures_of(read_all(source, devices)[0]) == CARDS[2].figures

    machine.tree({"dev/dri/renderD144": None})
    source, (devices, narrowed_by) = machine.open(case)
    assert narrowed_by == "container"
    assert [(device.uuid, device.mask_value) for device in devices] == [
        (uuid_of(CARDS[0]), "0"),
        (uuid_of(CARDS[1]), "1"),
    ]
    assert list(map(figures_of, read_all(source, devices))) == [CARDS[0].figures, CARDS[1].figures]


@pytest.mark.parametrize(
    ("masks", "expected"),
    [
        ({"ROCR": "2,0"}, [(1, "0"), (2, "1")]),
        ({"ROCR": "2,0", "HIP": "1"}, [(2, "1")]),
        ({"ROCR": "2,0", "CUDA": "1"}, [(2, "1")]),
        ({"HIP": "1", "CUDA": "2"}, [(0, "1")]),
        ({"HIP": "", "CUDA": "2"}, [(1, "2")]),
        ({"HIP": "", "CUDA": ""}, [(2, "0"), (0, "1"), (1, "2")]),
        ({"ROCR": ""}, []),
        ({"ROCR": "1,1,2"}, [(0, "0")]),
        ({"ROCR": "1,7,2"}, [(0, "0")]),
        ({"HIP": "1,1, 2"}, [(0, "1"), (1, "2")]),
        ({"HIP": "1,-1,2"}, [(0, "1")]),
        ({"ROCR": "GPU-0abc3b"}, [(1, "0")]),
        ({"ROCR": "GPU-0abc"}, []),
        ({"HIP": uuid_of(CARDS[1]).upper()}, [(1, "2")]),
    ],
)
def test_masks(machine, masks, expected):
    machine.tree(trees.amd_tree(KFD_ORDER))
    devices = machine.open("amd-sysfs", **{f"{name}_VISIBLE_DEVICES": v for name, v in masks.items()})[
        1
    ].devices
    assert [(device.index, device.mask_value) for device in devices] == expected


def test_a_named_device_gets_its_number_within_the_runtime_mask_that_a_child_inherits(machine):
    machine.install("amd-sysfs")
    devices = machine.open("amd-sysfs", named=("2", "0"), ROCR_VISIBLE_DEVICES="1,2")[1].devices
    assert [(device.index, device.mask_value) for device in devices] == [(2, "1"), (0, None)]


def test_a_node_that_the_kernel_refuses_is_not_the_jobs(machine):
    machine.tree(trees.amd_tree(CARDS) | {"sys/class/kfd/kfd/topology/nodes/8/properties": None})
    devices, narrowed_by = machine.open("amd-sysfs")[1]
    assert ([device.uuid for device in devices], narrowed_by) == (list(map(uuid_of, CARDS[1:])), "container")


@pytest.mark.parametrize("case", SOURCES)
def test_no_source_lists_cards_when_none_opens(machine, case):
    machine.install(case)
    shutil.rmtree(machine.program.sysroot / "dev/dri")
    with pytest.raises(Absent, match="/dev/dri"):
        machine.open(case)


@pytest.mark.parametrize(
    ("nodes", "indexes"), [(("/dev/kfd", "/dev/dri/renderD136"), [1]), (("/dev/dri",), [0, 1, 2])]
)
def test_a_containers_nodes_are_its_grant(machine, nodes, indexes):
    machine.install("amd-sysfs")
    devices = machine.open("amd-sysfs", container=Container("id", "job", {}, nodes, {}))[1].devices
    assert [device.index for device in devices] == indexes


def test_partitions_have_their_own_ids_and_none_of_the_cards_figures(machine):
    card = CARDS[0]
    machine.tree(trees.amd_tree([card]) | trees.node_files(9, card, 1) | trees.node_files(10, card, 2))
    source, (devices, _) = machine.open("amd-sysfs")
    assert [device.uuid for device in devices] == [f"{uuid_of(card)}-p{n}" for n in range(3)]
    assert {device.parent_uuid for device in devices} == {uuid_of(card)}
    own = [(None, used, 16384 * MIB, None, None) for used in (HELD_MIB * MIB, 0, 0)]
    assert list(map(figures_of, read_whole(source, devices))) == own
    assert "power_limit_w" not in read_inventory(source, devices[0])


@pytest.mark.parametrize("case", SOURCES)
def test_a_lone_first_partition_is_still_a_partition(machine, case):
    machine.install(case, CARDS[:1])
    machine.tree({f"{FIRST}/current_compute_partition": "CPX\n"})
    source, (devices, _) = machine.open(case)
    assert figures_of(read_all(source, devices)[0]) == (None, HELD_MIB * MIB, 16384 * MIB, None, None)
    assert devices[0].inventory["partition"]


def test_amd_smi_gives_each_partition_its_own_load(machine):
    parts = [CARDS[0], CARDS[0]._replace(number=1)]
    machine.install("amd-smi alone", parts)
    loads = {"xcp_0": [{"value": 10, "unit": "%"}, {"value": 20, "unit": "%"}, "N/A"], "xcp_1": [90, "N/A"]}
    machine.tool("amd-smi").answer("metric *", layouts.amd_smi_metric(parts, gfx_busy_inst=loads))
    source, (devices, _) = machine.open("amd-smi")
    assert [reading.utilization for reading in read_all(source, devices)] == [15, 90]


@pytest.mark.parametrize("release", [6.0, 6.4, 7])
def test_each_shape_of_amd_smi(release):
    rows = parse_metric(layouts.amd_smi_metric(CARDS, release))
    assert [figures_of(row.reading) for row in rows] == [card.figures for card in CARDS]


def test_a_sleeping_card_costs_only_its_sensors(machine, monkeypatch):
    machine.install("amd-sysfs")
    source, (devices, _) = machine.open("amd-sysfs")
    read_bytes = sysfs.read_bytes

    def asleep(path):
        if path.endswith(f"{FIRST}/gpu_busy_percent"):
            raise OSError(errno.EBUSY, "Device or resource busy")
        return read_bytes(path)

    monkeypatch.setattr(sysfs, "read_bytes", asleep)
    reading = read_whole(source, devices)[0]
    assert (figures_of(reading), reading.status) == ((None, *CARDS[0].figures[1:]), None)


def test_a_card_that_leaves_the_bus_is_lost(machine):
    machine.install("amd-sysfs")
    source, (devices, _) = machine.open("amd-sysfs")
    shutil.rmtree(machine.program.sysroot / FIRST)
    assert [reading.status for reading in read_whole(source, devices)] == ["lost", None, None]


def test_amdsmi_leaves_a_sleeping_card_asleep_and_reads_it_once_awake(machine):
    machine.install("amdsmi", CARDS[:1])
    machine.tree({f"{FIRST}/power/runtime_status": "suspended\n"})
    machine.driver.set(0, amdsmi_get_gpu_activity=2)  # "not supported", for the kernel's EPERM
    source, (devices, _) = machine.open("amdsmi")
    (reading,) = read_whole(source, devices)
    assert (figures_of(reading), reading.status) == ((None, *CARDS[0].figures[1:3], None, None), None)
    assert machine.driver.calls("amdsmi_get_gpu_activity") == 0
    machine.tree({f"{FIRST}/power/runtime_status": "active\n"})
    machine.driver.set(0, amdsmi_get_gpu_activity=0)
    assert figures_of(read_whole(source, devices)[0]) == CARDS[0].figures


def test_amdsmi_gives_each_partition_its_own_load(machine):
    card = CARDS[0]
    machine.tree(trees.amd_tree([card]) | trees.node_files(9, card, 1))
    machine.library("amd_smi", [card, card])
    machine.driver.set(0, die0=10, die1=20, has_metrics=1)
    machine.driver.set(1, die0=90, die1=0xFFFF, function=1)
    source, (devices, _) = machine.open("amdsmi")
    own = [(15, HELD_MIB * MIB, 16384 * MIB, None, None), (90, 0, 16384 * MIB, None, None)]
    assert list(map(figures_of, read_whole(source, devices))) == own
    assert list(read_memory(source, devices).values()) == [HELD_MIB * MIB, 0]


def test_amdsmi_gives_the_activity_of_memory_and_links(machine):
    machine.install("amdsmi", CARDS[:1])
    machine.driver.set(0, has_metrics=1, xgmi_kib=1000, pcie_megabits=80)
    source, (devices, _) = machine.open("amdsmi")
    began_s, (first,) = time.monotonic(), read_whole(source, devices)
    assert (first.dram_activity, first.pcie_bytes_per_s, first.link_bytes_per_s) == (5, 10_000_000, None)
    machine.driver.set(0, xgmi_kib=1000 + 512)
    assert read_whole(source, devices)[0].link_bytes_per_s >= MIB / (time.monotonic() - began_s)
    assert read_whole(source, devices)[0].link_bytes_per_s == 0


def test_amdsmi_lists_processes_where_kfd_does_not(machine):
    machine.install("amdsmi")
    shutil.rmtree(machine.program.sysroot / "sys/class/kfd/kfd/proc")
    machine.driver.set(2, pid=77, held_mib=-1)
    source, (devices, _) = machine.open("amdsmi")
    holders = [[Process(CARDS[0].pid, HELD_MIB * MIB)], [], [Process(77, None)]]
    assert [read_processes(source, device) for device in devices] == holders


def test_sysfs_takes_over_from_a_library_that_misses_a_card(machine):
    machine.install("amdsmi")
    machine.driver.set_cards(CARDS[:2])
    devices = json.loads(machine.look("devices", "--json").stdout)["devices"]
    assert [device["source"] for device in devices] == ["amd-sysfs"] * 3


def test_inventory_and_name(machine):
    files = {
        "product_name": "",
        "revision": "0xc1",
        "numa_node": 1,
        "local_cpulist": "0-7,64-71",
        "hwmon/hwmon7/pwm1": 51,
        "hwmon/hwmon7/pwm1_max": 255,
    }
    machine.install("amd-sysfs")
    machine.tree({f"{FIRST}/{name}": content for name, content in files.items()})
    machine.tree(
        {"sys/module/amdgpu/version": "6.8.5\n", "sys/class/drm/card1/card1-DP-1/enabled": "enabled"}
    )
    machine.tree(
        {
            "usr/share/libdrm/amdgpu.ids": "74A1,\t00,\tOther\n74A1,\tC1,\tRadeon Test\n",
            "rocm/.info/version": "6.2.0",
        }
    )
    source, (devices, _) = machine.open("amd-sysfs", ROCM_PATH=str(machine.program.sysroot / "rocm"))
    assert devices[0].name == "Radeon Test"
    assert read_inventory(source, devices[0]) == {
        "driver_version": "6.8.5",
        "runtime_version": "6.2.0",
        "gfx_target": "gfx942",
        "cores": 304,
        "card_index": 1,
        "pci_address": CARDS[0].address,
        "numa_node": 1,
        "cpu_affinity": "0-7,64-71",
        "power_limit_w": 750,
        "fan_percent": 20,
        "display_active": True,
    }


def test_only_new_ecc_errors_are_faults(machine, monkeypatch):
    machine.install("amd-sysfs")
    source, (devices, _) = machine.open("amd-sysfs")
    counts = []
    for errors in (3, 5, 5):
        machine.tree({f"{FIRST}/ras/umc_err_count": f"ue: {errors}\nce: 9\n"})
        counts.append([(fault.kind, fault.code) for fault in read_faults(source, devices)])
    assert counts == [[], [("ecc", 2)], []]


def test_a_tool_that_misses_a_card_is_not_used_under_a_mask(machine):
    machine.tree(trees.amd_tree(CARDS))
    machine.install("amd-smi alone", CARDS[1:])
    with pytest.raises(SourceError, match="misses a GPU"):
        machine.open("amd-smi", HIP_VISIBLE_DEVICES="0")
    assert len(machine.open("amd-smi")[1].devices) == 2
    assert "misses a GPU" in machine.warnings[0]


@pytest.mark.parametrize(
    ("order", "files"),
    [
        (CARDS, {"dev/dri/renderD128": None}),
        (CARDS, {f"{FIRST}/current_compute_partition": "CPX\n"}),
        (KFD_ORDER, {}),
    ],
)
def test_rows_that_cannot_be_joined_are_not_guessed_at(machine, order, files):
    machine.tree(trees.amd_tree(order, HYGON) | files)
    machine.install("hy-smi table")
    with pytest.raises(SourceError, match="no PCI addresses"):
        machine.open("hy-smi table", HIP_VISIBLE_DEVICES="0")


def test_masks_without_a_topology_come_with_a_warning(machine):
    machine.install("amd-smi alone")
    assert [d.index for d in machine.open("amd-smi", HIP_VISIBLE_DEVICES="1")[1].devices] == [1]
    assert "counted in amd-smi's order" in machine.warnings[0]


def test_a_partitions_bare_entry_costs_only_itself():
    listed = [*json.loads(layouts.amd_smi_metric(CARDS[:1]))["gpu_data"], {"gpu": 1, "power": "N/A"}]
    rows = parse_metric(json.dumps(listed))
    assert [figures_of(row.reading) for row in rows] == [CARDS[0].figures, (None,) * 5]


@pytest.mark.parametrize(
    ("case", "layout"), [("rocm-smi", layouts.hy_smi_json), ("hygon rocm-smi", layouts.rocm_smi)]
)
def test_the_other_vendors_rocm_smi_is_absent(machine, case, layout):
    machine.tool("rocm-smi").answer(f"{ROCM_SMI} *", layout(CARDS))
    with pytest.raises(Absent, match="another vendor"):
        machine.open(case)


def test_rocm_smi_with_no_driver_is_absent(machine):
    machine.tool("rocm-smi").answer(
        "*", stderr="ERROR:root:Driver not initialized (amdgpu not found in modules)\n"
    )
    with pytest.raises(Absent):
        machine.open("rocm-smi")


@pytest.mark.parametrize("code", [None, "print('noise'); raise SystemExit(3)"])
def test_a_failed_import_is_silent_and_sysfs_takes_over(machine, code):
    """With no code of the test's own, it is the real binding that fails, for want of its library."""
    machine.install("amd-sysfs")
    machine.tree({"rocm/share/amd_smi/amdsmi/__init__.py": code} if code else {})
    done = machine.look("devices", "--json", ROCM_PATH=machine.program.sysroot / "rocm")
    assert ([device["source"] for device in json.loads(done.stdout)["devices"]], done.stderr) == (
        ["amd-sysfs"] * 3,
        "",
    )


def test_rocms_own_binding_comes_first(machine):
    machine.install("amdsmi")
    machine.tree(
        {"rocm/share/amd_smi/amdsmi/__init__.py": "def amdsmi_init(): raise RuntimeError('its own')"}
    )
    done = machine.look(
        "devices", "--json", "--source", "amdsmi", ROCM_PATH=machine.program.sysroot / "rocm", status=None
    )
    assert "its own" in done.stderr


def test_amd_energy_and_clock(machine):
    machine.install("amdsmi")
    machine.driver.set(0, energy_ticks=4_000_000)
    source, (devices, _) = machine.open("amdsmi")
    assert [(r.energy_j, r.clock_mhz) for r in read_whole(source, devices[:2])] == [(61, 2100), (None, 2100)]
