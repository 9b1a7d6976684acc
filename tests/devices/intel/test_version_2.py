import json

import pytest

from ci_gpu.devices.source import SourceError
from tests.devices.stand_ins.layouts import CARDS
from tests.devices.stand_ins.machine import figures_of, read_all
from tests.support.program import Program
from tests.support.replay import replay


def devices(program):
    return json.loads(program.run("devices", "--json").stdout)["devices"]


def install_xpu_smi_2(machine, cards):
    header = "Timestamp, DeviceId, utilization.gpu (%), power.draw (W), clocks.current.graphics (MHz), "
    header += "temperature.gpu (C), memory.used (MiB)\n"
    rows = (
        f"08:00:00.250, {c.number}, {c.load}.00, {c.watts}.00, 1900, {c.celsius}.00, {c.used_mib}.00000001\n"
        for c in cards
    )
    dump, tool = header + "".join(rows), machine.tool("xpu-smi")
    tool.answer("dump * -m *", stderr="[Error] The following arguments were not expected: -m\n", status=1)
    tool.answer("dump --metrics * --number 2", dump)
    tool.answer(f"dump {'-d 0 ' * (len(cards) == 1)}--metrics 0,1,2,3,18 --interval 1", dump, every_s=0.05)
    machine.install("xpu-smi", cards)
    return tool


@pytest.mark.parametrize("cards", [CARDS[:1], CARDS])
def test_xpu_smi_2(machine, cards):
    install_xpu_smi_2(machine, cards)
    source, (found, _) = machine.open("xpu-smi")
    readings = read_all(source, found)
    assert [(figures_of(r), r.clock_mhz) for r in readings] == [(card.figures, 1900) for card in cards]


def test_xpu_smi_2_gives_its_own_reason_and_not_the_refused_flags(machine):
    tool = install_xpu_smi_2(machine, CARDS)
    tool.answer("dump --metrics 0,1,2,3,18 --interval 1", stderr="[Error] permission denied\n", status=1)
    with pytest.raises(SourceError, match="permission denied"):
        machine.open("xpu-smi")


def test_xpu_smi_2_survives_a_capture(machine, tmp_path):
    install_xpu_smi_2(machine, CARDS)
    machine.program.run("doctor", "--capture", tmp_path / "capture.json")
    other = Program(tmp_path / "elsewhere")
    replay(tmp_path / "capture.json", other)
    try:
        assert [device["utilization"] for device in devices(other)] == [card.load for card in CARDS]
    finally:
        other.close()
