import pytest

from ci_gpu.devices.source import Absent, SourceError
from tests.devices.stand_ins.layouts import CARDS, MIB
from tests.devices.stand_ins.libraries import LIBRARY
from tests.devices.stand_ins.machine import figures_of
from tests.support.sources import (
    read_faults,
    read_whole,
)

UNSUPPORTED_IN_DCMI = -8255
LOAD_CALLS = [  # with the codes for "unsupported" and "denied"
    ("amdsmi", "amdsmi_get_gpu_activity", 2, 10),
    ("dcmi", "dcmi_get_device_utilization_rate", UNSUPPORTED_IN_DCMI, -8002),
    ("dcmi v2", "dcmiv2_get_device_utilization_rate", UNSUPPORTED_IN_DCMI, -8002),
    ("ixml", "nvmlDeviceGetUtilizationRates", 3, 4),
    ("mtml", "mtmlGpuGetUtilization", 4, 5),
]


@pytest.mark.parametrize(("case", "call", "unsupported", "denied"), LOAD_CALLS)
def test_a_failed_call_costs_one_figure_of_one_device(machine, case, call, unsupported, denied):
    machine.install(case)
    source, (devices, _) = machine.open(case)
    for code, status in ((denied, "denied"), (77, "error"), (unsupported, None)):
        machine.driver.set(0, **{call: code})
        first, second, _ = read_whole(source, devices)
        assert (figures_of(first), first.status) == ((None, *CARDS[0].figures[1:]), status)
        assert (figures_of(second), second.status) == (CARDS[1].figures, None)
    before = machine.driver.calls(call)
    read_whole(source, devices)
    assert machine.driver.calls(call) - before == 2  # the unsupported one is not asked again


def test_a_figure_that_has_worked_comes_back_after_a_reset(machine):
    machine.install("amdsmi", CARDS[:1])
    source, (devices, _) = machine.open("amdsmi")
    loads = []
    for code in (0, 2, 0):
        machine.driver.set(0, amdsmi_get_gpu_activity=code)
        loads.append(read_whole(source, devices)[0].utilization)
    assert loads == [73, None, 73]


@pytest.mark.parametrize("case", [case for case, *_ in LOAD_CALLS])
@pytest.mark.parametrize("sentinel", [0x7FFD, 0xFFFF, 0xFFFFFFFF])
def test_sentinels_are_absent(machine, case, sentinel):
    machine.install(
        case, [CARDS[0]._replace(load=sentinel, celsius=sentinel, watts=sentinel, used_mib=0xFFFFFFFF)]
    )
    source, (devices, _) = machine.open(case)
    assert figures_of(read_whole(source, devices)[0]) == (None, None, CARDS[0].total_mib * MIB, None, None)


@pytest.mark.parametrize("case", ["dcmi", "ixml", "mtml"])
def test_a_device_that_is_set_aside_does_not_shift_the_mask(machine, case):
    machine.install(case)
    masks = dict.fromkeys(("CUDA_VISIBLE_DEVICES", "MUSA_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES"), "1")
    assert [d.index for d in machine.open(case, set_aside=frozenset({"#0"}), **masks)[1].devices] == [1]


@pytest.mark.parametrize(
    ("case", "failure", "error", "message"),
    [
        ("amdsmi", {"amdsmi_init": 34}, Absent, "not loaded"),
        ("amdsmi", {"amdsmi_init": 18}, SourceError, "INIT_ERROR"),
        ("dcmi", {"dcmi_init": -8020}, SourceError, "another container"),
        ("ixml", {"nvmlInit_v2": 9}, Absent, "not loaded"),
        ("ixml", {"nvmlInit_v2": 999}, SourceError, "999"),
        ("mtml", {"mtmlLibraryInit": 1}, Absent, "not installed"),
        ("mtml", {"mtmlLibraryInit": 2}, SourceError, "2"),
    ],
)
def test_no_driver_is_final_and_a_drivers_error_is_not(machine, case, failure, error, message):
    machine.install(case)
    machine.driver.set(LIBRARY, **failure)
    with pytest.raises(error, match=message):
        machine.open(case)


@pytest.mark.parametrize(
    ("case", "call"), [("ixml", "nvmlDeviceGetHandleByIndex_v2"), ("mtml", "mtmlLibraryInitDeviceByIndex")]
)
def test_devices_that_all_fail_to_open_are_tried_again(machine, case, call):
    machine.install(case, CARDS[:1])
    machine.driver.set(0, **{call: 999})
    with pytest.raises(SourceError, match="none of its"):
        machine.open(case)


@pytest.mark.parametrize(
    ("case", "change", "fault"),
    [
        ("amdsmi", {"errors": 2}, ("ecc", "hardware")),
        ("mtml", {"errors": 2}, ("ecc", "hardware")),
        ("dcmi", {"health": 1}, ("health", "unknown")),
        ("dcmi v2", {"health": 3}, ("health", "hardware")),
    ],
)
def test_a_fault_is_told_once(machine, monkeypatch, case, change, fault):
    machine.install(case)
    source, (devices, _) = machine.open(case)
    assert read_faults(source, devices) == []
    machine.driver.set(1, **change)
    assert [(f.uuid, f.kind, f.blame) for f in read_faults(source, devices)] == [(devices[1].uuid, *fault)]
    assert read_faults(source, devices) == []
