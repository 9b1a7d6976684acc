from tests.devices.common.test_parsers import read
from tests.devices.stand_ins import layouts
from tests.devices.stand_ins.layouts import CARDS


def test_hygons_plain_table_ends_where_another_begins():
    text = layouts.hy_smi_table(CARDS)
    assert read(layouts.hy_smi_table, text + "DCU  Link  Peer\n0  up  2\n") == read(
        layouts.hy_smi_table, text
    )


def test_hygons_rocm_smi_is_no_broken_amd_tool(machine):
    machine.install("hygon rocm-smi")
    assert "ready" in machine.look("wait", "--timeout", "0", "--max-utilization", "100").stderr
