"""Drives the live export in this process, on a clock that the test moves."""

from ci_gpu.export.exporter import Exporter
from ci_gpu.export.flush import Flusher
from ci_gpu.export.options import wire_options
from ci_gpu.model.devices import Device
from ci_gpu.model.job import Job
from ci_gpu.model.metrics import Reading
from ci_gpu.model.records import Devices, End, Gap, Mark, RunStart, Sample
from ci_gpu.model.units import GIB, NS_PER_S
from ci_gpu.recording.checkpoint import read_delivery
from ci_gpu.recording.reader import Segment
from ci_gpu.recording.writer import LiveSegment
from ci_gpu.settings.declarations import Settings
from ci_gpu.system.clock import Clock
from tests.support.waiting import TIMEOUT_S

START_NS = 1_800_000_000 * NS_PER_S
RUN_ID = "0123456789abcdef" * 2
SECRET = "hunter2-s3cret"


def uuid(index):
    return f"GPU-{index:08}-1111-2222-3333-444444444444"


def at(seconds):
    return START_NS + round(seconds * NS_PER_S)


def seconds(time_ns):
    return (time_ns - START_NS) / NS_PER_S


class SetClock(Clock):
    """Real time, plus the seconds that the test has let pass."""

    skipped_ns = 0

    def now_ns(self):
        return super().now_ns() + self.skipped_ns


class Rig:
    """`live=False` records a run that had nowhere to send to. Other keywords are settings."""

    def __init__(self, directory, environ=None, devices=2, parent=None, job=None, live=True, **settings):
        self.settings, self.environ = Settings(**settings), environ or {}
        self.warnings = []
        self.clock = SetClock()
        self.now_s = 0
        self.uuids = [uuid(index) for index in range(devices)]
        self.segment = LiveSegment(str(directory), self.warnings.append)
        wire = wire_options(self.settings, self.environ, self.warnings.append)
        arguments = (self.segment, self.settings, self.environ, self.clock, self.warnings.append)
        self.export = Exporter(*arguments) if live else None
        self.add(RunStart(START_NS, RUN_ID, NS_PER_S, job or Job("node-1"), parent, wire))
        inventory = {"driver_version": "580.1", "power_limit_w": 700.0, "vgpu": False}
        listed = [
            Device(u, i, "NVIDIA H100", "nvidia", "nvml", inventory=inventory)
            for i, u in enumerate(self.uuids)
        ]
        self.add(Devices(START_NS, "nvidia", tuple(listed), "CUDA_VISIBLE_DEVICES"))

    def add(self, record):
        self.segment.append(record)
        if self.export:
            self.export.notice(record)

    def skip(self, duration_s):
        self.now_s += duration_s
        self.clock.skipped_ns += round(duration_s * NS_PER_S)

    def sample(self, count=1, **figures):
        usual = Reading("", 50.0, GIB, 80 * GIB, 55.0, 300.5)._replace(**figures)
        for _ in range(count):
            self.add(Sample(at(self.now_s), tuple(usual._replace(uuid=u) for u in self.uuids)))
            self.skip(1)

    def gap(self, count=1, reason="timeout", uuids=()):
        for _ in range(count):
            self.add(Gap(at(self.now_s), NS_PER_S, reason, tuple(uuids)))
            self.skip(1)

    def mark(self, kind, name, offset_s=-0.5, **fields):
        self.add(Mark(at(self.now_s + offset_s), kind, name, **fields))

    def finish(self, timeout_s=TIMEOUT_S, exit_status=0):
        self.add(End(at(self.now_s), "stop", exit_status))
        if self.export:
            self.export.finish(timeout_s)

    def on_disk(self):
        """The delivery as another process sees it."""
        return read_delivery(Segment(self.segment.path))

    def flush(self, environ=None, **settings):
        flusher = Flusher(Settings(**settings), environ or {}, Clock(), self.warnings.append, TIMEOUT_S)
        return flusher.flush(Segment(self.segment.path))[1]


def sampled_seconds(receiver, index=0):
    return sorted(seconds(e.time_ns) for e in receiver.events() if e.attributes["gpu.uuid"] == uuid(index))
