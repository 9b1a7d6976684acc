"""The three programs of a check: ci-gpu, nvidia-smi and the workload."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ci_gpu.model.devices import Device
from ci_gpu.model.errors import UserError
from ci_gpu.model.metrics import Reading
from ci_gpu.model.records import Devices, Sample
from ci_gpu.recording.reader import open_recording
from ci_gpu.system import procfs

ROOT = Path(__file__).resolve().parents[2]
_TIMEOUT_S = 600  # the first start installs ci-gpu
_PROCESS_CPU_CLOCK = 2


class RigError(Exception):
    """A check could not be carried out."""


class Rig:
    def __init__(self, ci_gpu: Sequence[str], environ: Mapping[str, str]) -> None:
        self.ci_gpu = list(ci_gpu)
        # Defaults are what is measured, and nothing is to be exported.
        kept = ("CI_GPU_CACHE_DIR", "CI_GPU_PYTHON")
        ours = ("CI_GPU_", "CI_INFRA_", "OTEL_")
        self.environ = {k: v for k, v in environ.items() if k in kept or not k.startswith(ours)}
        with self.sampling() as sampler:
            self.device = sampler.first_device()
        self.environ["CUDA_VISIBLE_DEVICES"] = self.device.mask_value or "0"

    def smi(self, what: str, *fields: str) -> list[list[str]]:
        """Rows for the GPU under test; for a slice, its parent's."""
        uuid = self.device.parent_uuid or self.device.uuid
        query = f"--query-{what}={','.join(fields)}"
        output = _run(["nvidia-smi", query, "--format=csv,noheader,nounits", "-i", uuid], self.environ)
        return [line.split(", ") for line in output.splitlines()]

    @contextlib.contextmanager
    def sampling(self) -> Iterator["Sampler"]:
        with tempfile.TemporaryDirectory() as folder:
            sampler = Sampler(self, os.path.join(folder, "recording"))
            try:
                sampler.next_reading()
                yield sampler
            finally:
                sampler.stop()

    @contextlib.contextmanager
    def workload(self) -> Iterator["Workload"]:
        command = [sys.executable, "-m", "benchmarks.hardware.workload"]
        pipe = subprocess.PIPE
        with subprocess.Popen(
            command, stdin=pipe, stdout=pipe, text=True, cwd=ROOT, env=self.environ
        ) as process:
            try:
                workload = Workload(process)
                workload.answer()
                yield workload
            finally:
                process.kill()


class Sampler:
    def __init__(self, rig: Rig, recording: str) -> None:
        self.recording = recording
        self._rig = rig
        self._environ = rig.environ | {"CI_GPU_DIR": recording}
        self._process = subprocess.Popen([*rig.ci_gpu, "watch", str(os.getpid())], env=self._environ)

    def first_device(self) -> Device:
        devices: list[Device] = [d for found in self._records(Devices) for d in found.devices]
        for device in devices:
            if device.vendor == "nvidia":
                return device
        raise RigError("ci-gpu found no NVIDIA GPU")

    def next_reading(self) -> dict[str, Reading]:
        """The next sample, by UUID."""
        seen = len(self._records(Sample))
        deadline_s = time.monotonic() + _TIMEOUT_S
        while len(samples := self._records(Sample)) == seen:
            if self._process.poll() is not None or time.monotonic() > deadline_s:
                raise RigError("ci-gpu took no sample")
            time.sleep(0.02)
        return {reading.uuid: reading for sample in samples for reading in sample.readings}

    def pids(self) -> list[int]:
        pids = [int(name) for name in os.listdir("/proc") if name.isdecimal()]
        return [pid for pid in pids if any(p.pid == self._process.pid for p in procfs.ancestry(pid))]

    def cpu_s(self) -> float:
        """Of all its processes. The clock's id is made as clock_getcpuclockid(3) makes it."""
        return sum(time.clock_gettime(~pid << 3 | _PROCESS_CPU_CLOCK) for pid in self.pids())

    def stop(self) -> None:
        self._process.terminate()
        self._process.wait()

    def report(self) -> Any:
        self.stop()
        return json.loads(_run([*self._rig.ci_gpu, "report", "--format", "json"], self._environ))

    def _records(self, kind: type) -> list[Any]:
        try:
            segments = open_recording(self.recording)
            return [e.record for segment in segments for e in segment.entries() if isinstance(e.record, kind)]
        except UserError:  # not begun yet
            return []


class Workload:
    def __init__(self, process: subprocess.Popen[str]) -> None:
        assert process.stdin
        assert process.stdout
        self._orders = process.stdin
        self._answers = process.stdout

    def begin(self, *order: object) -> None:
        print(*order, sep="\t", file=self._orders, flush=True)

    def answer(self) -> float:
        if not (line := self._answers.readline()):
            raise RigError("the CUDA workload failed")
        return float(line)

    def do(self, *order: object) -> float:
        self.begin(*order)
        return self.answer()


def _run(command: Sequence[str], environ: Mapping[str, str]) -> str:
    done = subprocess.run(command, env=environ, capture_output=True, text=True)
    if done.returncode:
        complaint = (done.stderr or done.stdout).strip().partition("\n")[0]
        raise RigError(f"{os.path.basename(command[0])} ended with status {done.returncode}: {complaint}")
    return done.stdout
