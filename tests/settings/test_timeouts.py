"""The deadlines add up to the promise, and the program goes by them. Nothing here is timed."""

import subprocess
import sys

import pytest

from ci_gpu.settings import timeouts

WATCHED = """
import os, sys, time
from ci_gpu.cli.main import main
from ci_gpu.export.exporter import Exporter
from ci_gpu.sidecar import signals

class Time:
    monotonic = staticmethod(time.monotonic)

    def sleep(seconds):
        os.write(1, f"watchdog {seconds}\\n".encode())
        time.sleep(1e6)

def finish(_, timeout_s):
    os.write(1, f"export {timeout_s}\\n".encode())
    sys.stdin.read()

signals.time, Exporter.finish = Time, finish
main(["watch", "0"], os.environ)
"""


def test_the_steps_of_the_end_fit_the_promise():
    assert timeouts.GONE_AFTER_SIGNAL_S == 2.5
    assert timeouts.LAST_READ_S + timeouts.PROBE_EXIT_S <= timeouts.EXPORT_ENDS_S < timeouts.WATCHDOG_S < 2.4
    assert 2 * timeouts.PROBE_SIGNAL_STEP_S < timeouts.PROBE_EXIT_S
    assert timeouts.LAST_EXPORT_WITH_SPOOL_S < timeouts.LAST_EXPORT_S <= timeouts.EXPORT_ENDS_S
    assert timeouts.STOP_S > timeouts.GONE_AFTER_SIGNAL_S


@pytest.mark.parametrize("driver_hangs", [False, True])
def test_the_watchdog_and_the_export_are_given_no_more(program, nvidia, receiver, driver_hangs):
    nvidia.add_gpu()
    env = program.env | {"CI_GPU_ENDPOINT": receiver.url}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", WATCHED], env=env, **pipes) as sidecar:
        program.wait_for_samples()
        if driver_hangs:
            nvidia.hang("*")
        sidecar.terminate()
        lines = [sidecar.stdout.readline().split() for _ in range(2)]
    given_s = {name: float(seconds) for name, seconds in lines}
    assert given_s["watchdog"] <= 2.3
    assert given_s["export"] <= 2.0 - (timeouts.LAST_READ_S if driver_hangs else 0)
