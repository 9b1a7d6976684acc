"""Divides a job's tests by the size of device that they need, or into shards of equal time."""

import heapq
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ci_gpu.baseline.expectations import Expectation, expectations
from ci_gpu.baseline.history import Shard
from ci_gpu.inprocess.groups import REST
from ci_gpu.model.cards import Size
from ci_gpu.model.units import NS_PER_S
from ci_gpu.packing.outside.history import expected_usages
from ci_gpu.packing.plan.sizes import NO_GPU, Division, Reason, divide
from ci_gpu.packing.plan.workers import worthwhile_workers
from ci_gpu.settings.prices import Prices

_LEAST_TEST_S = 0.001  # so that tests which take no time are spread too


class Group(NamedTuple):
    """The tests of one size or one shard, which one CI job is to run."""

    name: str
    tests: Sequence[str]
    duration_s: float  # in a row, on the baseline's devices
    usable_bytes: int | None = None  # the memory of its size; None for any other group
    saved_device_s: float | None = None  # on the baseline's devices, in each run
    saved_cost: float | None = None  # if the tests take as long on their size


class Plan(NamedTuple):
    """A job's tests, divided by size and into shards. Each test is in one size, and in at most one shard."""

    key: str  # of the job
    devices: str  # their kind, as the baseline names it
    device_count: int
    duration_s: float  # of all the tests in a row
    is_timed_in_a_row: bool  # if not, some tests were timed only beside others
    unmeasured_count: int
    workers: int  # how many are worth having under `--pack`
    packed_duration_s: float  # the least that so many workers could take
    sizes: Sequence[Group]
    shards: Sequence[Group]
    rest_reasons: Mapping[str, Reason]  # why each test of the group `rest` is there
    loose_count: int  # tests that might fit a smaller size, if they were measured from an emptied cache


def make_plan(
    kind: tuple[str, str],
    history: Sequence[Shard],
    sizes: Sequence[Size],
    shard_count: int,
    prices: Prices | None,
    keep: Sequence[str] = (),
) -> Plan:
    """Makes the plan of one job from its history.

    `kind` is the job's key and its kind of device. `keep` has parts of the ids of tests that stay in `rest`.
    """
    key, devices = kind
    tests = {name: test for name, test in sorted(expectations(history).items()) if test.is_current}
    device_count = history[-1].device_count
    usages = expected_usages(tests, history)
    packed = worthwhile_workers(usages.values(), device_count, history[-1].memory_total_bytes)
    division = divide(tests, history, sizes, keep)
    size_groups = _size_groups(tests, division, sizes)
    return Plan(
        key=key,
        devices=devices,
        device_count=device_count,
        duration_s=_duration_s(tests, tests.keys()),
        is_timed_in_a_row=all(test.is_timed_in_a_row for test in tests.values()),
        unmeasured_count=sum(test.held_bytes is None for test in tests.values()),
        workers=packed.worker_count,
        packed_duration_s=packed.duration_s,
        sizes=[_with_savings(group, devices, device_count, prices) for group in size_groups],
        shards=_shards(tests, shard_count),
        rest_reasons=division.rest_reasons,
        loose_count=division.loose_count,
    )


def _size_groups(tests: Mapping[str, Expectation], division: Division, sizes: Sequence[Size]) -> list[Group]:
    usable_bytes = {size.label: size.usable_bytes for size in sizes}
    return [
        Group(label, names, _duration_s(tests, names), usable_bytes.get(label))
        for label, names in division.tests_by_group.items()
    ]


def _with_savings(group: Group, devices: str, device_count: int, prices: Prices | None) -> Group:
    """Adds what moving the group off the job's own devices would save."""
    if group.name == REST:
        return group
    saved_cost = None if prices is None else _saved_cost(group, devices, device_count, prices)
    return group._replace(saved_device_s=group.duration_s * device_count, saved_cost=saved_cost)


def _saved_cost(group: Group, devices: str, device_count: int, prices: Prices) -> float | None:
    """The group's cost on the job's own devices, less its cost on its size. None if a price is unknown."""
    time_ns = round(group.duration_s * NS_PER_S)
    present_cost = prices.cost(devices, time_ns * device_count)
    if present_cost is None or group.name == NO_GPU:
        return present_cost
    # A price that names no model is that of the job's own devices.
    new_cost = prices._replace(other=None).cost(group.name, time_ns)
    return None if new_cost is None else present_cost - new_cost


def _shards(tests: Mapping[str, Expectation], shard_count: int) -> list[Group]:
    """Makes shards of about equal time, by giving each test, from the longest on, to the shortest shard."""
    if not shard_count:
        return []
    names_by_number: dict[int, list[str]] = {number: [] for number in range(1, shard_count + 1)}
    shortest_first = [(0.0, number) for number in names_by_number]  # a heap of each shard's time and number
    for name in sorted(tests, key=lambda name: -tests[name].duration_s):
        time_s, number = shortest_first[0]
        names_by_number[number].append(name)
        time_s += max(tests[name].duration_s, _LEAST_TEST_S)
        heapq.heapreplace(shortest_first, (time_s, number))
    return [
        Group(str(number), sorted(names), _duration_s(tests, names))
        for number, names in names_by_number.items()
    ]


def _duration_s(tests: Mapping[str, Expectation], names: Iterable[str]) -> float:
    return sum(tests[name].duration_s for name in names)
