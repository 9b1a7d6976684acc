"""Reports a recording of 24 hours, 8 GPUs and 50,000 tests. Exits 1 if a format goes over its budget.

    python -m benchmarks.long_report [--peak-reads] [--many-tests] [--formats text,json] [--keep DIR]

The recording is made up. Each test changes memory twice, which brings a new list of processes each time.
With --peak-reads it is as dense as the sampler writes while tests run, with memory read ten times a second.
With --many-tests it has ten times the tests, ten times the budget of time, and the same budget of memory.
`compare` is then measured too, with the budget of memory alone.
"""

import argparse
import math
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from ci_gpu.model.devices import Device, Process
from ci_gpu.model.job import Job
from ci_gpu.model.metrics import HostSample, Reading
from ci_gpu.model.records import Devices, End, Mark, MemoryReads, Processes, Record, RunStart, Sample
from ci_gpu.model.units import GIB, MIB, NS_PER_S
from ci_gpu.recording.reader import MAX_RECORDING_BYTES
from ci_gpu.recording.writer import LiveSegment
from ci_gpu.sampler.probe.peaks import Peaks

BUDGET_S = 15
BUDGET_BYTES = 400 * MIB
HTML_BUDGET_BYTES = 5 * MIB
DURATION_S = 24 * 3600
TESTS = 50_000
READS_PER_S = 10
START_NS = 1_767_225_600 * NS_PER_S
UUIDS = [f"GPU-{index:08x}-b952-d15c-0740-12bc14859142" for index in range(8)]
PYTEST = Process(4321, None, "python3", "ci", "job", ("4321:99000", "4300:98000", "4000:97000", "1:5"))
RESTING_BYTES = GIB
TOTAL_BYTES = 80 * GIB


def records(peak_reads: bool, tests: int, duration_s: int = DURATION_S) -> Iterator[Record]:
    """Yields the records of a job whose tests take turns on the GPUs."""
    chance = random.Random(0)
    yield RunStart(START_NS, "0" * 32, NS_PER_S, Job("benchmark"), simulated=True)
    devices = tuple(Device(uuid, index, "H100", "nvidia", "nvml") for index, uuid in enumerate(UUIDS))
    yield Devices(START_NS, "nvidia", devices, "container")
    yield from (Processes(START_NS, uuid, (PYTEST._replace(memory_bytes=RESTING_BYTES),)) for uuid in UUIDS)
    ready: list[Record] = []
    peaks = Peaks(ready.append)
    used = dict.fromkeys(UUIDS, RESTING_BYTES)
    reads = duration_s * READS_PER_S
    allocates_at_read = 1 if reads < 10 * tests else 2
    frees_at_read = 12 if reads > 12 * tests else 6
    # Tests that are too short to be seen freeing memory stay on one GPU, or the recording would pass 1 GiB.
    tests_per_turn = 1 if reads > frees_at_read * tests else 1000
    test = -1
    into_test = 0
    for read in range(reads):
        time_ns = START_NS + read * NS_PER_S // READS_PER_S
        into_test += 1
        if read * tests // reads > test:
            ready += _between_tests(time_ns, test)
            test = test + 1
            into_test = 0
        if into_test in (allocates_at_read, frees_at_read):
            uuid = UUIDS[test // tests_per_turn % len(UUIDS)]
            size_bytes = RESTING_BYTES if into_test == frees_at_read else chance.randrange(2 * GIB, 40 * GIB)
            earlier_used = used
            used = dict.fromkeys(UUIDS, RESTING_BYTES) | {uuid: size_bytes}
            for changed in (each for each in UUIDS if used[each] != earlier_used[each]):
                ready.append(Processes(time_ns, changed, (PYTEST._replace(memory_bytes=used[changed]),)))
        if read % READS_PER_S == 0:
            metrics = {uuid: _reading(uuid, used[uuid], read, chance)._asdict() for uuid in UUIDS}
            peaks.flush()
            peaks.add_to(metrics)
            ready.append(Sample(time_ns, tuple(Reading(**values) for values in metrics.values())))
            ready += [_host_sample(time_ns, chance)] if read else []
        elif peak_reads:
            peaks.add(MemoryReads(time_ns, used), has_new_processes=False)
        yield from ready
        ready.clear()
    end_ns = START_NS + duration_s * NS_PER_S
    yield _between_tests(end_ns, test)[0]
    yield End(end_ns, "stop", 0)


def _host_sample(time_ns: int, chance: random.Random) -> HostSample:
    cores = round(chance.uniform(0.5, 8), 3)
    used_bytes = chance.randrange(8 * GIB, 9 * GIB)
    traffic = (
        chance.randrange(MIB),
        chance.randrange(MIB),
        0,
        chance.randrange(9999),
        chance.randrange(9999),
    )
    memory = (used_bytes, 64 * GIB, 64 * GIB - used_bytes)
    return HostSample(time_ns, NS_PER_S, cores, None, 0, *memory, *traffic, None, "python3", cores)


def _between_tests(time_ns: int, ended: int) -> list[Mark]:
    name = "tests/kernels/test_attention.py::test_paged_attention[case-{}]"
    process = PYTEST.lineage[0]
    start = Mark(time_ns, "test_start", name.format(ended + 1), process)
    return [Mark(time_ns, "test_end", name.format(ended), process, "passed"), start][ended < 0 :]


def _reading(uuid: str, used_bytes: int, read: int, chance: random.Random) -> Reading:
    load = chance.randrange(1, 101) if used_bytes > RESTING_BYTES else 0
    metrics = (40 + load // 3, 70 + load * 5.125, TOTAL_BYTES - used_bytes, read * 20.5, 1980, (), load)
    return Reading(uuid, load, used_bytes, TOTAL_BYTES, *metrics)


def write_recording(directory: Path, job_records: Iterable[Record]) -> None:
    segment = LiveSegment(str(directory), sys.exit)
    for record in job_records:
        segment.append(record)
    segment.close()


def measure(
    format_name: str, command: list[str], output: Path, budget_s: float, budget_bytes: float = math.inf
) -> bool:
    """Runs a command, and prints what it took. `budget_bytes` is for the size of its output."""
    began_s = time.monotonic()
    with open(output, "wb") as stream:
        process = subprocess.Popen([sys.executable, "-m", "ci_gpu", *command], stdout=stream)
    _, status, usage = os.wait4(process.pid, 0)
    wall_s = time.monotonic() - began_s
    peak_bytes = usage.ru_maxrss * 1024
    if status:
        sys.exit(f"the {format_name} report failed")
    within = wall_s < budget_s and peak_bytes < BUDGET_BYTES
    within &= output.stat().st_size < budget_bytes
    print(
        f"{format_name:<19}{wall_s:6.1f} s wall{usage.ru_utime + usage.ru_stime:6.1f} s CPU"
        f"{peak_bytes / MIB:5.0f} MiB peak RSS{output.stat().st_size / MIB:7.2f} MiB written"
        f"  {'ok' if within else 'OVER BUDGET'}"
    )
    return within


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--peak-reads", action="store_true")
    parser.add_argument("--many-tests", action="store_true")
    parser.add_argument("--formats", default="text,json,markdown,csv,html")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the recording here, and reuse it")
    args = parser.parse_args()
    scale = 10 if args.many_tests else 1
    with tempfile.TemporaryDirectory() as scratch:
        directory = args.keep or Path(scratch, "recording")
        if not directory.exists():
            write_recording(directory, records(args.peak_reads or args.many_tests, TESTS * scale))
        recording_bytes = sum(path.stat().st_size for path in directory.iterdir())
        print(f"recording: {recording_bytes / MIB:.0f} MiB")
        if recording_bytes > MAX_RECORDING_BYTES:
            sys.exit("the recording is too large for a report to read all of it")
        results = []
        for name in args.formats.split(","):
            command = ["report", str(directory), "--format", name]
            budget_bytes = HTML_BUDGET_BYTES * scale if name == "html" else math.inf
            results.append(measure(name, command, Path(scratch, name), BUDGET_S * scale, budget_bytes))
        if args.many_tests and Path(scratch, "json").exists():
            for name, path in (("reports", Path(scratch, "json")), ("recordings", directory)):
                command = ["compare", str(path), str(path), "--json", "--max-time-growth=10%"]
                results.append(measure(f"compare {name}", command, Path(scratch, name), math.inf))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
