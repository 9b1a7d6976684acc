import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ci_gpu.devices.common.tools import ToolTimeout
from ci_gpu.devices.nvidia.smi import feed, formats
from ci_gpu.devices.source import Deferred, SourceError
from ci_gpu.model.devices import Process
from tests.support.nvidia import GIB, GPU_IS_LOST, MIB
from tests.support.sources import (
    read_inventory,
)
from tests.support.waiting import wait_for

FIELDS = ("index", *formats.MAIN_FIELDS, "memory.total", "temperature.gpu", "power.draw")
ROW = "3, 57 %, 1234 MiB, 40960 MiB, 61, 250.50 W"
ONLY_TWO_RUNS_START = """#!/bin/sh
if mkdir {real}.first 2>/dev/null || mkdir {real}.second 2>/dev/null; then
  exec {real} "$@"
fi
exec sleep 600
"""


@pytest.fixture
def open_smi(open_source):
    return lambda **options: open_source("nvidia-smi", **{"interval_s": 0.05} | options)


@pytest.mark.parametrize(
    ("cell", "status"),
    [
        *((cell, None) for cell in ("[N/A]", "N/A", "", "[Not Supported]", "[Function Not Found]", "nan")),
        ("[Requested functionality has been deprecated]", None),
        ("[Insufficient Permissions]", "denied"),
        ("[Unknown Error]", None),  # beside known memory, it may be a blocked call
        ("[GPU is lost]", "lost"),
        ("GPU requires reset", "lost"),
    ],
)
def test_every_spelling_of_no_value(cell, status):
    reading = formats.to_reading("u", formats.parse_row(ROW.replace("57 %", cell) + "\r", FIELDS), {})
    assert (*reading[1:7], reading.status) == (None, 1234 * MIB, 40960 * MIB, 61, 250.5, None, status)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(st.sampled_from([*ROW.split(", "), "[N/A]"]) | st.text(max_size=8), max_size=7))
def test_garbled_output_invents_no_figure(cells):
    line = ", ".join(cells)
    assert formats.parse_listing(line) == []
    if row := formats.parse_row(line, FIELDS):
        utilization = formats.to_reading("u", row, {}).utilization
        assert utilization is None or utilization == float(row["utilization.gpu"].rstrip("% "))


def test_a_listing_keeps_the_place_of_a_gpu_that_cannot_be_opened():
    gpus = formats.parse_listing(
        "GPU 0: Orin (nvgpu) (UUID: 0f5e0c2a-1111-5222-8333-444455556666)\r\n"
        "Unable to determine the device handle for gpu 0000:3B:00.0: Unknown Error\n"
        "GPU 2: NVIDIA A30 (UUID: GPU-c)\n"
        "  MIG 1c.2g.12gb  Device  1: (UUID: MIG-GPU-c/2/0)\n"
        "Unable to determine the device handle for GPU3: 0000:AF:00.0: GPU is lost\n"
    )
    assert [(gpu.number, gpu.name) for gpu in gpus] == [
        (0, "Orin (nvgpu)"),
        (1, None),
        (2, "NVIDIA A30"),
        (3, None),
    ]
    assert gpus[2].slices == (formats.ListedGpu(1, "1c.2g.12gb", "MIG-GPU-c/2/0"),)


def test_one_process_serves_every_tick_though_it_is_slower_than_they_are(nvidia, open_smi):
    nvidia.add_gpus(2, utilization=12)
    nvidia.delay("nvidia-smi", 0.1)
    nvidia.set(cut_lines=20_000)
    nvidia.noise("nvmlDeviceGetHandleByIndex")
    opened = open_smi()
    assert [[reading.utilization for reading in opened.read()] for _ in range(8)] == [[12, 12]] * 8
    assert nvidia.calls("nvidia-smi") == 3  # the listing, the first loop, and the one that takes over


def test_samples_come_from_the_second_run(program, nvidia):
    """Where the tool takes seconds to start, each run before them delays the first by as much."""
    own = nvidia.add_gpus(2, utilization=55)[1]
    nvidia.remove("libnvidia-ml.so.1")
    tool = nvidia.folder / "nvidia-smi"
    real = tool.rename(tool.with_name("real-smi"))
    tool.write_text(ONLY_TWO_RUNS_START.format(real=real))
    tool.chmod(0o755)
    sidecar = program.watch(CUDA_VISIBLE_DEVICES=own.uuid)
    samples = program.wait_for_samples(3)
    program.stop(sidecar)
    readings = {(r.uuid, r.utilization, r.power_w) for sample in samples for r in sample.readings}
    assert readings == {(own.uuid, 55, 70)}
    assert program.report()["devices"][0]["inventory"]["pci_address"] == "0000:1b:00.0"


def test_what_never_changes_is_soon_no_longer_asked_for(nvidia, open_smi):
    nvidia.add_gpu(utilization=12)
    opened = open_smi()
    rule = nvidia.hang("nvmlDeviceGetPciInfo")
    wait_for(lambda: rule.hits)
    nvidia.gpus[0].set(utilization=77)
    wait_for(lambda: [reading.utilization for reading in opened.read()] == [77])


def test_a_first_loop_that_prints_nothing_is_given_up(nvidia, open_smi, monkeypatch):
    nvidia.add_gpu()
    nvidia.hang("nvmlDeviceGetUtilizationRates")
    monkeypatch.setattr("ci_gpu.devices.nvidia.smi.tool.NvidiaSmi.start_left_s", 1)
    with pytest.raises(ToolTimeout, match="did not answer within 1 s"):
        open_smi()


def test_a_row_is_used_once_and_a_silent_tool_is_given_up(nvidia, open_smi, monkeypatch):
    nvidia.add_gpu()
    opened = open_smi()
    monkeypatch.setattr(feed, "tick_wait_s", lambda _: 0.1)
    rule = nvidia.hang("nvmlDeviceGetHandleByIndex")
    wait_for(lambda: rule.hits)
    assert [len(opened.read()), len(opened.read())] == [1, 0]
    monkeypatch.setattr("ci_gpu.settings.timeouts.TOOL_S", 0)
    with pytest.raises(ToolTimeout):
        opened.read()


def test_rows_from_long_before_the_tick_are_not_used(nvidia, open_smi, monkeypatch):
    gpu = nvidia.add_gpu(utilization=10)
    opened = open_smi(interval_s=1.5)
    monkeypatch.setattr(feed, "_STALE_AFTER_S", 0)
    gpu.set(utilization=20)
    assert opened.read()[0].utilization == 20


@pytest.mark.parametrize("field", ["mig.mode.current", "compute_cap", "power.draw"])
def test_a_field_that_the_driver_lacks_costs_only_itself(nvidia, open_smi, field):
    nvidia.add_gpu(utilization=12)
    nvidia.set(unknown_field=field)
    opened = open_smi()
    (reading,) = opened.read()
    assert (reading.utilization, reading.power_w) == (12, None if field == "power.draw" else 70)
    assert read_inventory(opened.source, opened.devices[0]) == {
        "driver_version": "580.65.06",
        "pci_address": "0000:1a:00.0",
        "partition": False,
        "compute_mode": "Default",
        "power_limit_w": 700,
        "default_power_limit_w": 700,
        "fan_percent": 30,
        "display_active": False,
    } | ({} if field == "compute_cap" else {"compute_capability": "9.0"})


def test_a_row_that_has_lost_even_its_index_gives_its_gpu_a_status(nvidia, open_smi):
    gpus = nvidia.add_gpus(3)
    opened = open_smi()
    nvidia.fail("nvmlDeviceGet[!H]*", gpus[1], GPU_IS_LOST)
    wait_for(lambda: opened.read()[1].status)
    opened.read()
    assert [(r.status, r.utilization) for r in opened.read()] == [(None, 0), ("lost", None), (None, 0)]


def test_when_a_lost_gpu_ends_the_tool_the_others_are_reached_without_it(nvidia, open_smi):
    lost, _ = nvidia.add_gpus(2)
    opened = open_smi()
    lost.lose()
    with pytest.raises(SourceError, match="Unable to determine"):
        wait_for(lambda: opened.read() is None)
    assert [(r.status, r.utilization) for r in open_smi().read()] == [("error", None), (None, 0)]


def test_one_run_lists_all_gpus_and_is_paid_for_before_the_next(nvidia, open_smi):
    for gpu in nvidia.add_gpus(8):
        gpu.hold(GIB, pid=5_000_001)
    opened = open_smi()
    lists = [opened.source.read_processes(device, GIB) for device in opened.devices]
    assert (lists, nvidia.locking_calls()) == ([[Process(5_000_001, GIB)]] * 8, 8)
    opened.read(after_s=3.9)
    with pytest.raises(Deferred):
        opened.source.read_processes(opened.devices[0], GIB)
    opened.read(after_s=0.2)
    assert opened.source.read_processes(opened.devices[0], GIB) == lists[0]


def test_a_neighbours_gpu_that_hangs_costs_the_job_no_row(nvidia, open_smi):
    neighbour, own = nvidia.add_gpus(2)
    opened = open_smi(CUDA_VISIBLE_DEVICES="1")
    opened.read()
    nvidia.hang("*", neighbour)
    own.set(utilization=77)
    own.hold(GIB, pid=5_000_001)
    wait_for(lambda: [(r.utilization, r.memory_used_bytes) for r in opened.read()] == [(77, GIB)])
    assert wait_for(lambda: opened.read() and opened.processes()) == {5_000_001: GIB}


def test_if_the_loop_cannot_be_narrowed_the_first_one_goes_on(nvidia, open_smi):
    nvidia.add_gpus(2, utilization=12)
    opened = open_smi(CUDA_VISIBLE_DEVICES="1")
    rule = nvidia.fail("nvidia-smi")
    opened.read()
    wait_for(lambda: rule.hits)
    assert [opened.read()[0].utilization for _ in range(5)] == [12] * 5
    assert rule.hits == 1
