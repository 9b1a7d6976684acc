"""Which readings make a test's utilization and memory, and on which basis."""

import pytest

from ci_gpu.model.metrics import Reading
from ci_gpu.model.records import Processes, Sample
from ci_gpu.model.units import GIB, NS_PER_S
from tests.support.recordings import Recording, holder, summarize


def reported(run):
    return list(summarize(run.end().records).tests)


def test_a_test_and_a_phase_have_the_utilization_of_their_own_samples():
    run = Recording().samples([99, 20, 40, 60, 99], 1).test("a", 0.5, 3.5)
    report = summarize(run.phase(0.5, "fit").mark(3.5, "phase_end", "fit").end().records)
    for part in (report.tests[0], report.phases[0]):
        assert (part.samples, part.utilization_mean, part.utilization_max) == (3, 40, 60)


def test_a_slow_reading_counts_only_for_a_test_that_it_lies_inside():
    run = Recording().test("a", 0.5, 2.2)
    for tick, percent, used_gib in ((0, 99, 50), (1, 30, 4), (2, 99, 60)):
        times = {"read_start_ns": run.ns(tick + 0.1), "read_end_ns": run.ns(tick + 0.6)}
        run.add(Sample(run.ns(tick), (Reading("GPU-0", percent, used_gib * GIB, 80 * GIB, **times),)))
    run.now_s = 3
    (test,) = reported(run)
    assert (test.utilization_mean, test.memory_peak_bytes) == (30, 4 * GIB)


def test_a_test_that_never_ended_gives_way_to_the_next_of_its_process():
    run = Recording().samples([50] * 5, [1, 7, 7, 2, 2]).test("a", 0.5).test("b", 2.5, 4.5)
    assert [(test.id, test.finished, test.overlapped, test.memory_peak_bytes) for test in reported(run)] == [
        ("a", False, False, 7 * GIB),
        ("b", True, False, 2 * GIB),
    ]


def test_an_end_need_not_name_the_process():
    run = Recording().samples([50] * 4, 1).test("a", 0.5).mark(2.5, "test_end", "a", outcome="failed")
    assert [(test.finished, test.outcome) for test in reported(run)] == [(True, "failed")]


def test_a_device_without_utilization_does_not_hide_that_of_the_others():
    (test,) = reported(Recording(2).samples([{0: None, 1: 40}] * 3, 1).test("a", 0.5, 2.5))
    assert test.utilization_mean == 40


def test_a_test_that_was_marked_before_the_run_starts_with_the_run():
    early_mark, run, *rest = Recording().samples([50] * 3, 1).test("a", -1, 2).end().records
    (test,) = summarize([run, early_mark, *rest]).tests
    assert (test.start_ns, test.duration_ns) == (0, 2 * NS_PER_S)


@pytest.mark.parametrize(
    ("servers_gib", "basis", "peak_gib"), [((5, 5), "process", 2), ((1, 9), "device", 12)]
)
def test_a_server_outside_the_tests_tree_counts_only_if_it_grows(servers_gib, basis, peak_gib):
    first, second = servers_gib
    run = Recording().samples([50] * 5, [first + 3] * 2 + [second + 3] * 3).test("a", 0.5, 3.5)
    for at_s, size_gib in ((0, first), (2, second)):
        run.holders(at_s, holder(100, 2), holder(300, size_gib), holder(301, 1))
    (test,) = reported(run)
    assert (test.memory_basis, test.memory_peak_bytes) == (basis, peak_gib * GIB)


def test_a_neighbour_that_grows_is_not_charged_to_the_test():
    run = Recording().samples([50] * 5, [3, 3, 11, 11, 11]).test("a", 0.5, 3.5)
    for at_s, size_gib in ((0, 1), (2, 9)):
        run.holders(at_s, holder(100, 2), holder(300, size_gib, owner="foreign"))
    (test,) = reported(run)
    assert (test.memory_basis, test.memory_peak_bytes) == ("process", 2 * GIB)


def test_a_peak_that_no_list_saw_is_the_tests_when_it_has_the_device_to_itself():
    run = Recording().samples([50] * 5, [2, 2, 9, 2, 2]).test("a", 0.5, 3.5)
    run.holders(0, holder(100, 2)).holders(3, holder(100, 2))
    run.add(Processes(run.ns(2), "GPU-0", None, outdated=True))
    (test,) = reported(run)
    assert (test.memory_basis, test.memory_peak_bytes) == ("device", 9 * GIB)
