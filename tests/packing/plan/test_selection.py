"""A group of a plan loses no test, and is selected also when nothing is sampled."""

import json
import shlex
import subprocess
import sys

import pytest

from tests.ci.buildkite.agent import Job
from tests.ci.github.runner import Runner
from tests.packing.suite import PYTEST, pack, write
from tests.support.program import ROOT

SKIPPING = """
@pytest.mark.skipif(True, reason="no GPU")
def test_marked(): pass
def test_in_its_body(): pytest.skip("no GPU")
def test_passes(): pass
def test_new(): pytest.skip("no GPU")
@pytest.mark.xfail
def test_known_bug(): assert False
"""
LOST = [
    "gpu/test_below.py::test_it",
    "test_a.py::test_it",
    "test_b.py::test_it[1]",
    "test_it.py::test_in_its_body",
    "test_it.py::test_marked",
]
UNLOST = ["test_it.py::test_passes", "test_it.py::test_known_bug", "test_it.py::test_removed"]
TWO_TESTS = "def test_in(): pass\ndef test_out(): assert False"
RUN_PYTEST = f"{sys.executable} -m pytest -q -p no:cacheprovider"


def write_plan(program, name, tests, kind="sizes", **keys):
    plan = {"format": 1, "kind": "ci-gpu plan", "sizes": [], "shards": [], **keys}
    plan[kind] = [{"name": name, "tests": tests}]
    (program.cwd / "plan.json").write_text(json.dumps(plan))
    return "--plan=plan.json", f"--plan-group={name}"


def write_skipping_suite(program):
    write(program, SKIPPING)
    # xdist tells its controller only once of skips that come from the same line.
    (program.cwd / "helper.py").write_text("import pytest\ndef need(): pytest.importorskip('no_such_gpu')")
    for name in ("test_0.py", "test_a.py", "test_b.py"):
        write(program, "import helper; helper.need()", name)
    (program.cwd / "gpu").mkdir()
    write(program, "pytest.importorskip('no_such_gpu')", "gpu/conftest.py")
    write(program, "def test_it(): pass", "gpu/test_below.py")


@pytest.mark.parametrize(("group", "workers"), [("no-gpu", "0"), ("L4", "2")])
def test_a_moved_test_that_is_skipped_fails_its_group(program, group, workers):
    write_skipping_suite(program)
    done = pack(program, "-n", workers, flags=write_plan(program, group, LOST + UNLOST), status=1)
    named = done.stderr.partition("so no job runs them:")[2].partition("ci-gpu:")[0]
    assert named.split() == LOST
    assert f'the group "{group}" fails' in done.stderr
    assert "ci-gpu plan --keep" in done.stderr


PARTLY_RUN = """
import unittest
def test_calls_xfail(): pytest.xfail("no GPU")
@pytest.mark.xfail(True, reason="no GPU", run=False)
def test_not_run(): pass
class TestSub(unittest.TestCase):
    def test_it(self):
        with self.subTest("cuda"): self.skipTest("no GPU")
@pytest.mark.parametrize("kind", ["fp32", "fp16"])
def test_kinds(kind): pass
"""


def test_expected_failures_and_subtests_are_lost_too_and_a_missing_parameter_is_named(program):
    write(program, PARTLY_RUN)
    lost = [f"test_it.py::{name}" for name in ("TestSub::test_it", "test_calls_xfail", "test_not_run")]
    others = [f"test_it.py::{name}" for name in ("test_kinds[fp16]", "test_kinds[bf16]", "test_removed")]
    flags = write_plan(program, "no-gpu", lost + others, rest_reasons={})
    stderr = pack(program, "-n", "0", "-k", "not fp16", flags=flags, status=1).stderr
    lists = [part.partition("ci-gpu:")[0].split() for part in stderr.split("no job runs them:")[1:]]
    assert lists == [lost, ["test_it.py::test_kinds[bf16]"]]


def test_a_group_whose_only_file_skips_itself_is_not_empty(program):
    write_skipping_suite(program)
    pack(program, flags=write_plan(program, "no-gpu", ["test_a.py::test_it"]), status=1)


@pytest.mark.parametrize(("group", "kind"), [("rest", "sizes"), ("1", "shards")])
def test_on_the_baselines_own_machine_a_test_may_skip(program, group, kind):
    write_skipping_suite(program)
    assert "fails" not in pack(program, flags=write_plan(program, group, LOST + UNLOST, kind)).stderr


@pytest.fixture
def two_tests(program):
    (program.cwd / "test_it.py").write_text(TWO_TESTS)
    program.env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # so that the installed plugin does not select
    return write_plan(program, "L4", ["test_it.py::test_in"])


@pytest.mark.parametrize("flag", ["--disabled", "--no-tests"])
def test_run_selects_without_measuring(program, two_tests, flag):
    assert "1 passed, 1 deselected" in program.run("run", flag, *two_tests, "--", *PYTEST).stdout
    assert bool(list(program.recording.glob("*.jsonl"))) == (flag != "--disabled")


def test_a_disabled_action_selects(program, two_tests):
    runner = Runner(program)
    main = runner.main(disabled="true", plan="plan.json", plan_group="L4")
    assert runner.shell(RUN_PYTEST).status == 0
    assert "CI_GPU_INBOX" not in runner.env
    assert runner.post(main).status == 0


def test_a_disabled_buildkite_plugin_selects(program, two_tests):
    job = Job(program, ROOT / "buildkite-hooks/hooks")
    assert job.begin(disabled=True, plan="plan.json", plan_group="L4") == (0, "")
    assert job.command(RUN_PYTEST).status == 0
    assert "CI_GPU_INBOX" not in job.env
    assert job.end().status == 0


def test_disabled_docker_args_carry_the_plan_and_no_inbox(program, two_tests):
    assert program.run("docker-args", "--disabled").stdout == ""
    flags = [
        word.split("=", 1)
        for word in shlex.split(program.run("docker-args", "--disabled", *two_tests).stdout)
    ]
    on_host = {value.split(":")[1]: value.split(":")[0] for flag, value in flags if flag == "--volume"}
    variables = dict(value.split("=", 1) for flag, value in flags if flag == "--env")
    assert variables.keys() == {"PYTHONPATH", "CI_GPU_PLAN", "CI_GPU_PLAN_GROUP"}
    env = {name: on_host.get(value, value) for name, value in variables.items()}
    command = [*shlex.split(RUN_PYTEST), "-p", "ci_gpu_pytest"]
    env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    done = subprocess.run(command, env=env, cwd=program.cwd, capture_output=True, text=True)
    assert "1 passed, 1 deselected" in done.stdout
