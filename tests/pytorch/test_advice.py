"""On the real allocator, what is advised passes on a card of that size, and healthy jobs get no alarm."""

import json
import re
import sys

import pytest

from ci_gpu.model.metrics import HostSample
from tests.pytest_plugin.suite import PYTEST, write_tests
from tests.pytorch.truth import copy_model_suite
from tests.support.nvidia import GIB

HEAD = "import functools, pytest, torch\nfrom tests.pytorch.job import *\n"
QUIET = (*PYTEST, "-q", "-p", "no:cacheprovider")
SIZES_GIB = (2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 24, 28, 32, 40, 48, 60)
SIZES = "--sizes=" + ",".join(f"{size}G={size}GiB" for size in SIZES_GIB)

FRAGMENTING = """
def test_nothing(): pass
def test_small(): use(1)
def test_a_survivor_pins_a_segment():
    scratch = take(9)
    del scratch
    survivor = take(1.5)
    take(12)
"""
KEEPERS = """
kept = []
@pytest.mark.parametrize("n", range(2))
def test_keeps(n):
    kept.append(take(5 + n))
    if "MEETS" in os.environ:
        tell(str(n)); wait(str(1 - n))
    be_seen()
"""
CACHED = """
model = functools.cache(take)
@pytest.mark.parametrize("size", [2, 3, 5, 8])
def test_loads(size): model(size); take(1)
def test_reuses(): model(2); model(8); use(1)
@pytest.mark.parametrize("n", range(80))
def test_leaves_garbage(n):
    import gc
    cycle = [take(0.02)]; cycle.append(cycle)
    if n % 8 == 0: gc.collect(1)
"""
LEAKING = """
kept = []
@pytest.fixture(scope="module")
def model(): return take(4)
def test_first(): use(1)
@pytest.mark.parametrize("n", range(60))
def test_leaks(model, n): kept.append(take(0.02)); take(1)
"""
TRAINING = """
import sys, torch
from tests.host.job import be_seen
be_seen(0.5)
size = int(torch.cuda.mem_get_info()[1] * float(sys.argv[1]))
weights = torch.empty(size, dtype=torch.uint8, device="cuda")
be_seen(1)
"""


def watch(program, *pytest_args, flags=(), **variables):
    """Runs main, adds it to the baseline, and returns its report."""
    program.run("run", "--tests", *flags, "--", *QUIET, *pytest_args, **variables)
    program.run("baseline", "add", "--strict", "baseline.json", program.recording)
    return json.loads(program.run("report", "--format=json", SIZES).stdout)


def messages(report):
    return {finding["code"]: finding["message"] for finding in report["findings"]}


def advised_bytes(report):
    return int(re.search(r'fits "(\d+)G"', messages(report)["fits_smaller"])[1]) * GIB


def planned(program):
    """The groups that have tests."""
    text = program.run("plan", "baseline.json", SIZES, "--json").stdout
    return [group for group in json.loads(text)["sizes"] if group["tests"]]


def passes(program, gpu, card_bytes, *pytest_args):
    gpu.set(memory_total_bytes=card_bytes + gpu.memory_reserved_bytes)
    done = program.run("run", "--", *QUIET, *pytest_args, status=None, CI_GPU_DISABLED=1)
    assert done.returncode == 0 or "out of memory" in done.stdout, done.stdout
    return done.returncode == 0


@pytest.mark.parametrize("is_packed", [False, True])
def test_the_model_suite_passes_on_each_size_that_is_advised(program, stand_in, truth, is_packed):
    gpu = stand_in.add_gpu(utilization=40)
    copy_model_suite(program.cwd)
    report = watch(program, flags=["--pack"] if is_packed else [])
    assert messages(report).keys() == {"fits_smaller"}
    assert truth.passes(card_bytes=advised_bytes(report))
    groups = [group for group in planned(program) if group["usable_bytes"]]
    assert sum(len(group["tests"]) for group in groups) == 25
    assert len(groups) > 1
    in_order = truth.test_ids()
    for group in groups:
        assert truth.passes(*sorted(group["tests"], key=in_order.index), card_bytes=group["usable_bytes"])
    assert (
        "run main once with --pack" in " ".join(program.run("plan", "baseline.json", SIZES).stdout.split())
    ) != is_packed
    if not is_packed:
        assert report["xdist_workers"] > 1
        card_bytes = gpu.memory_total_bytes - gpu.memory_reserved_bytes
        assert passes(program, gpu, card_bytes, "-n", str(report["xdist_workers"]))


def test_a_fragmenting_test_is_sized_by_what_it_held(program, stand_in):
    gpu, _ = stand_in.add_gpus(2)
    write_tests(program, HEAD + "torch.empty(1, device='cuda:1')\n" + FRAGMENTING)
    report = watch(program)
    groups = {group["tests"][0].partition("::")[2]: group for group in planned(program)}
    assert groups["test_nothing"]["name"] == "no-gpu"
    assert groups["test_small"]["name"] == "2G"  # though its process has a context on the other GPU
    assert groups["test_a_survivor_pins_a_segment"]["usable_bytes"] == advised_bytes(report)
    assert passes(program, gpu, advised_bytes(report))
    assert not passes(program, gpu, int(report["tests"][-1]["memory_need_bytes"] * 1.1))


def test_keepers_that_ran_in_two_workers_fit_their_size_in_one_process(program, stand_in):
    gpu = stand_in.add_gpu()
    write_tests(program, HEAD + KEEPERS)
    report = watch(program, "-n", "2", MEETS="1")
    assert {test["worker"] for test in report["tests"]} == {0, 1}
    (group,) = planned(program)
    assert passes(program, gpu, group["usable_bytes"])
    assert passes(program, gpu, advised_bytes(report), "-n", "2")
    assert not passes(program, gpu, int(max(test["memory_held_bytes"] for test in report["tests"]) * 1.1))


@pytest.mark.parametrize(("source", "fires"), [(CACHED, False), (LEAKING, True)], ids=["cached", "leaking"])
def test_small_leaks_are_told_from_cached_models_and_garbage(program, stand_in, source, fires):
    stand_in.add_gpu()
    write_tests(program, HEAD + source)
    message = messages(watch(program)).get("memory_left_behind", "")
    assert ("test_leaks" in message, bool(message)) == (fires, fires)


@pytest.mark.parametrize(
    ("share", "pid_offset"), [(0.75, 0), (0.9, 5_000_000)], ids=["75%", "90%, host's pids"]
)
def test_a_training_script_is_no_reservation(program, stand_in, share, pid_offset):
    stand_in.add_gpu(utilization=90)
    stand_in.set(pid_offset=pid_offset)
    program.run("run", "--interval=0.25", "--", sys.executable, "-c", TRAINING, str(share))
    assert [each.frameworks for each in program.records(HostSample) if each.frameworks] == [("torch",)]
    assert "preallocated" not in messages(program.report())
