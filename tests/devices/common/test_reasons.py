"""Why a job has no device: the tool's own reason, the runtime's reading of a mask, or no card at all."""

import pytest

from ci_gpu.devices.common.tools import ToolOutput
from ci_gpu.devices.source import Absent, SourceError
from tests.support.replay import HANG

NOISE = "DrvMngGetConsoleLogLevel failed. (ret=7)\n"
HELD = "dcmi module initialize failed. ret is {}\n"


@pytest.mark.parametrize(
    ("stdout", "stderr", "complaint"),
    [
        (f"{NOISE}the chip is busy\n", "", "the chip is busy"),
        ("the chip is busy\n", NOISE, "the chip is busy"),
        ("tool 3.1\n======\nFailed to open /dev/x\n", "", "Failed to open /dev/x"),
        ("", "Error: no access\nRun with --help for more.\n", "Error: no access"),
        ("cannot reach the driver\n", "WARNING: failed to load a plugin\n", "cannot reach the driver"),
        ("", 'Traceback:\n  raise_error("x")\nOSError: no libx.so\n', "OSError: no libx.so"),
        ("| Util  Ecc-Error |\n", "out of handles\n", "out of handles"),
        (NOISE, "", NOISE.strip()),
        ("", "", "no output"),
    ],
)
def test_the_line_that_explains(stdout, stderr, complaint):
    assert ToolOutput(1, stdout, stderr).complaint() == complaint


@pytest.mark.parametrize("status", [0, 190])
@pytest.mark.parametrize(("code", "is_held"), [(-8020, True), (-8005, True), (-8002, False)])
def test_npu_smi_says_when_another_container_may_hold_the_chip(machine, status, code, is_held):
    machine.tool("npu-smi").answer("info", NOISE + HELD.format(code), status=status)
    said = machine.look("devices").stderr
    assert (f"ret is {code}" in said, "LogLevel" in said, "another container" in said) == (
        True,
        False,
        is_held,
    )


def test_a_refused_flag_does_not_hide_the_reason(machine):
    machine.tool("mthreads-gmi").answer("", stderr="cannot open the device: permission denied\n", status=1)
    with pytest.raises(SourceError, match="permission denied"):
        machine.open("mthreads-gmi")


@pytest.mark.parametrize(
    ("case", "words"),
    [("xpu-smi", "No device discovered"), ("hl-smi", "no AIPs available"), ("cnmon", "No MLU found")],
)
def test_a_tool_that_finds_no_card_is_absent(machine, case, words):
    machine.tool(case).answer("*", f"{words}\n", status=1)
    with pytest.raises(Absent):
        machine.open(case)


def set_bus(machine, *cards):
    for slot, (vendor, kind) in enumerate(cards):
        folder = f"sys/bus/pci/devices/0000:00:{slot:02x}.0"
        machine.tree({f"{folder}/vendor": f"{vendor}\n", f"{folder}/class": f"{kind}\n"})


AMD_CARD, BRIDGE, HUAWEI_BMC = ("0x1002", "0x120000"), ("0x8086", "0x060000"), ("0x19e5", "0x030000")


@pytest.mark.parametrize(
    ("bus", "status"),
    [
        ((AMD_CARD, BRIDGE, HUAWEI_BMC), 0),
        ((AMD_CARD, ("0x19e5", "0x120000")), 3),
        ((AMD_CARD, ("0x8086", "0x038000")), 3),
        ((BRIDGE,), 3),  # the devices that work are not on this bus either
        ((), 3),
    ],
)
def test_a_vendor_with_no_card_does_not_stop_a_gate_on_anothers(machine, bus, status):
    machine.install("amd-sysfs")
    machine.tool("npu-smi").answer("*", HELD.format(-8005), status=187)
    machine.tool("xpu-smi").answer("*", "a new look\n")
    set_bus(machine, *bus)
    machine.look("wait", "--free", "1GiB", "--timeout", "0", status=status)


def test_nor_does_one_that_hangs(machine):
    machine.install("amd-sysfs")
    machine.tool("cnmon").answer("", before=HANG)
    set_bus(machine, AMD_CARD)
    assert "3 GPUs ready" in machine.look("wait", "--free", "1GiB", "--timeout", "1").stderr


def test_a_device_that_is_not_on_the_bus_is_still_read(machine):
    machine.install("amd-sysfs")
    machine.install("npu-smi")
    set_bus(machine, AMD_CARD)
    assert "6 GPUs ready" in machine.program.run("wait", "--free", "1GiB").stderr
