import re

import pytest

from ci_gpu.devices.ascend import npu_smi
from ci_gpu.devices.common.rows import UnknownLayout
from tests.devices.common.test_parsers import read
from tests.devices.stand_ins import layouts
from tests.devices.stand_ins.layouts import CARDS, MIB
from tests.support.sources import (
    read_inventory,
)
from tests.support.waiting import wait_for


def test_ascends_false_zeros_are_absent():
    idle = layouts.npu_smi([CARDS[1]._replace(watts=0)])
    assert read(layouts.npu_smi, idle) == {1: (0, 0, 32768 * MIB, 34, None)}
    virtual = layouts.npu_smi(CARDS[1:2]).replace("910B3", "910B3vir05")
    assert read(layouts.npu_smi, virtual) == {1: (None, 0, 32768 * MIB, 34, None)}


def test_roce_comes_from_hccn_tool(machine):
    machine.install("npu-smi")
    machine.tool("hccn_tool").answer("-i 1 -ip -g", "ipaddr:192.0.2.9\nnetmask:255.255.0.0\n")
    machine.tool("hccn_tool").answer("-i 1 -gateway -g", "default gateway:192.0.2.1, Iface:eth1\n")
    source, (devices, _) = machine.open("npu-smi")
    roce = {"roce_address": "192.0.2.9", "roce_netmask": "255.255.0.0", "roce_gateway": "192.0.2.1"}
    assert wait_for(lambda: read_inventory(source, devices[1]) == roce)


def test_a_chip_whose_number_cannot_be_read_does_not_take_its_cards():
    text = layouts.npu_smi_duo(CARDS)
    with_unknown_heading = re.sub(r"Chip +Device", "Chip  Die  Device", text)
    assert with_unknown_heading != text
    with pytest.raises(UnknownLayout, match="chip number cannot be read"):
        npu_smi.parse_table(with_unknown_heading)
