"""Runs a ci-gpu command many times, each time with the first call of one more of its functions raising.

It prints a line of JSON for each run: the function, the exit status, and how often the job's command ran.
"""

import importlib
import json
import os
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

from ci_gpu.cli.main import command_module, console

RAN, BROKEN = Path("ran"), Path("broken")


def run_with_a_broken_step(number):
    seen, pid = set(), os.getpid()

    def trace(frame, _event, _argument):
        module, function = frame.f_globals.get("__name__", ""), frame.f_code.co_name
        if os.getpid() == pid and module.startswith("ci_gpu") and (seen or function == "_read_settings"):
            seen.add(frame.f_code)
            if len(seen) == number:
                BROKEN.write_text(f"{module}.{function}")
                raise IndexError  # which also ends the tracing

    sys.settrace(trace)
    console()


def read_devices_only_once():
    """Saves each run of `pick` the start of a probe, and leaves the reader's own functions unbroken."""
    from ci_gpu.cli.gate import live_devices
    from ci_gpu.settings.declarations import resolve_settings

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
    for number in range(1, 10_000):
        RAN.write_text("")
        BROKEN.write_text("")
        if not (pid := os.fork()):
            try:
                run_with_a_broken_step(number)
            finally:
                os._exit(99)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        if not BROKEN.read_text():
            return
        print(json.dumps([BROKEN.read_text(), status, len(RAN.read_text().split())]), flush=True)


if __name__ == "__main__":
    main()
