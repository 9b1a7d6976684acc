"""Runs a ci-gpu command many times, each time with the first call of one more of its functions raising.

It prints a line of JSON for each run: the function, the exit status, and how often the job's command ran.
"""

import gc
import importlib
import json
import os
import sys
from contextlib import nullcontext
from itertools import count
from pathlib import Path
from types import SimpleNamespace

from ci_gpu.cli.main import command_module, console

RAN, BROKEN = Path("ran"), Path("broken")


def fork_at_the_first_step(frame, event, argument):
    """A trace function. The runs share the parsing of the arguments, which comes before that step."""
    if frame.f_code.co_name == "_read_settings":
        trace = step_breaker(fork_for_each_step())
        sys.settrace(trace)
        trace(frame, event, argument)


def fork_for_each_step():
    """Returns only in the forks, with the number of the step that is to break."""
    gc.disable()  # a collection in a fork would copy most of its pages
    for number in count(1):
        RAN.write_text("")
        BROKEN.write_text("")
        if not (pid := os.fork()):
            return number
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        if not BROKEN.read_text():
            break
        print(json.dumps([BROKEN.read_text(), status, len(RAN.read_text().split())]), flush=True)
    os._exit(0)


def step_breaker(number):
    """A trace function that raises in the first call of that one of ci-gpu's functions."""
    seen, pid = set(), os.getpid()

    def trace(frame, _event, _argument):
        module = frame.f_globals.get("__name__", "")
        if module.startswith("ci_gpu") and frame.f_code not in seen and os.getpid() == pid:
            seen.add(frame.f_code)
            if len(seen) == number:
                BROKEN.write_text(f"{module}.{frame.f_code.co_name}")
                raise IndexError  # which also ends the tracing

    return trace


def read_devices_only_once():
    """Saves each run of `pick` the start of a probe, and leaves the reader's own functions unbroken."""
    from ci_gpu.cli.gate import live_devices
    from ci_gpu.settings.given import resolve_settings

    with live_devices.SnapshotReader(
        resolve_settings(os.environ, {}, ("devices",), print), os.environ
    ) as reader:
        snapshot = reader.look()
    live_devices.SnapshotReader = lambda *_, **__: nullcontext(SimpleNamespace(look=lambda: snapshot))


def main():
    if os.environ.get("READ_DEVICES_ONCE"):
        read_devices_only_once()
    for module in (command_module(sys.argv[1]), "ci_gpu.packing.outside.command"):  # once, for all forks
        importlib.import_module(module)
    sys.settrace(fork_at_the_first_step)
    try:
        console()
    finally:
        os._exit(99)


if __name__ == "__main__":
    main()
