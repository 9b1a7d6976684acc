"""The tool runner, and sources whose tools are slow, silent or changed."""

import contextlib
import os
import signal

import psutil
import pytest

from ci_gpu.devices.common import polled_source
from ci_gpu.devices.common.tools import LineStream, ToolCall, ToolTimeout, run_tool
from ci_gpu.devices.source import Absent, DevicesChanged, SourceError
from ci_gpu.system import procfs
from tests.devices.stand_ins import layouts
from tests.devices.stand_ins.layouts import CARDS
from tests.devices.stand_ins.machine import read_all
from tests.support.program import command_line
from tests.support.replay import HANG
from tests.support.sources import (
    read_faults,
    read_whole,
)
from tests.support.waiting import TIMEOUT_S, wait_for


def shell(code):
    return ["sh", "-c", code]


def until(path):
    return f"while [ ! -e {path} ]; do sleep 0.02; done"


def test_a_tool_gets_no_input_no_checkout_and_the_c_locale():
    output = run_tool(shell('cat; echo "$PWD $LC_ALL"; echo oops >&2; exit 3'), os.environ, TIMEOUT_S)
    assert output == (3, "/ C\n", "oops\n")


def test_a_hung_tool_is_killed_with_its_children():
    call = ToolCall(shell("sleep 600; :"), os.environ)
    sleeper = wait_for(
        lambda: [p for p in psutil.Process().children(recursive=True) if command_line(p) == ["sleep", "600"]]
    )[0]
    assert call.wait(0.01) is None
    call.close()
    with contextlib.suppress(psutil.NoSuchProcess):
        wait_for(lambda: sleeper.status() == psutil.STATUS_ZOMBIE)
    with pytest.raises(ToolTimeout):
        run_tool(["sleep", "600"], os.environ, 0.01)


def test_a_daemon_that_keeps_the_pipe_is_not_waited_for():
    daemon_pid = int(run_tool(shell("sleep 600 & echo $!"), os.environ, TIMEOUT_S).stdout)
    assert procfs.running_stat(daemon_pid)
    os.kill(daemon_pid, signal.SIGKILL)


def test_endless_output_is_refused():
    with pytest.raises(SourceError, match="more than 4 MiB"):
        run_tool(["yes"], os.environ, TIMEOUT_S)
    with (
        contextlib.closing(LineStream(["cat", "/dev/zero"], os.environ)) as stream,
        pytest.raises(SourceError, match="MiB"),
    ):
        wait_for(stream.lines)


def test_a_line_cut_in_two_comes_whole_and_once(tmp_path):
    command = shell(f"printf 'one\\r\\ntw'; {until(tmp_path / 'go')}; echo o; {HANG}")
    with contextlib.closing(LineStream(command, os.environ)) as stream:
        assert (stream.lines(TIMEOUT_S), stream.lines()) == (["one"], [])
        (tmp_path / "go").touch()
        assert (stream.lines(TIMEOUT_S), stream.lines()) == (["two"], [])


@pytest.fixture
def npu(machine, monkeypatch):
    """An open source whose first answer is used up, and whose ticks wait only briefly."""
    machine.install("npu-smi")
    source, (devices, _) = machine.open("npu-smi")
    read_all(source, devices)
    source.close()
    monkeypatch.setattr(polled_source, "tick_wait_s", lambda _: 0.05)
    return source, devices


def test_a_slow_tool_gives_gaps_then_one_sample(machine, npu, tmp_path):
    source, devices = npu
    tool, gate = machine.tool("npu-smi"), tmp_path / "gate"
    tool.answer("info", layouts.npu_smi(CARDS), before=f"{until(gate)}; rm {gate}")
    before = len(tool.calls)
    wait_for(lambda: read_whole(source, devices) or len(tool.calls) > before)
    assert [read_whole(source, devices) for _ in range(3)] == [[]] * 3
    assert len(tool.calls) == before + 1
    gate.touch()
    assert read_all(source, devices)[0].utilization == CARDS[0].load
    assert [read_whole(source, devices) for _ in range(3)] == [[]] * 3


def test_a_hung_run_is_replaced(machine, npu, monkeypatch):
    source, devices = npu
    machine.tool("npu-smi").answer("info", before=HANG)
    monkeypatch.setattr("ci_gpu.settings.timeouts.TOOL_S", 0.2)
    wait_for(lambda: read_whole(source, devices) or machine.warnings)
    assert "npu-smi did not answer" in machine.warnings[0]
    machine.install("npu-smi")
    machine.warnings.clear()
    wait_for(lambda: read_whole(source, devices) or machine.warnings)
    monkeypatch.setattr("ci_gpu.settings.timeouts.TOOL_S", TIMEOUT_S)
    assert read_all(source, devices)[0].utilization == CARDS[0].load


def test_a_renumbered_device_never_lends_its_figures(machine, npu):
    machine.install("npu-smi", [CARDS[1]._replace(number=0)])
    with pytest.raises(DevicesChanged):
        read_all(*npu)


def test_colours_are_not_part_of_a_figure(machine):
    machine.tool("cnmon").answer("", layouts.cnmon(CARDS).replace("73%", "\x1b[1;31m73%\x1b[0m"))
    source, (devices, _) = machine.open("cnmon")
    assert read_all(source, devices)[0].utilization == 73


def test_an_alarm_is_a_fault(machine):
    machine.tool("npu-smi").answer("info", layouts.npu_smi(CARDS).replace("OK   ", "Alarm", 1))
    source, (devices, _) = machine.open("npu-smi")
    read_all(source, devices)
    assert [(f.uuid, f.kind, f.blame) for f in read_faults(source, devices)] == [
        (devices[0].uuid, "health", "hardware")
    ]


@pytest.mark.parametrize(
    ("answer", "error", "message"),
    [
        (
            {"stdout": "dcmi module initialize failed. ret is -8020\n", "status": 187},
            SourceError,
            "187.*-8020",
        ),
        ({"stdout": "a new look\n"}, SourceError, "unknown layout.*doctor --capture"),
        ({"stdout": layouts.npu_smi(CARDS), "before": "kill -SEGV $$"}, SourceError, "signal 11"),
        ({"stderr": "The driver is not loaded\n", "status": 1}, Absent, "not loaded"),
    ],
)
def test_a_failure_names_its_cause(machine, answer, error, message):
    machine.tool("npu-smi").answer("info", **answer)
    with pytest.raises(error, match=message):
        machine.open("npu-smi")


def test_a_container_is_claimed_only_when_the_host_has_more_cards(machine):
    machine.install("hl-smi")
    folder = "sys/bus/pci/devices"
    for address in (*(card.address for card in CARDS), "0000:ee:00.0"):
        assert machine.open("hl-smi")[1].narrowed_by is None
        machine.tree(
            {f"{folder}/{address}/device": "0x1020", f"{folder}/{CARDS[0].address}/driver/{address}": ""}
        )
    assert machine.open("hl-smi")[1].narrowed_by == "container"


@pytest.mark.parametrize(
    ("case", "mask"), [("mthreads-gmi", "MUSA_VISIBLE_DEVICES"), ("hl-smi", "HABANA_VISIBLE_MODULES")]
)
def test_a_mask_of_all_narrows_nothing(machine, case, mask):
    machine.install(case)
    devices, narrowed_by = machine.open(case, **{mask: "all"})[1]
    assert ([device.mask_value for device in devices], narrowed_by) == (["0", "1", "2"], None)
