"""Which group a plan gives each test, and why."""

import json

import pytest

from tests.baseline.runs import needs, run
from tests.fleet.reports import device
from tests.packing.suite import learn
from tests.support.recordings import gib

SIZES = ("--sizes", "T4=14.5GiB,L4=21.9GiB")
HINT = "run main once with --pack"


def held(name, held_gib, need_gib=None, duration_s=5, *, own_gib=None, keeps_gib=0, **keys):
    """A test that its framework's counters measured."""
    need_gib = held_gib if need_gib is None else need_gib
    own_gib = max(0, need_gib - keeps_gib - 0.5) if own_gib is None else own_gib
    figures = {"memory_held_bytes": gib(held_gib), "memory_own_bytes": gib(own_gib), "worker": 0}
    figures["memory_kept_bytes"] = gib(keeps_gib)
    return needs(name, need_gib, duration_s, **figures | keys)


def packed(*args, **keys):
    return held(*args, packing="beside", **keys)


def fixture(name, size_gib, worker):
    return {"id": name, "worker": worker, "memory_own_bytes": 0, "memory_kept_bytes": gib(size_gib)}


def plan(program, *flags):
    """Each test's group, or its reason if that is `rest`, and the page."""
    made = json.loads(program.run("plan", "baseline.json", *SIZES, *flags, "--json").stdout)
    groups = {test: group["name"] for group in made["sizes"] for test in group["tests"]}
    assert made["rest_reasons"].keys() == {test for test, group in groups.items() if group == "rest"}
    page = program.run("plan", "baseline.json", *SIZES, *flags).stdout
    return groups | made["rest_reasons"], " ".join(page.split())


def test_each_test_has_its_group_or_its_reason_to_stay(program):
    both = {"memory_held_by_uuid": {"GPU-0": gib(2), "GPU-1": gib(2)}}
    tests = {
        "no-gpu": held("on_the_cpu", 0),
        "T4": held("beside_a_live_tensor", 3, 0, basis="lower_bound"),
        "L4": held("fragmented", 17.5, 11.5),
        "cache": held("after_a_large_one", 60, 2),
        "too_large": held("large", 60),
        "several_gpus": held("two", 2, **both),
        "unmeasured": {"id": "quick", "outcome": "passed", "duration_s": 0.01},
        "old_baseline": needs("only_live_memory", 2),
        "expected_failure": held("known_bug", 0, outcome="xfailed"),
        "subprocess": held("launches", 2, unseen_work="subprocess"),
        "skipped_subtest": held("partly", 0, unseen_work="skipped_subtest"),
        "names_a_gpu": held("add[cuda]", 0),
        "keep_option": held("asks_for_a_gpu", 0),
    }
    learn(program, run(*tests.values(), devices=[device(), device(uuid="GPU-1")]))
    groups, page = plan(program, "--keep", "asks_for")
    assert groups == {test["id"]: group for group, test in tests.items()}
    assert 'In the group "rest": used several GPUs, or a GPU other than the first Test two' in page
    assert 'In the group "rest": never measured Test quick' in page
    assert "2 tests might fit a smaller size" in page
    assert "no test's id contains" in program.run("plan", "baseline.json", "--keep", "misspelt").stderr


CASES = {
    "nothing to gain from packing": (run(held("a", 9, 2), held("b", 60, 50)), {"a": "T4", "b": "too_large"}),
    "measured from an emptied cache": (run(packed("a", 17.5, 11.5)), {"a": "L4"}),
    "a need above what was held": (run(packed("a", 7.5, 18.5, own_gib=1)), {"a": "L4"}),
    "a cached model that took much to load": (
        run(packed("a", 2), packed("b", 25.5, keeps_gib=2), packed("c", 3.5, 1.5, basis="lower_bound")),
        {"a": "T4", "b": "too_large", "c": "loading"},
    ),
    "a model that another worker loaded": (
        run(packed("b", 25.5, keeps_gib=2, worker=1), packed("c", 3.5, 1.5, basis="lower_bound")),
        {"b": "too_large", "c": "T4"},
    ),
    "keepers in one process": (
        run(held("a", 6, keeps_gib=5), held("b", 12, 6, keeps_gib=5)),
        {"a": "T4", "b": "T4"},
    ),
    "keepers in three workers": (
        run(*(packed(f"{n}", 7, keeps_gib=6, worker=n) for n in range(3))),
        dict.fromkeys("012", "L4"),
    ),
    "too many keepers": (
        run(*(packed(f"{n}", 7, keeps_gib=6, worker=n) for n in range(4))),
        dict.fromkeys("0123", "kept_by_others"),
    ),
    "a keeper that was packed last": (
        run(packed("a", 10), packed("b", 7, keeps_gib=6)),
        {"a": "L4", "b": "T4"},
    ),
    "a keeper that stays": (
        run(packed("a", 10), packed("b", 41, keeps_gib=40, worker=1)),
        {"a": "T4", "b": "too_large"},
    ),
    "one fixture in each worker": (
        run(
            *(packed(f"{n}", 10, own_gib=1.5, worker=n) for n in range(3)),
            fixtures=[fixture("model", 8, n) for n in range(3)],
        ),
        dict.fromkeys("012", "T4"),
    ),
    "another fixture in each worker": (
        run(
            *(packed(f"{n}", 10, own_gib=1.5, worker=n) for n in range(2)),
            fixtures=[fixture(f"model{n}", 8, n) for n in range(2)],
        ),
        dict.fromkeys("01", "L4"),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_size_has_room_for_what_the_tests_of_its_group_keep(program, name):
    report, wanted = CASES[name]
    learn(program, report)
    groups, page = plan(program)
    assert groups == wanted
    assert HINT not in page
