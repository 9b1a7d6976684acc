"""Runs the real program in an environment of the test's own."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from ci_gpu.model.errors import UserError
from ci_gpu.model.records import Sample
from ci_gpu.recording.reader import open_recording

ROOT = Path(__file__).resolve().parents[2]
TIMEOUT_S = 60


def wait_for(condition, what="a condition", timeout_s=TIMEOUT_S):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return value


def command_line(process):
    """Empty if it has ended since it was listed."""
    try:
        return process.cmdline()
    except psutil.Error:
        return []


def need_program(name):
    """The program's path. Without it the test is skipped, except in CI, where it fails."""
    folders = [str(Path(sys.executable).parent), str(ROOT / ".tools" / "bin"), os.environ["PATH"]]
    path = shutil.which(name, path=os.pathsep.join(folders))
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return path


class Program:
    """`env` has nothing of the CI system that runs the tests. A keyword in capitals is a variable."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.recording = self.folder / "recording"
        self.bin = self.folder / "bin"  # first on PATH, for stand-in tools
        self.sysroot = self.folder / "sysroot"
        self.cwd = self.folder / "checkout"
        for path in (self.bin, self.sysroot, self.cwd, self.folder / "tmp", self.folder / "home"):
            path.mkdir(parents=True, exist_ok=True)
        self.env = {
            "PATH": f"{self.bin}:{Path(sys.executable).parent}:/usr/bin:/bin",
            "HOME": str(self.folder / "home"),
            "TMPDIR": str(self.folder / "tmp"),
            "LANG": "C.UTF-8",
            "CI_GPU_DIR": str(self.recording),
            "CI_GPU_SYSROOT": str(self.sysroot),
            "CI_GPU_INTERVAL": "0.1",
            "TEST_FOLDER": str(self.folder),  # tells this test's processes from all others
        }

    def start(self, *args, **options):
        """A variable that is None is unset."""
        variables = {name: options.pop(name) for name in list(options) if name.isupper()}
        env = {name: str(value) for name, value in (self.env | variables).items() if value is not None}
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        command = [sys.executable, "-m", "ci_gpu", *map(str, args)]
        return subprocess.Popen(command, env=env, **({"cwd": self.cwd, "text": True} | pipes | options))

    def run(self, *args, status=0, **options):
        """Runs to the end, and checks the exit status unless `status` is None."""
        return self.finish(self.start(*args, **options), status)

    def watch(self, *args, **options):
        """A sidecar on the test's own process."""
        return self.start(os.getpid(), *args, **options)

    def stop(self, process, status=0):
        process.terminate()
        return self.finish(process, status)

    def finish(self, process, status=0):
        stdout, stderr = process.communicate(timeout=TIMEOUT_S)
        assert "Traceback" not in str(stderr), stderr
        assert "internal error" not in str(stderr), stderr
        assert status in (None, process.returncode), f"exit status {process.returncode}: {stderr}"
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)

    def report(self, *args, **options):
        return json.loads(self.run("report", "--format", "json", *args, **options).stdout)

    def records(self, kind=object):
        try:
            segments = open_recording(str(self.recording))
            return [e.record for segment in segments for e in segment.entries() if isinstance(e.record, kind)]
        except UserError:
            return []

    def wait_for_record(self, kind, condition=lambda record: True):
        return wait_for(lambda: next(filter(condition, self.records(kind)), None), f"a {kind.__name__}")

    def wait_for_samples(self, count=1):
        """Waits for this many more, and returns them all."""
        wanted = len(self.records(Sample)) + count
        wait_for(lambda: len(self.records(Sample)) >= wanted, f"{wanted} samples")
        return self.records(Sample)

    def processes(self):
        """All that this test started and that still run, detached ones included."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if process.environ().get("TEST_FOLDER") == str(self.folder):
                    found.append(process)
        return found

    def probes(self):
        return [
            process for process in self.processes() if "ci_gpu.sampler.probe.main" in command_line(process)
        ]

    def close(self):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
