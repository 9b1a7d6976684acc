"""Dispatches the command line to a command.

Only that command's module is imported, because start-up time and memory matter in every job. Each command's
module has a function `main`, decorated with `command.definition.command`.
"""

import importlib
import os
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple, NoReturn

from ci_gpu.system.garbage import collect_after_imports
from ci_gpu.system.messages import say
from ci_gpu.version import __version__


class _CommandGroup(NamedTuple):
    """A group of related commands, shown under one heading in the help."""

    folder: str  # the group's package in `ci_gpu.cli`
    heading: str
    summaries: dict[str, str]  # each command's one-line summary, keyed by the command's name


_GROUPS = (
    _CommandGroup(
        "record",
        "Record a job",
        {
            "run": "sample around a command, and print the summary",
            "start": "sample in the background",
            "stop": "stop the background sampler, and flush",
            "watch": "sample in the foreground until a process ends",
            "mark": "begin a named phase",
            "test": "record a command as one test, for any runner",
            "pause": "let go of the driver while a command runs",
            "docker-args": "print the flags that carry the start-up hook into a container",
        },
    ),
    _CommandGroup(
        "read",
        "Read or send a recording",
        {"report": "show what the devices did", "flush": "send a recording's unsent samples"},
    ),
    _CommandGroup(
        "gate",
        "Gate a job",
        {
            "wait": "wait until the job's devices are free",
            "pick": "choose free devices, and hold them for a command",
            "check": "check a recording against a budget",
        },
    ),
    _CommandGroup(
        "history",
        "Compare runs, jobs and builds",
        {
            "baseline": "add passing runs to a baseline",
            "compare": "show what changed against a run or a baseline",
            "plan": "divide a baseline's tests by size of GPU, or into shards",
            "overview": "make one page for all the jobs of a build",
            "rank": "rank many jobs by waste, and hosts by faults",
        },
    ),
    _CommandGroup(
        "machine",
        "Look at this machine",
        {
            "devices": "list the job's devices now",
            "doctor": "check the sources, masks, endpoint and devices",
            "demo": "try the whole pipeline on simulated devices",
        },
    ),
)
COMMANDS = {name: group for group in _GROUPS for name in group.summaries}

_HELP_WORDS = ("-h", "--help", "help")
_BAD_USAGE = 2
_INTERRUPTED = 130  # a shell's status for SIGINT
_BROKEN_PIPE = 141  # a shell's status for SIGPIPE


def console() -> NoReturn:
    """Runs the command that this process was started with, and ends the process."""
    _fill_closed_streams()
    try:
        status = main(sys.argv[1:], os.environ)
        if sys.stdout:
            sys.stdout.flush()
    except KeyboardInterrupt:
        status = _INTERRUPTED
    except BrokenPipeError:  # as in `ci-gpu report | head`
        status = _BROKEN_PIPE
    # Skip the interpreter's shutdown, which would wait for threads blocked on an unresponsive receiver.
    os._exit(status)


def main(argv: Sequence[str], environ: Mapping[str, str]) -> int:
    """Runs one command line, without the program's name, and returns its exit status."""
    if not argv:
        print(_overview(), file=sys.stderr)
        return _BAD_USAGE
    name, *arguments = argv
    if name in COMMANDS:
        return _execute(command_module(name), name, COMMANDS[name].summaries[name], arguments, environ)
    if name == "--version":
        print(f"ci-gpu {__version__}")
        return 0
    if name in _HELP_WORDS:
        topic = next(iter(arguments), "") if name == "help" else ""
        if topic in COMMANDS:
            return main([topic, "--help"], environ)
        print(_overview())
        return 0
    if name.isdecimal() or name.startswith("-"):  # python -m ci_gpu PID
        return main(["watch", *argv], environ)
    return _execute_hook(name, arguments, environ)


def command_module(name: str) -> str:
    """Returns the name of the module that implements one of the `COMMANDS`."""
    return f"ci_gpu.cli.{COMMANDS[name].folder}.{name.replace('-', '_')}"


def _execute(module: str, name: str, summary: str, argv: Sequence[str], environ: Mapping[str, str]) -> int:
    command = importlib.import_module(module).main
    collect_after_imports()
    return int(command.execute(name, summary, argv, environ))


def _execute_hook(name: str, argv: Sequence[str], environ: Mapping[str, str]) -> int:
    """Runs an internal command, which only CI integrations call and which the help does not list."""
    from ci_gpu.ci.systems import SYSTEMS

    modules = {"pytest-start": "ci_gpu.cli.record.pytest_start"}
    for system in SYSTEMS:
        modules |= system.hook_commands
    if name in modules:
        # Turn --strict off, because in an integration only a budget may fail a job.
        return _execute(modules[name], name, "for a CI integration", argv, {**environ, "CI_GPU_STRICT": ""})
    integration_prefixes = tuple(hook.partition("-")[0] + "-" for hook in modules)
    if name.startswith(integration_prefixes):  # the calling integration is from a later release
        say(f"there is no command {name!r} in this version")
    else:
        say(f"there is no command {name!r}; 'ci-gpu --help' lists them")
    return _BAD_USAGE


def _overview() -> str:
    purpose = "Tells why a GPU job failed, hung or sat idle, and how much memory it took."
    paragraphs = ["usage: ci-gpu [--version] COMMAND [options]", purpose]
    for group in _GROUPS:
        rows = [f"  {name:<13}{summary}" for name, summary in group.summaries.items()]
        paragraphs.append("\n".join([f"{group.heading}:", *rows]))
    paragraphs.append("example:\n  ci-gpu run -- pytest tests/")
    paragraphs.append("'ci-gpu COMMAND --help' lists a command's options.")
    return "\n\n".join(paragraphs)


def _fill_closed_streams() -> None:
    """Opens /dev/null in place of any closed standard stream.

    Otherwise the next file to be opened, such as the recording, would become stdout or stderr.
    """
    descriptor = os.open(os.devnull, os.O_RDWR)
    while descriptor <= 2:
        descriptor = os.open(os.devnull, os.O_RDWR)
    os.close(descriptor)
