import json
import shlex

import psutil
import pytest

from ci_gpu.devices.source import SourceError
from ci_gpu.model.devices import Container
from tests.devices.stand_ins import layouts
from tests.devices.stand_ins.layouts import CARDS, MIB
from tests.devices.stand_ins.machine import figures_of, read_all
from tests.support.program import Program, command_line
from tests.support.replay import replay
from tests.support.sources import (
    read_inventory,
    read_whole,
)
from tests.support.waiting import wait_for

TILE_DUMP = (
    "Timestamp, DeviceId, TileId, GPU Utilization (%), GPU Power (W), GPU Memory Used (MiB)\n"
    + "".join(
        f"06:14:46.000, {card}, {tile}, {10 * card + tile + 5}.00, 140.00, {1000 * card + tile + 7}.00\n"
        for card in (0, 1)
        for tile in (0, 1)
    )
)


@pytest.fixture
def tool(machine):
    """The first two cards have two tiles each."""
    tool = machine.tool("xpu-smi").answer("dump -d -1 -t *", TILE_DUMP)
    machine.install("xpu-smi")
    for card, tiles in zip(CARDS, (2, 2, 1), strict=True):
        details = {"number_of_tiles": tiles, "memory_physical_size_byte": card.total_mib * MIB}
        tool.answer(f"discovery -d {card.number} -j", json.dumps({"device_id": card.number} | details))
    return tool.answer("dump * -t *", TILE_DUMP, every_s=0.05)


def places(devices):
    return [(device.index, device.inventory.get("chip_index"), device.mask_value) for device in devices]


@pytest.mark.parametrize(
    ("hierarchy", "mask", "expected"),
    [
        ("", "", [(0, None, "0,1"), (1, None, "2,3"), (2, None, "4")]),
        ("", "1", [(0, 1, "1")]),
        ("FLAT", "2, 3,4", [(1, None, "2,3"), (2, None, "4")]),
        ("COMBINED", "9,1,2", [(0, 1, "1"), (1, 0, "2")]),
        ("composite", "1", [(1, None, "1")]),
        ("COMPOSITE", "1.0,2.0", [(1, 0, "1.0"), (2, None, "2")]),
        ("", "0.1,1", [(0, 1, "0.1"), (1, None, "1")]),
        ("COMPOSITE", "0.0,0.1,1,1.1", [(0, None, "0"), (1, None, "1")]),
        ("COMPOSITE", "0.2,2.1,-1", []),
    ],
)
def test_the_mask_names_cards_or_tiles(machine, tool, hierarchy, mask, expected):
    devices = machine.open("xpu-smi", ZE_AFFINITY_MASK=mask, ZE_FLAT_DEVICE_HIERARCHY=hierarchy)[1].devices
    assert places(devices) == expected


def test_a_container_counts_the_tiles_of_its_own_cards(machine, tool):
    container = Container("id", "job", {"intel": ("1", "2")}, (), {"ZE_AFFINITY_MASK": "1"})
    assert places(machine.open("xpu-smi", container=container)[1].devices) == [(1, 1, "1")]


def test_a_tile_has_its_own_figures_and_they_survive_a_capture(machine, tool, tmp_path):
    def listed(program):
        devices = json.loads(program.run("devices", "--json").stdout)["devices"]
        return [(d["utilization"], d["memory_used_bytes"], d["power_w"]) for d in devices]

    machine.env["ZE_AFFINITY_MASK"] = "1,2,3"
    expected = [(6, 8 * MIB, None), (CARDS[1].load, 0, CARDS[1].watts)]
    assert listed(machine.program) == expected
    machine.program.run("doctor", "--capture", tmp_path / "capture.json")
    other = Program(tmp_path / "elsewhere")
    replay(tmp_path / "capture.json", other)
    try:
        assert listed(other) == expected
    finally:
        other.close()


@pytest.mark.parametrize("answer", ["Error: Tile not found\n", layouts.xpu_smi_dump(CARDS)])
def test_a_tile_that_cannot_be_dumped_has_no_figures(machine, answer):
    machine.install("xpu-smi")
    machine.tool("xpu-smi").answer("dump * -t *", answer)
    source, (devices, _) = machine.open("xpu-smi", ZE_AFFINITY_MASK="0.0")
    read_inventory(source, devices[0])
    assert list(map(figures_of, read_whole(source, devices))) == [(None,) * 5]
    assert "names tiles" in machine.warnings[0]


def test_only_the_dump_that_is_read_goes_on(machine, tool):
    def dumps():
        commands = {" ".join(command_line(child)) for child in psutil.Process().children()}
        return [" -t " in command for command in commands if " dump " in command]

    source, (devices, _) = machine.open("xpu-smi", ZE_AFFINITY_MASK="3")
    assert list(map(figures_of, read_all(source, devices))) == [(16, 1008 * MIB, None, None, None)]
    wait_for(lambda: dumps() == [True], "the dump of cards to end")


def test_the_tool_does_not_see_the_mask(machine):
    machine.install("xpu-smi")
    listing = json.dumps({"device_list": list(map(layouts.xpu_smi_device, CARDS))})
    machine.tool("xpu-smi").answer("discovery -j", listing, before='[ -z "$ZE_AFFINITY_MASK" ] || exit 1')
    assert places(machine.open("xpu-smi", ZE_AFFINITY_MASK="2")[1].devices) == [(2, None, "2")]


def test_intel_runs_one_dump_and_uses_each_line_once(machine):
    machine.install("xpu-smi")
    tool = machine.tool("xpu-smi").answer("dump *", layouts.xpu_smi_dump(CARDS), every_s=600)
    source, (devices, _) = machine.open("xpu-smi")
    assert len(read_whole(source, devices)) == 3
    assert read_whole(source, devices) == []
    assert sum(call.startswith("dump") for call in tool.calls) == 1


def test_a_dump_that_ends_says_why(machine):
    machine.install("xpu-smi")
    machine.tool("xpu-smi").answer("dump *", stderr="Error: Level Zero Initialization Error\n", status=1)
    with pytest.raises(SourceError, match="Level Zero"):
        machine.open("xpu-smi")


def test_a_line_with_no_load_does_not_hide_the_one_that_came_with_it(machine):
    machine.install("xpu-smi", CARDS[:1])
    later = "06:14:47.000, 0, N/A, 99.00, 2050, 50.00, 777.00\n"
    machine.tool("xpu-smi").answer("dump *", layouts.xpu_smi_dump(CARDS[:1]) + later, every_s=600)
    source, (devices, _) = machine.open("xpu-smi")
    load, _, *rest = CARDS[0].figures
    assert list(map(figures_of, read_all(source, devices))) == [(load, 777 * MIB, *rest)]


def test_a_look_waits_for_the_second_line_if_the_first_has_no_load(machine):
    machine.install("xpu-smi", CARDS[:1])
    dump = layouts.xpu_smi_dump(CARDS[:1])
    first = f"printf %s {shlex.quote(dump.replace(f' {CARDS[0].load}.00,', ' N/A,'))}; sleep 0.1"
    machine.tool("xpu-smi").answer("dump *", dump, before=first, every_s=600)
    source, (devices, _) = machine.open("xpu-smi", only_looks=True)
    assert list(map(figures_of, read_all(source, devices))) == [CARDS[0].figures]


def test_power_is_held_to_the_drivers_limit(machine):
    cards = [CARDS[0]._replace(watts=1200), CARDS[1]._replace(watts=230), CARDS[2]._replace(watts=1200)]
    machine.install("xpu-smi", cards)
    for card, limit_w in zip(cards, (190, 190, 0), strict=True):
        machine.tree({f"sys/bus/pci/devices/{card.address}/hwmon/hwmon4/power1_max": limit_w * 10**6})
    devices = json.loads(machine.look("devices", "--json").stdout)["devices"]
    assert [(d["power_w"], d["power_limit_w"]) for d in devices] == [(None, 190), (230, 190), (1200, None)]
