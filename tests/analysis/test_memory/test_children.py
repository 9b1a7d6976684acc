"""What a test's figures take from its subprocesses' own reports. The driver misses every spike here."""

import pytest

from ci_gpu.model.records import ChildMemory, Counters
from ci_gpu.model.units import GIB
from tests.support.recordings import Recording, gib, holder, summarize

CONTEXT = 0.5
IN_FIXTURE = {"fixture_ticks": ((1, 1),)}  # every identity here has the start time 1


def child(run, pid, at_s, most=None, now=None, *, exits=False, device=0, parent=100, may_skip=False):
    """One report, without counters unless `most` is given. A tenth of a GiB of the peak is cache."""
    counters = ()
    if most is not None:
        sizes = {"most_reserved_bytes": gib(most), "end_reserved_bytes": gib(most if now is None else now)}
        counters = (Counters("torch", f"GPU-{device}", least_peak_bytes=gib(most - 0.1), **sizes),)
    run.add(ChildMemory(run.ns(at_s), f"{pid}:1", f"{parent}:1", counters, exits, may_skip))


def short_child(run, pid, start_s, end_s, most, **options):
    child(run, pid, start_s, **options)
    child(run, pid, end_s, most, exits=True, **options)


def own(size):
    """The end of a test whose own process has allocated and freed this much on GPU 0."""
    sizes = dict.fromkeys(("least_peak_bytes", "most_peak_bytes", "own_bytes", "alone_peak_bytes"), gib(size))
    sizes |= dict.fromkeys(("least_reserved_bytes", "most_reserved_bytes", "end_reserved_bytes"), gib(size))
    return {"counters": (Counters("torch", "GPU-0", is_used=True, kept_bytes=0, **sizes),)}


def figures(run):
    """Each test's need, basis, own memory and held memory."""

    def size(size_bytes):
        return None if size_bytes is None else round(size_bytes / GIB, 2)

    return [
        (size(t.memory_need_bytes), t.memory_need_basis, size(t.memory_own_bytes), size(t.memory_held_bytes))
        for t in summarize(run.end().records).tests
    ]


def idle(devices=1):
    run = Recording(devices).samples([0] * 10, 0)
    for device in range(devices):
        run.holders(0, device=device)
    return run


def busy(size):
    """The test's own process holds this much all the time, with its context."""
    return Recording().samples([0] * 10, size + CONTEXT).holders(0, holder(100, size + CONTEXT))


@pytest.mark.parametrize(
    ("second", "expected"),
    [
        pytest.param({"start_s": 2.2, "end_s": 2.9}, (7, "sampled", 6.8, 9), id="together"),
        pytest.param({"start_s": 3.1, "end_s": 3.5}, (4, "sampled", 3.9, 5), id="one after the other"),
        pytest.param(
            {"start_s": 2.2, "end_s": 2.9, "device": 1}, (4, "sampled", 3.9, 5), id="on two devices"
        ),
        pytest.param(
            {"start_s": 2.2, "end_s": 2.9, "parent": 999}, (4, "sampled", 3.9, 5), id="of another worker"
        ),
    ],
)
def test_subprocesses_are_summed_while_they_share_a_device(second, expected):
    run = idle(2).test("a", 1, 5, left_torch_idle=True).test("b", 5.5, 8.5, left_torch_idle=True)
    short_child(run, 200, 2.1, 2.8, 4)
    short_child(run, 201, most=3, **second)
    assert figures(run) == [expected, (0, "exact", 0, 0)]


def test_the_spike_is_the_devices_peak_too_and_names_the_tests_device():
    run = idle(2).test("a", 2.05, 2.9)
    short_child(run, 200, 2.1, 2.8, 4, device=1)
    report = summarize(run.end().records)
    assert (report.tests[0].uuid, report.devices[1].memory_peak_bytes) == ("GPU-1", 4 * GIB)


def test_a_subprocess_adds_to_the_tests_own_process_with_a_context_like_its_own():
    run = busy(2).test("a", 1, 5, **own(2)).test("b", 5.5, 8, **own(2))
    short_child(run, 200, 2.1, 2.8, 4)
    assert figures(run) == [(7, "sampled", 5.9, 7), (2.5, "exact", 2, 2.5)]


def test_the_driver_shows_a_subprocesss_context():
    run = Recording().samples([0] * 10, [0, 0, 0.4, *[0] * 7]).test("a", 1, 5)
    run.holders(0).holders(2, holder(200, 0.4, 100)).holders(3)
    short_child(run, 200, 1.9, 2.8, 4)
    assert figures(run) == [(4.4, "sampled", 3.9, 4.4)]


def test_the_readings_stand_if_they_show_more_than_was_reported():
    run = Recording().samples([0] * 10, [0, 0, 0, 20, *[0] * 6]).test("a", 1, 5)
    run.holders(0).holders(3, holder(201, 20, 100)).holders(4)
    short_child(run, 200, 2.1, 2.8, 4)
    assert figures(run) == [(20, "sampled", None, 20)]


def test_a_server_that_is_killed_counts_with_what_it_had_reported():
    run = idle().test("a", 1, 5, left_torch_idle=True).test("b", 5.5, 8.5, left_torch_idle=True)
    child(run, 200, 2.1)
    child(run, 200, 2.2, 4)
    assert figures(run) == [(4, "sampled", None, 5), (0, "exact", 0, 0)]


@pytest.mark.parametrize(
    ("listed", "is_known"),
    [((), True), ((4.5, 4.5), True), ((4.5, 5), False), ((9,), False)],
    ids=["never listed", "as reported", "it grew", "far above its report"],
)
def test_a_terminated_server_leaves_own_memory_known_unless_it_outgrew_its_report(listed, is_known):
    run = busy(2).test("a", 1, 7, **own(2))
    child(run, 200, 2.1)
    child(run, 200, 2.2, 4)
    for turn, size in enumerate(listed):
        run.holders(3 + turn, holder(100, 2 + CONTEXT), holder(200, size, 100))
    run.holders(5, holder(100, 2 + CONTEXT))
    assert (figures(run)[0][2] is not None) == is_known


@pytest.mark.parametrize(
    ("later", "basis", "own_gib"),
    [(None, "lower_bound", None), ({}, "sampled", 5.9), ({"exits": True}, "sampled", 5.9)],
    ids=["it is killed", "it catches up first", "it exits by itself"],
)
def test_a_server_that_skips_readings_may_have_taken_more_than_it_reported(later, basis, own_gib):
    run = busy(2).test("a", 1, 7, **own(2))
    child(run, 200, 2.1)
    child(run, 200, 2.2, 4, may_skip=True)
    if later is not None:
        child(run, 200, 2.5, 4, **later)
    assert figures(run)[0][:3] == (7, basis, own_gib)


def test_a_shared_server_that_runs_on_leaves_own_memory_known():
    run = busy(2).test("a", 1, 5, **own(2), **IN_FIXTURE)
    child(run, 200, 2.1)
    child(run, 200, 2.2, 4)
    assert figures(run)[0][2] == 2


def test_no_need_is_exact_beside_a_subprocess_that_was_killed_before_it_could_report():
    run = busy(2).test("a", 1, 5, **own(2))
    child(run, 200, 2.1)
    assert figures(run) == [(2.5, "lower_bound", None, 2.5)]
    run = idle().test("a", 2.05, 2.9, left_torch_idle=True)
    child(run, 200, 2.1)
    assert figures(run) == [(None, None, None, None)]


def with_server():
    """A server that holds only its context whenever the driver looks."""
    run = Recording().samples([0] * 10, CONTEXT).holders(0, holder(200, CONTEXT, 100))
    child(run, 200, 0)
    return run.holders(0.1, holder(200, CONTEXT, 100))


def test_each_test_gets_the_spike_that_a_shared_server_had_during_it():
    run = with_server()
    for name, start_s, size in (("a", 1, 8), ("b", 3, 2)):
        run.test(name, start_s, start_s + 1.5, **IN_FIXTURE)
        child(run, 200, start_s + 0.2, size)
        child(run, 200, start_s + 0.3, size, 0)
    run.test("c", 5, 6.5, **IN_FIXTURE)
    assert [need for need, *_ in figures(run)] == [8.5, 2.5, CONTEXT]


def test_a_peak_that_may_predate_the_test_is_not_charged_to_it():
    run = with_server().test("a", 1, 2.5, **IN_FIXTURE).test("b", 3, 4.5, **IN_FIXTURE)
    child(run, 200, 4.4, 8, 0, exits=True)
    assert [need for need, *_ in figures(run)] == [CONTEXT, CONTEXT]


def test_an_earlier_tests_server_is_held_but_not_needed():
    run = with_server().test("a", 1, 2.5)
    child(run, 200, 1.2, 8)
    assert figures(run) == [(CONTEXT, "sampled", None, 8.5)]


def test_a_spike_comes_on_top_of_a_quiet_shared_server():
    run = Recording().samples([0] * 10, 12).holders(0, holder(300, 12, 100)).test("a", 1, 5, **IN_FIXTURE)
    short_child(run, 200, 2.1, 2.8, 4)
    assert figures(run)[0][:2] == (16, "sampled")


def test_tests_in_threads_of_one_process_have_no_memory():
    run = busy(2).test("first", 1, 5, shares_process=True)
    run.mark(2, "test_start", "second", shares_process=True)
    run.mark(6, "test_end", "second", outcome="passed", shares_process=True)
    assert figures(run) == [(None, None, None, None)] * 2
