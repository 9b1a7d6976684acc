"""Whole GPUs through the real nvidia-ml-py."""

import time
from itertools import pairwise

import pytest

from ci_gpu.devices.source import Absent, DevicesChanged, SourceError
from tests.support import nvidia as driver
from tests.support.nvidia import GIB, MIB
from tests.support.sources import (
    read_inventory,
    read_memory,
)

FIGURES = {
    "nvmlDeviceGetUtilizationRates": {"utilization"},
    "nvmlDeviceGetMemoryInfo": {"memory_used_bytes", "memory_total_bytes", "memory_free_bytes"},
}
EXTRAS = {
    "nvmlDeviceGetTemperature*": {"temperature_c"},
    "nvmlDeviceGetPowerUsage": {"power_w"},
    "nvmlDeviceGetTotalEnergyConsumption": {"energy_j"},
    "nvmlDeviceGetClockInfo": {"clock_mhz"},
    "nvmlDeviceGetCurrentClocks*": {"throttle_reasons"},
}


def missing(reading):
    fields = set().union(*FIGURES.values(), *EXTRAS.values())
    return {field for field in fields if getattr(reading, field) is None}


def test_both_sources_give_the_same_figures(nvidia, open_either):
    nvidia.add_gpu(utilization=61, memory_used_bytes=5 * GIB, temperature_c=58, power_mw=312_500)
    nvidia.add_gpu()
    busy, idle = open_either().read()
    assert busy[1:7] == (61, 5 * GIB, 81559 * MIB, 58, 312.5, (81559 - 479) * MIB - 5 * GIB)
    assert (busy.clock_mhz, busy.throttle_reasons, busy.status) == (1980, (), None)
    assert (idle.utilization, idle.memory_used_bytes) == (0, 0)


@pytest.mark.parametrize("call", FIGURES | EXTRAS)
@pytest.mark.parametrize(
    ("error", "status"),
    [
        (driver.NOT_SUPPORTED, None),
        (driver.NOT_READY, None),
        (driver.BLOCKED, None),
        (driver.NO_PERMISSION, "denied"),
        (driver.UNKNOWN, "error"),
    ],
)
def test_a_failing_call_costs_only_its_figure(nvidia, open_source, call, error, status):
    sick, _ = nvidia.add_gpus(2)
    nvidia.fail(call, sick, error)
    opened = open_source()
    for first, second in (opened.read(), opened.read()):
        assert missing(first) == (FIGURES | EXTRAS)[call]
        assert first.status == (status if call in FIGURES else None)
        assert (missing(second), second.status) == (set(), None)


@pytest.mark.parametrize(
    ("error", "calls", "recovers"),
    [(driver.NOT_SUPPORTED, 1, False), (driver.NO_PERMISSION, 1, True), (driver.NOT_READY, 10, True)],
)
def test_what_is_refused_is_not_asked_at_each_tick(nvidia, open_source, error, calls, recovers):
    nvidia.add_gpu()
    rule = nvidia.fail("nvmlDeviceGetPowerUsage", error=error)
    opened = open_source()
    for _ in range(10):
        opened.read()
    assert rule.hits == calls
    rule.release()
    assert opened.read(after_s=60)[0].power_w == (70 if recovers else None)


def test_an_old_driver_is_read_through_its_older_calls(nvidia, open_source):
    nvidia.add_gpu(memory_used_bytes=GIB, utilization=5, throttle_bits=0x80)
    for call in ("nvmlDeviceGetMemoryInfo_v2", "nvmlDeviceGetTemperatureV", "*ClocksEventReasons"):
        nvidia.fail(call, error=driver.FUNCTION_NOT_FOUND)
    opened = open_source()
    for (reading,) in (opened.read(), opened.read()):
        assert (reading.memory_used_bytes, reading.temperature_c) == (GIB + 479 * MIB, 35)
        assert (reading.throttle_reasons, reading.status) == (("power",), None)


def test_memory_that_includes_the_reservation_is_no_fallback_on_a_new_driver(nvidia, open_source):
    nvidia.add_gpu()
    nvidia.fail("nvmlDeviceGetMemoryInfo_v2")
    assert open_source().read()[0].memory_used_bytes is None


@pytest.mark.parametrize("fields", [{"memory_total_bytes": 0}, {"memory_used_bytes": -MIB}])
def test_impossible_memory_is_unknown(nvidia, open_source, fields):
    nvidia.add_gpu(**fields)
    opened = open_source()
    assert opened.read()[0].memory_used_bytes is None
    assert read_memory(opened.source, opened.devices) == {}


def test_a_lost_gpu_is_asked_one_thing_a_tick_and_can_come_back(nvidia, open_source):
    lost, _ = nvidia.add_gpus(2, utilization=9)
    opened = open_source()
    rule = lost.lose()
    assert [(r.status, r.utilization) for r in opened.read()] == [("lost", None), (None, 9)]
    assert rule.hits == 1
    rule.release()
    assert [r.status for r in opened.read()] == [None, None]


def test_a_gpu_lost_before_the_start_is_reported_and_looked_for_again(nvidia, open_source):
    lost, healthy = nvidia.add_gpus(2)
    rule = lost.lose()
    opened = open_source()
    assert [(d.index, d.uuid) for d in opened.devices] == [(0, "nvidia-unidentified-0"), (1, healthy.uuid)]
    assert [reading.status for reading in opened.read()] == ["lost", None]
    rule.release()
    with pytest.raises(DevicesChanged):
        opened.read(after_s=5)


@pytest.mark.parametrize(
    ("error", "raised"),
    [
        (driver.DRIVER_NOT_LOADED, Absent),
        (driver.VERSION_MISMATCH, SourceError),
        (driver.UNKNOWN, SourceError),
    ],
)
def test_no_driver_is_final_and_a_drivers_error_is_not(nvidia, open_either, error, raised):
    nvidia.add_gpu()
    nvidia.fail("nvmlInit", error=error)
    with pytest.raises(raised, match="mismatch" if error == driver.VERSION_MISMATCH else "."):
        open_either()


def test_a_driver_without_gpus_is_absent(open_either):
    with pytest.raises(Absent):
        open_either()


def test_a_driver_that_goes_away_fails_the_source(nvidia, open_source):
    nvidia.add_gpu()
    opened = open_source()
    nvidia.fail(error=driver.DRIVER_NOT_LOADED)
    with pytest.raises(SourceError):
        opened.read()


def test_a_burst_between_two_polls_is_seen_once(nvidia, open_source):
    gpu = nvidia.add_gpu()
    gpu.burst(70)
    opened = open_source()
    (before_the_job,) = opened.read()
    assert (before_the_job.utilization, before_the_job.utilization_peak) == (0, None)
    time.sleep(0.001)  # the ring's clock counts microseconds
    gpu.burst(90)
    (during,) = opened.read()
    assert 0 < during.utilization <= 90
    assert during.utilization_peak == 90
    assert opened.read()[0].utilization == 0
    gpu.burst(80)
    assert opened.read(after_s=10)[0].utilization == 0  # it fell in a gap


def test_an_empty_ring_leaves_the_polled_figure(nvidia, open_source):
    nvidia.add_gpu(utilization=33)
    nvidia.fail("nvmlDeviceGetSamples", error=driver.NOT_FOUND)
    opened = open_source()
    opened.read()
    assert [(r.utilization, r.utilization_peak, r.status) for r in opened.read()] == [(33, None, None)]


def test_energy_is_the_drivers_counter(nvidia, open_source):
    nvidia.add_gpu(power_mw=0, energy_mj=1_234_567)
    assert open_source().read()[0].energy_j == 1234.567


def test_no_card_draws_0_w(nvidia, open_source):
    nvidia.add_gpu(utilization=90, power_mw=0)
    assert open_source().read()[0].power_w is None


def test_inventory(nvidia, open_source, program):
    nvidia.add_gpu(minor=3, cpu_mask=0x10F, vgpu=1)
    folder = program.sysroot / "sys/bus/pci/devices/0000:1a:00.0"
    folder.mkdir(parents=True)
    (folder / "numa_node").write_text("1\n")
    opened = open_source()
    (device,) = opened.devices
    assert (device.aliases, device.mask_value) == (("/dev/nvidia3",), device.uuid)
    assert read_inventory(opened.source, device) == {
        "driver_version": "580.65.06",
        "runtime_version": "12.8",
        "compute_capability": "9.0",
        "architecture": "Hopper",
        "brand": "NVIDIA",
        "cores": 16896,
        "pci_address": "0000:1a:00.0",
        "numa_node": 1,
        "cpu_affinity": "0-3,8",
        "partition": False,
        "vgpu": True,
        "power_limit_w": 700,
        "default_power_limit_w": 700,
        "fan_percent": 30,
        "compute_mode": "Default",
        "display_active": False,
    }


def test_a_device_that_gives_nothing_is_still_listed(nvidia, open_source):
    nvidia.add_gpu()
    for call in ("nvmlDeviceGet[!HC]*", "nvmlDeviceGetC[!o]*", "nvmlDeviceGetCom*"):
        nvidia.unsupport(call)
    opened = open_source()
    (device,) = opened.devices
    assert (device.uuid, device.name, device.mask_value) == ("nvidia-0", "NVIDIA GPU", "0")
    assert set(read_inventory(opened.source, device)) == {"driver_version", "runtime_version", "partition"}
    assert set(opened.read()[0][1:]) == {None}


def test_discovery_names_the_device_to_blame(nvidia, open_source):
    _, second = nvidia.add_gpus(2)
    calls_by_key = []
    open_source(working_on=lambda key: calls_by_key.append((key, nvidia.calls(gpu=second))))
    keys, counts = zip(*calls_by_key, strict=True)
    assert [key for key, before, after in zip(keys, counts, counts[1:], strict=False) if after > before] == [
        "#1"
    ]


def test_each_call_starts_a_deadline_of_its_own(nvidia, open_source):
    nvidia.add_gpu().hold(GIB)
    counts = []
    opened = open_source(on_call=lambda: counts.append(nvidia.calls()))
    for step in (opened.read, opened.faults, opened.processes):
        step()
    assert max(after - before for before, after in pairwise([*counts, nvidia.calls()])) == 1
