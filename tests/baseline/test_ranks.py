"""A test on several ranks is one test in a baseline, in the gates and in a plan. Sizes are in GiB."""

import pytest

from ci_gpu.baseline.comparing.compare import compare_with_run
from ci_gpu.baseline.history import shard_of
from ci_gpu.baseline.storage.tables import pack_tests, unpack_tests
from ci_gpu.baseline.summary import BaselineComparison, changes_report
from ci_gpu.gates.budget import Budget
from ci_gpu.gates.check import check
from ci_gpu.gates.growth import growth_objections, parse_memory_limit, parse_time_limit
from ci_gpu.model.cards import Size
from ci_gpu.model.units import GIB
from ci_gpu.packing.plan.groups import make_plan
from ci_gpu.report.formats.json_values import from_json
from ci_gpu.report.types import Report
from tests.baseline.runs import run
from tests.fleet.reports import device


def report_of(own_by_test, *, model=(), devices=(0, 1, 2), workers=(0, 1, 2)):
    """Each test has a size for each rank. Rank N takes N + 1 seconds. `model` is a fixture's size by rank."""
    tests = []
    for turn, (name, sizes) in enumerate(own_by_test.items()):
        for rank, size in enumerate(sizes):
            figures = dict.fromkeys(
                ("memory_own_bytes", "memory_need_bytes", "memory_held_bytes"), size * GIB
            )
            figures |= {"memory_kept_bytes": 0, "memory_need_basis": "exact", "uuid": f"GPU-{devices[rank]}"}
            when = {"start_s": 10 * turn, "duration_s": rank + 1}
            tests.append(
                {"id": name, "outcome": "passed", "rank": rank, "worker": workers[rank]} | figures | when
            )
    fixtures = [
        {"id": "model", "worker": workers[rank], "memory_own_bytes": 0, "memory_kept_bytes": size * GIB}
        for rank, size in enumerate(model)
    ]
    cards = [device(uuid=f"GPU-{index}", index=index) for index in range(3)]
    return from_json(Report, run(*tests, fixtures=fixtures, devices=cards), "the report")


def changes(comparison):
    listed = changes_report(BaselineComparison(comparison)).changes
    return [(change.name, change.rank, change.base / GIB, change.new / GIB) for change in listed]


def test_a_baseline_has_the_heaviest_rank_the_slowest_time_and_one_process():
    shard = shard_of(report_of({"a": (2, 8), "b": (4, 1)}, model=(1, 3), workers=(1, 0)))
    [stored] = unpack_tests(pack_tests([shard.tests]))
    a, b = stored.values()
    assert (a.memory_own_bytes, a.duration_s, a.held_bytes) == (8 * GIB, 2, (2 * GIB, 8 * GIB, 0))
    assert (a.ranks, a.own_bytes_by_rank) == ((0, 1), (2 * GIB, 8 * GIB))
    assert a.worker == b.worker
    assert a.turn < b.turn
    assert [(f.worker, f.memory_kept_bytes) for _, f in shard.fixtures] == [(a.worker, 3 * GIB)]
    assert shard.ran_serially


def test_ranks_that_share_a_device_add_up_on_it():
    assert shard_of(report_of({"a": (2, 8)}, devices=(0, 0))).tests["a"].held_bytes == (10 * GIB,)


@pytest.mark.parametrize(
    ("before", "now", "expected"),
    [
        ((8, 2), (8, 2), []),
        ((4, 4, 4), (6, 6, 6), [("a", None, 4, 6)]),
        ((8, 2), (12, 2), [("a", None, 8, 12)]),
        ((8, 2), (8, 6), [("a", 1, 2, 6)]),
        ((8, 2, 2), (8, 6, 6), [("a", 1, 2, 6)]),
        ((8, 2), (8, 1), []),
        ((8, 2), (8, 2, 4), []),
    ],
)
def test_growth_on_any_rank_is_shown_once(compare, before, now, expected):
    found = changes(compare(report_of({"a": before}), report_of({"a": now})))
    assert [change for change in found if change[2] > 1e-6] == expected  # without the times


def test_an_uneven_fixture_is_no_growth_whichever_rank_starts_first(compare):
    before = report_of({"a": (2, 2)}, model=(1, 6))
    assert changes(compare(before, report_of({"a": (2, 2)}, model=(1, 6), workers=(1, 0)))) == []
    assert changes(compare(before, report_of({"a": (2, 2)}, model=(1, 9)))) == [("model", None, 6, 9)]


def test_the_growth_gate_names_the_rank():
    comparison = compare_with_run([report_of({"a": (8, 6)})], [report_of({"a": (8, 2)})])
    [objection] = growth_objections(comparison, [parse_memory_limit("10%"), parse_time_limit("10%")])
    assert 'the own memory of test "a" on rank 1 grew from 2.0 GiB to 6.0 GiB' in objection.message


def test_the_memory_gate_objects_once_and_names_the_heaviest_rank():
    objections = check(report_of({"a": (6, 8)}), Budget(max_test_memory_bytes=4 * GIB, min_coverage=0))
    assert [objection.message for objection in objections] == [
        'test "a" on rank 1 needs 8.0 GiB on GPU 1, over the limit of 4.0 GiB'
    ]


def test_a_plan_keeps_it_on_its_devices_and_counts_its_time_once():
    history = [shard_of(report_of({"only_rank_0": (1, 0), "nothing": (0, 0)}))]
    plan = make_plan(("ci/unit", "H100"), history, [Size("T4", 14 * GIB)], 0, None)
    assert plan.rest_reasons == dict.fromkeys(["nothing", "only_rank_0"], "several_ranks")
    assert plan.duration_s == 4
    assert plan.is_timed_in_a_row
