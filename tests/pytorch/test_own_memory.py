"""Own memory is the same however the tests are run, and no test can tell that it is measured."""

import json
import random

import pytest

from tests.pytest_plugin.suite import PYTEST, run_pytest, write_tests
from tests.pytorch.truth import copy_model_suite
from tests.support.nvidia import GIB, MIB

HEAD = "import pytest, torch\nfrom tests.pytorch.job import *\n"
OPTIONS = ("-q", "-p", "no:cacheprovider")
WORKSPACE_BYTES = 32 * MIB


def about(true_bytes):
    """Within 2%. A test that makes one of cuBLAS's workspaces after its own peak reads that much less."""
    return pytest.approx(true_bytes, rel=0.02, abs=WORKSPACE_BYTES)


@pytest.mark.parametrize(
    "way", ["reversed", "shuffled", "a shard", "under xdist", "packed"]
)  # test_whole_models.py has the usual order
def test_own_memory_of_whole_models_is_what_each_takes_alone(program, stand_in, truth, way):
    stand_in.add_gpu()
    copy_model_suite(program.cwd)
    ids = truth.test_ids()
    arguments = {
        "reversed": ids[::-1],
        "shuffled": random.Random(1).sample(ids, len(ids)),
        "a shard": ids[1::3],
    }.get(way, ("-n2",))
    program.run("run", "--pack" if way == "packed" else "--tests", "--", *PYTEST, *OPTIONS, *arguments)
    found = {test["id"]: test["memory_own_bytes"] for test in program.report()["tests"]}
    true = truth.own_bytes()
    assert len(found) == (8 if way == "a shard" else 25)
    assert found == {test_id: about(true[test_id]) for test_id in found}
    assert sum(abs(found[test_id] - true[test_id]) > MIB for test_id in found) <= 2


NOTES_ITS_PEAKS = """
import json
from torch.cuda import max_memory_allocated, reset_peak_memory_stats

@pytest.fixture(autouse=True)
def note():
    yield
    stats = [torch.cuda.memory_stats(0), torch.cuda.memory_stats(1), torch.accelerator.memory_stats()]
    with open("seen", "a") as file:
        print(json.dumps([max_memory_allocated(), torch.cuda.memory_summary(), stats]), file=file)

@pytest.fixture(scope="class")
def shared(): take(5); return take(1)

def test_large(): take(20); take(3, 1); take(2**-11)
def test_small(): take(2); torch.cuda.empty_cache()
def test_resets(): take(30); reset_peak_memory_stats(); take(18)
def test_after(): take(1)
def test_resets_the_other(): torch.cuda.reset_peak_memory_stats("cuda:1"); take(1, 1)
class TestShared:
    def test_resets_as_an_accelerator(self, shared):
        take(7); torch.accelerator.reset_peak_memory_stats(); take(4)
    def test_resets_the_sums(self, shared): torch.cuda.reset_accumulated_memory_stats(); take(2)
def test_last(): pass
"""


def test_tests_see_every_counter_as_they_would_without_ci_gpu(program, stand_in):
    stand_in.add_gpus(2)
    write_tests(program, HEAD + NOTES_ITS_PEAKS)
    seen = program.cwd / "seen"
    run_pytest(program, "-W", "ignore")
    plain = list(map(json.loads, seen.read_text().splitlines()))
    seen.unlink()
    program.run("run", "--tests", "--", *PYTEST, *OPTIONS)
    assert list(map(json.loads, seen.read_text().splitlines())) == plain
    assert [each[0] // GIB for each in plain] == [20, 20, 18, 18, 18, 5, 5, 5]
    report = program.report()
    assert [test["memory_own_bytes"] // GIB for test in report["tests"]] == [20, 2, 30, 1, 1, 7, 2, 0]
    [fixture] = report["fixtures"]
    assert (fixture["id"], fixture["memory_kept_bytes"]) == ("test_it.py::TestShared::shared", GIB)


def test_a_reset_hides_nothing_in_the_test_that_imports_pytorch(program, stand_in):
    stand_in.add_gpu()
    source = """
        from tests.pytorch.job import take
        def test_it():
            import torch
            take(30); torch.cuda.reset_peak_memory_stats(); take(18)
    """
    write_tests(program, source)
    program.run("run", "--tests", "--", *PYTEST, *OPTIONS)
    assert [test["memory_own_bytes"] for test in program.report()["tests"]] == [30 * GIB]


def test_the_plugin_calls_nothing_of_pytorch_that_a_fixture_has_mocked(program, stand_in):
    stand_in.add_gpu()
    source = """
from unittest import mock
NAMES = "is_initialized device_count get_device_properties memory_stats_as_nested_dict".split()
NAMES += ["reset_peak_memory_stats", "empty_cache"]

@pytest.fixture(scope="class")
def mocks():
    torch.cuda.init()
    with mock.patch.multiple(torch.cuda, **dict.fromkeys(NAMES, mock.DEFAULT)) as mocks:
        yield mocks

class TestMocked:
    def test_first(self, mocks):
        take(2)
        for each in mocks.values(): each.reset_mock()
    def test_second(self, mocks):
        assert not [name for name, each in mocks.items() if each.called]
def test_later(): take(1)
"""
    write_tests(program, HEAD + source)
    program.run("run", "--pack", "--", *PYTEST, *OPTIONS)
    assert [test["memory_own_bytes"] / GIB for test in program.report()["tests"]] == [2, 0, 1]


def test_a_test_is_on_the_devices_where_it_allocated(program, stand_in):
    gpus = stand_in.add_gpus(3)
    source = """
@pytest.fixture(scope="module")
def model(): return take(20, 0)
def test_on_all(): take(1, 0); take(2, 1); take(1, 2)
def test_beside_a_larger_fixture(model): use(2, 2)
def test_on_one(): use(1, 1)
def test_on_none(): be_seen()
"""
    write_tests(program, HEAD + source)
    program.run("run", "--tests", "--", *PYTEST, *OPTIONS)
    numbers = {gpu.uuid: number for number, gpu in enumerate(gpus)}
    *used, unused = program.report()["tests"]
    assert [numbers[test["uuid"]] for test in used] == [1, 2, 1]
    devices = [sorted(map(numbers.get, test["memory_needs_bytes"] or [test["uuid"]])) for test in used]
    assert devices == [[0, 1, 2], [0, 2], [1]]
    assert (unused["memory_own_bytes"], unused["memory_need_bytes"], unused["memory_needs_bytes"]) == (
        0,
        0,
        None,
    )
