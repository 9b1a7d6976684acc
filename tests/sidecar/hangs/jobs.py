"""What the tests of whole jobs that hang, or only seem to, have in common."""

import textwrap

from ci_gpu.model.records import Sample, Stacks, Termination
from ci_gpu.model.units import NS_PER_S
from tests.support.waiting import TIMEOUT_S, wait_for

# The jobs import this as `rig`. It loads nothing heavy.
RIG = """
import os
from tests.support.nvidia import Nvidia

def hold(utilization=0, power_w=70):
    gpu = Nvidia.attach().gpus[0]
    gpu.hold(8 << 30)
    gpu.set(utilization=utilization, power_mw=power_w * 1000)

def is_done():
    return os.path.exists("done")

def begin():
    open("begun", "w").close()
"""


def write_files(program, **sources):
    """Writes each source to NAME.py in the checkout. Its first line is line 1."""
    for name, source in {"rig": RIG, **sources}.items():
        (program.cwd / f"{name}.py").write_text(textwrap.dedent(source).lstrip("\n"))


def run_until_ended(program, *arguments, after_s=1, **options):
    """Runs a job that ci-gpu must end. Returns its report and its log."""
    job = program.start("run", "--stall-after", after_s, "--kill-on-stall", *arguments, **options)
    _, log = job.communicate(timeout=3 * TIMEOUT_S)  # the log has the job's own KeyboardInterrupt
    assert job.returncode != 0, log
    assert "internal error" not in log
    assert [record.reason for record in program.records(Termination)] == ["stall"], log
    return program.report(), log


def run_healthy(program, *arguments, after_s=1, is_looked_at=True, **options):
    """Lets a job go on until it has been judged, and checks that it was neither ended nor blamed.

    The job calls `rig.begin()`, and works until `rig.is_done()`.
    """
    job = program.start("run", "--stall-after", after_s, "--kill-on-stall", *arguments, **options)
    wait_for((program.cwd / "begun").exists, "the job's work", 3 * TIMEOUT_S)
    begun_ns = program.records(Sample)[-1].time_ns

    def is_judged():
        if program.records(Sample)[-1].time_ns < begun_ns + (after_s + 3) * NS_PER_S:
            return False
        return not is_looked_at or any(record.time_ns > begun_ns for record in program.records(Stacks))

    wait_for(lambda: job.poll() is not None or is_judged(), "a look at the stacks")
    (program.cwd / "done").touch()
    log = program.finish(job).stderr
    report = program.report()
    assert not program.records(Termination)
    assert (report["verdict"], report["stall"], report["stacks"]) == (None, None, [])
    assert "stall" not in [finding["code"] for finding in report["findings"]]
    assert program.run("check", "--fail-on", "stall", "--min-coverage", "0").returncode == 0
    return log
