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

_MIN_TEST_S = 0.001  # Instant tests count as this long, so that they are spread over the shards too.


class Group(NamedTuple):
    """A set of tests for one CI job to run: a shard, or the group for a GPU size, `no-gpu` or `rest`."""

    name: str
    tests: Sequence[str]
    duration_s: float  # The time to run the tests serially on the baseline's devices.
    usable_bytes: int | None = None  # The usable memory of the GPU size. None for other groups.
    saved_device_s: float | None = None  # Time freed on the baseline's devices, per run.
    saved_cost: float | None = None  # Money saved per run, if the tests run equally fast after moving.


class Plan(NamedTuple):
    """A job's tests, divided by GPU size and, independently, into shards.

    Each test is in exactly one of `size_groups`, and in at most one of `shards`.
    """

    key: str  # The job key.
    devices: str  # The kind of device, as the baseline names it.
    device_count: int
    duration_s: float  # The time to run all tests serially.
    is_timed_in_a_row: bool  # False if some tests were timed only while running in parallel.
    unmeasured_count: int  # The number of tests whose held memory is unknown.
    workers: int  # The recommended number of xdist workers under `--pack`.
    packed_duration_s: float  # A lower bound on the run time with that many workers.
    size_groups: Sequence[Group]  # `no-gpu`, then each GPU size in ascending order, then `rest`.
    shards: Sequence[Group]
    rest_reasons: Mapping[str, Reason]  # For each test in the group `rest`, why it cannot move.
    # The number of tests that might fit a smaller GPU if they were measured with an emptied cache.
    overestimated_count: int


def make_plan(
    kind: tuple[str, str],
    history: Sequence[Shard],
    sizes: Sequence[Size],
    shard_count: int,
    prices: Prices | None,
    keep: Sequence[str] = (),
) -> Plan:
    """Makes the plan for one job from the job's history.

    `kind` is the job key and the kind of device. A test whose id contains any string in `keep` stays in the
    group `rest`.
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
        size_groups=[_with_savings(group, devices, device_count, prices) for group in size_groups],
        shards=_shards(tests, shard_count),
        rest_reasons=division.rest_reasons,
        overestimated_count=division.overestimated_count,
    )


def _size_groups(tests: Mapping[str, Expectation], division: Division, sizes: Sequence[Size]) -> list[Group]:
    usable_bytes = {size.label: size.usable_bytes for size in sizes}
    return [
        Group(label, names, _duration_s(tests, names), usable_bytes.get(label))
        for label, names in division.tests_by_group.items()
    ]


def _with_savings(group: Group, devices: str, device_count: int, prices: Prices | None) -> Group:
    """Returns the group with the device time and money saved by moving it off the job's current devices."""
    if group.name == REST:
        return group
    saved_cost = None if prices is None else _saved_cost(group, devices, device_count, prices)
    return group._replace(saved_device_s=group.duration_s * device_count, saved_cost=saved_cost)


def _saved_cost(group: Group, devices: str, device_count: int, prices: Prices) -> float | None:
    """Returns the group's current cost minus its cost on the smaller GPU. None if a price is unknown."""
    time_ns = round(group.duration_s * NS_PER_S)
    present_cost = prices.cost(devices, time_ns * device_count)
    if present_cost is None or group.name == NO_GPU:
        return present_cost
    # The default price applies only to the job's current devices, so drop it for the new GPU.
    new_cost = prices._replace(other=None).cost(group.name, time_ns)
    return None if new_cost is None else present_cost - new_cost


def _shards(tests: Mapping[str, Expectation], shard_count: int) -> list[Group]:
    """Makes shards of about equal duration: each test, longest first, goes to the shortest shard so far."""
    if not shard_count:
        return []
    names_by_number: dict[int, list[str]] = {number: [] for number in range(1, shard_count + 1)}
    shortest_first = [(0.0, number) for number in names_by_number]  # A heap of (duration, shard number).
    for name in sorted(tests, key=lambda name: -tests[name].duration_s):
        time_s, number = shortest_first[0]
        names_by_number[number].append(name)
        time_s += max(tests[name].duration_s, _MIN_TEST_S)
        heapq.heapreplace(shortest_first, (time_s, number))
    return [
        Group(str(number), sorted(names), _duration_s(tests, names))
        for number, names in names_by_number.items()
    ]


def _duration_s(tests: Mapping[str, Expectation], names: Iterable[str]) -> float:
    return sum(tests[name].duration_s for name in names)
