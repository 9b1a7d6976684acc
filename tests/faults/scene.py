"""A real job with a real sidecar, and the five promises that must hold whatever befalls them."""

import contextlib
import json
import resource
import subprocess
import sys
import time

import psutil

from ci_gpu.cli.main import main
from ci_gpu.model.records import End, Gap, RunStart, Sample
from tests.support.nvidia import GIB, MIB
from tests.support.program import captured
from tests.support.waiting import wait_for

SECRET = "s3cr3t-0f-th3-j0b"
JOB = ["sh", "-c", 'echo started; read -r line; echo "$line"; exit 7', SECRET]
FORMATS = ("json", "text", "markdown", "html", "csv")
# No figure is ever 0, so a 0 in any output is invented.
TRUTH = {"utilization": 63, "memory_used_bytes": 3 * GIB, "temperature_c": 55, "power_w": 250}
FIGURES = {"utilization": 63, "memory_used_bytes": 3 * GIB, "temperature_c": 55, "power_mw": 250_000}
SLICE_BYTES = 2 * GIB
# On each of ci-gpu's processes, in every case.
CAPS = {resource.RLIMIT_DATA: 300 * MIB, resource.RLIMIT_CPU: 30}
STREAMS = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
STREAMS["errors"] = "replace"  # SIGTERM can cut a summary that has filled its pipe, in mid-character


class Scene:
    """Two GPUs are the job's and one is a neighbour's. `mode` is "watch" or "run"."""

    def __init__(self, program, nvidia, receiver, mode, rng):
        self.program, self.nvidia, self.receiver, self.mode, self.rng = program, nvidia, receiver, mode, rng
        self.gpus = nvidia.add_gpus(2, **FIGURES)
        self.neighbours = [nvidia.add_gpu(utilization=99, memory_used_bytes=9 * GIB).uuid]
        nvidia.delay("nvml*", 0.002)  # as a quick real driver
        self.prefix = []  # a program that runs ci-gpu
        self.killed = False  # whether the sidecar had SIGKILL
        self.recorded = True  # whether the disk took the whole recording
        self.intact = True  # whether the recording is as the sidecar left it
        self.uses_the_tool = False
        self.outcome = ("input\n", 7)  # the job's stdout and exit status
        self.stdout, self.stderr = None, ""
        program.env |= {
            "CUDA_VISIBLE_DEVICES": ",".join(gpu.uuid for gpu in self.gpus),
            "CI_GPU_ENDPOINT": receiver.url,
            "CI_GPU_HEADERS": f"authorization=Bearer {SECRET}",
            "CI_GPU_BATCH_INTERVAL": "0.3",
            "DEPLOY_KEY": SECRET,
        }

    def use_the_tool(self):
        self.nvidia.remove("libnvidia-ml.so.1")
        self.uses_the_tool = True

    def launch(self):
        """Returns as soon as the sidecar's process is there."""
        if self.mode == "watch":
            self.job = self._start(JOB)
            self.watch = self._start_ci_gpu(str(self.job.pid))
            self.sidecar = psutil.Process(self.watch.pid)
        else:
            self.job = self._start_ci_gpu("run", "--", *JOB)
            children = wait_for(psutil.Process(self.job.pid).children, "the sidecar")
            self.sidecar = min(children, key=lambda child: (child.create_time(), child.pid))

    def _start_ci_gpu(self, *args):
        if self.prefix:
            return capped(self._start([*self.prefix, sys.executable, "-m", "ci_gpu", *args]))
        return capped(self.program.start(*args, **STREAMS))

    def _start(self, command):
        return subprocess.Popen(command, env=self.program.env, cwd=self.program.cwd, text=True, **STREAMS)

    def wait_for_the_job(self):
        assert self.job.stdout.readline() == "started\n"

    def begin(self):
        self.launch()
        self.wait_for_the_job()

    def begin_sampling(self):
        """Returns at a moment that the seed chooses."""
        self.begin()
        self.program.wait_for_samples(2)
        time.sleep(self.rng.uniform(0, 0.3))

    def wait_for_gap(self, reason):
        return self.program.wait_for_record(Gap, lambda gap: gap.reason == reason)

    def wait_for_recovery(self):
        since_ns = self.program.records()[-1].time_ns

        def is_whole(sample):
            return sample.time_ns > since_ns and [r.status for r in sample.readings] == [None, None]

        self.program.wait_for_record(Sample, is_whole)

    def kill_sidecar(self):
        self.sidecar.kill()
        self.killed = True

    def let_the_job_end(self):
        if self.stdout is None:
            self.stdout, self.stderr = self.job.communicate("input\n", timeout=60)

    def read(self, *command, status=0):
        """Runs a command on the recording."""
        process = self.program.start(*command, CI_GPU_ENDPOINT=self.receiver.url)
        return self.program.finish(capped(process), status)

    def flush(self, is_thorough):
        """Returns its stderr. Only a thorough check pays for a process that loads OpenTelemetry anew."""
        if is_thorough:
            return self.read("flush").stderr
        with captured(2, errors="backslashreplace") as stderr, contextlib.redirect_stderr(stderr):
            status = main(["flush"], self.program.env | {"CI_GPU_ENDPOINT": self.receiver.url})
            stderr.seek(0)
            text = stderr.read()
        assert (status, "internal error" in text) == (0, False), text
        return text

    def reports(self, is_thorough):
        """The JSON report comes first."""
        if not is_thorough:
            return [self.program.run("report", "--format", "json").stdout]
        return [self.read("report", "--format", form).stdout for form in FORMATS]

    def end(self, timeout_s):
        with contextlib.suppress(psutil.NoSuchProcess):
            self.sidecar.terminate()
        wait_for(lambda: has_ended(self.sidecar), "the sidecar to end after SIGTERM", timeout_s)
        self.let_the_job_end()
        if self.mode == "watch":
            done = self.program.finish(self.watch, None if self.killed else 0)
            assert done.stdout == ""
            self.stderr += done.stderr

    def check_promises(self, is_thorough=False):
        """A thorough check flushes and reports in capped processes, and searches every format for leaks."""
        self.check_the_job_is_unharmed()
        self.nvidia.release()
        self.receiver.always = None
        reports = []
        if self.recorded and self.program.records(RunStart):
            self.stderr += self.flush(is_thorough)
            reports = self.reports(is_thorough)
            self.check_unknown_is_not_zero(json.loads(reports[0]))
        elif self.recorded:  # there was no time for a first record, or it was cut off
            assert self.killed or not self.intact
            assert "no record" in self.read("report", status=1).stderr
        self.check_nothing_is_lost()
        files = [path.read_text("latin-1") for path in self.program.recording.rglob("*") if path.is_file()]
        outputs = "\n".join([*files, *reports, self.stderr, repr(self.receiver.spans())])
        assert [uuid for uuid in self.neighbours if uuid in outputs] == []
        assert SECRET not in outputs

    def check_the_job_is_unharmed(self):
        assert (self.stdout, self.job.returncode) == self.outcome
        assert "Traceback" not in self.stderr
        assert "internal error" not in self.stderr
        assert list(self.program.cwd.iterdir()) == []
        assert self.nvidia.calls("cu*Ctx*") == 0
        self.program.wait_for_no_process()

    def check_unknown_is_not_zero(self, report):
        samples, interval_ns = self.program.records(Sample), self.program.records(RunStart)[0].interval_ns
        for reading in (reading for sample in samples for reading in sample.readings):
            truth = {"memory_used_bytes": SLICE_BYTES} if reading.uuid.startswith("MIG") else TRUTH
            assert [name for name in truth if getattr(reading, name) not in (None, truth[name])] == []
            assert 0 not in (getattr(reading, name) for name in TRUTH)
        for device in report["devices"]:
            figures = ("utilization", "memory_used_bytes", "temperature_c", "power_w")
            assert 0 not in (device[name]["min"] for name in figures if device[name])
            assert device["idle_s"] == 0
            assert device["busy_s"] <= device["samples"] * interval_ns / 1e9 + 0.001
        if self.intact:
            self.check_each_stretch_is_explained(samples, interval_ns)

    def check_each_stretch_is_explained(self, samples, interval_ns):
        """By a sample or a gap. A sample may be half a tick late, so a single missing one shows."""
        stretches = [(sample.time_ns, sample.time_ns + interval_ns) for sample in samples]
        stretches += [(gap.time_ns, gap.time_ns + gap.duration_ns) for gap in self.program.records(Gap)]
        if not stretches:
            assert self.killed or self.program.records(End)[0].reason == "no_devices"
            return
        reached_ns = min(
            self.program.records(RunStart)[0].time_ns + 10**9, min(stretches)[0]
        )  # the usual start
        for start_ns, end_ns in sorted(stretches):
            assert start_ns - reached_ns <= interval_ns / 2
            reached_ns = max(reached_ns, end_ns)
        assert all(end.time_ns - reached_ns <= 2 * interval_ns for end in self.program.records(End))

    def check_nothing_is_lost(self):
        spans = {span.span_id: span for span in self.receiver.spans("ci.gpu.samples")}
        assert all(span == spans[span.span_id] for span in self.receiver.spans("ci.gpu.samples"))
        events = [event for span in spans.values() for event in span.events if event.name == "ci.gpu.sample"]
        figures = ("gpu.utilization", "gpu.memory.used", "gpu.temperature_c", "gpu.power_mw")
        assert all(0 not in map(event.attributes.get, figures) for event in events)
        sent = sorted((event.time_ns, event.attributes["gpu.uuid"]) for event in events)
        recorded = sorted((s.time_of(r), r.uuid) for s in self.program.records(Sample) for r in s.readings)
        assert sent == recorded if self.recorded else set(sent) > set(recorded)
        if not self.intact:
            return
        assert self.killed or not self.recorded or self.program.records(End)
        if self.uses_the_tool:  # which reads at a pace of its own
            return
        # By the driver's own count: one read can be under way at the end, and one at each failure.
        reads = self.nvidia.calls("nvmlDeviceGetPowerUsage", self.gpus[1])
        kept = sum(uuid == self.gpus[1].uuid for _, uuid in sent)
        assert kept >= reads - self.nvidia.calls("nvmlInit")


def capped(process):
    for kind, limit in CAPS.items():
        resource.prlimit(process.pid, kind, (limit, limit))
    return process


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
