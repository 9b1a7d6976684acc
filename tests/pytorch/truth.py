"""Finds what tests really take of a GPU, without ci-gpu.

    copy_model_suite(folder)                     # 25 tests of whole models; see model_suite/models.py
    with Truth(folder, driver_folder) as truth:  # or the `truth` fixture, for that suite
        truth.own_bytes_alone(DOUBLE_BATCH=1)[test_id]
        truth.peaks("test_llama.py")[test_id].reserved_bytes
        truth.passes(test_id, card_bytes=8 * GIB)

Each run is a new process on a stand-in card of its own. A keyword in capitals is a variable.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from tests.support.nvidia import GIB, MIB, Nvidia
from tests.support.nvidia_driver.build import build_runtime
from tests.support.program import ROOT

MODEL_SUITE = Path(__file__).with_name("model_suite")
CONTEXT_BYTES = 520 * MIB
LARGE_CARD_BYTES = 80 * GIB


class Peaks(NamedTuple):
    """The most that a test's process held during the test, whoever allocated it."""

    live_bytes: int
    reserved_bytes: int  # with the cache; the driver shows CONTEXT_BYTES more


def copy_model_suite(folder):
    """Makes the folder a project that has the suite of whole models."""
    shutil.copytree(MODEL_SUITE, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))


class Truth:
    """Runs the tests of a folder under plain pytest, and measures them by PyTorch's own counters."""

    def __init__(self, suite_folder, driver_folder):
        nvidia = Nvidia(driver_folder)
        nvidia.set(context_bytes=CONTEXT_BYTES)
        self._gpu = nvidia.add_gpu()
        self._log = Path(driver_folder, "pytest.log")
        env = {"PATH": "/usr/bin:/bin", "HOME": str(driver_folder), "PYTHONPATH": str(ROOT)}
        env["LD_PRELOAD"] = str(build_runtime(nvidia.folder))
        env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # ci-gpu's plugin is installed here
        self._server = subprocess.Popen(
            [sys.executable, "-m", "tests.pytorch.truth_server", self._log],
            env=nvidia.install(env),
            cwd=suite_folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.communicate()

    def test_ids(self):
        """In pytest's usual order."""
        return self._run(["--collect-only"])["test_ids"]

    def own_bytes(self, *pytest_args, **variables):
        """Each test's peak above the higher of what was live before and after it, all in one process.

        cuBLAS is started first. Its workspaces stay for good, so a test that made one after its own peak
        would seem smaller by that much: 32 MiB for the main thread, and again for that of autograd.
        """
        measurements = self._measure(pytest_args, variables, starts_cublas=True)
        return {test_id: measured["own_bytes"] for test_id, measured in measurements.items()}

    def own_bytes_alone(self, **variables):
        """The same for every test of the suite, each in a process of its own."""
        return {test_id: self.own_bytes(test_id, **variables)[test_id] for test_id in self.test_ids()}

    def peaks(self, *pytest_args, **variables):
        """Each test's `Peaks`, all in one process."""
        measurements = self._measure(pytest_args, variables)
        return {test_id: Peaks(**measured["peaks"]) for test_id, measured in measurements.items()}

    def passes(self, *pytest_args, card_bytes, **variables):
        """Whether the tests pass in one process, on a card of which CUDA can use that much.

        False means that memory ran out. A failure of any other kind is raised.
        """
        if self._run(pytest_args, variables, card_bytes)["exit_status"] == 0:
            return True
        assert "out of memory" in self._log.read_text(), self._log.read_text()
        return False

    def _measure(self, pytest_args, variables, starts_cublas=False):
        answer = self._run(pytest_args, variables, starts_cublas=starts_cublas)
        assert answer["exit_status"] == 0, self._log.read_text()
        return answer["measurements"]

    def _run(self, pytest_args, variables=(), card_bytes=LARGE_CARD_BYTES, starts_cublas=False):
        self._gpu.set(memory_total_bytes=card_bytes + self._gpu.memory_reserved_bytes)
        request = {"pytest_args": pytest_args, "variables": dict(variables), "starts_cublas": starts_cublas}
        print(json.dumps(request), file=self._server.stdin, flush=True)
        answer = self._server.stdout.readline()
        assert answer, "the process that ran the tests has died"
        return json.loads(answer)
