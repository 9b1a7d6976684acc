"""A real session on a clock that jumps from each sample to the next tick.

    python -m tests.faults.fast_sidecar TICKS

It prints what the process holds after each tenth of the ticks, as a line of JSON.
"""

import json
import mmap
import os
import signal
import sys
import time
from pathlib import Path

import psutil

from ci_gpu.command.definition import SAMPLER_GROUPS
from ci_gpu.model.records import Sample
from ci_gpu.sampler.supervisor.launch import HeadStart
from ci_gpu.settings.given import resolve_settings
from ci_gpu.sidecar.plan import plan_session
from ci_gpu.sidecar.session import Session
from ci_gpu.sidecar.signals import StopSignals
from ci_gpu.system.clock import Clock


class FastClock(Clock):
    """Its offset is in a file, so that the probe's copy jumps when the sidecar's does."""

    def __init__(self, path, is_the_probes=False):
        self._path, self._is_the_probes = path, is_the_probes
        with open(path, "r+b") as file:
            self._jumps = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")  # the offset; ticks allowed
        super().__init__(self._jumps[0] or None)

    def __reduce__(self):
        return FastClock, (self._path, True)

    @property
    def _offset_ns(self):
        return self._jumps[0]

    @_offset_ns.setter
    def _offset_ns(self, offset_ns):
        self._jumps[0] = offset_ns

    def allow_jump(self):
        self._jumps[1] = 1

    def wait(self, descriptors, until_ns):
        while self._is_the_probes and self.now_ns() < until_ns:
            if readable := super().wait(descriptors, 0):
                return readable
            if self._jumps[1] and until_ns - self.now_ns() > 10**8:
                self._jumps[1] = 0
                self._offset_ns += until_ns - self.now_ns()
            else:
                time.sleep(0.0005)  # while the sidecar records the sample
        return super().wait(descriptors, until_ns)


def main(ticks):
    from tests.faults.fast_sidecar import FastClock  # by a name that the probe can import

    shared = Path(os.environ["TMPDIR"], "clock")
    shared.write_bytes(bytes(16))
    clock, own, samples = FastClock(shared), psutil.Process(), 0
    settings = resolve_settings(os.environ, {}, SAMPLER_GROUPS, sys.exit)
    session = Session(plan_session(settings.directory, settings, os.environ, None), clock, lambda _: None)

    def count(record):
        nonlocal samples
        if not isinstance(record, Sample):
            return
        samples += 1
        if samples % (ticks // 10) == 0:
            family = [own, *own.children(recursive=True)]
            held = {"processes": len(family), "threads": own.num_threads()}
            held["descriptors"] = sum(process.num_fds() for process in family)
            held["bytes"] = sum(process.memory_info().rss for process in family)
            print(json.dumps(held), flush=True)
        own.send_signal(signal.SIGTERM) if samples == ticks else clock.allow_jump()

    session.recorder.listeners.append(count)
    session.run(StopSignals(), HeadStart(settings, os.environ))
    os._exit(0)


if __name__ == "__main__":
    main(int(sys.argv[1]))
