"""The manual's recipe for Bazel, on the real Bazel and in its sandbox."""

import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from tests.support.nvidia import GIB
from tests.support.program import ROOT, need_program
from tests.support.waiting import TIMEOUT_S

# `sh_test` and the Java toolchains need rules that Bazel would download. So the workspace has its own rule
# for tests, and replaces the repositories that every build loads with one that is empty.
FILES = {
    "WORKSPACE": "",
    "script_test.bzl": """
def _write_script(ctx):
    ctx.actions.write(ctx.outputs.executable, "#!/bin/sh\\n" + ctx.attr.script, is_executable = True)

script_test = rule(_write_script, test = True, attrs = {"script": attr.string()})
""",
    "BUILD": """
load(":script_test.bzl", "script_test")

script_test(name = "matmul", script = "[ $CUDA_VISIBLE_DEVICES = 0 ] && $WORK 2")
script_test(name = "broken", script = "exit 3")
script_test(name = "sharded", script = "touch $TEST_SHARD_STATUS_FILE", shard_count = 2)
""",
    ".bazelignore": "empty",
    "empty/WORKSPACE": "",
    "empty/java/BUILD": "",
    "empty/java/repositories.bzl": "def rules_java_dependencies(): pass\ndef rules_java_toolchains(): pass\n",
    "empty/toolchains/BUILD": "",
    "empty/toolchains/jdk_build_file.bzl": "JDK_BUILD_TEMPLATE = ''",
    "empty/toolchains/local_java_repository.bzl": "def local_java_repository(**_): pass\n",
    # It holds memory until the sampler has read the device twice more.
    "work.py": """
import sys
from tests.support.nvidia import GIB, Nvidia
from tests.support.waiting import wait_for

nvidia = Nvidia.attach()
nvidia.gpus[0].set(memory_used_bytes=int(sys.argv[1]) * GIB)
reads = nvidia.calls("nvmlDeviceGetMemoryInfo")
wait_for(lambda: nvidia.calls("nvmlDeviceGetMemoryInfo") > reads + 4)
""",
}
# With --batch, Bazel leaves no server running. The sandbox would hide a checkout of ci-gpu that is in /tmp.
CONFIGURATION = """
startup --batch --install_base={install_base} --output_user_root={folder}/bazel
startup --server_javabase={prefix}/lib/jvm --host_jvm_args=-XX:TieredStopAtLevel=1
common --noenable_bzlmod --experimental_repository_disable_download
common --override_repository=rules_java_builtin=%workspace%/empty
common --repo_env=BAZEL_DO_NOT_DETECT_CPP_TOOLCHAIN=1
test --spawn_strategy=linux-sandbox --local_test_jobs=1 --test_output=errors
test --test_env=WORK="{python} {folder}/checkout/work.py" --test_env=SIMULATED_NVIDIA_STATE
test --sandbox_writable_path={folder}/nvidia
test --sandbox_add_mount_pair={root}
"""


def copy_install_base(prefix, folder):
    """Copies Bazel's helpers from the package, since those that Bazel unpacks do not find their libraries.

    Bazel dates its files ten years ahead as it unpacks them, and the package's dates are too near by now.
    """
    [packaged] = [path for path in (prefix / "share/bazel/install").iterdir() if path.is_dir()]
    install_base = shutil.copytree(packaged, folder / packaged.relative_to(prefix))
    (folder / "lib").symlink_to(prefix / "lib")
    ahead_s = time.time() + 10 * 365 * 24 * 3600
    for path in install_base.rglob("*"):
        os.utime(path, (ahead_s, ahead_s))
    return install_base


@pytest.fixture
def _recording_in_tmp(program):
    """The sandbox hides /tmp, where recordings are by default, except for the workspace's folder."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        program.env["CI_GPU_DIR"] = folder
        yield


@pytest.mark.timeout(6 * TIMEOUT_S)
@pytest.mark.usefixtures("_recording_in_tmp")
def test_the_manuals_recipe_records_each_test(program, nvidia, network):
    nvidia.add_gpu(utilization=60)
    bazel = Path(need_program("bazel")).resolve()
    (program.bin / "bazel").symlink_to(bazel)
    prefix = bazel.parents[1]
    install_base = copy_install_base(prefix, program.folder / "conda")
    configuration = CONFIGURATION.format(
        folder=program.folder,
        prefix=prefix,
        install_base=install_base,
        python=need_program("python"),
        root=ROOT,
    )
    for name, text in (FILES | {".bazelrc": configuration}).items():
        (program.cwd / name).parent.mkdir(parents=True, exist_ok=True)
        (program.cwd / name).write_text(text)
    program.env["CUDA_VISIBLE_DEVICES"] = "0"

    command = [*network.prefix, ROOT / "integrations/bazel/test.sh"]
    done = subprocess.run(
        command, env=program.env, cwd=program.cwd, capture_output=True, text=True, timeout=5 * TIMEOUT_S
    )
    assert done.returncode == 3, done.stdout + done.stderr  # Bazel's status for a failed test
    report = program.report()
    assert {test["id"]: test["outcome"] for test in report["tests"]} == {
        "//:matmul": "passed",
        "//:broken": "failed",
        "//:sharded (shard 0)": "passed",
        "//:sharded (shard 1)": "passed",
    }, done.stdout + done.stderr
    [matmul] = [test for test in report["tests"] if test["id"] == "//:matmul"]
    assert matmul["memory_peak_bytes"] == 2 * GIB
    assert report["verdict"]["tests"] == ["//:broken"]
