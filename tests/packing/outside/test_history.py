"""What a baseline says of a test's next run, and which times it compares."""

import json

import pytest

from ci_gpu.baseline.identity import job_key
from ci_gpu.baseline.storage.file import read_baseline
from ci_gpu.model.units import GIB, NS_PER_S
from ci_gpu.packing.outside.history import expected_tests
from ci_gpu.packing.outside.savings import packing_report
from ci_gpu.report.sections import packing as packing_wording
from tests.baseline.runs import needs, run
from tests.fleet.reports import device
from tests.packing.suite import learn
from tests.support.recordings import Recording, summarize

PACKING = {
    "test_count": 1, "alone_count": 0, "duration_s": 9, "in_a_row_s": 9, "is_estimate": True,
    "passed_only_alone": [], "passed_only_alone_count": 0, "outgrown": [], "outgrown_count": 0,
}  # fmt: skip


def held(name, need_gib, held_gib, **keys):
    return needs(name, need_gib, memory_held_bytes=held_gib * GIB, **keys)


def booked_gib(program, *reports):
    learn(program, *reports)
    baseline = read_baseline(str(program.cwd / "baseline.json"))
    expected = expected_tests(baseline.shards(*baseline.history_keys()[0]))
    return {name: test.needs_bytes[0] / GIB for name, test in expected.items()}


def test_what_was_held_from_an_emptied_cache_is_booked_and_else_the_need(program):
    emptied = [held(name, 10, 13, packing="alone") for name in ("steady", "grown")]
    cached = [held("first", 49, 50), held("steady", 10, 50), held("grown", 20, 50), held("small", 2, 50)]
    cached += [held("on the CPU", 0, 50), {"id": "quick", "duration_s": 0.01}]
    assert booked_gib(program, run(*emptied, packing=PACKING), run(*cached)) == {
        "first": 49, "steady": 13, "grown": 20, "small": 2, "on the CPU": 1, "quick": 1
    }  # fmt: skip


def test_a_suite_whose_first_test_reserves_memory_books_what_was_held(program):
    assert booked_gib(program, run(held("first", 2, 60), held("later", 9, 60))) == {"first": 60, "later": 60}


def test_times_under_packing_are_compared_only_with_each_other(program):
    def slow_tests(base, **keys):
        (program.cwd / "new.json").write_text(json.dumps(run(needs("t", 10, duration_s=90), **keys)))
        args = ("compare", base, "new.json", "--max-time-growth", "20%")
        return program.run(*args, status=None).returncode == 1

    learn(program, *(run(needs("t", 10, duration_s=30)) for _ in range(3)))
    for base in ("baseline.json", "main-0.json"):
        assert slow_tests(base)
        assert not slow_tests(base, packing=PACKING)
    learn(program, *(run(needs("t", 10, duration_s=50), packing=PACKING) for _ in range(3)))
    assert slow_tests("baseline.json", packing=PACKING)


def test_the_peak_of_packed_tests_is_no_growth_but_a_heavier_test_is(program):
    def has_grown(need_gib):
        tests = [
            needs(name, size, basis="sampled", packing="beside") for name, size in (("a", 9), ("b", need_gib))
        ]
        new = run(*tests, packing=PACKING, devices=[device(memory_peak_bytes=70 * GIB)])
        (program.cwd / "new.json").write_text(json.dumps(new))
        done = program.run("compare", "baseline.json", "new.json", "--max-memory-growth", "20%", status=None)
        return done.returncode == 1

    tests = [needs(name, size_gib, basis="sampled") for name, size_gib in (("a", 9), ("b", 10))]
    learn(program, run(*tests, devices=[device(memory_peak_bytes=10 * GIB)]))
    assert [has_grown(10), has_grown(20)] == [False, True]


def test_a_build_between_two_suites_is_no_time_of_packing():
    job = Recording().samples([50] * 40, 1).phase(0, "unit").phase(10, "build").phase(30, "integration")
    for pid, (start_s, end_s) in enumerate([(1, 5), (2, 4), (7, 9), (31, 35)], 100):
        job.mark(start_s, "test_start", f"t{pid}", process=f"{pid}:1", packing="beside")
        job.mark(end_s, "test_end", f"t{pid}", process=f"{pid}:1", outcome="passed")
    assert packing_report(summarize(job.end().records), None).duration_ns == 12 * NS_PER_S


def test_a_test_counts_once_for_each_pytest_that_runs_it_and_not_for_each_attempt():
    job = Recording().samples([50] * 10, 1)
    attempts = [("100:1", "beside", "rerun"), ("100:1", "again", "passed"), ("101:1", "beside", "passed")]
    for number, (process, packing, outcome) in enumerate(attempts):
        job.mark(1 + 2 * number, "test_start", "a", process=process, packing=packing)
        job.mark(2 + 2 * number, "test_end", "a", process=process, outcome=outcome)
    assert packing_report(summarize(job.end().records), None).test_count == 2


def on_main(name, start_s, worker=0, duration_s=10, **keys):
    return needs(name, 1, duration_s=duration_s, start_s=start_s, worker=worker, **keys)


@pytest.mark.parametrize(
    ("tests", "keys", "claim"),
    [
        (
            [on_main("a", 1), on_main("b", 12)],
            {},
            ": 6.0s less than the 20.0s that they take in a row on main.",
        ),
        ([on_main("a", 1)], {}, "."),
        (
            [on_main("a", 1, duration_s=15), on_main("b", 20, duration_s=15)],
            {},
            ": at least 8.0s less than in a row on main.",
        ),
        ([on_main("a", 1), on_main("b", 2, worker=1)], {}, "."),
        ([on_main("a", 1), on_main("b", 12, worker=1)], {"packing": PACKING}, "."),
    ],
    ids=["in a row", "one is new", "both have got quicker", "side by side", "packed workers that took turns"],
)
def test_time_saved_counts_the_workers_start_and_only_times_measured_in_a_row(program, tests, keys, claim):
    job = Recording().samples([50] * 16, 1).mark(1, "workers_start", "")
    for pid, name in enumerate("ab", 100):
        job.mark(4, "test_start", name, process=f"{pid}:1", packing="beside")
    for pid, name in enumerate("ab", 100):
        job.mark(15, "test_end", name, process=f"{pid}:1", outcome="passed")
    report = summarize(job.end().records)
    devices = [device(name=report.devices[0].name)]
    learn(program, run(*tests, key=job_key(report), devices=devices, **keys))
    packing = packing_report(report, str(program.cwd / "baseline.json"))
    assert packing_wording.lines(packing) == [f"Packing ran 2 tests in 14.0s{claim}"]
