"""`ci-gpu plan`, and running one of its groups."""

import json
import re

import pytest

from ci_gpu.inprocess.groups import PlanError, PlanGroup
from tests.baseline.runs import needs, run
from tests.fleet.reports import device
from tests.packing.plan.test_sizes import held
from tests.packing.suite import learn, pack, starts, write
from tests.support.recordings import gib

IDS = "test_it.py::test_it[%s]"
TWO_GPUS = {"memory_held_by_uuid": {"GPU-0": gib(2), "GPU-1": gib(2)}}
TESTS = [
    held(IDS % "cpu", 0, duration_s=600, basis="sampled"),
    held(IDS % "idle", 0.5, 0, 300),
    held(IDS % "speck", 1, duration_s=60),
    held(IDS % "small", 10, duration_s=1800),
    held(IDS % "tight", 21, duration_s=900),
    held(IDS % "large", 60, duration_s=900),
    held(IDS % "two", 2, duration_s=840, **TWO_GPUS),
    {"id": IDS % "unmeasured", "outcome": "passed", "duration_s": 0.01},
]
FLAGS = ("baseline.json", "--sizes", "L4=21.9GiB, L40S=44.3GiB", "--shards", "3")


@pytest.fixture
def planned(program):
    devices = [device(), device(uuid="GPU-1")]
    learn(program, run(*TESTS, needs("removed", 1), devices=devices), run(*TESTS, devices=devices))
    text = program.run("plan", *FLAGS, "--price-per-hour", "H100=4,L4=1", "--json").stdout
    (program.cwd / "plan.json").write_text(text)
    return json.loads(text)


def test_each_test_goes_to_the_smallest_size_that_it_fits_with_headroom(program, planned):
    groups = {g["name"]: ([test[20:-1] for test in g["tests"]], g["saved_cost"]) for g in planned["sizes"]}
    assert groups == {
        "no-gpu": (["cpu", "idle"], 2),
        "L4": (["small", "speck"], pytest.approx(1860 / 3600 * 7, abs=0.001)),
        "L40S": (["tight"], None),
        "rest": (["large", "two", "unmeasured"], None),
    }
    assert [round(shard["duration_s"]) for shard in planned["shards"]] == [1800, 1800, 1800]
    assert (planned["workers"], planned["packed_duration_s"]) == (3, pytest.approx(1800, abs=1))
    text = program.run("plan", *FLAGS).stdout
    assert re.search(r"L4 +21.9 GiB +2 +31m00s +1h02m", text), text
    assert "With --pack, use 3 workers." in text


COLLECTED = ["cpu", "small", "large", *(f"new{n}" for n in range(6))]


def chosen(program, group_name):
    group = PlanGroup(str(program.cwd / "plan.json"), group_name)
    return [name for name in COLLECTED if IDS % name in group]


def test_every_collected_test_is_in_exactly_one_size(program, planned):
    sizes = [chosen(program, name) for name in ("no-gpu", "l4", "L40S", "rest")]
    assert sizes == [["cpu"], ["small"], [], COLLECTED[2:]]


def test_every_collected_test_is_in_exactly_one_shard(program, planned):
    shards = [chosen(program, name) for name in "123"]
    assert sorted(name for shard in shards for name in shard) == sorted(COLLECTED)
    assert all(shards)


@pytest.mark.parametrize(("group", "workers"), [("rest", "0"), ("L40S", "2"), ("2", "2")])
def test_pytest_runs_the_tests_of_its_group_and_passes_if_there_are_none(program, planned, group, workers):
    write(program, f"@pytest.mark.parametrize('name', {COLLECTED})\ndef test_it(name): note('start')")
    pack(program, "-n", workers, flags=("--plan=plan.json", f"--plan-group={group}"))
    assert sorted(starts(program)) == sorted(f"test_it[{name}]" for name in chosen(program, group))


def test_a_choice_of_no_test_at_all_is_no_empty_group(program, planned):
    write(program, "@pytest.mark.parametrize('name', ['cpu'])\ndef test_it(name): pass")
    pack(program, "-k", "misspelt", flags=(), status=5, CI_GPU_PLAN="plan.json", CI_GPU_PLAN_GROUP="rest")


UNUSABLE_PLANS = [
    ("plan.json", "4", "has no group '4', only no-gpu, l4, l40s, rest, 1, 2, 3"),
    ("baseline.json", "1", "is not what 'ci-gpu plan --json' prints"),
    ("missing.json", "1", "No such file"),
    ("", "1", "a group is named, but no plan"),
]


@pytest.mark.parametrize(("plan", "group", "words"), UNUSABLE_PLANS)
def test_a_plan_that_cannot_be_followed_says_why(program, planned, monkeypatch, plan, group, words):
    monkeypatch.chdir(program.cwd)
    with pytest.raises(PlanError, match=re.escape(words)):
        PlanGroup(plan, group)


def test_a_plan_that_cannot_be_followed_stops_pytest(program):
    write(program, "def test_it(): note('start')")
    done = pack(program, flags=(), status=4, CI_GPU_PLAN="", CI_GPU_PLAN_GROUP="1")
    assert "a group is named, but no plan" in done.stderr
    assert not starts(program)


def test_a_baseline_of_several_jobs_asks_for_one(program):
    learn(program, run(*TESTS, key="unit"), run(needs("t", 1), key="unit slow"), run(key="build"))
    assert '"build" on "NVIDIA H100"' in program.run("plan", "baseline.json", status=1).stderr
    assert "8 tests" in program.run("plan", "baseline.json", "--job", "Unit").stdout
    assert "no tests" in program.run("plan", "baseline.json", "--job", "build", status=1).stderr
