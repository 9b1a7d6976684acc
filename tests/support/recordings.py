"""Builds recordings through the real writer. Times are seconds from the run's start.

run = Recording(devices=2).began(0.1).phase(0.2, "build")
run.samples([0, 0, 80], memory_gib=[0, 4, 4]).gap(2).samples([90], memory_gib=8).end()
segments = run.write(tmp_path / "recording")
"""

import io

from ci_gpu.analysis.build_report import report_of_totals
from ci_gpu.analysis.replay.summarizer import Summarizer
from ci_gpu.model.devices import Device, Process
from ci_gpu.model.job import Job
from ci_gpu.model.metrics import HostSample, Reading
from ci_gpu.model.records import Devices, End, Fault, Gap, Mark, MemoryReads, Processes, RunStart, Sample
from ci_gpu.model.units import GIB, NS_PER_S
from ci_gpu.recording.reader import open_recording
from ci_gpu.recording.writer import LiveSegment

START_NS = 1_767_225_600 * NS_PER_S  # 2026-01-01T00:00:00Z
JOB = Job(host="node-1", id="42", name="unit tests", url="https://ci.example/42")

QUIET_HOST = {
    "cpu_cores": 0.01,
    "cpu_throttled_percent": 0,
    "memory_bytes": GIB,
    "memory_limit_bytes": 64 * GIB,
    "memory_free_bytes": 60 * GIB,
    "disk_read_bytes_per_s": 0,
    "disk_written_bytes_per_s": 0,
    "disk_wait_percent": 0,
    "network_received_bytes_per_s": 0,
    "network_sent_bytes_per_s": 0,
}


def on(process, cores, **figures):
    """The host's figures while one process works."""
    return {"process": process, "cpu_cores": cores, "process_cores": cores, **figures}


def gpu(index=0, **fields):
    device = Device(
        f"GPU-{index}", index, "NVIDIA H100", "nvidia", "nvml", inventory={"reports_faults": True}
    )
    return device._replace(**fields)


def holder(pid, memory_gib, *ancestors, owner="job", name="python", user="ci"):
    """A process whose identity is `<pid>:1`, below those of the pids in `ancestors`."""
    lineage = tuple(f"{each}:1" for each in (pid, *ancestors))
    return Process(pid, gib(memory_gib), name, user, owner, lineage)


def gib(amount):
    return None if amount is None else round(amount * GIB)


class Recording:
    """One run. `devices` is a count or a list; other keywords are fields of `RunStart`.

    `samples` and `gap` move `now_s` on, a tick at a time. `records` is sorted by time.
    """

    def __init__(self, devices=1, *, interval_s=1, start_s=0, narrowed_by="CUDA_VISIBLE_DEVICES", **run):
        self.devices = [gpu(index) for index in range(devices)] if isinstance(devices, int) else devices
        self.interval_s = interval_s
        self.now_s = 0
        self._start_ns = START_NS + round(start_s * NS_PER_S)
        run_id = f"{self._start_ns:032x}"
        self._records = [RunStart(self._start_ns, run_id, round(interval_s * NS_PER_S), JOB)._replace(**run)]
        for vendor in dict.fromkeys(device.vendor for device in self.devices):
            listed = tuple(device for device in self.devices if device.vendor == vendor)
            self.add(Devices(self._start_ns, vendor, listed, narrowed_by))

    @property
    def records(self):
        def order(record):
            first = (RunStart, Devices, Processes)
            last = isinstance(record, HostSample) + 2 * isinstance(record, End)
            return record.time_ns, not isinstance(record, first), last

        return sorted(self._records, key=order)

    def ns(self, seconds):
        return self._start_ns + round(seconds * NS_PER_S)

    def add(self, *records):
        self._records.extend(records)
        return self

    def samples(self, utilization, memory_gib=0, total_gib=80, host=None, **figures):
        """A tick for each entry of `utilization`. Keywords are fields of `Reading`.

        Any figure may be a list, with an entry per tick, or a dict by the device's position.
        `host` has the fields in which the tick's HostSample differs from a quiet one's, or is a list of such.
        """
        for tick in range(len(utilization)):
            readings = []
            for place, device in enumerate(self.devices):
                used, total = (gib(_pick(size, tick, place)) for size in (memory_gib, total_gib))
                others = {name: _pick(value, tick, place) for name, value in figures.items()}
                readings.append(Reading(device.uuid, _pick(utilization, tick, place), used, total, **others))
            self.add(Sample(self.ns(self.now_s), tuple(readings)))
            self.now_s += self.interval_s
            if host is not None:
                fields = QUIET_HOST | (host[tick] if isinstance(host, list) else host)
                self.add(HostSample(self.ns(self.now_s), round(self.interval_s * NS_PER_S), **fields))
        return self

    def gap(self, ticks, reason="timeout"):
        for _ in range(ticks):
            self.add(Gap(self.ns(self.now_s), round(self.interval_s * NS_PER_S), reason))
            self.now_s += self.interval_s
        return self

    def reads(self, at_s, memory_gib, *repeats_s):
        used = {device.uuid: gib(_pick(memory_gib, 0, place)) for place, device in enumerate(self.devices)}
        return self.add(MemoryReads(self.ns(at_s), used, tuple(map(self.ns, repeats_s))))

    def holders(self, at_s, *processes, device=0):
        return self.add(Processes(self.ns(at_s), self.devices[device].uuid, processes))

    def mark(self, at_s, kind, name="", **fields):
        return self.add(Mark(self.ns(at_s), kind, name, **fields))

    def began(self, at_s):
        return self.mark(at_s, "began")

    def phase(self, at_s, name):
        return self.mark(at_s, "phase", name)

    def test(self, name, start_s, end_s=None, outcome="passed", pid=100, **end_fields):
        """Without `end_s`, it never ends."""
        self.mark(start_s, "test_start", name, process=f"{pid}:1")
        if end_s is not None:
            self.mark(end_s, "test_end", name, process=f"{pid}:1", outcome=outcome, **end_fields)
        return self

    def fault(
        self, at_s, blame="hardware", message="XID 79: the GPU fell off the bus", code=79, device=0, **more
    ):
        return self.add(Fault(self.ns(at_s), self.devices[device].uuid, "xid", blame, message, code, **more))

    def end(self, at_s=None, exit_status=0):
        """Leave it out for a run that was killed."""
        return self.add(End(self.ns(self.now_s if at_s is None else at_s), "stop", exit_status))

    def write(self, directory):
        """Adds a segment to the directory, and returns all of its segments."""
        write_records(directory, self.records)
        return open_recording(str(directory))


def summarize(records, *, series=False):
    """The Report of what the records measured, without a verdict or findings."""
    summarizer = Summarizer(series=series)
    for record in records:
        summarizer.add(record)
    return report_of_totals(summarizer.finish())


def rendered(module, report):
    module.write(report, text := io.StringIO())
    return text.getvalue()


def write_records(directory, records):
    def fail(message):
        raise AssertionError(message)

    segment = LiveSegment(str(directory), fail)
    for record in records:
        segment.append(record)
    segment.close()


def _pick(value, tick, place):
    while isinstance(value, list | dict):
        value = value[tick if isinstance(value, list) else place]
    return value
