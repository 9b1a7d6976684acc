"""What tests share moves with their order. That is no growth, and real growth is found all the same."""

import json
import random

import pytest

from ci_gpu.cli.main import main
from ci_gpu.model.units import GIB
from tests.baseline.runs import needs, run
from tests.baseline.suites import Part, Suite, dealt, random_suite, reports_of
from tests.support.recordings import Recording

SUITE = Suite(
    tests=[
        Part("a.py::test_1", 900, fixtures=("a.py::net",)),
        Part("a.py::test_2", 500, fixtures=("a.py::net",)),
        Part("b.py::test_1", 700, models=("llama",)),
        Part("b.py::test_2", 300, models=("llama",)),
        Part("c.py::test_cycle", 100, private=600),
        Part("c.py::test_plain", 2000),
    ],
    fixtures={"a.py::net": Part("a.py::net", private=1000)},
    models={"llama": 1500},
)
LAYOUTS = {
    "the same": lambda tests: [[tests]],
    "reversed": lambda tests: [[tests[::-1]]],
    "two workers": lambda tests: [[tests[0::2], tests[1::2]]],
    "two shards": lambda tests: [[tests[0::2]], [tests[1::2]]],
}


@pytest.fixture(params=["baseline", "plain"])
def changes(request, capfd, call, save):
    """The gate's status, and the names of what changed in memory and in time."""

    def changes(builds, reports):
        before = save(builds[-1][0])
        if request.param == "baseline" or len(builds[-1]) > 1:
            before = before.with_suffix(".baseline")
            call("baseline", "add", before, *(save(report) for build in builds for report in build))
        args = ("compare", before, *map(save, reports), "--json", "--max-memory-growth", "10%")
        status = main(list(map(str, args)), {})
        answer = json.loads(capfd.readouterr().out)
        found = [answer["job"], *answer["tests"], *answer["shared"]]
        in_memory = {each.get("id") or each["name"] for each in found if each["memory_change"]}
        return status, in_memory, {test["id"] for test in answer["tests"] if test["time_change"]}

    return changes


def changed(suite, test_id, **fields):
    return suite._replace(tests=[t._replace(**fields) if t.id == test_id else t for t in suite.tests])


def in_a_row(suite, build="main"):
    return reports_of(suite, [[suite.tests]], build)


def test_no_order_and_no_new_test_makes_a_change(changes):
    for seed in range(60):
        chance = random.Random(seed)
        suite = random_suite(chance)
        history = [
            reports_of(suite, dealt(chance, suite.tests), f"main {number}", chance)
            for number in range(chance.choice([1, 4]))
        ]
        young = Part("b.py::TestNew::setUpClass", 0, 3000, ("model 0",))
        tests = [*suite.tests, Part("b.py::TestNew::test", 9000, 700, ("model 0",), (young.id, "session"))]
        suite = suite._replace(fixtures=suite.fixtures | {young.id: young})
        now = reports_of(suite, dealt(chance, chance.choice([tests, suite.tests])), "pull", chance)
        assert changes(history, now) == (0, set(), set()), seed


def test_without_lists_of_tensors_no_order_is_called_growth(changes):
    for seed in range(20):
        chance = random.Random(seed)
        suite = random_suite(chance)._replace(lists_tensors=False)
        main = reports_of(suite, dealt(chance, suite.tests), "main", chance)
        status, names, _ = changes([main], reports_of(suite, dealt(chance, suite.tests), "pull", chance))
        assert (status, names) in ((0, set()), (3, set())), seed


def test_a_doubled_batch_is_named_in_any_order(changes):
    for seed in range(20):
        chance = random.Random(seed)
        suite = random_suite(chance)
        suite = changed(suite, "b.py::test_1", own=1000, private=0, models=())
        history = [reports_of(suite, dealt(chance, suite.tests), "main")]
        suite = changed(suite, "b.py::test_1", own=2000)
        now = reports_of(suite, dealt(chance, suite.tests), "pull")
        assert changes(history, now)[:2] == (1, {"b.py::test_1"}), seed


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("grown", "names"),
    [
        (SUITE._replace(fixtures={"a.py::net": Part("a.py::net", private=2000)}), {"a.py::net"}),
        (SUITE._replace(models={"llama": 3000}), {"b.py::test_1", "b.py::test_2"}),
        (changed(SUITE, "c.py::test_cycle", private=4000), {"c.py::test_cycle"}),
    ],
    ids=["fixture", "cached", "cycle"],
)
def test_what_is_kept_is_found_to_grow(changes, layout, grown, names):
    status, found, _ = changes([in_a_row(SUITE)], reports_of(grown, LAYOUTS[layout](grown.tests), "pull"))
    assert status == 1
    assert found & names
    assert found <= names | {"(kept memory)"}


def test_a_model_that_moves_and_grows_a_little_is_named_at_its_new_first_user(changes):
    grown = SUITE._replace(models={"llama": 2400})
    now = reports_of(grown, LAYOUTS["reversed"](grown.tests), "pull")
    assert changes([in_a_row(SUITE)], now)[:2] == (1, {"b.py::test_2"})


@pytest.mark.parametrize(("new_ids", "status"), [([], 1), (["new.py::test"], 0)])
def test_imports_grow_only_if_the_files_are_the_same(changes, new_ids, status):
    def importing(size_gib, *ids):
        tests = [needs(each, 1, worker=0, memory_own_bytes=GIB, memory_kept_bytes=0) for each in ids]
        return [run(*tests, fixtures=[{"id": "(imports)", "worker": 0, "memory_kept_bytes": size_gib * GIB}])]

    assert changes([importing(1, "a.py::test")], importing(3, "a.py::test", *new_ids))[0] == status


def test_a_warm_up_that_moves_to_a_shards_first_test_is_no_change_and_a_slow_test_is(changes):
    history = [in_a_row(SUITE, f"main {number}") for number in range(3)]
    slow = changed(SUITE, "c.py::test_cycle", duration_s=9)
    assert changes(history, reports_of(slow, [[slow.tests[1:]]], "pull")) == (0, set(), {"c.py::test_cycle"})


@pytest.mark.parametrize(("test_gib", "script_gib", "status"), [(50, 20, 0), (10, 40, 1)])
def test_the_jobs_peak_counts_only_outside_its_tests(call, tmp_path, test_gib, script_gib, status):
    def record(name, test_gib, script_gib):
        recording = Recording().samples([90] * 60, [0] * 5 + [test_gib] * 15 + [0] * 20 + [script_gib] * 20)
        recording.test("a", 1, 18).test("b", 2, 19, pid=101).end().write(tmp_path / name)
        return tmp_path / name

    sides = (record("main", 10, 20), record("pull", test_gib, script_gib))
    answer = json.loads(call("compare", *sides, "--json")[0])
    assert answer["job"]["memory_change"] == [None, "grew"][status]
