import pytest

from ci_gpu.devices.nvidia.throttling import throttle_reasons
from ci_gpu.model.records import Fault, Sample
from tests.support.nvidia import UNAVAILABLE_EVENT


def told(faults):
    return [(fault.uuid, fault.kind, fault.blame, fault.code) for fault in faults]


@pytest.mark.parametrize(
    ("xid", "blame", "code"),
    [
        (31, "application", 31),
        (79, "hardware", 79),
        (140, "hardware", 140),
        (109, "unknown", 109),
        (12, "unknown", 12),
        (999, "unknown", None),
    ],
)
def test_an_xid_is_told_once_and_only_for_the_jobs_gpu(nvidia, open_source, xid, blame, code):
    neighbour, ours = nvidia.add_gpus(2)
    opened = open_source(CUDA_VISIBLE_DEVICES="1")
    assert opened.faults() == []
    for gpu in (neighbour, ours, ours):
        gpu.raise_xid(xid)
    assert told(opened.faults(after_s=0)) == [(ours.uuid, "xid", blame, code)]
    assert opened.faults() == []


def test_a_slice_gets_its_own_xids_and_the_cards(nvidia, open_source):
    card = nvidia.add_gpu()
    sibling, ours = card.add_slice(), card.add_slice()
    opened = open_source(CUDA_VISIBLE_DEVICES=ours.uuid)
    opened.faults()
    for source, xid in ((sibling, 13), (sibling, 94), (card, 43), (ours, 31), (card, 79)):
        source.raise_xid(xid)
    card.set(ecc_uncorrected=1)
    assert [(fault.uuid, fault.code) for fault in opened.faults()] == [(ours.uuid, 31), (ours.uuid, 79)]


def test_a_spoilt_event_set_is_replaced(nvidia, open_source):
    gpu = nvidia.add_gpu()
    opened = open_source()
    opened.faults()
    rule = nvidia.fail("nvmlEventSetWait")
    opened.faults()
    rule.release()
    gpu.raise_xid(48)
    assert [fault.code for fault in opened.faults()] == [48]
    assert (nvidia.calls("nvmlEventSetCreate"), nvidia.calls("nvmlEventSetFree")) == (2, 1)


def test_only_new_ecc_errors_count(nvidia, open_source):
    gpu = nvidia.add_gpu(ecc_corrected=40, ecc_uncorrected=3)
    nvidia.unsupport("nvmlDeviceRegisterEvents")
    opened = open_source()
    assert opened.faults() == []
    gpu.set(ecc_corrected=42, ecc_uncorrected=4)
    assert told(opened.faults()) == [(gpu.uuid, "ecc", "hardware", 1), (gpu.uuid, "ecc", "unknown", 2)]
    gpu.set(ecc_corrected=0, ecc_uncorrected=0)  # a reset
    assert opened.faults() == []


@pytest.mark.parametrize("version", ["580.65.06", "535.216.01"])
def test_a_row_remap_is_the_jobs_only_if_it_is_new(nvidia, open_either, version):
    nvidia.set(driver_version=version)
    gpu = nvidia.add_gpu(remap_pending=1)
    opened = open_either()
    assert [(fault.kind, fault.blame, fault.preexisting) for fault in opened.faults()] == [
        ("row_remap", "unknown", True)
    ]
    gpu.set(remap_failed=1, ecc_uncorrected=3)
    faults = opened.faults()
    assert sorted(told(faults)) == [
        (gpu.uuid, "ecc", "hardware", 3),
        (gpu.uuid, "row_remap", "hardware", None),
    ]
    assert not any(fault.preexisting for fault in faults)
    assert opened.faults() == []


@pytest.mark.parametrize(
    ("action", "blame"), [(1, "hardware"), (2, "hardware"), (3, "unknown"), (4, "hardware")]
)
def test_the_drivers_recovery_action_is_a_fault(nvidia, open_either, action, blame):
    gpu = nvidia.add_gpu()
    opened = open_either()
    assert opened.faults() == []
    gpu.set(recovery_action=action)
    assert told(opened.faults()) == [(gpu.uuid, "recovery", blame, None)]
    assert opened.faults() == []


@pytest.mark.parametrize(("action", "blame"), [(0, "unknown"), (1, "hardware")])
def test_an_nvlink_5_error_is_the_nodes_only_if_the_driver_agrees(nvidia, open_source, action, blame):
    gpu = nvidia.add_gpu()
    opened = open_source()
    opened.faults()
    gpu.set(recovery_action=action)
    gpu.raise_xid(145)
    assert told(opened.faults())[0] == (gpu.uuid, "xid", blame, 145)


def test_the_events_of_newer_drivers_are_taken(nvidia, open_source):
    first, second = nvidia.add_gpus(2)
    opened = open_source()
    opened.faults()
    first.raise_xid(0, UNAVAILABLE_EVENT)
    second.ask_for_recovery(1)
    lost, health = opened.source.read_events(opened.devices)
    assert told([lost]) == [(first.uuid, "lost", "hardware", None)]
    assert (health.uuid, health.recovery_action) == (second.uuid, "reset")


def test_an_older_driver_still_gives_xids(nvidia, open_source):
    nvidia.set(driver_version="535.216.01")
    gpu = nvidia.add_gpu(recovery_action=1)  # which that driver has no field for
    opened = open_source()
    assert opened.faults() == []
    gpu.raise_xid(79)
    assert told(opened.faults()) == [(gpu.uuid, "xid", "hardware", 79)]


def test_counters_are_read_at_once_after_an_xid(nvidia, program):
    gpu = nvidia.add_gpu()
    sidecar = program.watch(CI_GPU_INTERVAL=1)
    program.wait_for_samples()
    gpu.set(ecc_uncorrected=1)
    gpu.raise_xid(48)
    program.wait_for_record(Fault, lambda fault: fault.kind == "ecc")
    program.stop(sidecar)
    xid, ecc = program.records(Fault)
    assert [sample for sample in program.records(Sample) if xid.time_ns < sample.time_ns < ecc.time_ns] == []


@pytest.mark.parametrize(
    ("bits", "utilization", "reasons"),
    [
        (None, 50, None),
        (0x1, 0, ()),
        (0x4, 0, ()),
        (0x25, None, ()),
        (0x2 | 0x10 | 0x100, 90, ()),
        (0x4, 90, ()),
        (0x24, 90, ("thermal",)),
        (0x48, 90, ("thermal",)),
        (0x88, 90, ("power",)),
        (0x8, 90, ("hardware",)),
    ],
)
def test_only_real_slow_downs_are_throttling(bits, utilization, reasons):
    assert throttle_reasons(bits, utilization, 1500, {}) == reasons


@pytest.mark.parametrize(
    ("fields", "reasons"),
    [({}, ()), ({"power_limit_mw": 400_000}, ("power",)), ({"clock_mhz": 345}, ("power",))],
    ids=["default limit", "lowered limit", "clock near idle"],
)
def test_a_power_cap_is_throttling_only_where_a_healthy_card_has_none(nvidia, open_either, fields, reasons):
    nvidia.add_gpu(utilization=100, throttle_bits=0x4, **fields)
    assert open_either().read()[0].throttle_reasons == reasons


def test_a_card_that_counts_no_corrected_errors_still_tells_of_uncorrected_ones(nvidia, open_source):
    gpu = nvidia.add_gpu(ecc_corrected=-1)  # not supported
    opened = open_source()
    opened.faults()
    gpu.set(ecc_uncorrected=2)
    assert told(opened.faults()) == [(gpu.uuid, "ecc", "hardware", 2)]
