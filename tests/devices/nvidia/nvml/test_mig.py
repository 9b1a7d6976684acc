import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from ci_gpu.devices.source import DevicesChanged
from tests.support.nvidia import GIB, MIB
from tests.support.sources import (
    read_inventory,
    read_memory,
)
from tests.support.waiting import wait_for


@pytest.fixture
def card(nvidia):
    card = nvidia.add_gpu(utilization=99)
    card.add_slice(utilization=77).hold(3 * GIB, pid=5_000_001)
    card.add_slice("2g.20gb", utilization=25, index=3).hold(GIB, pid=5_000_002)
    return card


def two_ticks(opened):
    (first,) = opened.read()
    time.sleep(0.11)  # the driver refuses samples that are closer together
    return first, *opened.read()


def test_a_slice_has_its_own_figures_and_none_of_the_cards(nvidia, card, open_source):
    ours = card.slices[1]
    nvidia.deny("nvmlDeviceGetMemoryInfo", card.slices[0])
    opened = open_source(CUDA_VISIBLE_DEVICES=ours.uuid)
    first, second = two_ticks(opened)
    assert (first.utilization, first.memory_used_bytes, first.status) == (None, GIB, None)
    assert second[:6] == (ours.uuid, 25, GIB, 20_000 * MIB, None, None)
    assert read_memory(opened.source, opened.devices) == {ours.uuid: GIB}
    assert opened.processes() == {5_000_002: GIB}
    assert opened.read(after_s=10)[0].utilization is None  # its window would span a gap
    (device,) = opened.devices
    assert (device.index, device.parent_uuid, device.aliases[0]) == (0, card.uuid, "0:3")
    inventory = read_inventory(opened.source, device)
    assert (inventory["partition"], inventory["parent"]) == (True, card.uuid)
    assert not {"cores", "power_limit_w"} & inventory.keys()


@pytest.mark.parametrize("failing", ["nvmlGpmMigSampleGet", "nvmlGpmSampleAlloc", "the metric"])
def test_without_counters_a_slice_has_memory_only(nvidia, card, open_source, failing):
    if failing == "the metric":
        card.slices[1].set(utilization=-1)
    else:
        nvidia.unsupport(failing)
    _, reading = two_ticks(open_source(CUDA_VISIBLE_DEVICES=card.slices[1].uuid))
    assert (reading.utilization, reading.memory_used_bytes, reading.status) == (None, GIB, "mig_memory_only")


def test_ticks_closer_than_the_counters_allow_still_get_utilization(nvidia, card, open_source):
    opened = open_source(CUDA_VISIBLE_DEVICES=card.slices[1].uuid)
    utilizations = []
    for _ in range(8):
        utilizations.append(opened.read(after_s=0.05)[0].utilization)
        time.sleep(0.05)
    assert utilizations == [None] * 3 + [25] * 5
    opened.source.close()
    assert nvidia.calls("nvmlGpmSampleFree") == nvidia.calls("nvmlGpmSampleAlloc") <= 5


def test_denied_memory_is_not_replaced_by_the_parents(nvidia, card, open_source):
    nvidia.deny("nvmlDeviceGetMemoryInfo", card.slices[1])
    (reading,) = open_source(CUDA_VISIBLE_DEVICES=card.slices[1].uuid).read()
    assert (reading.memory_used_bytes, reading.status) == (None, "unavailable_mig_memory")


def test_compute_instances_share_a_pool_and_get_no_utilization(nvidia, open_source):
    card = nvidia.add_gpu()
    for number in range(2):
        card.add_slice("1c.3g.40gb", gpu_instance=1, compute_instance=number, memory_used_bytes=GIB)
    card.add_slice(gpu_instance=5)
    opened = open_source(ignore_masks=True)
    first, second, apart = (device.memory_pool for device in opened.devices)
    assert first == second != apart
    assert [(r.memory_used_bytes, r.status) for r in opened.read()[:2]] == [(2 * GIB, "mig_memory_only")] * 2


def test_a_handle_that_now_means_another_slice_is_never_read(card, open_source):
    opened = open_source(CUDA_VISIBLE_DEVICES=card.slices[0].uuid)
    card.remove_slices()
    for rebuild in (lambda: None, lambda: card.add_slice("7g.80gb", memory_used_bytes=9 * GIB)):
        rebuild()
        assert read_memory(opened.source, opened.devices) == {}
        with pytest.raises(DevicesChanged):
            opened.read(after_s=0)


@pytest.mark.parametrize("is_tick", [True, False], ids=["a tick", "between ticks"])
def test_a_slice_that_is_replaced_during_the_read_gives_no_figure(nvidia, card, open_source, is_tick):
    opened = open_source(CUDA_VISIBLE_DEVICES=card.slices[0].uuid)
    hang = nvidia.hang("nvmlDeviceGetMemoryInfo")
    with ThreadPoolExecutor() as pool:
        read = pool.submit(opened.read if is_tick else lambda: read_memory(opened.source, opened.devices))
        wait_for(lambda: hang.hits)
        card.remove_slices()
        card.add_slice("7g.80gb", memory_used_bytes=9 * GIB)
        hang.release()
    if is_tick:
        assert isinstance(read.exception(), DevicesChanged)
    else:
        assert read.result() == {}


def test_a_slice_that_was_replaced_does_not_list_its_successors_processes(card, open_source):
    opened = open_source(CUDA_VISIBLE_DEVICES=card.slices[0].uuid)
    card.remove_slices()
    card.add_slice("7g.80gb").hold(9 * GIB, mortal=False)
    assert opened.source.read_processes(opened.devices[0], 9 * GIB) is None


@pytest.mark.parametrize("was_on", [0, 1])
def test_turning_mig_on_or_off_is_noticed(nvidia, open_either, was_on):
    gpu = nvidia.add_gpu(mig=was_on)
    opened = open_either()
    gpu.set(mig=1 - was_on)
    with pytest.raises(DevicesChanged):
        [opened.read(after_s=5) for _ in range(3)]


def test_a_parent_has_no_figures_and_waits_for_slices(nvidia, open_source):
    card = nvidia.add_gpu(mig=1, memory_used_bytes=GIB)
    opened = open_source()
    (reading,) = opened.read()
    assert {value for value in reading if value is not None} == {card.uuid, "unsupported_mig"}
    assert opened.processes() is None
    card.add_slice()
    with pytest.raises(DevicesChanged):
        opened.read(after_s=5)


def test_a_slice_of_a_lost_gpu_is_lost(card, open_source):
    opened = open_source(CUDA_VISIBLE_DEVICES=card.slices[0].uuid)
    card.lose()
    assert opened.read(after_s=5)[0].status == "lost"


def test_nvidia_smi_names_the_slice_and_gives_it_nothing_of_the_parents(card, open_source):
    ours = card.slices[1]
    opened = open_source("nvidia-smi", CUDA_VISIBLE_DEVICES=ours.uuid)
    (reading,) = opened.read()
    assert {value for value in reading if value is not None} == {ours.uuid, "unavailable_mig_memory"}
    assert (opened.devices[0].name, opened.processes()) == (ours.name, None)
