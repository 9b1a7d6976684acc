"""The growth gate on memory that tests share, or that their counters cannot show. Sizes are in GiB."""

from itertools import permutations

import pytest

from ci_gpu.gates.growth import growth_objections, parse_memory_limit
from ci_gpu.model.units import GIB, MIB
from ci_gpu.report.formats.json_values import from_json
from ci_gpu.report.types import Leak, Report
from tests.baseline.runs import run
from tests.baseline.suites import listed


def a_test(name, own, kept=0):
    own_bytes = None if own is None else own * GIB
    figures = {"memory_own_bytes": own_bytes, "memory_kept_bytes": kept * GIB, "memory_need_bytes": own_bytes}
    return {"id": name, "outcome": "passed", "worker": 0, "duration_s": 0.01, **figures}


def report_of(*tests, fixtures=(), lasting=(), tensors=()):
    in_turn = [test | {"start_s": turn} for turn, test in enumerate(tests)]
    kept = [{"id": name, "memory_own_bytes": 0, "memory_kept_bytes": size * GIB} for name, size in fixtures]
    report = from_json(Report, run(*in_turn, fixtures=kept, kept_tensors=list(tensors)), "the report")
    return report._replace(leaks=tuple(Leak(name, None, size * GIB) for name, size in lasting))


def grown(comparison):
    return {change.name for change in comparison.in_both() if change.real_growth("memory_bytes") > 0}


@pytest.mark.parametrize(
    ("before", "now", "is_known"), [(2, None, False), (None, 2, False), (None, None, False), (2, 2, True)]
)
def test_own_memory_that_an_earlier_peak_hides_cannot_be_told(compare, before, now, is_known):
    comparison = compare(*(report_of(a_test("big", 8), a_test("train", own)) for own in (before, now)))
    said = " ".join(comparison.blind_spots)
    assert ('"train"' in said, "without --no-torch-peak" in said) == (not is_known, not is_known)


@pytest.mark.parametrize(("lasting", "names"), [(2, {"ref"}), (1, set())], ids=["cached", "garbage"])
def test_own_memory_that_has_become_kept_is_growth_if_it_lasts(compare, lasting, names):
    before = report_of(a_test("llm", 8, 4), a_test("ref", 1, 1), lasting=[("llm", 4), ("ref", 1)])
    now = report_of(a_test("llm", 8, 4), a_test("ref", 0, 2), lasting=[("llm", 4), ("ref", lasting)])
    assert grown(compare(before, now)) == names


@pytest.mark.parametrize(("llm", "names"), [(12, {"a.py::encoder"}), (11, set())], ids=["grown", "moved"])
def test_a_fixture_is_excused_only_by_what_others_have_lost(compare, llm, names):
    tests = [a_test("a.py::test_llm", 1), a_test("a.py::test_encoder", 1)]
    before = report_of(*tests, fixtures=[("llm", 12), ("a.py::encoder", 1)])
    now = report_of(*tests[::-1], fixtures=[("a.py::encoder", 2), ("llm", llm)])
    assert grown(compare(before, now)) == names


def answer(comparison):
    """What a limit of 10% says."""
    objections = list(growth_objections(comparison, [parse_memory_limit("10%")]))
    if grown(comparison):
        assert objections
        return "no"
    return "cannot tell" if objections else "yes"


MODELS = {"s": 1, "m": 2, "n": 2, "l": 4}


def layers(model, size):
    """The tensors of a model. Each model has layers of its own size, 1 GiB in two tensors."""
    extra = ord(model) * MIB
    return [(GIB // 2 + extra, size), (GIB // 2 - extra, size)]


def run_with_a_cache_of_one(order, batch=1, models=MODELS, *, evicts_first=False):
    """Each test loads the model that its name begins with, in place of the old one, and takes its batch."""
    tests = []
    tensors = []
    cached = None
    for name in order:
        old = models.get(cached, 0)
        new = models[name[0]]
        peak = max(old, new + batch)
        if cached != name[0]:
            cached = name[0]
            peak = peak if evicts_first else max(peak, old + new)
            tensors.append(listed(name, layers(cached, new), released_bytes=old * GIB))
        tests.append(a_test(name, own=peak - max(old, new), kept=max(0, new - old)))
    return report_of(*tests, tensors=tensors)


@pytest.mark.parametrize("evicts_first", [False, True])
@pytest.mark.parametrize("tests", ["l0 l1 m0 n0 s0", "s0 m0 m1 l0 s1"])
def test_a_cache_that_evicts_has_not_grown_in_any_order(compare, tests, evicts_first):
    before = run_with_a_cache_of_one(tests.split(), evicts_first=evicts_first)
    for order in list(permutations(tests.split()))[::3]:
        now = run_with_a_cache_of_one(order, evicts_first=evicts_first)
        assert answer(compare(before, now)) == "yes", order


def test_growth_is_found_beside_a_cache_that_evicts(compare):
    tests = ["l0", "l1", "m0", "m1", "s0"]
    before = run_with_a_cache_of_one(tests)
    assert "l1" in grown(compare(before, run_with_a_cache_of_one(tests, batch=2)))
    assert answer(compare(before, run_with_a_cache_of_one(tests[::-1], batch=3))) != "yes"
    assert answer(compare(before, run_with_a_cache_of_one(tests[::-1], models=MODELS | {"m": 3}))) != "yes"


def shard(*steps):
    """A report of tests that are given as (name, own memory, the models that it leaves as {name: size})."""
    tests = [a_test(name, own, sum(models.values())) for name, own, models in steps]
    tensors = [
        listed(name, [pair for model in models.items() for pair in layers(*model)])
        for name, _, models in steps
    ]
    return report_of(*tests, tensors=tensors)


MAIN = [("first", 3, {"l": 8, "s": 1}), ("second", 1, {"m": 2}), ("third", 1, {}), ("fourth", 1, {})]
FIRST, SECOND, THIRD, FOURTH = MAIN
# `first` runs in another shard, or else last.
MOVES = {
    "both models move": ([SECOND, ("third", 1, {"l": 8, "s": 1}), FOURTH], "yes"),
    "one of two models moves": ([SECOND, ("third", 1, {"s": 1}), FOURTH], "yes"),
    "the peak of loading moves too": ([SECOND, ("third", 3, {"l": 8}), FOURTH], "yes"),
    "a peak from before the loading shows": ([("third", 1, {"m": 2}), ("second", 3, {}), FOURTH], "yes"),
    "a changed model moves in its process": (
        [SECOND, ("third", 1, {"x": 8, "s": 1}), FOURTH, ("first", 3, {})],
        "yes",
    ),
    "a model grows by less than could move": ([("second", 1, {"m": 4}), THIRD, FOURTH], "cannot tell"),
    "a leak is smaller than what could move": ([SECOND, ("third", 1, {"x": 1}), FOURTH], "cannot tell"),
    "a model moves and grows": ([SECOND, ("third", 1, {"s": 2}), FOURTH], "cannot tell"),
    "the new first user has a larger batch": ([SECOND, ("third", 2, {"l": 8}), FOURTH], "cannot tell"),
    "the old first user has a larger batch": (
        [("third", 1, {"m": 2}), ("second", 2, {}), FOURTH],
        "cannot tell",
    ),
    "the charge has not left": ([SECOND, ("third", 1, {"s": 1}), FOURTH, FIRST], "no"),
    "a test that keeps its model has a larger batch": ([("second", 2, {"m": 2}), THIRD, FOURTH], "no"),
    "it is more than could move": ([("second", 1, {"m": 20}), THIRD, FOURTH], "no"),
}


@pytest.mark.parametrize(("steps", "expected"), MOVES.values(), ids=MOVES)
def test_only_a_move_that_is_shown_passes(compare, steps, expected):
    assert answer(compare(shard(*MAIN), shard(*steps))) == expected


def test_many_small_leaks_do_not_hide_behind_a_model_that_could_move(compare):
    before = shard(FIRST, *((f"test {number}", 1, {}) for number in range(20)))
    tests = [a_test(f"test {number}", 1, kept=1 / 32) for number in range(20)]
    now = report_of(*tests, tensors=[listed(test["id"], [(GIB // 32, 1)]) for test in tests])
    assert answer(compare(before, now)) == "cannot tell"


@pytest.mark.parametrize(("kept", "expected"), [(9, "yes"), (1, "cannot tell"), (20, "no")])
def test_without_a_list_of_tensors_only_a_whole_charge_is_shown_to_move(compare, kept, expected):
    before = shard(*MAIN)._replace(kept_tensors=())
    assert answer(compare(before, shard(SECOND, ("third", 1, {"l": kept}), FOURTH))) == expected


def test_a_failed_attempt_may_have_loaded_the_model(compare):
    flaky = [a_test("flaky", 1) | {"outcome": outcome} for outcome in ("rerun", "passed")]
    before = report_of(*flaky, a_test("user", 1), tensors=[listed("flaky", layers("l", 3))])
    assert answer(compare(before, shard(("user", 1, {"l": 3}), ("flaky", 1, {})))) == "yes"


def test_a_fixture_of_a_test_that_was_run_again_may_have_loaded_the_model(compare):
    flaky = [a_test("a.py::flaky", 1) | {"outcome": outcome} for outcome in ("rerun", "passed")]
    before = report_of(*flaky, a_test("b.py::test", 1), fixtures=[("a.py::net", 3)])
    assert grown(compare(before, report_of(a_test("b.py::test", 1, kept=3)))) == set()
