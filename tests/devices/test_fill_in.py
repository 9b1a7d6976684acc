"""What one source lacks comes from its vendor's next, and what cannot be true comes from none."""

import json

import pytest

from ci_gpu.model.records import Gap, Sample
from tests.devices.stand_ins import layouts
from tests.devices.stand_ins.layouts import CARDS, MIB
from tests.support.replay import HANG

KEYS = ("utilization", "memory_used_bytes", "memory_total_bytes", "temperature_c", "power_w")
FIRST = "sys/class/drm/card1/device"
UNSUPPORTED_IN_DCMI = -8255


def devices(machine, *flags):
    return json.loads(machine.look("devices", "--json", *flags).stdout)["devices"]


def figures(device):
    return tuple(device[key] for key in KEYS)


def install_ixsmi(machine):
    machine.install("ixsmi")
    details = "".join(f"{card.number}, {card.address}, 4.2.1\n" for card in CARDS)
    machine.tool("ixsmi").answer("*pci.bus_id*", details)


def test_sysfs_gives_what_amdsmi_does_not_and_nothing_else(machine):
    machine.install("amdsmi")
    machine.driver.set(0, amdsmi_get_gpu_activity=43, amdsmi_get_temp_metric=2, watts=0xFFFF, used_mib=777)
    first, second, _ = devices(machine)
    assert (figures(first), first["status"]) == ((73, 777 * MIB, *CARDS[0].figures[2:]), None)
    assert (first["source"], second["metric_sources"]) == ("amdsmi", None)
    assert first["metric_sources"] == dict.fromkeys(("utilization", "temperature_c", "power_w"), "amd-sysfs")
    assert "source.utilization=amd-sysfs" in machine.look("devices").stdout


def test_a_source_that_is_excluded_is_not_used(machine):
    machine.install("amdsmi")
    machine.install("amd-smi")
    machine.driver.set(0, amdsmi_get_gpu_activity=43)
    first = devices(machine, "--source", "amdsmi")[0]
    assert (first["utilization"], first["status"], machine.tool("amd-smi").calls) == (None, "error", [])
    assert devices(machine, "--source", "amdsmi,amd-smi")[0]["metric_sources"] == {"utilization": "amd-smi"}


@pytest.mark.parametrize(
    ("library", "tool", "failure", "metric"),
    [
        ("dcmi", "npu-smi", {"dcmi_get_device_utilization_rate": UNSUPPORTED_IN_DCMI}, "utilization"),
        ("dcmi", "npu-smi", {"dcmi_get_device_hbm_info": -8005}, "memory_used_bytes"),
        ("ixml", "ixsmi", {"nvmlDeviceGetPowerUsage": 3}, "power_w"),
        ("mtml", "mthreads-gmi", {"mtmlGpuGetTemperature": 4}, "temperature_c"),
    ],
)
def test_a_tool_gives_what_a_library_does_not(machine, library, tool, failure, metric):
    machine.install(library)
    install_ixsmi(machine) if tool == "ixsmi" else machine.install(tool)
    machine.driver.set(2, **failure)
    found = devices(machine)
    assert list(map(figures, found)) == [card.figures for card in CARDS]
    assert [(d["source"], d["status"], d["metric_sources"]) for d in found[1:]] == [
        (library, None, None),
        (library, None, {metric: tool}),
    ]


def test_a_tool_gives_what_sysfs_does_not(machine):
    machine.install("hy-smi")
    (machine.program.sysroot / FIRST / "gpu_busy_percent").unlink()
    bus = f'"PCI Bus": "{CARDS[0].address}", "Card Series"'
    machine.tool("hy-smi").answer("*--showbus*", layouts.hy_smi_json(CARDS).replace('"Card Series"', bus, 1))
    first = devices(machine)[0]
    assert (first["source"], first["utilization"]) == ("hygon-sysfs", 73)


def test_devices_are_never_matched_by_their_numbers(machine):
    machine.install("dcmi", CARDS[:1])
    machine.install("npu-smi", [CARDS[2]._replace(number=0)])
    machine.driver.set(0, dcmi_get_device_utilization_rate=UNSUPPORTED_IN_DCMI)
    assert [(d["utilization"], d["metric_sources"]) for d in devices(machine)] == [(None, None)]


def test_no_tool_runs_for_a_library_that_has_it_all_or_a_card_that_sleeps(machine):
    for case in ("dcmi", "npu-smi", "amd-smi", "amdsmi"):
        machine.install(case)
    machine.tree({f"{FIRST}/power/runtime_status": "suspended\n"})
    assert [d["utilization"] for d in devices(machine)] == [None, 0, 100, 73, 0, 100]
    assert machine.tool("npu-smi").calls == machine.tool("amd-smi").calls == []


def test_a_recording_has_the_figures_and_where_they_came_from(machine):
    machine.install("dcmi", CARDS[:1])
    machine.install("npu-smi", [CARDS[0]._replace(used_mib=20000)])
    program = machine.program
    sidecar = program.watch()
    program.wait_for_samples(2)
    machine.driver.set(0, dcmi_get_device_hbm_info=-8005)
    filled = program.wait_for_record(Sample, lambda s: s.readings[0].memory_used_bytes == 20000 * MIB)
    program.stop(sidecar)
    assert filled.readings[0].read_start_ns < filled.time_ns < filled.readings[0].read_end_ns
    (device,) = program.report()["devices"]
    assert device["memory_peak_bytes"] == 20000 * MIB
    assert device["inventory"]["metric_sources"] == {"memory_used_bytes": "npu-smi"}


def test_a_tool_that_lacks_it_too_is_left_alone(machine):
    machine.install("dcmi", CARDS[:1])
    machine.install("npu-smi", [CARDS[0]._replace(watts=0)])
    machine.driver.set(0, watts=0)
    sidecar = machine.program.watch()
    machine.program.wait_for_samples(20)
    machine.program.stop(sidecar)
    assert 1 <= len(machine.tool("npu-smi").calls) <= 3


def test_a_tool_that_hangs_delays_no_sample(machine):
    machine.install("dcmi", CARDS[:1])
    machine.tool("npu-smi").answer("info", before=HANG)
    machine.driver.set(0, dcmi_get_device_utilization_rate=UNSUPPORTED_IN_DCMI)
    program = machine.program
    sidecar = program.watch()
    program.wait_for_samples(30)
    program.stop(sidecar)
    assert machine.tool("npu-smi").calls == ["info"]
    assert [gap for gap in program.records(Gap) if gap.reason == "timeout"] == []


def test_a_stuck_energy_counter_is_in_no_output(machine):
    machine.install("amdsmi", CARDS[:1])
    machine.driver.set(0, energy_ticks=9_000_000)
    program = machine.program
    sidecar = program.watch()
    samples = program.wait_for_samples(8)
    program.stop(sidecar)
    assert sum(sample.readings[0].energy_j is not None for sample in samples) == 1
    report = program.report()
    assert (report["energy_j"], report["devices"][0]["energy_j"]) == (None, None)
    assert report["devices"][0]["power_w"]["mean"] == CARDS[0].watts


@pytest.mark.parametrize(
    ("case", "limit_w"),
    [("amdsmi", 750), ("amd-sysfs", 750), ("hl-smi", 600), ("cnmon", 350), ("mx-smi", 350), ("ixsmi", 350)],
)
def test_power_far_past_the_limit_is_unknown_and_a_little_past_it_is_real(machine, case, limit_w):
    cards = [CARDS[0]._replace(watts=5 * limit_w), CARDS[1]._replace(watts=limit_w + 60)]
    machine.install(case, cards)
    if case == "ixsmi":
        machine.install("ixsmi table", cards)
    assert [device["power_w"] for device in devices(machine)] == [None, limit_w + 60]


def test_a_false_power_is_filled_in_only_with_a_true_one(machine):
    machine.install("amdsmi", [CARDS[0], CARDS[1]._replace(watts=4000)])
    machine.driver.set(0, watts=4000)
    assert [(d["power_w"], d["metric_sources"]) for d in devices(machine)] == [
        (CARDS[0].watts, {"power_w": "amd-sysfs"}),
        (None, None),
    ]


def test_power_that_is_filled_in_is_held_to_its_own_sources_limit(machine):
    cards = [CARDS[0]._replace(watts=2000), CARDS[1]]
    for case in ("mtml", "mthreads-gmi"):
        machine.install(case, cards)
    for card in cards:
        machine.driver.set(card.number, mtmlDeviceGetPowerUsage=4)
    assert [device["power_w"] for device in devices(machine)] == [None, CARDS[1].watts]
