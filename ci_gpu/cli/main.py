"""Finds the command and imports it alone, since start-up time and memory count in every job.

A command's module has a function `main`, decorated with `common.command`.
"""

import importlib
import os
import sys
from collections.abc import Mapping, Sequence
from typing import NoReturn

from ci_gpu.system.messages import say
from ci_gpu.version import __version__

COMMANDS = {
    "run": "sample around a command, and print the summary",
    "watch": "sample in the foreground until a process ends",
    "start": "sample in the background",
    "stop": "stop the background sampler, and flush",
    "mark": "begin a named phase",
    "test": "record a command as one test, for any runner",
    "pause": "let go of the driver while a command runs",
    "docker-args": "print the flags that carry the pytest plugin into a container",
    "flush": "send a recording's unsent samples",
    "report": "show what the devices did",
    "devices": "list the job's devices now",
    "doctor": "check the sources, masks, endpoint and devices",
    "demo": "try the whole pipeline on simulated devices",
    "wait": "wait until the job's devices are free",
    "pick": "choose free devices, and hold them for a command",
    "check": "check a recording against a budget",
    "baseline": "add passing runs to a baseline",
    "compare": "show what changed against a run or a baseline",
    "plan": "divide a baseline's tests by size of GPU, or into shards",
    "overview": "make one page for all the jobs of a build",
    "rank": "rank many jobs by waste, and hosts by faults",
}


def _overview() -> str:
    rows = "".join(f"  {name:<13}{summary}\n" for name, summary in COMMANDS.items())
    return (
        "usage: ci-gpu [--version] COMMAND [options]\n\n"
        "Tells a CI job's owner what its GPUs did.\n\n"
        f"commands:\n{rows}\n"
        "example:\n  ci-gpu run -- pytest tests/\n\n"
        "'ci-gpu COMMAND --help' lists a command's options."
    )


def main(argv: Sequence[str], environ: Mapping[str, str]) -> int:
    name = argv[0] if argv else ""
    if name == "help" and argv[1:] and argv[1] in COMMANDS:
        return main([argv[1], "--help"], environ)
    if name in ("-h", "--help", "help", "--version"):
        print(f"ci-gpu {__version__}" if name == "--version" else _overview())
        return 0
    if not argv:
        print(_overview(), file=sys.stderr)
        return 2
    if name.startswith(("github-", "buildkite-", "pytest-")):
        from ci_gpu.cli import hooks

        return hooks.execute(name, argv[1:], environ)
    if name not in COMMANDS:
        if not name.isdecimal() and not name.startswith("-"):
            say(f"there is no command {name!r}; 'ci-gpu --help' lists them")
            return 2
        name, argv = "watch", ["watch", *argv]  # python -m ci_gpu PID
    module = importlib.import_module(f"ci_gpu.cli.{name.replace('-', '_')}")
    return int(module.main.execute(name, COMMANDS[name], argv[1:], environ))


def console() -> NoReturn:
    _fill_closed_streams()
    try:
        status = main(sys.argv[1:], os.environ)
        if sys.stdout:
            sys.stdout.flush()
    except KeyboardInterrupt:
        status = 130
    except BrokenPipeError:  # as in `ci-gpu report | head`
        status = 141
    # A thread that waits on a silent receiver must not hold up the exit.
    os._exit(status)


def _fill_closed_streams() -> None:
    """Otherwise the next file opened, perhaps the recording, would become stdout or stderr."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)
