"""What the gates hold against a device: where each limit lies, and which device is meant."""

import pytest

from ci_gpu.analysis.build_report import build_report
from ci_gpu.gates.answer import Result, unknown
from ci_gpu.gates.budget import Budget
from ci_gpu.gates.check import check
from ci_gpu.gates.conditions import Conditions, label_devices, objections_by_uuid
from ci_gpu.gates.pick import PickRequest, choose
from ci_gpu.model.metrics import Reading
from ci_gpu.model.units import GIB
from ci_gpu.recording import reader
from ci_gpu.sampler.supervisor.snapshot import DeviceState, Snapshot
from ci_gpu.settings.declarations import Settings
from tests.analysis.test_memory.test_children import CONTEXT, busy, idle, own, short_child
from tests.support.recordings import Recording, gib, gpu, holder


@pytest.fixture
def objections(tmp_path):
    def objections(*runs, **limits):
        segments = [run.write(tmp_path) for run in runs][-1]
        return check(build_report(segments, Settings()), Budget(**limits))

    return objections


def state(index=0, free_gib=60, processes=(), **fields):
    device = gpu(index, mask_variable="CUDA_VISIBLE_DEVICES", mask_value=str(index))._replace(**fields)
    reading = Reading(device.uuid, 30, 20 * GIB, 80 * GIB, memory_free_bytes=gib(free_gib))
    return DeviceState(device, reading, processes, ())


def pick(order, *states):
    return choose(Snapshot(states, (), (), True), order, ())


def test_devices_over_the_limit_are_named_fullest_first(objections):
    found = objections(Recording(3).samples([50] * 3, {0: 12, 1: 5, 2: 30}).end(), max_memory_bytes=10 * GIB)
    assert [(each.result, each.uuid) for each in found] == [(Result.NO, "GPU-2"), (Result.NO, "GPU-0")]


def test_a_mean_just_under_the_limit_is_not_rounded_up(objections):
    (found,) = objections(Recording().samples([40, 40, 40, 39]).end(), min_utilization=40)
    assert (found.result, "39.75%" in found.message) == (Result.NO, True)


def test_what_is_unknown_names_its_device(objections):
    run = Recording(2).samples([50] * 3, {0: 1, 1: None}).end()
    assert objections(run, max_memory_bytes=10 * GIB, fail_on=("stall",)) == [
        (Result.UNKNOWN, "GPU 1's memory is unknown", "GPU-1"),
        (Result.UNKNOWN, "stall: GPU 1's memory is unknown", "GPU-1"),
    ]


def test_tests_that_went_unread_for_most_of_their_time_cannot_pass(objections):
    run = Recording().samples([50] * 4, 1).test("read", 0.9, 1.1).test("b", 1.2, 1.9).test("c", 2.1, 2.9)
    assert objections(run.end(), max_test_memory_bytes=10 * GIB) == [
        unknown("the memory of 2 of 3 tests is unknown")
    ]


def test_the_ranks_of_an_unread_test_count_as_one_test(objections):
    run = Recording().samples([50] * 4, 1).test("read", 0.9, 1.1)
    for rank in range(4):
        run.mark(1.2, "test_start", "unread", process=f"{200 + rank}:1", rank=rank)
        run.mark(1.9, "test_end", "unread", process=f"{200 + rank}:1", rank=rank, outcome="passed")
    assert objections(run.end(), max_test_memory_bytes=10 * GIB) == [
        unknown("the memory of 1 of 2 tests is unknown")
    ]


@pytest.mark.parametrize("in_subprocess", [False, True])
@pytest.mark.parametrize(
    ("is_context_read", "limit_gib", "results"),
    [
        (False, 2.9, [Result.NO]),
        (False, 3.2, [Result.UNKNOWN]),
        (False, 4, []),
        (True, 3.2, [Result.NO]),
        (True, 3.6, []),
    ],
)
def test_a_need_without_its_context_passes_only_with_room_for_one(
    objections, in_subprocess, is_context_read, limit_gib, results
):
    run = busy(3) if is_context_read and not in_subprocess else idle()
    if in_subprocess:
        run.test("a", 1, 5, left_torch_idle=True)
        short_child(run, 200, 1.9, 2.8, 3)
        if is_context_read:
            run.holders(2, holder(200, CONTEXT, 100)).holders(3)
    else:
        run.test("a", 1, 5, **own(3))
    found = objections(run.end(), max_test_memory_bytes=gib(limit_gib))
    assert [each.result for each in found] == results


def test_a_run_without_a_device_beside_a_good_one_cannot_pass(objections):
    runs = Recording().samples([50] * 3, 1).end(), Recording(0, start_s=9).end(1)
    assert objections(*runs, max_memory_bytes=10 * GIB) == [
        unknown("one of the recording's runs sampled no GPU")
    ]


def test_a_recording_that_was_cut_at_the_limit_cannot_pass(tmp_path, monkeypatch):
    segments = Recording().samples([50] * 100, 1).end().write(tmp_path)
    monkeypatch.setattr(reader, "MAX_RECORDING_BYTES", 6000)
    found = check(build_report(segments, Settings()), Budget(max_memory_bytes=10 * GIB))
    assert unknown("only the first 1 GiB of the recording was read") in found


@pytest.mark.parametrize(
    ("needs", "words"),
    [
        (Conditions(free_bytes=60 * GIB), None),
        (Conditions(free_bytes=61 * GIB), "has 60.0 GiB free, less than 61.0 GiB"),
        (Conditions(used_below_bytes=20 * GIB + 1), None),
        (Conditions(used_below_bytes=20 * GIB), "has 21,474,836,480 B used, not below 21,474,836,480 B"),
        (Conditions(used_below_percent=25.1), None),
        (Conditions(used_below_percent=25), "has 25.0% of its memory used, not below 25%"),
        (Conditions(max_utilization=30), None),
        (Conditions(max_utilization=29), "is at 30% utilization, over 29%"),
        (Conditions(empty=True), "has 20.0 GiB used, not below 256 MiB"),
    ],
)
def test_where_each_need_is_just_met(needs, words):
    found = objections_by_uuid([state(processes=(holder(7, None, name=None, user=None),))], needs)
    assert found == ({"GPU-0": (Result.NO, f"GPU 0 {words}, in use by pid 7", "GPU-0")} if words else {})


def test_a_number_that_repeats_or_is_a_slices_comes_with_the_uuid():
    states = [state(0), state(0, uuid="AMD-0"), state(1), state(2, parent_uuid="GPU-9")]
    assert list(label_devices(states).values()) == [
        "GPU 0 (GPU-0)",
        "GPU 0 (AMD-0)",
        "GPU 1",
        "GPU 2 (GPU-2)",
    ]


def test_pick_takes_the_emptiest_of_the_kinds_that_would_do():
    amd = {"vendor": "amd", "mask_variable": "HIP_VISIBLE_DEVICES"}
    choice = pick(
        PickRequest(2), state(0, 80), state(1, 30), state(2, 29), state(3, 50, **amd), state(4, 49, **amd)
    )
    assert (choice.answer.reason, [d.index for d in choice.devices]) == ("picked GPU 3 and GPU 4", [3, 4])


def test_a_refusal_says_when_only_the_balance_is_in_the_way():
    assert pick(PickRequest(2), state(0, 80), state(1, 40)).answer.reason == (
        "no 2 GPUs have free memory within a balance of 0.8 (GPU 0 has 80.0 GiB and GPU 1 has 40.0 GiB)"
    )


def test_a_refusal_begins_with_the_objections_that_decided_it():
    verdict = pick(PickRequest(1, 50 * GIB), state(0, 10), state(1, None)).answer
    assert (verdict.result, [each.uuid for each in verdict.objections]) == (
        Result.UNKNOWN,
        ["GPU-1", "GPU-0"],
    )
