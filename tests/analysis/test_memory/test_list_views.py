"""A kept view of a process list is reused only while all that it rests on stays the same."""

import pytest

from ci_gpu.analysis.devices.occupancy import Occupancy
from ci_gpu.analysis.test_memory.list_views import ListViews
from ci_gpu.model.records import Processes
from ci_gpu.model.units import GIB, MIB
from tests.support.recordings import Recording, gpu, holder, summarize

BOTH = Processes(0, "GPU-0", (holder(100, 1), holder(200, 2)))
EMPTY = Processes(0, "GPU-0", ())


def view_of(views, listed, used_bytes=3 * GIB, process="100:1"):
    now = Occupancy({"GPU-0": used_bytes}, {"GPU-0": listed})
    [view] = views.changed(process, now, now.used_bytes, Occupancy(), {})
    return view


@pytest.fixture
def devices():
    return {"GPU-0": gpu()}


@pytest.fixture
def views(devices):
    return ListViews(devices, {"100:1"})


def test_each_process_keeps_its_own_view(views):
    first = view_of(views, BOTH)
    assert (first.own_bytes, view_of(views, BOTH, process="200:1").own_bytes) == (GIB, 2 * GIB)
    assert view_of(views, BOTH) is first


def test_a_view_follows_the_list_the_used_memory_and_the_device(views, devices):
    assert view_of(views, BOTH).own_bytes == GIB
    assert view_of(views, EMPTY).own_bytes is None
    assert view_of(views, EMPTY, 5 * MIB).own_bytes == 0
    assert view_of(views, EMPTY, GIB).own_bytes is None
    devices["GPU-0"] = gpu(inventory={"display_active": True})
    assert view_of(views, EMPTY, GIB).own_bytes == 0


def test_a_process_that_has_begun_to_run_tests_no_longer_hides_a_detached_server():
    run = Recording().samples([50] * 12, [5] * 8 + [7] * 4)
    run.holders(0, holder(100, 1), holder(200, 4))
    run.holders(8, holder(100, 1), holder(200, 4), holder(300, 2))
    run.test("before", 0.5, 2.5).test("other", 3.5, 4.5, pid=200).test("starts_server", 5.5, 10.5)
    *_, test = summarize(run.end().records).tests
    assert (test.memory_basis, test.memory_peak_bytes) == ("device", 7 * GIB)
