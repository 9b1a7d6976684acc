"""What the jobs of these tests call. They work until the sampler has seen enough of it."""

import os
import shlex
import subprocess
import sys
import textwrap
import time

from ci_gpu.model.metrics import HostSample
from ci_gpu.recording.reader import open_recording

SPIN = "while :; do :; done"
COMPILE = "echo 'int main() { return 0; }' > a.c; while :; do gcc -O2 a.c; done"
PART_TIME = """
import time
while True:
    until_s = time.process_time() + {cores} * 0.05
    while time.process_time() < until_s:
        pass
    time.sleep((1 - {cores}) * 0.05)
"""


def work(program, name, cores=0.2):
    """A shell's command for a process of this name, which uses a part of a core without end."""
    path = program.bin / name
    path.symlink_to(sys.executable)
    return shlex.join([str(path), "-Sc", PART_TIME.format(cores=cores)])


def seen_ns(since_ns):
    records = (entry.record for entry in open_recording(os.environ["CI_GPU_DIR"])[-1].entries())
    return sum(r.duration_ns for r in records if isinstance(r, HostSample) and r.start_ns >= since_ns)


def be_seen(seconds=1):
    since_ns = time.time_ns()
    time.sleep(seconds)
    while seen_ns(since_ns) < seconds * 1e9:
        time.sleep(0.3)


def python(source):
    return [sys.executable, "-c", "from tests.host.job import *\n" + textwrap.dedent(source)]


def samples_for(program, seconds):
    """Waits for this much more of them, and returns those."""
    since_ns = time.time_ns()

    def taken():
        return [each for each in program.records(HostSample) if each.start_ns >= since_ns]

    program.wait_for_record(HostSample, lambda each: each.time_ns >= since_ns + seconds * 1e9 and taken())
    return taken()


def start(program, command, **options):
    """A job, and a sidecar that watches it."""
    words = ["sh", "-c", command] if isinstance(command, str) else command
    job = subprocess.Popen(words, env=program.env, cwd=program.cwd, **options)
    return job, program.start("watch", job.pid)
