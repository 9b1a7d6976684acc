import pytest

from ci_gpu.analysis.findings.kept_by_tests import _by_readings
from ci_gpu.model.devices import Process
from ci_gpu.model.metrics import Reading
from ci_gpu.model.records import MemoryReads, Processes, Sample
from ci_gpu.model.units import GIB
from tests.support.recordings import Recording, gpu, holder, summarize


def memory(run):
    """Each test's basis, and its GiB at the start, the peak and the end."""
    figures = {}
    for test in summarize(run.records).tests:
        sizes = (test.memory_start_bytes, test.memory_peak_bytes, test.memory_end_bytes)
        figures[test.id] = (test.memory_basis, *(None if size is None else size / GIB for size in sizes))
    return figures


def test_a_short_peak_belongs_to_the_test_that_it_fell_in():
    run = Recording().samples([0, 0], [1, 2], memory_peak_bytes=[None, 9 * GIB]).reads(0.3, 9).reads(0.4, 2)
    run.reads(0.55, 2).test("a", 0.1, 0.5).test("b", 0.9, 1.1).end()
    assert memory(run) == {"a": ("device", 1, 9, 2), "b": ("device", 2, 2, 2)}


def test_a_test_that_no_reading_fell_in_has_no_figures():
    assert memory(Recording().samples([0, 0], 5).test("a", 0.2, 0.3).end()) == {"a": (None,) * 4}


def test_a_repeated_read_is_a_reading_at_each_of_its_times():
    run = Recording().samples([0], 4).reads(0.1, 4, 0.2, 0.3, 0.4)
    run.test("a", 0.15, 0.25).test("b", 0.26, 0.29).test("c", 0.35, 0.45).end()
    assert [figures[2] for figures in memory(run).values()] == [4, None, 4]


def test_the_peak_is_the_highest_on_any_one_device():
    run = Recording(2).samples([0, 0], [0, {0: 3, 1: 5}]).test("a", 0.5, 1.5).end()
    assert memory(run)["a"][2] == 5


def test_another_vendors_reading_from_before_the_test_is_not_its_peak():
    run = Recording([gpu(), gpu(1, vendor="amd")]).test("a", 0.2, 0.8).end(1)
    run.add(
        Sample(run.ns(0.1), (Reading("GPU-1", 0, 9 * GIB),)), Sample(run.ns(0.5), (Reading("GPU-0", 0, GIB),))
    )
    assert memory(run)["a"][2] == 1


def test_workers_and_neighbours_do_not_count_for_one_another():
    neighbour = Process(7, 30 * GIB, owner="foreign")
    run = Recording().samples([0] * 4, [30, 43, 43, 30]).holders(0, neighbour).holders(3, neighbour)
    run.holders(1, neighbour, holder(101, 2, 100), holder(111, 3, 101, 100), holder(102, 8, 100))
    for pid in (101, 102, 103):
        run.test(str(pid), 0.5, 2.5, pid=pid)
    assert memory(run.end()) == {
        "101": ("process", 0, 5, 0),
        "102": ("process", 0, 8, 0),
        "103": ("process", 0, 0, 0),
    }


@pytest.mark.parametrize(
    "holders",
    [None, (), (holder(100, None),), (holder(100, 0),), (Process(55, 6 * GIB),)],
    ids=["no list", "empty list", "no size", "a size of 0", "a pid from another namespace"],
)
def test_the_basis_is_the_device_unless_the_list_shows_the_tests_share(holders):
    run = Recording().samples([0, 0], 6).test("a", 0.5, 1.5)
    assert memory(run.add(Processes(run.ns(0), "GPU-0", holders)).end()) == {"a": ("device", 6, 6, 6)}


def listed(run, at_s, used_gib, *processes):
    run.add(Processes(run.ns(at_s), "GPU-0", processes, used_bytes=used_gib * GIB))
    return run.reads(at_s, used_gib)


def unlisted(run, at_s, used_gib):
    """The list of processes has to wait for its turn."""
    return run.add(Processes(run.ns(at_s), "GPU-0", None, outdated=True)).reads(at_s, used_gib)


@pytest.mark.parametrize(
    ("own_gib", "others_gib", "later_gib", "peak_gib"),
    [(0, 1, 31, None), (0, 30, 30, None), (1, 1, 31, None), (30, 1, 30, 30), (0, 1, 0, 0)],
    ids=["taken later", "handed over", "grown later", "only fell", "emptied"],
)
def test_a_workers_peak_is_unknown_if_it_may_lie_where_no_list_was_read(
    own_gib, others_gib, later_gib, peak_gib
):
    run = Recording().samples([0]).test("a", 0.1, 0.5).test("other", 0.05, 0.6, pid=101)
    own = [holder(100, own_gib)] if own_gib else []
    listed(run, 0.12, own_gib + others_gib, holder(101, others_gib), *own)
    assert memory(unlisted(run, 0.3, later_gib).end())["a"][2] == peak_gib


@pytest.mark.parametrize(("at_s", "peak_gib"), [(0.11, None), (0.3, 0), (0.49, None)])
def test_a_reading_at_a_tests_very_start_or_end_does_not_show_that_it_used_nothing(at_s, peak_gib):
    run = Recording().samples([0]).test("a", 0.1, 0.5)
    assert memory(listed(run, at_s, 0).end())["a"][2] == peak_gib


def test_the_start_does_not_bridge_a_gap():
    run = Recording().samples([0], 1).gap(1).samples([0, 0], 7).test("a", 1.2, 2.5).end()
    assert memory(run) == {"a": ("device", 7, 7, 7)}


def test_a_test_without_an_end_is_unfinished_and_keeps_its_figures():
    run = Recording().samples([0] * 3, [0, 1, 70]).test("a", 0.1, 0.2, framework_peak_bytes=5).test("b", 0.5)
    a, b = summarize(run.records).tests
    assert (a.finished, a.outcome, a.framework_peak_bytes) == (True, "passed", 5)
    assert (b.finished, b.outcome, b.end_ns, b.memory_peak_bytes) == (False, None, 2e9, 70 * GIB)
    assert b.memory_end_bytes is None


@pytest.mark.parametrize("ticks_before", [1, 256], ids=["within a fold", "across two folds"])
def test_a_short_peak_is_drawn_over_the_test_that_made_it(ticks_before):
    run = Recording().samples([0] * ticks_before, 1).reads(ticks_before - 0.5, 9)
    run.samples([0, 0], 2, memory_peak_bytes=[9 * GIB, 2 * GIB]).end()
    timeline = summarize(run.records).devices[0].timeline
    assert [point.memory_peak_bytes / GIB for point in timeline[-3:]] == [9, 2, 2]


def test_a_peak_is_not_moved_across_a_gap():
    run = Recording().samples([0], 1).gap(2).samples([0], 2, memory_peak_bytes=9 * GIB).end()
    assert [point.memory_peak_bytes / GIB for point in summarize(run.records).devices[0].timeline] == [1, 9]


@pytest.mark.parametrize("next_pid", [101, 102])
def test_workers_that_swap_their_memory_between_two_reads_do_not_get_the_old_list(next_pid):
    run = Recording().samples([0, 0], 31).reads(0.3, 31, 0.7)
    run.add(Processes(run.ns(0.3), "GPU-0", (holder(101, 30), holder(102, 1)), used_bytes=31 * GIB))
    run.test("large", 0.1, 0.5, pid=101).test("small", 0.1, 0.51, pid=102)
    run.test("next", 0.52, 0.9, pid=next_pid).test("beside", 0.53, 0.9, pid=203 - next_pid).end()
    peaks = {name: figures[2] for name, figures in memory(run).items()}
    assert peaks == {"large": 30, "small": 1, "next": None, "beside": None}


def test_a_test_is_not_said_to_use_nothing_while_a_device_went_unread():
    run = Recording(2).samples([0, 0], [{0: 1, 1: 0}, 0]).test("a", 0.2, 0.8).end()
    run.add(MemoryReads(run.ns(0.5), {"GPU-0": 0}))
    assert memory(run)["a"][2] is None
    assert memory(run.add(MemoryReads(run.ns(0.6), {"GPU-1": 0})))["a"][2] == 0


@pytest.mark.parametrize(("last_gib", "left_gib"), [(1, 0), (30, 29)])
def test_memory_that_a_test_after_an_unseen_one_takes_afresh_was_not_left_behind(last_gib, left_gib):
    run = Recording().samples([0, 0], [1, last_gib]).reads(0.15, 1).reads(0.25, 30).reads(0.55, 30)
    run.test("a", 0.1, 0.3).test("unseen", 0.31, 0.5).test("b", 0.51, 0.7).test("c", 0.71, 1.1).end()
    kept = _by_readings(summarize(run.records).tests)
    assert sum(each.size_bytes for each in kept if each.test.id == "a") == left_gib * GIB
