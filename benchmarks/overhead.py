"""What ci-gpu costs, side by side with other monitors, on the simulated NVIDIA driver.

    python -m benchmarks.overhead [--seconds 120]

Exits 1 if a limit is passed. Counting system calls needs strace, and the right to trace.
"""

import argparse
import compileall
import contextlib
import itertools
import resource
import shlex
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from ci_gpu.model.records import Sample
from tests.support.nvidia import GIB, MIB, Nvidia
from tests.support.program import ROOT, Program
from tests.support.receiver import Receiver

WARM_UP_S = 8
BATCH_S = 30
NVITOP = """
import time, nvitop
nvitop.ResourceMetricCollector(nvitop.Device.all(), root_pids={1}, interval=1).activate("job")
time.sleep(1e6)
"""
JOB = """
import os, select, sys
processes, awake = map(int, sys.argv[1:])
number = next((number for number in range(1, processes) if not os.fork()), 0)
while not select.select([0], [], [], 0.5 if number < awake else None)[0]:
    pass
"""
# On MIG, vLLM's sampler starts a Python at each tick, which imports these and reads once.
VLLM_IMPORTS = (
    "import csv, dataclasses, importlib.util, json, pathlib, secrets, subprocess, urllib.request, uuid"
)
ONE_MIG_READ = """
import pynvml as n
n.nvmlInit()
for i in range(n.nvmlDeviceGetCount()):
    part = n.nvmlDeviceGetMigDeviceHandleByIndex(n.nvmlDeviceGetHandleByIndex(i), 0)
    print(n.nvmlDeviceGetUUID(part), n.nvmlDeviceGetMemoryInfo(part).used)
"""
SMI_QUERY = "--query-gpu=uuid,utilization.gpu,memory.used,memory.total,temperature.gpu,power.draw"


class Contender(Program):
    """One monitor on a driver of its own, whose GPUs a process is using."""

    def __init__(self, folder: Path, gpus: int = 8, mig: bool = False, gpm: bool = False) -> None:
        super().__init__(folder)
        self.env |= {"CI_GPU_INTERVAL": "1", "CI_GPU_SYSROOT": "/"}
        driver = Nvidia(folder / "nvidia")
        driver.install(self.env)
        self.gpus = driver.add_gpus(gpus, utilization=70, gpm=gpm)
        parts = [gpu.add_slice() for gpu in self.gpus] if mig else self.gpus
        for part in parts:
            part.hold(4 * GIB, mortal=False)  # or the stand-in would look in /proc at each read
        if mig:
            self.env["CUDA_VISIBLE_DEVICES"] = ",".join(part.uuid for part in parts)

    def launch(self, *command: str) -> "Contender":
        subprocess.Popen(command, env=self.env, cwd=self.cwd, stdout=subprocess.DEVNULL)
        return self

    def launch_sidecar(self, receiver: Receiver | None = None, *flags: str, job: str = "1 1") -> "Contender":
        """`job` is the number of the job's processes, and of those that wake at each tick."""
        self.job = subprocess.Popen([sys.executable, "-Sc", JOB, *job.split()], stdin=subprocess.PIPE)
        self.sidecar = self.start(self.job.pid, *flags, CI_GPU_ENDPOINT=receiver.url if receiver else None)
        return self

    def launch_counted_sidecar(self, receiver: Receiver, *flags: str) -> None:
        """Starts a sidecar whose `python_calls` are counted."""
        folder = self.folder / "counts"
        folder.mkdir()
        python = folder / "python"
        command = shlex.join([sys.executable, "-I", str(ROOT / "benchmarks/count_calls.py")])
        python.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        python.chmod(0o755)
        self.job = subprocess.Popen([sys.executable, "-Sc", JOB, "1", "1"], stdin=subprocess.PIPE)
        self.env |= {"CALL_COUNTS": str(folder), "CI_GPU_ENDPOINT": receiver.url}
        self.launch(str(python), "-m", "ci_gpu", str(self.job.pid), *flags)

    def python_calls(self) -> int:
        files = (self.folder / "counts").glob("[0-9]*")
        return sum(int.from_bytes(file.read_bytes(), sys.byteorder) for file in files)

    def wake_ups(self) -> int:
        """How often its threads have gone to sleep."""
        threads = [thread.id for process in self.processes() for thread in process.threads()]
        return sum(psutil.Process(thread).num_ctx_switches().voluntary for thread in threads)

    def system_calls_in(self, seconds: float) -> int:
        summary = self.folder / "strace"
        pids = [f"--attach={process.pid}" for process in self.processes()]
        options = ["-qfc", "--summary-columns=calls", f"--output={summary}"]
        with subprocess.Popen(["strace", *options, *pids]) as strace:
            time.sleep(seconds)
            strace.send_signal(signal.SIGINT)
        total_line = summary.read_text().splitlines()[-1]
        return int(total_line.split()[0])

    def close(self) -> None:
        super().close()
        if job := vars(self).pop("job", None):
            job.communicate()

    def cpu_s(self) -> float:
        """Of all threads of all its processes, by the kernel's nanosecond clock for each process."""
        return sum(time.clock_gettime((~process.pid << 3) | 2) for process in self.processes())

    def pss_mib(self) -> float:
        return sum(process.memory_full_info().pss for process in self.processes()) / MIB


def vary_load(contenders: list[Contender], stop: threading.Event) -> None:
    """Figures that never changed would compress better than real ones."""
    for step in itertools.count():
        for number, gpu in enumerate(gpu for contender in contenders for gpu in contender.gpus):
            noise = (step * 7919 + number * 104729) % 997
            gpu.set(utilization=noise % 101, power_mw=200_000 + noise * 311, temperature_c=50 + noise % 9)
            gpu.set(sm_activity=noise % 97, dram_activity=noise % 61, pcie_mib_per_s=noise)
        if stop.wait(1):
            return


def cpu_ms_per_tick(contenders: dict[str, Contender], seconds: float) -> dict[str, float]:
    stop = threading.Event()
    threading.Thread(target=vary_load, args=(list(contenders.values()), stop)).start()
    time.sleep(WARM_UP_S)
    before = {name: (contender.cpu_s(), time.monotonic()) for name, contender in contenders.items()}
    time.sleep(seconds)
    stop.set()
    return {
        name: (contender.cpu_s() - before[name][0]) * 1000 / (time.monotonic() - before[name][1])
        for name, contender in contenders.items()
    }


def cpu_ms_per_call(contender: Contender, *command: str) -> float:
    costs_ms = []
    for _ in range(10):
        before_s = children_cpu_s()
        subprocess.run(command, env=contender.env, stdout=subprocess.DEVNULL, check=True)
        costs_ms.append((children_cpu_s() - before_s) * 1000)
        time.sleep(1)
    return statistics.median(costs_ms)


def children_cpu_s() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def schedule_distance_ms(samples: list[Sample]) -> float:
    offsets_ms = [(sample.time_ns - samples[0].time_ns) / 1e6 for sample in samples]
    distances = [abs(offset - round(offset, -3)) for offset in offsets_ms]
    return statistics.quantiles(distances, n=100, method="inclusive")[98]


def start_and_stop_s(contender: Contender, receiver: Receiver) -> tuple[float, float]:
    starts = []
    stops = []
    for _ in range(7):
        launched_ns = time.time_ns()
        earlier = len(contender.records(Sample))
        contender.launch_sidecar(receiver)
        time.sleep(2)
        starts.append((contender.records(Sample)[earlier].time_ns - launched_ns) / 1e9)
        signalled_s = time.monotonic()
        contender.stop(contender.sidecar)
        stops.append(time.monotonic() - signalled_s)
    return statistics.median(starts), statistics.median(stops)


Row = tuple[str, float, float | None]


def measure_cpu(new: Callable[..., Contender], seconds: float) -> list[Row]:
    with Receiver(keep=False) as counted, Receiver(keep=False) as receiver:
        contenders = {
            "ci-gpu, 8 GPUs, export on": new().launch_sidecar(counted),
            "the same without host metrics": new().launch_sidecar(receiver, "--no-host-metrics"),
            "the same with GPM": new(gpm=True).launch_sidecar(receiver),
            "the same with 200 processes, 4 of them awake": new().launch_sidecar(receiver, job="200 4"),
            "the same with 200 processes, all awake": new().launch_sidecar(receiver, job="200 200"),
            "ci-gpu, 64 GPUs, export on": new(64).launch_sidecar(receiver),
            "ci-gpu, 8 GPUs, no endpoint": new().launch_sidecar(),
            "ci-gpu, 1 MIG slice, export on": new(1, mig=True).launch_sidecar(receiver),
            "that without host metrics": new(1, mig=True).launch_sidecar(receiver, "--no-host-metrics"),
            "nvitop's collector, 8 GPUs": new().launch(sys.executable, "-c", NVITOP),
            "gpustat -i 1, 8 GPUs": new().launch(sys.executable, "-m", "gpustat", "-i", "1"),
        }
        cpu = cpu_ms_per_tick(contenders, seconds)
        main = contenders["ci-gpu, 8 GPUs, export on"]
        main.stop(main.sidecar)
        for contender in contenders.values():
            contender.close()
    ours, without_host, with_gpm, crowded, restless, many, _, mig, bare_mig, nvitop, _ = cpu.values()
    python, bare_python = (
        cpu_ms_per_call(new(1, mig=True), sys.executable, "-c", imports + ONE_MIG_READ)
        for imports in (VLLM_IMPORTS, "")
    )
    cpu["a new Python as vLLM's, 1 MIG slice"] = python
    cpu["a new bare Python, 1 MIG slice"] = bare_python
    cpu["a new stand-in nvidia-smi, 8 GPUs"] = cpu_ms_per_call(new(), "nvidia-smi", SMI_QUERY, "--format=csv")
    samples = main.records(Sample)
    per_gpu_hour = 3600 / len(samples) / 8 / 1024
    on_disk = sum(path.stat().st_size for path in main.recording.glob("*.jsonl"))
    return [
        *((f"CPU per tick (ms): {name}", cost, None) for name, cost in cpu.items()),
        ("CPU against nvitop's collector", ours / nvitop, 0.3),
        ("The same without host metrics", without_host / nvitop, 0.2),
        ("The same with GPM", with_gpm / nvitop, None),
        ("The same with 200 processes, 4 of them awake", crowded / nvitop, 0.3),
        ("The same with 200 processes, all awake", restless / nvitop, None),
        ("CPU on MIG, export on, against a new Python as vLLM's", mig / python, None),
        ("The same without host metrics", bare_mig / python, 0.01),
        ("That against a bare Python", bare_mig / bare_python, None),
        ("CPU for 64 devices against 8", many / ours, 8),
        ("Distance from the schedule, 99th percentile (ms)", schedule_distance_ms(samples), 20),
        ("KiB per GPU-hour on disk", on_disk * per_gpu_hour, None),
        ("KiB per GPU-hour on the wire", sum(r.wire_bytes for r in counted.requests) * per_gpu_hour, None),
        ("KiB per GPU-hour before gzip", sum(r.plain_bytes for r in counted.requests) * per_gpu_hour, None),
    ]


def measure_counts(new: Callable[..., Contender]) -> list[Row]:
    """What one tick does, averaged over a batch. Unlike times, these hardly vary between hosts."""
    rows: list[Row] = []
    with Receiver(keep=False) as receiver:
        for name, flags in (("by default", ()), ("without host metrics", ("--no-host-metrics",))):
            # Tracing adds wake-ups, and counting adds system calls, so each count has a sidecar of its own.
            plain = new().launch_sidecar(receiver, *flags)
            traced = new().launch_sidecar(receiver, *flags)
            counted = new()
            counted.launch_counted_sidecar(receiver, *flags)
            time.sleep(WARM_UP_S)
            calls_before = counted.python_calls()
            wake_ups_before = plain.wake_ups()
            system_calls = traced.system_calls_in(BATCH_S)
            counts = {
                "Python calls": counted.python_calls() - calls_before,
                "System calls": system_calls,
                "Wake-ups": plain.wake_ups() - wake_ups_before,
            }
            rows += [(f"{what} per tick, {name}", count / BATCH_S, None) for what, count in counts.items()]
            for contender in (plain, traced, counted):
                contender.close()
    return rows


def measure_alone(new: Callable[..., Contender]) -> list[Row]:
    """One at a time, since PSS falls for each other Python that shares the same libraries."""
    rows: list[Row] = []
    with Receiver(keep=False) as receiver:
        for name, target, limit in (("exporting over HTTP", receiver, 45), ("with no endpoint", None, 25)):
            contender = new().launch_sidecar(target)
            time.sleep(35)  # past the first batch
            rows.append((f"PSS {name} (MiB)", contender.pss_mib(), limit))
            contender.stop(contender.sidecar)
        start_s, stop_s = start_and_stop_s(new(), receiver)
    return [*rows, ("Start to first sample (s)", start_s, 0.3), ("SIGTERM to exit (s)", stop_s, 0.3)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=120, help="a multiple of the 30 s between batches")
    seconds = parser.parse_args().seconds
    compileall.compile_dir(ROOT / "ci_gpu", quiet=1)  # as an install does
    with contextlib.ExitStack() as stack:

        def new(gpus: int = 8, mig: bool = False, gpm: bool = False) -> Contender:
            contender = Contender(Path(stack.enter_context(tempfile.TemporaryDirectory())), gpus, mig, gpm)
            stack.callback(contender.close)
            return contender

        rows = measure_cpu(new, seconds) + measure_counts(new) + measure_alone(new)
    for name, value, limit in rows:
        verdict = "" if limit is None else f"at most {limit}: {'ok' if value <= limit else 'OVER'}"
        print(f"{name:<66}{value:>9.3f}  {verdict}")
    return int(any(limit is not None and value > limit for _, value, limit in rows))


if __name__ == "__main__":
    sys.exit(main())
