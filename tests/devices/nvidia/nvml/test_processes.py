import pytest

from ci_gpu.devices.source import Deferred
from ci_gpu.model.devices import Process
from tests.support.nvidia import GIB

A, B, C = 5_000_001, 5_000_002, 5_000_003  # beyond any real pid


@pytest.mark.parametrize(("said", "held"), [(1, GIB), (0, None), (-1, None)])
def test_a_process_said_to_hold_nothing_holds_an_unknown_amount(nvidia, open_either, said, held):
    ours, neighbour = nvidia.add_gpus(2)
    ours.hold(GIB, A)
    neighbour.hold(GIB, B)
    nvidia.set(process_memory=said)
    opened = open_either()
    opened.read()
    assert opened.processes() == {A: held}


def test_the_three_lists_are_joined_without_counting_a_process_twice(nvidia, open_source):
    gpu = nvidia.add_gpu()
    for pid, kind in ((A, "compute"), (A, "graphics"), (B, "graphics"), (C, "mps")):
        gpu.hold(GIB, pid, kind)
    assert open_source().processes() == {A: GIB, B: GIB, C: GIB}


@pytest.mark.parametrize(("kind", "calls"), [("compute", 1), ("mps", 2), ("graphics", 3)])
def test_further_lists_are_read_only_while_memory_is_unexplained(nvidia, open_source, kind, calls):
    nvidia.add_gpu().hold(GIB, A, kind)
    opened = open_source()
    assert opened.source.read_processes(opened.devices[0], GIB) == [Process(A, GIB)]
    assert nvidia.locking_calls() == calls


def test_on_a_slow_driver_the_lists_are_read_one_at_a_time(nvidia, open_source):
    nvidia.add_gpu().hold(GIB, A, "graphics")
    opened = open_source()
    opened.source.host.lock_budget._now_s = lambda: opened.now_s + nvidia.locking_calls() * 0.025
    for calls in (1, 2):
        with pytest.raises(Deferred):
            opened.source.read_processes(opened.devices[0], GIB)
        assert nvidia.locking_calls() == calls
        opened.now_s += 1.5
    assert opened.source.read_processes(opened.devices[0], GIB) == [Process(A, GIB)]


def test_driver_470_has_process_lists(nvidia, open_source):
    nvidia.set(driver_version="470.256.02")
    nvidia.add_gpu().hold(GIB, A)
    assert open_source().processes() == {A: GIB}


def test_a_denied_list_is_unknown_and_not_empty(nvidia, open_source):
    nvidia.add_gpu()
    nvidia.deny("nvmlDeviceGetComputeRunningProcesses")
    assert open_source().processes() is None


def test_a_driver_that_garbles_long_lists_is_not_believed(nvidia, open_source):
    gpu = nvidia.add_gpu()
    nvidia.set(driver_version="535.54.03")
    gpu.hold(GIB, A)
    opened = open_source()
    assert opened.processes() == {A: GIB}
    gpu.hold(GIB, B)
    assert opened.processes() is None


@pytest.mark.parametrize(("version", "local"), [("535.104.12", False), ("535.113.01", True), ("junk", False)])
def test_whose_pids_the_driver_gives(nvidia, open_either, version, local):
    nvidia.add_gpu()
    nvidia.set(driver_version=version)
    assert open_either().source.pids_are_local() == local
