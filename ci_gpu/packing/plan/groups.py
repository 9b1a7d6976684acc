"""Divides a job's tests by the size of device that they need, or into shards of equal time."""

import heapq
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ci_gpu.baseline.expectations import Expectation, expectations
from ci_gpu.baseline.history import Shard
from ci_gpu.inprocess.groups import REST
from ci_gpu.model.cards import Size
from ci_gpu.model.units import NS_PER_S
from ci_gpu.packing.feed import CONTEXT_BYTES, with_headroom
from ci_gpu.packing.plan.sizes import NO_GPU, Division, Reason, divide
from ci_gpu.settings.prices import Prices
from ci_gpu.settings.thresholds import MAX_XDIST_WORKERS

_WORTHWHILE_SHARE = 0.1  # more workers are not worth having unless they save this much
_LEAST_TEST_S = 0.001


class Group(NamedTuple):
    """Tests that one job runs."""

    name: str
    tests: Sequence[str]
    duration_s: float  # in a row, on the baseline's devices
    usable_bytes: int | None = None  # of a size
    saved_device_s: float | None = None  # on the baseline's devices, in each run
    saved_cost: float | None = None  # if the tests take as long there


class Plan(NamedTuple):
    """Each test is in one of `sizes`, and in one of `shards` if there are any."""

    key: str
    devices: str
    device_count: int
    duration_s: float
    is_timed_in_a_row: bool
    unmeasured_count: int
    workers: int
    packed_duration_s: float  # the least that so many workers could take
    sizes: Sequence[Group]
    shards: Sequence[Group]
    rest_reasons: Mapping[str, Reason]  # these two are as in a `Division`
    loose_count: int


def make_plan(
    kind: tuple[str, str],
    history: Sequence[Shard],
    sizes: Sequence[Size],
    shard_count: int,
    prices: Prices | None,
    keep: Sequence[str] = (),
) -> Plan:
    """The plan of one job. `keep` has parts of the ids of tests that are to stay in `rest`."""
    tests = {name: test for name, test in sorted(expectations(history).items()) if test.is_current}
    device_count = history[-1].device_count
    total_bytes = history[-1].memory_total_bytes or 0
    times_s = [
        _packed_s(tests, count, device_count, total_bytes) for count in range(1, MAX_XDIST_WORKERS + 1)
    ]
    workers = next(
        at + 1 for at, time_s in enumerate(times_s) if time_s <= min(times_s) * (1 + _WORTHWHILE_SHARE)
    )
    division = divide(tests, history, sizes, keep)
    return Plan(
        *kind,
        device_count,
        sum(test.duration_s for test in tests.values()),
        all(test.is_timed_in_a_row for test in tests.values()),
        sum(test.held_bytes is None for test in tests.values()),
        workers,
        times_s[workers - 1],
        [_with_savings(group, kind[1], device_count, prices) for group in _groups(tests, division, sizes)],
        _shards(tests, shard_count),
        division.rest_reasons,
        division.loose_count,
    )


def _groups(tests: Mapping[str, Expectation], division: Division, sizes: Sequence[Size]) -> list[Group]:
    usable_bytes = {size.label: size.usable_bytes for size in sizes}
    return [
        Group(name, names, sum(tests[each].duration_s for each in names), usable_bytes.get(name))
        for name, names in division.tests_by_group.items()
    ]


def _with_savings(group: Group, devices: str, device_count: int, prices: Prices | None) -> Group:
    if group.name == REST:
        return group
    time_ns = round(group.duration_s * NS_PER_S)
    cost = prices and prices.cost(devices, time_ns * device_count)
    # A bare price is that of the job's own devices.
    new_cost = 0 if group.name == NO_GPU else prices and prices._replace(other=None).cost(group.name, time_ns)
    saved_cost = None if cost is None or new_cost is None else cost - new_cost
    return group._replace(saved_device_s=group.duration_s * device_count, saved_cost=saved_cost)


def _shards(tests: Mapping[str, Expectation], count: int) -> list[Group]:
    """The longest test goes to the shortest shard, and so on."""
    heap: list[tuple[float, int, list[str]]] = [(0.0, number, []) for number in range(1, count + 1)]
    for name in sorted(tests, key=lambda name: -tests[name].duration_s) if heap else ():
        time_s, number, names = heap[0]
        names.append(name)
        heapq.heapreplace(heap, (time_s + max(tests[name].duration_s, _LEAST_TEST_S), number, names))
    return [
        Group(str(number), sorted(names), sum(tests[name].duration_s for name in names))
        for _, number, names in sorted(heap, key=lambda shard: shard[1])
    ]


def _packed_s(tests: Mapping[str, Expectation], workers: int, device_count: int, total_bytes: int) -> float:
    """A lower bound: by the workers, by the memory, by the longest test, and by those over half a card."""
    others = -(-workers // max(device_count, 1)) - 1
    room_bytes = total_bytes - others * CONTEXT_BYTES
    alone_s = time_s = longest_s = byte_s = large_s = 0.0
    for test in tests.values():
        needs_bytes = test.packed_needs_bytes
        if needs_bytes is None or with_headroom(max(needs_bytes)) > room_bytes:
            alone_s += test.duration_s
        else:
            time_s = time_s + test.duration_s
            longest_s = max(longest_s, test.duration_s)
            byte_s += with_headroom(sum(needs_bytes)) * test.duration_s
            large_s += test.duration_s * sum(with_headroom(size) * 2 > total_bytes for size in needs_bytes)
    memory_s = max(byte_s / max(total_bytes, 1), large_s) / max(device_count, 1)
    return alone_s + max(time_s / workers, longest_s, memory_s)
