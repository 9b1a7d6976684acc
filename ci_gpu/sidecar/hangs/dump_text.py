"""Parses what `faulthandler` has written."""

import re
import sys

from ci_gpu.model.stacks import Frame, Stack

_THREAD = re.compile(r"^(?:Current thread|Thread) 0x.*\n", re.MULTILINE)
_FRAME = re.compile(r'^  File "(.*)", line (\d+|\?\?\?) in (.*)\n', re.MULTILINE)
_BOOTSTRAPPED = re.compile(r"/multiprocessing/(spawn|forkserver|resource_tracker)\.py$|/execnet/")
_ESCAPE = re.compile(r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U([0-9a-f]{8}))")


def parse_threads(text: str) -> tuple[Stack, ...]:
    """Returns the stack of each thread that has one, the main thread's first."""
    # The threads are listed from the newest to the oldest.
    stacks = [_parse_stack(part) for part in reversed(_THREAD.split(text)[1:])]
    return tuple(stack for stack in stacks if stack)


def _parse_stack(text: str) -> Stack:
    frames: list[Frame] = []
    for file, line, function in _FRAME.findall(text):
        if function == "write_stacks" and file.endswith("/stack_dump.py"):
            frames = []  # the handler is no part of the job's stack
        else:
            frames.append(
                Frame(_unescaped(file), int(line) if line.isdecimal() else None, _unescaped(function))
            )
    return _without_bootstrap(_without_parent(tuple(frames)))


def _without_parent(stack: Stack) -> Stack:
    """Drops the frames that a forked worker has inherited, since its parent's line is not where it waits."""
    for depth, frame in enumerate(stack):
        if frame.function == "_launch" and frame.file.endswith("/multiprocessing/popen_fork.py"):
            is_child = depth > 0 and stack[depth - 1].function == "_bootstrap"
            return stack[:depth] if is_child else stack
    return stack


def _without_bootstrap(stack: Stack) -> Stack:
    """Drops the `python -c` with which a library starts a process, as it would pass for the job's code."""
    inner = stack
    while inner and inner[-1].file == "<string>":
        inner = inner[:-1]
    return inner if inner and _BOOTSTRAPPED.search(inner[-1].file) else stack


def _unescaped(name: str) -> str:
    """Restores the characters outside ASCII, so that a name can be read, and a secret in it found."""

    def character(escape: re.Match[str]) -> str:
        code = int("".join(escape.groups("")), 16)
        return chr(code) if code <= sys.maxunicode else escape[0]

    return _ESCAPE.sub(character, name).encode(errors="replace").decode()
