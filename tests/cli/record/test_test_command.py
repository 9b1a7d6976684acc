"""`ci-gpu test`, and the recipes for other runners."""

import os
import signal
import subprocess
import sys

import pytest

from ci_gpu.model.records import Mark
from ci_gpu.model.units import GIB
from tests.ci.test_options_and_docs import examples
from tests.host.test_scenarios import need_namespaces
from tests.support.program import ROOT, need_program

# Each waits for the others, so that they all have their memory at once.
HOLDER = """
import sys
from tests.pytorch.job import be_seen, tell, wait
from tests.support.nvidia import Nvidia
own, *everyone = sys.argv[1:]
Nvidia.attach().gpus[0].hold(int(own) << 30)
for stage in ("holds", "was seen"):
    tell(f"{own} {stage}")
    for other in everyone:
        wait(f"{other} {stage}")
    be_seen()
sys.exit(own == "3")
"""
ENDINGS = [("exit 0", 0, "passed"), ("exit 77", 77, "failed"), ("kill -SEGV $$", -signal.SIGSEGV, "failed")]


@pytest.mark.parametrize("has_sampler", [False, True])
@pytest.mark.parametrize(
    ("script", "status", "outcome"), [*ENDINGS, ("kill -KILL $$", -signal.SIGKILL, None)]
)
def test_it_ends_as_the_command_did_and_prints_nothing(simulated, has_sampler, script, status, outcome):
    if has_sampler:
        simulated.run("start", "--pid", os.getpid())
    done = simulated.run("test", "--", "sh", "-c", f"echo out; echo err >&2; {script}", status=status)
    assert (done.stdout, done.stderr) == ("out\n", "err\n")
    if has_sampler:
        simulated.run("stop")
        assert [(test["id"], test["outcome"]) for test in simulated.report()["tests"]] == [("sh", outcome)]
    else:
        assert not simulated.recording.exists()


def test_a_name_is_given_or_is_the_runners_and_never_an_argument(simulated):
    simulated.run("start", "--pid", os.getpid())
    simulated.run("test", "--name", " given ", "true", TEST_TARGET="//a:b")
    simulated.run("test", "true", TEST_TARGET="//a:b", TEST_SHARD_INDEX=0)
    simulated.run("test", "true", NEXTEST_BINARY_ID="crate::it", NEXTEST_TEST_NAME="adds")
    simulated.run("test", "true", "--token=secret")
    simulated.run("stop")
    names = [test["id"] for test in simulated.report()["tests"]]
    assert names == ["given", "//a:b (shard 0)", "crate::it adds", "true"]
    runners = [mark.runner for mark in simulated.records(Mark) if mark.kind == "test_start"]
    assert runners == ["bazel", "bazel", "command", "command"]


def test_tests_in_bazels_sandboxes_are_told_apart_although_their_pids_are_the_same(simulated):
    unshare = need_namespaces("--pid", "--fork", "--mount-proc")
    (simulated.bin / "linux-sandbox").symlink_to("/bin/sh")
    script = "ci-gpu test -- sh -c 'echo $PPID $CI_GPU_TEST_PROCESS'; true"
    twice = ("sh", "-c", '"$@" && "$@"', "sh", *unshare, "linux-sandbox", "-c", script)
    first, second = map(str.split, simulated.run("run", "--tests", "--", *twice).stdout.splitlines())
    assert first[0] == second[0]
    identities = [mark.process for mark in simulated.records(Mark) if mark.kind == "test_start"]
    assert identities == [first[1], second[1]]
    assert len({identity.partition(":")[0] for identity in identities}) == 2
    assert [test["outcome"] for test in simulated.report()["tests"]] == ["passed", "passed"]


def test_the_bazel_recipe_gives_no_empty_path_when_ci_gpu_is_off(program):
    (program.bin / "bazel").write_text('#!/bin/sh\nprintf "%s\\n" "$@"')
    (program.bin / "bazel").chmod(0o755)
    env = program.env | {"CI_GPU_DISABLED": "1"}
    arguments = subprocess.check_output(
        [ROOT / "integrations/bazel/test.sh"], env=env, text=True
    ).splitlines()
    assert arguments[0] == "test"
    assert [argument for argument in arguments if argument.endswith("=")] == []


def test_the_ctest_recipe_gives_each_of_several_tests_at_once_its_own_memory(program, nvidia):
    nvidia.add_gpu()
    [recipe], sizes_gib = examples("tests.md", "cmake"), (2, 3, 9)
    everyone = " ".join(map(str, sizes_gib))
    tests = [
        f"add_gpu_test(holds_{size} {sys.executable} ../holder.py {size} {everyone})" for size in sizes_gib
    ]
    head = ["cmake_minimum_required(VERSION 3.16)", "project(p NONE)", "enable_testing()"]
    (program.cwd / "CMakeLists.txt").write_text(
        "\n".join([*head, recipe.rpartition("add_gpu_test(")[0], *tests])
    )
    (program.cwd / "holder.py").write_text(HOLDER)
    subprocess.run([need_program("cmake"), "-B", "build"], cwd=program.cwd, env=program.env, check=True)
    program.run("run", "--", need_program("ctest"), "--test-dir", "build", "-j3", status=8, CI_GPU_INTERVAL=1)
    report = program.report()
    assert {(t["id"], t["memory_need_bytes"], t["memory_need_basis"]) for t in report["tests"]} == {
        (f"holds_{size}", size * GIB, "sampled") for size in sizes_gib
    }
    assert (report["verdict"]["cause"], report["verdict"]["tests"]) == ("other", ["holds_3"])
    assert report["findings"] == []
    assert (report["xdist_workers"], report["xdist_advice"]) == (None, None)
