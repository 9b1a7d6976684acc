"""Which devices `pick` chooses, and how it shows them to a command."""

from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ci_gpu.gates.masks import mask_for, masked_environment
from ci_gpu.gates.pick import PickRequest, choose
from ci_gpu.model.metrics import Reading
from ci_gpu.sampler.supervisor.snapshot import DeviceState, Snapshot
from tests.support.recordings import gib, gpu

AMD = {"vendor": "amd", "mask_variable": "HIP_VISIBLE_DEVICES"}


def device(index, **fields):
    return gpu(index, **{"mask_variable": "CUDA_VISIBLE_DEVICES", "mask_value": f"GPU-{index}"} | fields)


def choice(entries, order, held=(), complete=True):
    """An entry is free GiB, or that with a utilization and the device's fields."""
    states = []
    for index, entry in enumerate(entries):
        free_gib, utilization, fields = entry if isinstance(entry, tuple) else (entry, 0, {})
        reading = Reading(f"GPU-{index}", utilization, memory_free_bytes=gib(free_gib))
        states.append(DeviceState(device(index, **fields), reading, (), ()))
    verdict, devices = choose(Snapshot(tuple(states), (), (), complete), order, held)
    return [d.index for d in devices] or verdict.result.name


@pytest.mark.parametrize(
    ("entries", "order", "expected"),
    [
        ([70, 80, 75], PickRequest(2), [1, 2]),
        ([(80, 50, {}), (80, None, {}), (80, 5, {})], PickRequest(3), [2, 0, 1]),
        ([80, 40, 38, 10], PickRequest(2), [1, 2]),
        ([80, 64], PickRequest(2), [0, 1]),
        ([80, 40], PickRequest(2), "NO"),
        ([80, 40], PickRequest(2, balance=0), [0, 1]),
        ([80, 70], PickRequest(2, gib(75)), "NO"),
        ([(80, 50, {}), 30], PickRequest(1, max_utilization=10), [1]),
        ([(80, None, {})], PickRequest(1, max_utilization=10), "UNKNOWN"),
        ([None, 30], PickRequest(1), [1]),
        ([None, 30], PickRequest(2), "UNKNOWN"),
        ([None, 30], PickRequest(3), "NO"),
        ([], PickRequest(1), "UNKNOWN"),
        ([(80, 0, {"mask_value": None})], PickRequest(1), "UNKNOWN"),
        ([80, (79, 0, AMD)], PickRequest(2), "NO"),
        ([80, (79, 0, AMD), (78, 0, AMD)], PickRequest(2), [1, 2]),
        ([80, (79, 0, {"parent_uuid": "GPU-9"})], PickRequest(2), "NO"),
        ([(80, 0, {"memory_pool": "a"})] * 2 + [70], PickRequest(2), [0, 2]),
    ],
)
def test_choices(entries, order, expected):
    assert choice(entries, order) == expected


def test_held_and_unlisted_devices():
    assert choice([80, 70], PickRequest(1), held={"GPU-0"}) == [1]
    assert choice([None], PickRequest(1), held={"GPU-0"}) == "NO"
    assert choice([80], PickRequest(2), complete=False) == "UNKNOWN"


@given(st.lists(st.integers(0, 80), min_size=1, max_size=6), st.integers(1, 4))
def test_it_finds_the_best_balanced_set_if_there_is_one(free_gib, count):
    sets = combinations(sorted(free_gib, reverse=True), count)
    best = max((s for s in sets if gib(s[-1]) >= 0.8 * gib(s[0])), default=None)
    chosen = choice(free_gib, PickRequest(count))
    assert best == (None if chosen == "NO" else tuple(free_gib[index] for index in chosen))


def test_numbers_in_a_mask_rise():
    chosen = [device(0, mask_value="10,11"), device(1, mask_value="2,3")]
    assert mask_for(chosen) == ("CUDA_VISIBLE_DEVICES", "2,3,10,11")


def test_a_mirrored_cuda_mask_follows_the_vendors_own():
    amd = [device(index, mask_value=str(index), **AMD) for index in range(2)]
    environ = {"HIP_VISIBLE_DEVICES": "0,1", "CUDA_VISIBLE_DEVICES": "0,1"}
    assert masked_environment(environ, amd[1:], amd) == dict.fromkeys(environ, "1")


def test_other_vendors_are_hidden():
    nvidia, amd = device(0), device(1, mask_value="0", **AMD)
    assert masked_environment({}, [amd], [nvidia, amd]) == {
        "HIP_VISIBLE_DEVICES": "0",
        "CUDA_VISIBLE_DEVICES": "-1",
        "CI_GPU_DEVICES": "GPU-1",
    }
