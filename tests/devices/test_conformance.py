"""The readers against output from real hardware. That is kept outside the project, and may be absent.

Besides the output of `nvidia-smi`, it comes from these cards:

    amd-sysfs, amd-smi, rocm-smi   RX 580, RX 6600, RX 7800 XT, RX 9070, Strix Point, MI100, MI210, and the
                                   topology of MI300X
    npu-smi                        310P, 910A, 910B, 910C, 950
    hy-smi                         Hygon, as JSON and as tables
    hl-smi                         Gaudi, with the tool's versions 1.4 and 1.15
    ixsmi                          BI-V150S, MR-V100
    mthreads-gmi                   S80, S4000, S5000
    xpu-smi                        A770, Max 1550
    cnmon                          MLU370
    mx-smi                         C500, C550
    tpu-runtime                    v4, v5p, v6e
    neuron-monitor                 Trn1
    jetson-sysfs                   Nano, AGX Xavier, Orin and Thor, through `tegrastats`
"""

import csv
import json
import re
import shutil

import pytest

from ci_gpu.devices import cambricon, gaudi, hygon, metax
from ci_gpu.devices.amd import amd_smi, rocm_tool
from ci_gpu.devices.amd.from_sysfs import AmdSysfs
from ci_gpu.devices.ascend import npu_smi
from ci_gpu.devices.common.quantities import plausible
from ci_gpu.devices.common.rows import DeviceRow
from ci_gpu.devices.iluvatar import ixsmi
from ci_gpu.devices.intel import xpu_smi
from ci_gpu.devices.intel.dump import DumpParser
from ci_gpu.devices.mthreads import gmi
from ci_gpu.devices.nvidia.smi import formats
from ci_gpu.devices.tpu import chips as tpu_chips
from ci_gpu.model.devices import Process
from tests.devices.neuron import neuron_host
from tests.devices.nvidia.jetson import jetson_host
from tests.devices.tpu.tpu_host import add_chips
from tests.support.program import ROOT
from tests.support.replay import write_tree
from tests.support.sources import (
    make_host,
    read_whole,
)

CAPTURES = ROOT.parent / "shared" / "captures"
MIB, GIB = 1 << 20, 1 << 30
FIGURES = ("utilization_pct", "memory_used_bytes", "memory_total_bytes", "temperature_c", "power_w")

pytestmark = pytest.mark.skipif(not CAPTURES.is_dir(), reason="there are no captures beside the checkout")


def text_of(name):
    return (CAPTURES / name).read_text()


def first_dump_round(text):
    dump, rows = DumpParser(), {}
    for line in text.splitlines():
        rows = dump.parse([line]) | rows
    return [DeviceRow(number, reading=reading) for (number, _), reading in sorted(rows.items())]


PARSERS = {  # by the start of the file's name
    "amd/rocm-smi": rocm_tool.RocmSmi.forms[0].parse,
    "amd/amd-smi_metric": amd_smi.parse_metric,
    "ascend/npu-smi": npu_smi.parse_table,
    "hygon/hy-smi_table": hygon.parse_table,
    "hygon/": hygon.HySmi.forms[0].parse,
    "iluvatar/ixsmi_query": ixsmi.Ixsmi.forms[-1].parse,
    "iluvatar/": ixsmi.parse_table,
    "mthreads/gmi_query": gmi.parse_json,
    "mthreads/": gmi.parse_table,
    "intel/xpu-smi_dump": first_dump_round,
    "gaudi/": gaudi.parse_table,
    "cambricon/": cambricon.parse_table,
    "metax/": metax.parse_table,
}
NEVER_RUN = ("amd/amd-smi_monitor", "intel/xpu-smi_stats")  # no source gives these commands
FALSE_FIGURES = {
    "ascend/npu-smi_310P3_vnpu_container_25.5.1.txt": "utilization_pct",  # a slice shows 0 however busy
    "mthreads/gmi_s4000_1.12.2.txt": "memory_used_bytes",  # more than the card has
}


def expected_rows(table):
    by_file = {}
    for row in csv.DictReader(text_of(table).splitlines(), delimiter="\t") if CAPTURES.is_dir() else ():
        if row["file"] in FALSE_FIGURES:
            row[FALSE_FIGURES[row["file"]]] = ""
        by_file.setdefault(row["file"], []).append(row)
    return by_file


EXPECTED = expected_rows("expected.tsv")
TREES = [name for name in EXPECTED if name.startswith("amd-sysfs/")]


def assert_figures(reading, expected):
    assert list(reading[1:6]) == [float(expected[key]) if expected[key] else None for key in FIGURES]


def parse(name):
    return next(parser for start, parser in PARSERS.items() if name.startswith(start))(text_of(name))


@pytest.mark.parametrize("name", [name for name in EXPECTED if not name.startswith((*NEVER_RUN, *TREES))])
def test_tool_output(name):
    for row, expected in zip(parse(name), EXPECTED[name], strict=True):
        assert row.number == int(expected["device_index"])
        assert expected["name"] in ("", row.name)
        assert_figures(plausible(row.reading), expected)


@pytest.mark.parametrize("name", TREES)
def test_drm_tree(tmp_path, name):
    (expected,) = EXPECTED[name]
    shutil.copytree(CAPTURES / name, tmp_path / "sys/class/drm", copy_function=shutil.copyfile)
    card = tmp_path / f"sys/class/drm/card{expected['device_index']}/device"
    for folder in (tmp_path / "sys/class/drm").glob("**"):
        folder.chmod(0o755)
    write_tree(tmp_path, {card / "drm/renderD128/dev": "", "dev/dri/renderD128": ""})
    source = AmdSysfs(make_host({}, str(tmp_path)))
    (reading,) = read_whole(source, source.discover())
    if "apu" in name:  # the list has the carve-out alone
        expected = expected | {"memory_used_bytes": "4461391872", "memory_total_bytes": "16977874944"}
    assert_figures(reading, expected)
    assert reading.gtt_used_bytes == (3946811392 if "apu" in name else None)


def kfd_devices(root, name):
    topology = root / "sys/class/kfd/kfd/topology"
    topology.parent.mkdir(parents=True)
    topology.symlink_to(CAPTURES / "amd-sysfs" / name)
    write_tree(root, {f"dev/dri/renderD{minor}": "" for minor in range(128, 200)})
    return AmdSysfs(make_host({}, str(root))).discover()


def test_kfd_order(tmp_path):
    buses = [device.inventory["pci_address"][5:7] for device in kfd_devices(tmp_path, "kfd_mi210x8")]
    assert buses == ["63", "43", "03", "26", "e3", "c3", "83", "a3"]


def test_kfd_partitions(tmp_path):
    devices = kfd_devices(tmp_path, "kfd_mi300x_cpx/topology")
    assert len({device.uuid for device in devices}) == len(devices) == 63
    assert len({device.parent_uuid for device in devices} - {None}) == 8


@pytest.mark.parametrize(
    ("name", "holders"),
    [
        ("ascend/npu-smi_910B2C_23.0.2.1.txt", [[(124528, 17400)], []]),
        ("ascend/npu-smi_910C_25.2.0.txt", [[], [], [], [(990711, 7746)]]),
        ("ascend/npu-smi_950PR_25.7.rc1.6.txt", [[(210284, 115929), (209907, 284)]]),
        ("mthreads/gmi_s80_2.0.0.txt", [[(1123, 134), (1361, 1)]]),
        ("gaudi/hl-smi_gaudi2_1.15.1.txt", [[]]),
        ("iluvatar/ixsmi_bi-v150s.txt", [[]]),
        ("cambricon/cnmon_mlu370_5.10.10.txt", [[]] * 2),
        ("metax/mx-smi_c550_2.1.6.txt", [[]] * 8),
    ],
)
def test_process_tables(name, holders):
    expected = [[Process(pid, mib * MIB) for pid, mib in device] for device in holders]
    assert [row.processes for row in parse(name)] == expected


def test_inventories():
    (static,) = amd_smi.parse_static(text_of("amd/amd-smi_static_mi210_gpu_data.json"))
    assert (static.name, static.inventory) == (
        "AMD Instinct MI210",
        {
            "driver_version": "6.14.0-24-generic",
            "gfx_target": "gfx90a",
            "cores": 104,
            "numa_node": 1,
            "power_limit_w": 300,
        },
    )
    assert parse("amd/rocm-smi_mi100x4_rocm6.0.2.json")[1].uuid == "GPU-04edfb117a17a07d"
    assert xpu_smi.parse_discovery(text_of("intel/xpu-smi_discovery.json"))[0].inventory == {
        "pci_address": "0000:4d:00.0"
    }
    assert npu_smi.parse_roce(text_of("ascend/hccn_tool_ip.txt")) == {
        "roce_address": "192.0.2.10",
        "roce_netmask": "255.255.255.0",
    }


@pytest.mark.parametrize(
    "name",
    [name for name in EXPECTED if name.endswith(".txt") and not name.startswith((*NEVER_RUN, "hygon"))],
)
def test_every_ruled_table_gives_its_driver_version(name):
    assert all(row.inventory["driver_version"] in text_of(name) for row in parse(name))


def nvidia_rows(name, fields=None):
    lines = text_of(f"nvidia/{name}").splitlines()
    fields = fields or [title.split()[0] for title in lines.pop(0).split(",")]
    return [formats.parse_row(line, fields) for line in lines]


def nvidia_reading(cells):
    reading = formats.to_reading("", cells, {})
    used_mib, total_mib = (size and size / MIB for size in reading[2:4])
    return reading.utilization, used_mib, total_mib, reading.temperature_c, reading.power_w, reading.status


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gpu_a100_mig_container_535.csv", (None, None, None, 47, None, "denied")),
        ("gpu_gb10_580.csv", (0, None, None, 35, 11.17, None)),
        ("gpu_h100_590_load.csv", (100, 19818, 81559, 59, 631.95, None)),
        ("gpu_h100_mig_590_load.csv", (None, 11125, 81559, 53, 433.78, None)),
        ("gpu_h200_590_idle.csv", (0, 0, 143771, 28, 77.71, None)),
        ("gpu_l40s_595_idle.csv", (100, 0, 46068, 63, 144.97, None)),
        ("gpu_rtx2080s_465.csv", (0, 344, 7979, 32, 30.37, None)),
        ("gpu_rtx2080s_595_idle.csv", (0, 214, 8192, 40, 39.32, None)),
        ("gpu_rtx2080s_windows_610_load.csv", (7, 1366, 8192, 44, 97.99, None)),
    ],
)
def test_nvidia_queries(name, expected):
    assert list(map(nvidia_reading, nvidia_rows(name))) == [expected]


def test_nvidia_lost_and_virtual_gpus():
    fields = ["index", "uuid", "name", "utilization.gpu", "memory.used", "memory.total", "mig.mode.current"]
    idle, lost = (0, 0, 40960, None, None, None), (None, None, None, None, None, "lost")
    assert list(map(nvidia_reading, nvidia_rows("sim_lost_oneshot_535_rc0.csv", fields))) == [
        idle,
        lost,
        idle,
    ]
    assert set(map(nvidia_reading, filter(None, nvidia_rows("sim_lost_midloop_535_rc0.csv", fields)))) == {
        idle,
        (None, 0, 40960, None, None, "lost"),  # lost between two of the tool's calls
        lost,
    }
    (virtual,) = nvidia_rows("gpu_vgpu_h100l_noheader.csv", ["clocks.max.sm", "memory.total", "name"])
    assert nvidia_reading(virtual) == (None, None, 24576, None, None, None)


def test_nvidia_processes():
    def holders(*arguments):
        return [formats.to_process(cells) for cells in nvidia_rows(*arguments)]

    assert holders("apps_h100_mig_590_load.csv") == [
        Process(21180, 2296 * MIB),
        Process(21181, 1272 * MIB),
        Process(21198, 7484 * MIB),
    ]
    assert holders("apps_h200_590_none.csv") == []
    assert holders("apps_wsl2_591_noheader.csv", ["pid", "used_gpu_memory"]) == [Process(79)]
    assert {process.memory_bytes for process in holders("apps_rtx2080s_windows_610.csv")} == {None}


def test_nvidia_listings_and_errors():
    def slice_counts(name):
        return [len(gpu.slices) for gpu in formats.parse_listing(text_of(f"nvidia/{name}"))]

    assert slice_counts("list_8xh100_56mig.txt") == [7] * 8
    assert slice_counts("list_h200_mig_590.txt") == [
        text_of("nvidia/list_h200_mig_590.txt").count(" Device ")
    ]
    assert slice_counts("err_no_library_535_rc12.txt") == slice_counts("err_version_mismatch_rc18.txt") == []
    assert formats.refused_field(text_of("nvidia/sim_bad_field_535_rc2.txt")) == "gpu_recovery_action"


# No source runs tpu-info, tegrastats or neuron-ls. They print what the sources read, so their captures are
# turned back into a service's answers and files in sysfs.
PLATFORMS = expected_rows("expected-platforms.tsv")
SHARED_RAIL = "jetson/tegrastats_orin_8g_load.txt"  # its power covers the CPU too


def captures_of(start):
    return [name for name in PLATFORMS if name.startswith(start)]


def tpu_figures(text):
    """By id: duty cycle, used bytes and total bytes."""
    if "accelerator_id" in text:
        found = re.findall(r'(?m)^(\w+)\{accelerator_id="\d+-(\d+)".*\} (\S+)$', text)
        values = {(name, int(key)): float(value) for name, key, value in found}
        return {
            key: (duty, int(values["memory_used", key]), int(values["memory_total", key]))
            for (name, key), duty in values.items()
            if name == "duty_cycle"
        }
    rows = re.findall(r"(\d+) +[|│] +([\d.]+) GiB / ([\d.]+) GiB +[|│] +([\d.]+)%", text)
    return {
        int(key): (float(duty), round(float(used) * GIB), round(float(total) * GIB))
        for key, used, total, duty in rows
    }


@pytest.mark.parametrize("name", captures_of("tpu/"))
def test_tpu_figures_reach_their_chips(machine, name):
    model = re.search(r"v\d[a-z]?", PLATFORMS[name][0]["name"])[0]
    device_id = next(key for key, known in tpu_chips.MODELS.items() if known.name == model)
    machine.tpu_runtime().set(tpu_figures(text_of(name))).start()
    add_chips(machine.program.sysroot, len(PLATFORMS[name]), device_id)
    source, (devices, _) = machine.open("tpu-runtime")
    for reading, expected in zip(read_whole(source, devices), PLATFORMS[name], strict=True):
        assert_figures(reading, expected)


@pytest.mark.parametrize("name", captures_of("jetson/"))
def test_the_gpus_zone_and_rail_are_found_among_a_jetsons_own(machine, name):
    text, (expected,) = text_of(name), PLATFORMS[name]
    load = re.search(r"GR3D_FREQ (\d+)%", text)
    module = jetson_host.THOR if not load else jetson_host.ORIN_NANO if "mW" in text else jetson_host.NANO
    rails = {rail: int(mw) for rail, mw in re.findall(r"\b(?!RAM|SWAP|IRAM)([A-Z]\w+) (\d+)(?:mW)?/", text)}
    files = jetson_host.board_files(module, load and int(load[1]), rails=rails)
    files = {path: content for path, content in files.items() if "thermal_zone" not in path}
    for number, (zone, celsius) in enumerate(re.findall(r"(\w+)@([\d.]+)C", text)):
        folder = f"sys/class/thermal/thermal_zone{number}"
        files[f"{folder}/type"] = zone + ("-thermal" if zone.islower() else "-therm")
        files[f"{folder}/temp"] = round(float(celsius) * 1000)
    machine.tree(files)
    source, (devices, _) = machine.open("jetson-sysfs")
    not_the_gpus = ("memory_used_bytes", "memory_total_bytes", *(["power_w"] if name == SHARED_RAIL else []))
    assert_figures(read_whole(source, devices)[0], expected | dict.fromkeys(not_the_gpus))


def test_neuron_monitor_under_load(machine):
    name = "neuron/neuron-monitor_trn1_load.json"
    (expected,), used_bytes = PLATFORMS[name], int(PLATFORMS[name][0]["memory_used_bytes"])
    machine.tree(neuron_host.chip_files(0, (used_bytes, 0), name="unknown"))
    neuron_host.print_records(machine.tool("neuron-monitor"), text_of(name).strip() + "\n")
    source, (devices, _) = machine.open("neuron-monitor", only_looks=True)
    assert_figures(read_whole(source, devices)[0], expected)
    assert source.read_processes(devices[0], used_bytes) == [Process(1337, used_bytes)]


def test_neuron_monitor_with_no_runtime(machine):
    name = "neuron/neuron-monitor_trn1_no_runtime.json"
    machine.tree(neuron_host.chip_files(0, ("", ""), name="unknown"))  # so that it is the tool's word alone
    neuron_host.print_records(machine.tool("neuron-monitor"), text_of(name).strip() + "\n")
    source, (devices, _) = machine.open("neuron-monitor", only_looks=True)
    assert_figures(read_whole(source, devices)[0], PLATFORMS[name][0])


@pytest.mark.parametrize("name", captures_of("neuron/neuron-ls"))
def test_neuron_sizes_and_core_numbers_are_those_that_neuron_ls_shows(machine, name):
    if name.endswith(".json"):
        model, core_count, cores = "Trainium1", 2, [d["neuroncore_ids"] for d in json.loads(text_of(name))]
    else:
        spans = re.findall(r"\| (\d+)-(\d+) +\| \d+ GB", text_of(name))
        model, core_count, cores = "Trainium2", 8, [range(int(a), int(b) + 1) for a, b in spans]
    for chip in range(len(cores)):
        machine.tree(neuron_host.chip_files(chip, [""] * core_count, model))
    source, (devices, _) = machine.open("neuron-sysfs")
    assert [device.mask_value for device in devices] == [",".join(map(str, each)) for each in cores]
    for reading, expected in zip(read_whole(source, devices), PLATFORMS[name], strict=True):
        assert_figures(reading, expected)


def test_every_capture_of_a_platform_is_read():
    monitors = {name for name in PLATFORMS if not name.startswith(("tpu/", "jetson/", "neuron/neuron-ls"))}
    assert monitors == {f"neuron/neuron-monitor_trn1_{state}.json" for state in ("load", "no_runtime")}
