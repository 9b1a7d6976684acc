"""Packing on PyTorch's real allocator, which keeps what a test has freed."""

import textwrap
from itertools import pairwise

import pytest

from tests.packing.suite import summary
from tests.pytest_plugin.suite import PYTEST, write_tests
from tests.pytorch.test_scenarios import WITHIN_BYTES
from tests.pytorch.truth import copy_model_suite
from tests.support.nvidia import GIB

PACKED = ("run", "--pack", "--baseline", "baseline.json", "--", *PYTEST, "-q", "-p", "no:cacheprovider")
NOTES_REFUSALS = """
def pytest_sessionfinish(session):
    if hasattr(session.config, "workerinput"):
        import torch
        with open("refusals", "a") as file:
            print(torch.cuda.memory_stats().get("num_ooms", 0), file=file)
"""

SUITE = """
import pytest, torch
from tests.packing.job import meet
from tests.pytorch.job import *

@pytest.fixture(scope="session")
def model():
    return take(8)

@pytest.mark.parametrize("n", range(2))
def test_with_model(model, n):
    use(2)
    if "PACKS" in os.environ:
        meet("both", 2)

@pytest.mark.parametrize("n", range(4))
def test_large(n):
    if "PACKS" in os.environ:
        meet("both", 2)
    cycle = [take(45)]
    cycle.append(cycle)
    be_seen()
"""


def test_workers_give_back_caches_and_garbage_and_each_test_keeps_its_own_need(program, bench):
    if bench.nvidia:
        bench.nvidia.add_gpu()
    write_tests(program, textwrap.dedent(SUITE))
    program.run(*PACKED)
    program.run("baseline", "add", "--strict", "baseline.json", program.recording)
    program.env["CI_GPU_DIR"] = str(program.folder / "packed")
    program.run(*PACKED, "-n", "2", PACKS=1)
    report = program.report("--baseline", "baseline.json")
    assert [test["packing"] for test in report["tests"]] == ["beside"] * 6
    for test in report["tests"]:
        own_bytes = (45 if "large" in test["id"] else 10) * bench.unit_bytes + bench.context_bytes
        assert abs(test["memory_need_bytes"] - own_bytes) < WITHIN_BYTES
        assert test["memory_held_bytes"] < own_bytes + 8 * bench.unit_bytes + WITHIN_BYTES
    assert {finding["code"] for finding in report["findings"]} <= {"fits_smaller", "mostly_idle"}
    assert report["baseline"]["change_count"] == 0


def pack_again(program, *args):
    """Adds the last run to the baseline, and packs by it. Gives the new run's tests, and its refusals."""
    program.run("baseline", "add", "--strict", "baseline.json", program.env["CI_GPU_DIR"])
    program.env["CI_GPU_DIR"] += "-again"
    (program.cwd / "refusals").write_text("")
    program.run(*PACKED, *args)
    refusals = sum(map(int, (program.cwd / "refusals").read_text().split()))
    return program.report()["tests"], refusals


def end_s(test):
    return test["start_s"] + test["duration_s"]


def test_whole_models_are_refused_nothing_from_their_second_packed_run_on(request, program, stand_in):
    """The card holds the largest test and what another worker keeps, but no two large tests."""
    stand_in.add_gpu().set(memory_total_bytes=12 * GIB)
    copy_model_suite(program.cwd)
    (program.cwd / "conftest.py").write_text(NOTES_REFUSALS)
    program.run(*PACKED, "-n2")
    for _ in range(4 if request.config.getoption("long") else 1):
        tests, refusals = pack_again(program, "-n2")
        assert (len(tests), refusals) == (25, 0)
        assert any(later["start_s"] < end_s(test) - 0.01 for test, later in pairwise(tests))
        assert sum(sorted(test["memory_held_bytes"] for test in tests)[-2:]) > 12 * GIB


GROWING = """
import time, pytest, torch
from tests.pytorch.job import take

@pytest.mark.parametrize("n", range(4))
def test_growing_sequences(n):
    for size in range(10, 14):  # no freed block is large enough for the next, so 46 GiB are reserved
        scores = take(size)
        time.sleep(0.1)
        del scores
"""


def test_a_test_is_booked_with_the_cache_that_it_builds_up(program, stand_in):
    stand_in.add_gpu()
    write_tests(program, GROWING)
    (program.cwd / "conftest.py").write_text(NOTES_REFUSALS)
    program.run(*PACKED)
    tests, refusals = pack_again(program, "-n2")
    assert refusals == 0
    assert [test["booked_need_bytes"] // GIB for test in tests] == [pytest.approx(46, abs=1)] * 4


LARGE_THEN_SMALL = """
import pytest, torch
from tests.packing.job import meet
from tests.pytorch.job import *

def test_large():
    use(60)

@pytest.mark.parametrize("n", range(4))
def test_small(n):
    use(2)
    if "PACKS" in os.environ:
        meet("both", 2)
"""


def test_a_baseline_that_was_never_packed_books_no_earlier_tests_cache(program, stand_in):
    stand_in.add_gpu()
    write_tests(program, LARGE_THEN_SMALL)
    (program.cwd / "conftest.py").write_text(NOTES_REFUSALS)
    program.run("run", "--tests", "--", *PYTEST)
    program.env["PACKS"] = "1"
    tests, refusals = pack_again(program, "-n2")
    assert refusals == 0
    assert sorted(test["booked_need_bytes"] // GIB for test in tests) == [2, 2, 2, 2, 60]


HIDDEN = """
import pytest, torch
from tests.packing.job import events, meet, note, wait_until
from tests.pytorch.job import take

def is_refused():
    meet("both", 2)
    try:
        take(60)
    except torch.OutOfMemoryError:
        note("refused")
        return True
    return False

@pytest.mark.ci_gpu(need="31GiB")
def test_crowd():
    weights = take(30)
    meet("both", 2)
    wait_until(lambda: any(each["event"] == "refused" for each in events()))

@pytest.mark.ci_gpu(need="2GiB")
def test_wrong():
    if is_refused():
        %s
    assert 1 == 2
"""


@pytest.mark.parametrize("way", ["pytest.skip()", "return"], ids=["a skip", "a fallback"])
def test_a_refusal_that_a_test_hides_still_earns_it_a_run_alone(program, stand_in, way):
    stand_in.add_gpu()
    write_tests(program, HIDDEN % way)
    done = program.run(*PACKED, "-n2", status=1)
    assert "1 failed, 1 passed" in done.stdout
    assert "assert 1 == 2" in done.stdout


IDLE_CONTEXT = """
import pytest, torch
from tests.packing.job import meet, wait_until, waiting
from tests.pytorch.job import be_seen, take

def start():
    take(0.001)
    meet("both", 2)

@pytest.mark.ci_gpu(need="2GiB")
class TestOther:
    def test_first(self): start()
    @pytest.mark.ci_gpu(alone=True)
    def test_waits(self): pass

@pytest.mark.ci_gpu(need="2GiB")
class TestGrown:
    def test_it(self):
        start()
        wait_until(waiting)
        be_seen()
        take(78.4)
"""


def test_the_verdict_says_when_only_idle_workers_contexts_were_in_the_way(program, stand_in):
    stand_in.add_gpu()
    write_tests(program, IDLE_CONTEXT)
    done = program.run(*PACKED, "-n2", "--dist=loadscope", status=1)
    assert "Only the contexts of idle workers were in its way" in summary(done)
