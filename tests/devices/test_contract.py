"""What every source of every vendor must do."""

import importlib

import psutil
import pytest

from ci_gpu.devices.source import Absent
from ci_gpu.devices.vendors import VENDORS
from ci_gpu.model.devices import Container, Inventory
from tests.devices.stand_ins.layouts import MIB
from tests.devices.stand_ins.machine import CASES, expected_figures, expected_holders, figures_of, read_all
from tests.support.sources import (
    read_faults,
    read_inventory,
    read_memory,
    read_processes,
    read_whole,
)
from tests.support.waiting import wait_for

REAL = [case for case in CASES if case != "simulated"]
SINGLE = [case for case in REAL if len(CASES[case].cards) == 1]
LIBRARIES = ("nvml", "amdsmi", "dcmi", "ixml", "mtml", "jetson-nvml")


def read_with_load(source, devices, has_load):
    """Only neuron-monitor may give its first load after the first tick."""
    if has_load and devices[0].source == "neuron-monitor":
        wait_for(lambda: read_all(source, devices)[0].utilization is not None, "the tool's first record")
    return read_all(source, devices)


def test_every_source_has_a_case():
    declared = {(vendor.name, source) for vendor in VENDORS for source in vendor.sources}
    assert {(case.vendor, case.source) for case in CASES.values()} == declared
    for vendor in VENDORS:
        assert tuple(importlib.import_module(f"ci_gpu.devices.{vendor.name}").SOURCES) == vendor.sources


@pytest.mark.parametrize("case", CASES)
def test_devices_are_well_formed_and_the_same_when_opened_again(machine, case):
    machine.install(case)
    children = set(psutil.Process().children())
    source, (devices, _) = machine.open(case)
    assert len({device.uuid for device in devices}) == len(devices) >= (1 if case in SINGLE else 2)
    has_load = "load" not in CASES[case].lacks
    for device, reading in zip(devices, read_with_load(source, devices, has_load), strict=True):
        assert (device.vendor, device.source) == CASES[case][:2]
        assert all((device.name, device.mask_variable, device.mask_value))
        assert (reading.uuid, reading.status) == (device.uuid, None)
        assert 0 <= reading.utilization <= 100 if has_load else reading.utilization is None
        for key, value in (device.inventory | read_inventory(source, device)).items():
            assert isinstance(value, Inventory.__annotations__[key]), key
    assert read_faults(source, devices) == []
    assert [reading.uuid for reading in read_all(source, devices[-1:])] == [devices[-1].uuid]
    source.close()
    wait_for(lambda: set(psutil.Process().children(recursive=True)) <= children, "its tools to end")
    assert machine.open(case)[1].devices == devices


@pytest.mark.parametrize("case", REAL)
def test_figures_follow_the_device(machine, case):
    machine.install(case)
    source, (devices, narrowed_by) = machine.open(case)
    cards = CASES[case].cards
    assert ([device.index for device in devices], narrowed_by) == ([card.number for card in cards], None)
    readings = read_with_load(source, devices, "load" not in CASES[case].lacks)
    assert list(map(figures_of, readings)) == [expected_figures(case, c) for c in cards]
    holders = expected_holders(case, cards[0])
    assert wait_for(lambda: read_all(source, devices) and read_processes(source, devices[0]) == holders)

    later = [card._replace(load=card.load // 2 + 1, used_mib=card.used_mib + 5) for card in cards]
    machine.install(case, later)
    wanted = [expected_figures(case, card) for card in later]
    wait_for(lambda: list(map(figures_of, read_whole(source, devices))) == wanted, "the new figures")
    cheap = CASES[case].source in LIBRARIES or case.endswith("sysfs") or case == "neuron-monitor"
    used = {device.uuid: card.used_mib * MIB for device, card in zip(devices, later, strict=True)}
    assert read_memory(source, devices) == (used if cheap else None)


@pytest.mark.parametrize("case", SINGLE)
def test_the_mask_can_hide_an_only_device(machine, case):
    machine.install(case)
    mask = CASES[case].mask
    assert [len(machine.open(case, **{mask: value})[1].devices) for value in ("0", "1", "")] == [1, 0, 0]


@pytest.mark.parametrize("case", [case for case in REAL if case not in SINGLE])
def test_the_mask_narrows_and_a_child_can_be_given_one_device(machine, case):
    machine.install(case)
    mask, entries = CASES[case].mask, CASES[case].mask_entries
    indexes = [0, 2] if CASES[case].vendor == "ascend" else [2, 0]  # CANN's must rise
    both = ",".join(entries[index] for index in indexes)
    devices, narrowed_by = machine.open(case, **{mask: both})[1]
    assert ([device.index for device in devices], narrowed_by) == (indexes, mask)
    child = machine.open(case, **{mask: both, devices[0].mask_variable: devices[0].mask_value})[1]
    assert [device.uuid for device in child.devices] == [devices[0].uuid]
    assert len(machine.open(case, ignore_masks=True, **{mask: entries[2]})[1].devices) == 3


@pytest.mark.parametrize("case", [c for c in REAL if CASES[c].vendor not in ("nvidia", "gaudi", "neuron")])
def test_a_container_counts_its_own_devices_from_zero(machine, case):
    machine.install(case)
    container = Container("id", "job", {CASES[case].vendor: ("1", "2")}, (), {CASES[case].mask: "1"})
    assert [device.index for device in machine.open(case, container=container)[1].devices] == [2]


@pytest.mark.parametrize("case", REAL)
def test_the_vendor_is_present_only_once_installed(machine, case):
    vendor = next(vendor for vendor in VENDORS if vendor.name == CASES[case].vendor)
    if vendor.is_present(machine.env, str(machine.program.sysroot)):
        pytest.skip(f"this machine has {vendor.name}'s own software")
    if CASES[case].source not in LIBRARIES:  # a library that an earlier test loaded stays loaded
        with pytest.raises(Absent):
            machine.source(case).discover()
    machine.install(case)
    assert vendor.is_present(machine.env, str(machine.program.sysroot))
