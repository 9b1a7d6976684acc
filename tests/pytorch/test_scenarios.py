"""Runs each scenario on PyTorch's real allocator."""

import contextlib
import textwrap

import pytest

from tests.pytest_plugin.suite import PYTEST, run_pytest, write_tests
from tests.pytorch.job import start_server
from tests.pytorch.scenarios import BOUND, EXACT, HEALTHY, SAMPLED, SICK, Scenario, suite
from tests.support.nvidia import GIB, MIB

HEAD = "import pytest, torch\nfrom tests.pytorch.job import *\n"
OPTIONS = ("-q", "-p", "no:cacheprovider")
WITHIN_BYTES = 256 * MIB


def run(program, bench, scenario, status=0):
    if bench.nvidia:
        bench.nvidia.add_gpus(scenario.gpus)
        bench.nvidia.set(pid_offset=5_000_000 * scenario.has_host_pids, **scenario.driver)
    elif scenario.needs_simulation:
        pytest.skip("it needs the simulated driver")
    write_tests(program, HEAD + textwrap.dedent(scenario.source))
    with contextlib.ExitStack() as stack:
        if scenario.neighbour:
            of_another_job = {name: value for name, value in program.env.items() if name != "CI_GPU_DIR"}
            stack.enter_context(start_server(scenario.neighbour * bench.unit_bytes, env=of_another_job))
        command = ("run", "--tests", *scenario.flags, "--", *PYTEST, *OPTIONS, *scenario.options)
        done = program.run(*command, status=None, **scenario.variables)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def short(test_id):
    return test_id.partition("::")[2].partition("@")[0]


@pytest.mark.parametrize("scenario", [*HEALTHY, *SICK], ids=lambda scenario: scenario.name)
def test_scenario(program, bench, scenario):
    done = run(program, bench, scenario, status=int(scenario.verdict is not None))
    report = program.report()
    check_needs(report, scenario, bench)
    check_verdict(report, scenario, bench, done.stderr)
    messages = {finding["code"]: finding["message"] for finding in report["findings"]}
    unsure = {"mostly_idle"}  # true of any scenario that a busy machine stretches to a minute
    if bench.unit_bytes < GIB:
        unsure.add("fits_smaller")  # nothing may be smaller than a real GPU
    assert messages.keys() - unsure == set(scenario.findings) - unsure, messages
    for code, (named, innocent) in scenario.names.items():
        assert (named in messages[code], innocent in messages[code]) == (True, False)
    if scenario in HEALTHY:
        assert {finding["level"] for finding in report["findings"]} <= {"advice"}


def check_needs(report, scenario, bench):
    tests = {short(test["id"]): test for test in report["tests"]}
    for name, wanted in scenario.needs.items():
        need_bytes, basis = tests[name]["memory_need_bytes"], tests[name]["memory_need_basis"]
        if wanted is None:
            assert (need_bytes, basis) == (None, None), name
            continue
        size, bases = wanted
        assert basis in ([bases] if isinstance(bases, str) else bases), (name, need_bytes)
        # A lower bound may lack the context, and a server has one of its own.
        less_bytes = WITHIN_BYTES + bench.context_bytes * (basis == BOUND)
        more_bytes = WITHIN_BYTES + bench.context_bytes * (basis == SAMPLED)
        truth_bytes = size * bench.unit_bytes + bench.context_bytes
        assert -less_bytes <= need_bytes - truth_bytes <= more_bytes, name
    for name, size in scenario.owns.items():
        own_bytes = None if size is None else pytest.approx(size * bench.unit_bytes, rel=0.02)
        assert tests[name]["memory_own_bytes"] == own_bytes, name


def check_verdict(report, scenario, bench, stderr):
    verdict, wanted = report["verdict"], scenario.verdict
    if wanted is None:
        assert verdict is None
        return
    uuids = [] if wanted.device is None else [report["devices"][wanted.device]["uuid"]]
    found = (verdict["cause"], verdict["retry"], tuple(map(short, verdict["tests"])), verdict["uuids"])
    assert found == (wanted.cause, wanted.retry, wanted.tests, uuids), verdict
    says = [words for words in wanted.says if bench.nvidia or "GiB" not in words]
    assert [words for words in says if words not in verdict["message"]] == [], verdict["message"]
    assert f"ci-gpu: verdict: {wanted.cause}" in stderr.partition("ci-gpu: 1 GPU")[0]
    assert report["xdist_workers"] is None


def test_a_budget_goes_by_need(program, bench):
    source = suite([60, 2]) + "def test_loop():\n    for _ in range(100): take(0.5)\n"
    run(program, bench, Scenario("", source))

    def check(size, *, status):
        limit = f"{size * bench.unit_bytes}B"
        return program.run("check", "--max-test-memory", limit, status=status).stderr

    assert "test_0" in check(55, status=1)
    check(65, status=0)
    assert program.report()["xdist_workers"] == 1


def test_a_peak_that_an_earlier_one_hides_cannot_tell_and_names_its_cure(program, bench):
    source = "x = take(30); del x\ndef test_loop():\n    for _ in range(100): take(0.5)\n"
    limit = ("check", "--max-test-memory", f"{10 * bench.unit_bytes}B")
    run(program, bench, Scenario("", source, flags=("--no-torch-peak",)))
    assert "--no-torch-peak" in program.run(*limit, status=3).stderr
    program.run("check", "--max-test-memory", f"{35 * bench.unit_bytes}B")
    program.env["CI_GPU_DIR"] += "-exact"
    run(program, bench, Scenario("", source, gpus=0))
    program.run(*limit)


def test_the_plugin_does_not_start_cuda(program, bench):
    source = """
    def test_without_cuda(): pass
    def test_still_without(): assert not torch.cuda.is_initialized(); take(4)
    def test_peak_is_kept():
        assert torch.cuda.max_memory_allocated() == 4 * UNIT_BYTES
    """
    run(program, bench, Scenario("", source, gpus=2 if bench.nvidia else 1))
    assert {device["memory_peak_bytes"] for device in program.report()["devices"][1:]} <= {0}


def test_under_pytests_own_option_the_cache_is_not_left_by_the_job(program, bench):
    if bench.nvidia:
        bench.nvidia.add_gpu()
    write_tests(program, HEAD + suite([20, 1], "use"))
    run_pytest(program, "--ci-gpu", "-W", "ignore")
    report = program.report()
    assert [test["memory_need_basis"] for test in report["tests"]] == [EXACT, EXACT]
    assert {finding["level"] for finding in report["findings"]} <= {"advice"}
