"""The growth gate on memory that tests share, or that their counters cannot show. Sizes are in GiB."""

from collections import Counter
from itertools import permutations

import pytest

from ci_gpu.baseline.add import Candidate, add
from ci_gpu.baseline.comparing.compare import compare_with_baseline, compare_with_run
from ci_gpu.baseline.storage.file import Baseline
from ci_gpu.model.units import GIB
from ci_gpu.report.formats.json_values import from_json
from ci_gpu.report.types import Leak, Report
from tests.baseline.runs import run


def a_test(name, own, kept=0):
    own_bytes = None if own is None else own * GIB
    figures = {"memory_own_bytes": own_bytes, "memory_kept_bytes": kept * GIB, "memory_need_bytes": own_bytes}
    return {"id": name, "outcome": "passed", "worker": 0, "duration_s": 0.01, **figures}


def report_of(*tests, fixtures=(), lasting=()):
    in_turn = [test | {"start_s": turn} for turn, test in enumerate(tests)]
    kept = [{"id": name, "memory_own_bytes": 0, "memory_kept_bytes": size * GIB} for name, size in fixtures]
    report = from_json(Report, run(*in_turn, fixtures=kept), "the report")
    return report._replace(leaks=tuple(Leak(name, None, size * GIB) for name, size in lasting))


@pytest.fixture(params=["baseline", "plain"])
def compare(request):
    def compare(before, now):
        if request.param == "plain":
            return compare_with_run([now], [before])
        baseline = Baseline("main")
        assert add(baseline, [Candidate.of("main", before)], pytest.fail) == 1
        return compare_with_baseline([now], baseline)

    return compare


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


MODELS = {"s": 1, "m": 2, "l": 4}


def run_with_a_cache_of_one(order, batch=1):
    """Each case loads the model that its name begins with, beside the old one, and then takes its batch."""
    tests = []
    live = []  # for each GiB, the case that added it
    for case in order:
        name = f"test[{case}]"
        old = len(live)
        new = MODELS[case[0]]
        peak = max(new + batch, 0 if old == new else old + new)
        tests.append(a_test(name, own=peak - max(old, new), kept=max(0, new - old)))
        live = (live + [name] * new)[:new]
    return report_of(*tests, lasting=Counter(live).items())


def test_a_cache_that_evicts_has_not_grown_in_any_order_but_a_larger_batch_has(compare):
    cases = ["l0", "l1", "m0", "m1", "s0"]
    before = run_with_a_cache_of_one(cases)
    for order in permutations(cases):
        assert grown(compare(before, run_with_a_cache_of_one(order))) == set(), order
    assert "test[l1]" in grown(compare(before, run_with_a_cache_of_one(cases, batch=2)))
    assert "test[s0]" in grown(compare(before, run_with_a_cache_of_one(cases[::-1], batch=2)))


def test_a_fixture_of_a_test_that_was_run_again_may_have_loaded_the_model(compare):
    flaky = [a_test("a.py::flaky", 1) | {"outcome": outcome} for outcome in ("rerun", "passed")]
    before = report_of(*flaky, a_test("b.py::test", 1), fixtures=[("a.py::net", 3)])
    assert grown(compare(before, report_of(a_test("b.py::test", 1, kept=3)))) == set()
