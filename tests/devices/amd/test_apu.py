"""An APU's memory is its carve-out and GTT together. A card that resembles one has only its own."""

import json

import pytest

from ci_gpu.model.devices import Process
from ci_gpu.model.units import GIB
from tests.devices.stand_ins import layouts, trees
from tests.devices.stand_ins.layouts import CARDS, HELD_MIB, MIB
from tests.devices.stand_ins.machine import HYGON, ROCM_SMI, read_all
from tests.support.sources import read_memory, read_processes

SOURCES = ("amdsmi", "amd-sysfs", "amd-smi", "rocm-smi")
FOLDER, NODE = "sys/class/drm/card1/device", "sys/class/kfd/kfd/topology/nodes/8"
APU = CARDS[0]._replace(used_mib=300, total_mib=1024)
NORTH_BRIDGE = {"hwmon/hwmon7/in1_label": "vddnb\n"}


def install(machine, case="amd-sysfs", card=APU, gtt_gib=(20, 48), target=110501, files=(), vendor=0x1002):
    """A device with none of the files that only a card has. Without `target`, KFD does not list it."""
    machine.install(case, [card])
    for name in ("mem_busy_percent", "hwmon/hwmon7/temp2_input", "hwmon/hwmon7/temp3_input"):
        (machine.program.sysroot / FOLDER / name).unlink()
    properties = trees.node_files(8, card, pci_vendor=vendor)[f"{NODE}/properties"]
    machine.tree(
        {f"{NODE}/properties": properties.replace("90402", str(target)) if target else "simd_count 0"}
    )
    files = {"mem_info_gtt_used": gtt_gib[0] * GIB, "mem_info_gtt_total": gtt_gib[1] * GIB, **dict(files)}
    machine.tree({f"{FOLDER}/{name}": content for name, content in files.items()})


def memory(machine, case="amd-sysfs"):
    source, (devices, _) = machine.open(case)
    (reading,) = read_all(source, devices)
    if source.reads_memory_alone:
        assert read_memory(source, devices).get(reading.uuid) == reading.memory_used_bytes
    return reading.memory_used_bytes, reading.memory_total_bytes, reading.memory_free_bytes


def set_ram(machine, total_gib, available_gib):
    sizes = f"MemTotal: {total_gib << 20} kB\nMemFree: 1 kB\nMemAvailable:   {available_gib << 20} kB\n"
    machine.tree({"proc/meminfo": sizes})


@pytest.mark.parametrize("case", SOURCES)
def test_every_source_counts_both_pools(machine, case):
    install(machine, case)
    assert memory(machine, case) == (20 * GIB + 300 * MIB, 49 * GIB, 29 * GIB - 300 * MIB)


@pytest.mark.parametrize(
    ("vram_gib", "gtt_gib", "ram_gib", "expected_gib"),
    [
        ((70, 96), (1, 15), (30, 28), (71, 111, 40)),  # a carve-out that is larger than the rest
        ((2, 8), (10, 124), (119, 100), (12, 127, 106)),  # a limit above the RAM that there is
        ((1, 2), (3, 30), (60, 4), (4, 32, 5)),  # the host has taken what GTT could have had
        ((1, 2), (20, 30), (16, 1), (21, 21, 0)),  # a container that is shown its own limit as the RAM
        ((0, 0), (5, 30), (60, 50), (5, 30, 25)),
    ],
)
def test_the_total_covers_what_is_used_and_no_more_than_there_is(
    machine, vram_gib, gtt_gib, ram_gib, expected_gib
):
    install(
        machine, card=APU._replace(used_mib=vram_gib[0] << 10, total_mib=vram_gib[1] << 10), gtt_gib=gtt_gib
    )
    set_ram(machine, *ram_gib)
    assert memory(machine) == tuple(size * GIB for size in expected_gib)


@pytest.mark.parametrize("case", ["amdsmi", "amd-smi", "rocm-smi"])
def test_a_source_that_gives_gtt_as_vram_does_not_double_it(machine, case):
    carve_out = {"mem_info_vram_used": 300 * MIB, "mem_info_vram_total": GIB}
    install(machine, case, APU._replace(used_mib=20 << 10, total_mib=48 << 10), files=carve_out)
    assert memory(machine, case) == (20 * GIB + 300 * MIB, 49 * GIB, 29 * GIB - 300 * MIB)


@pytest.mark.parametrize(
    ("target", "files", "is_apu"),
    [
        (130000, NORTH_BRIDGE, True),  # one that is newer than this code
        (90012, {"mem_info_vram_vendor": "unknown"}, True),
        (None, NORTH_BRIDGE, True),
        (None, {"hwmon/hwmon7/power1_average": 9_000_000}, True),
        (90000, {}, False),
        (90402, {}, False),  # in a guest, which sees few files
        (None, {"pcie_replay_count": 0, "hwmon/hwmon7/power1_average": 9_000_000}, False),
        (None, {"hwmon/hwmon7/fan1_input": 900, "mem_info_vram_total": 512 * MIB}, False),
        (None, {}, False),
    ],
)
def test_a_card_is_not_taken_for_an_apu(machine, target, files, is_apu):
    install(machine, target=target, files=files)
    source, (devices, _) = machine.open("amd-sysfs")
    (reading,) = read_all(source, devices)
    expected = (20 * GIB + 300 * MIB, 20 * GIB) if is_apu else (300 * MIB, None)
    assert (reading.memory_used_bytes, reading.gtt_used_bytes) == expected


MI300A_ID = {"uevent": f"DRIVER=amdgpu\nPCI_ID=1002:74A0\nPCI_SLOT_NAME={APU.address}"}
NO_VRAM = {"mem_info_vram_used": 0, "mem_info_vram_total": 0}


@pytest.mark.parametrize("case", SOURCES)
@pytest.mark.parametrize(
    ("listed_gib", "files"),
    [((0, 0), NO_VRAM), ((20, 120), NO_VRAM), ((20, 120), MI300A_ID)],
    ids=["no VRAM", "the source gives GTT as VRAM", "no files for VRAM"],
)
def test_an_mi300a_has_only_gtt(machine, case, listed_gib, files):
    card = APU._replace(used_mib=listed_gib[0] << 10, total_mib=listed_gib[1] << 10)
    install(machine, case, card, gtt_gib=(20, 120), target=90402, files=files)
    for name in NO_VRAM.keys() - files.keys():
        (machine.program.sysroot / FOLDER / name).unlink()
    assert memory(machine, case) == (20 * GIB, 120 * GIB, 100 * GIB)


@pytest.mark.parametrize(
    ("name", "vram_mib", "used_bytes"),
    [
        ("AMD Instinct MI300A", (0, 0), 5000 * MIB),
        ("AMD Instinct MI300A", (5000, 16000), 5000 * MIB),
        ("AMD Instinct MI300X", (300, 1024), 300 * MIB),
    ],
)
def test_without_sysfs_amd_smi_knows_an_mi300a_by_its_name(machine, name, vram_mib, used_bytes):
    card = APU._replace(used_mib=vram_mib[0], total_mib=vram_mib[1])
    static = json.loads(layouts.amd_smi_static([card]))
    static["gpu_data"][0]["asic"] |= {"target_graphics_version": "gfx942", "market_name": name}
    metric = json.loads(layouts.amd_smi_metric([card]))
    metric["gpu_data"][0]["mem_usage"] |= {"used_gtt": 5000, "total_gtt": 16000}
    machine.tool("amd-smi").answer("static --json", json.dumps(static)).answer("metric *", json.dumps(metric))
    assert memory(machine, "amd-smi")[0] == used_bytes


def test_a_hygon_card_is_never_one(machine):
    install(machine, "hygon-sysfs", target=None, files={"hwmon/hwmon7/power1_average": 1}, vendor=HYGON)
    assert memory(machine, "hygon-sysfs")[0] == 300 * MIB


def test_the_carve_out_alone_is_no_figure(machine):
    install(machine, files={"mem_info_gtt_used": None})
    assert memory(machine) == (None, 49 * GIB, None)


@pytest.mark.parametrize(
    ("target", "gtt_mib", "used_bytes"),
    [
        ("gfx1103", (5000, 16000), (300 + 5000) * MIB),
        ("gfx1100", (5000, 16000), 300 * MIB),
        ("gfx1103", (300, 1024), None),  # it gives one pool under both names
    ],
)
def test_amd_smi_needs_no_sysfs_for_it(machine, target, gtt_mib, used_bytes):
    static, metric = (
        json.loads(layout([APU])) for layout in (layouts.amd_smi_static, layouts.amd_smi_metric)
    )
    static["gpu_data"][0]["asic"]["target_graphics_version"] = target
    metric["gpu_data"][0]["mem_usage"] |= {"used_gtt": gtt_mib[0], "total_gtt": gtt_mib[1]}
    machine.tool("amd-smi").answer("static --json", json.dumps(static)).answer("metric *", json.dumps(metric))
    assert memory(machine, "amd-smi")[0] == used_bytes


def test_rocm_smi_without_sysfs_does_not_know(machine):
    text = layouts.rocm_smi([APU]).replace('"Card series"', '"GFX Version": "gfx1151", "Card series"')
    machine.tool("rocm-smi").answer(f"{ROCM_SMI} *", text)
    assert memory(machine, "rocm-smi") == (None, None, None)


def test_the_librarys_processes_hold_both(machine):
    install(machine, "amdsmi")
    (machine.program.sysroot / NODE / "gpu_id").unlink()
    source, (devices, _) = machine.open("amdsmi")
    assert read_processes(source, devices[0]) == [Process(APU.pid, HELD_MIB * MIB + 7)]


@pytest.mark.parametrize(("gtt_used_gib", "findings"), [(20, []), (48, ["near_oom"])])
def test_the_gates_and_findings_follow(machine, gtt_used_gib, findings):
    install(machine, gtt_gib=(gtt_used_gib, 48))
    program = machine.program
    machine.look("wait", "--free", "16GiB", "--timeout", "0", status=1 if findings else 0)
    sidecar = program.watch()
    program.wait_for_samples(3)
    program.stop(sidecar)
    assert f"reached {gtt_used_gib}.3 GiB" in program.run("check", "--max-memory", "4GiB", status=1).stderr
    assert [f["code"] for f in program.report()["findings"] if f["code"] == "near_oom"] == findings
