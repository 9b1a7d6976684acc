import contextlib
import os
import subprocess
from pathlib import Path

import pytest

from ci_gpu.host.cgroup import Cgroups
from tests.support.waiting import wait_for


@pytest.fixture
def idle(program, nvidia):
    """The program beside one idle GPU."""
    nvidia.add_gpu()
    program.env["CI_GPU_INTERVAL"] = "0.25"
    return program


@pytest.fixture
def neighbour(program):
    """Starts a process that is not the job's."""
    environ = {name: value for name, value in program.env.items() if name != "CI_GPU_DIR"}
    return lambda command, **variables: subprocess.Popen(
        ["sh", "-c", command], env=environ | variables, cwd=program.cwd
    )


class RealCgroups:
    """New ones below the test's own, where it may make them."""

    def __init__(self, program):
        self._program, self.folders = program, {}

    def make(self, controller, settings_v1=None, settings_v2=None):
        parent = Cgroups(os.getpid(), "/").find(controller) or pytest.skip(f"no cgroup has {controller}")
        folder = Path(parent.folder, f"ci-gpu-test-{os.getpid()}")
        try:
            folder.mkdir(exist_ok=True)
            self.folders[folder] = None
            for file, value in ((settings_v1 if parent.version == 1 else settings_v2) or {}).items():
                (folder / file).write_text(str(value))
        except OSError as error:
            pytest.skip(f"cannot make a cgroup: {error}")
        self._program.env["CI_GPU_SYSROOT"] = "/"

    def enter(self, command):
        return "".join(f"echo $$ > {folder}/cgroup.procs; " for folder in self.folders) + command

    def remove(self):
        def is_removed(folder):
            self._program.close()
            with contextlib.suppress(OSError):
                folder.rmdir()
            return not folder.exists()

        for folder in self.folders:
            wait_for(lambda folder=folder: is_removed(folder), "an empty cgroup")


@pytest.fixture
def cgroups(program):
    made = RealCgroups(program)
    yield made
    made.remove()
