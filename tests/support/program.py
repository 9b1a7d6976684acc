"""Runs the real program in an environment of the test's own."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from ci_gpu.cli.main import main
from ci_gpu.model.errors import UserError
from ci_gpu.model.records import Sample
from ci_gpu.recording.reader import open_recording
from ci_gpu.system import procfs
from tests.support.waiting import TIMEOUT_S, wait_for
from tests.support.warm_start.client import WarmProcess, can_start_warm, command_server, is_warm_pytest

ROOT = Path(__file__).resolve().parents[2]
# `Program.run` calls these in the test's process. `Program.start` always makes a real one.
ONLY_READ_FILES = ("report", "check", "baseline", "compare", "plan", "overview", "rank")
_KERNEL_THREADS_PARENT = 2
_PIPES = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}


def command_line(process):
    """Empty if it has ended since it was listed."""
    try:
        return process.cmdline()
    except psutil.Error:
        return []


def _is_exiting(pid):
    """Whether a process has lost its variables, which name its test, but may still have its files."""
    process = procfs.running_stat(pid)
    if process is None or process.parent_pid == _KERNEL_THREADS_PARENT:
        return False
    return not procfs.read_or_empty(pid, "cmdline")


def need_program(name):
    """The program's path. Without it the test is skipped, except in CI, where it fails."""
    folders = [str(Path(sys.executable).parent), str(ROOT / ".tools" / "bin"), os.environ["PATH"]]
    path = shutil.which(name, path=os.pathsep.join(folders))
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return path


@contextlib.contextmanager
def captured(descriptor, errors):
    """A file that gets all that is written to the descriptor."""
    original = os.dup(descriptor)
    with tempfile.TemporaryFile("a+", buffering=1, encoding="utf-8", errors=errors) as file:
        os.dup2(file.fileno(), descriptor)
        try:
            yield file
        finally:
            os.dup2(original, descriptor)
            os.close(original)


def _checked(done, status):
    assert "Traceback" not in str(done.stderr), done.stderr
    assert "internal error" not in str(done.stderr), done.stderr
    assert status in (None, done.returncode), f"exit status {done.returncode}: {done.stderr}"
    return done


class Program:
    """`env` has nothing of the CI system that runs the tests. A keyword in capitals is a variable."""

    starts_warm = False  # whether a command may be a copy; see `tests.support.warm_start`

    def __init__(self, folder):
        self.folder = Path(folder)
        self._earlier_pids = set(psutil.pids())  # looking at each one's variables would be slow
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
        return self.start_python("-m", "ci_gpu", *args, **options)

    def start_python(self, *args, **options):
        """As `start`, for a Python that runs ci-gpu in a way of its own."""
        env = self._take_environment(options)
        command = [sys.executable, *map(str, args)]
        options = {"cwd": self.cwd, "text": True} | _PIPES | options
        if self.starts_warm and can_start_warm(env, options):
            return WarmProcess(command_server(), command, env=env, **options)
        return subprocess.Popen(command, env=env, **options)

    def start_alone(self, *command):
        """Starts a job's command without ci-gpu."""
        options = {"cwd": self.cwd, "text": True} | _PIPES
        if self.starts_warm and is_warm_pytest(command, self.env) and can_start_warm(self.env, options):
            return WarmProcess(command_server(), list(command), env=self.env, **options)
        return subprocess.Popen(command, env=self.env, **options)

    def run(self, *args, status=0, **options):
        """Runs to the end, and checks the exit status unless `status` is None."""
        only_variables = all(name.isupper() for name in options)
        has_directory = (self.env | options).get("CI_GPU_DIR")  # else a command looks at who started it
        runs_no_job = args and args[0] in ONLY_READ_FILES and "--" not in args
        if runs_no_job and only_variables and has_directory:
            return self.run_in_process(*args, status=status, **options)
        return self.finish(self.start(*args, **options), status)

    def _take_environment(self, options):
        variables = {name: options.pop(name) for name in list(options) if name.isupper()}
        return {name: str(value) for name, value in (self.env | variables).items() if value is not None}

    def run_in_process(self, *args, status=0, **variables):
        """Saves the start of Python and the imports, which is most of what such a command takes."""
        argv = list(map(str, args))
        with (
            pytest.MonkeyPatch.context() as patch,
            captured(1, errors="strict") as stdout,
            captured(2, errors="backslashreplace") as stderr,
        ):
            patch.setattr(sys, "stdout", stdout)
            patch.setattr(sys, "stderr", stderr)
            patch.chdir(self.cwd)
            try:
                exit_status = main(argv, self._take_environment(variables))
            except SystemExit as usage_error:
                exit_status = usage_error.code
            stdout.seek(0)
            stderr.seek(0)
            done = subprocess.CompletedProcess(argv, exit_status, stdout.read(), stderr.read())
        return _checked(done, status)

    def watch(self, *args, **options):
        """A sidecar on the test's own process."""
        return self.start(os.getpid(), *args, **options)

    def stop(self, process, status=0):
        process.terminate()
        return self.finish(process, status)

    def finish(self, process, status=0):
        stdout, stderr = process.communicate(timeout=TIMEOUT_S)
        return _checked(subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr), status)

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
        for pid in sorted(set(psutil.pids()) - self._earlier_pids):
            with contextlib.suppress(psutil.Error, OSError):
                process = psutil.Process(pid)
                if process.environ().get("TEST_FOLDER") == str(self.folder):
                    found.append(process)
        return found

    def probes(self):
        return [
            process for process in self.processes() if "ci_gpu.sampler.probe.main" in command_line(process)
        ]

    def wait_for_no_process(self):
        """Waits until all of this test's processes have ended, and have let go of their files and locks."""
        wait_for(lambda: not self.processes(), "the end of all the test's processes")
        for pid in set(psutil.pids()) - self._earlier_pids:
            wait_for(lambda pid=pid: not _is_exiting(pid), f"the exit of process {pid}")

    def close(self):
        wait_for(lambda: not self._kill_all(), "the end of all the test's processes")

    def _kill_all(self):
        """Returns the processes that it found. One may have forked since."""
        processes = self.processes()
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.kill()
        return processes
