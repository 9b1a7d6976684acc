"""From a fresh checkout, ci-gpu watches a suite that trains real architectures, and changes nothing in it."""

import re
import subprocess
from xml.etree import ElementTree

import pytest

from tests.ci.launcher.checkout import copy_checkout, fill_cache
from tests.pytest_plugin.suite import PYTEST, write_tests
from tests.pytorch.test_own_memory import about
from tests.pytorch.test_scenarios import WITHIN_BYTES
from tests.pytorch.truth import CONTEXT_BYTES, copy_model_suite
from tests.support.nvidia import GIB

# These run last, and take no memory.
OTHER_OUTCOMES = """
    import os, pytest
    from tests.pytorch.job import be_seen

    def test_fails(): assert 1 + 1 == 3
    def test_skips(): pytest.skip("not today")
    @pytest.mark.xfail
    def test_fails_as_expected(): raise KeyError
    def test_has_no_such_fixture(missing): pass
    def test_lasts_for_some_readings():
        if "CI_GPU_INBOX" in os.environ:
            be_seen()
"""


def run_suite(program, *wrapper):
    """Returns the ended process, and its JUnit file without what differs from run to run."""
    junit_path = program.folder / "junit.xml"
    command = [*wrapper, *PYTEST, "-q", "--tb=line", "-p", "no:cacheprovider", f"--junitxml={junit_path}"]
    done = subprocess.run(command, env=program.env, cwd=program.cwd, capture_output=True, text=True)
    junit = ElementTree.canonicalize(from_file=junit_path, exclude_attrs=["time", "timestamp"])
    junit_path.unlink()
    return done, junit


def without_duration(pytest_output):
    return re.sub(r" in [\d.]+s.*", "", pytest_output)


def test_the_figures_are_right_and_the_results_are_those_without_it(program, stand_in, receiver, truth):
    gpu = stand_in.add_gpu(utilization=40)
    copy_model_suite(program.cwd)
    write_tests(program, OTHER_OUTCOMES, "test_zz_other_outcomes.py")
    checkout = copy_checkout(program.folder / "ci-gpu")
    program.env |= {"PATH": "/usr/bin:/bin", "CI_GPU_CACHE_DIR": str(fill_cache(checkout))}
    program.env |= {"CI_GPU_ENDPOINT": receiver.url, "CI_GPU_TEST_SPANS": "1"}

    plain, plain_junit = run_suite(program)
    watched, watched_junit = run_suite(program, checkout / "scripts/ci-gpu", "run", "--tests", "--")

    assert plain.stdout.startswith("." * 25 + "FsxE.")
    assert watched.returncode == plain.returncode == 1
    assert without_duration(watched.stdout) == without_duration(plain.stdout)
    assert watched_junit == plain_junit
    peak_bytes = max(peaks.reserved_bytes for peaks in truth.peaks().values()) + CONTEXT_BYTES
    check_job(watched.stderr, receiver, gpu, peak_bytes)
    check_tests(receiver, truth)


def check_job(summary, receiver, gpu, peak_bytes):
    assert f"on average 40% utilization, peak {peak_bytes / GIB:.1f} GiB, exit 1" in summary
    assert "heaviest of 30" in summary
    (job,) = receiver.spans("ci.gpu.job")
    assert job.attributes["gpu.memory.peak"] == peak_bytes
    assert job.attributes["gpu.utilization.mean"] == 40
    assert job.attributes["process.exit.code"] == 1
    assert {sample.attributes["gpu.uuid"] for sample in receiver.events()} == {gpu.uuid}


def check_tests(receiver, truth):
    """The true need lies between need and held, and is the need where that is called exact."""
    spans = {span.attributes["test.case.name"]: span.attributes for span in receiver.spans("ci.gpu.test")}
    assert len(spans) == 30
    exact_ids = []
    owns_bytes = truth.own_bytes()
    for test_id in truth.test_ids():
        span = spans[test_id]
        assert span["ci.gpu.test.outcome"] == "passed"
        true_need_bytes = truth.peaks(test_id)[test_id].live_bytes + CONTEXT_BYTES
        assert span["gpu.memory.need"] <= true_need_bytes <= span["gpu.memory.held"], test_id
        assert span["gpu.memory.own"] == about(owns_bytes[test_id]), test_id
        if span["gpu.memory.need_basis"] == "exact":
            assert span["gpu.memory.need"] == pytest.approx(true_need_bytes, abs=WITHIN_BYTES), test_id
            exact_ids.append(test_id)
    assert "test_bert.py::TestBert::test_long_documents" in exact_ids
