"""Reads a stack: which frame is the job's own, whether it is in a collective, and how that is written."""

import os
import re

from ci_gpu.model.phrasing import listing, quoted, shorten
from ci_gpu.model.stacks import Frame, Stack, StackGroup

_PACKAGE = re.compile(r"/(site|dist)-packages/")
# The standard library, frozen modules, the scripts that pip installs, and ci-gpu itself.
_RUNTIME = re.compile(r"/lib(64)?/python3[\d.t]*/(?!(site|dist)-packages/)|^<frozen |^/.*/bin/[^/.]+$")
_CI_GPU = re.compile(
    r"(^|/)(ci_gpu_pytest/|ci_gpu/(__main__|api|cli|command|sidecar|system)\b"
    r"|ci_gpu_command\.py|sitecustomize\.py)"
)
_COLLECTIVE = re.compile(
    r"_*(all_?(reduce|gather|to_all)|reduce_scatter|(monitored_)?barrier$|broadcast(_object_list|_coalesced)?$"
    r"|init_process_group$|wait_for_everyone$)",
    re.IGNORECASE,
)
# These names are too common to mean a collective anywhere but in torch.distributed.
_TORCH_COLLECTIVE = re.compile(r"(i?send|i?recv|gather|scatter|reduce|new_group|destroy_process_group)(_|$)")
# A main thread that is in one of these only waits for other threads: for certain ones, or for any.
_JOINING = re.compile(r"threading\.py:join|futures/_base\.py:(result|wait|as_completed)")
_DISPATCHING = re.compile(
    r"threading\.py:_shutdown|socketserver\.py:serve_forever|base_events\.py:run_forever"
)
_MAX_NAME_CHARACTERS = 60
# What follows "no stack", for each `WhyNoStack`.
WHY_NO_STACK = {
    "wait_not_interrupted": "because a signal could have cut a wait short",
    "in_native_code": "from inside a call into native code",
}


def is_own(frame: Frame) -> bool:
    """Whether the frame is in the job's own code, and not in Python's, a package's or ci-gpu's."""
    return not _PACKAGE.search(frame.file) and not _is_plumbing(frame)


def own_depth(stack: Stack) -> int:
    """The index of the innermost frame in the job's own code or, failing that, in an installed package."""
    own = (depth for depth, frame in enumerate(stack) if is_own(frame))
    in_package = (depth for depth, frame in enumerate(stack) if not _is_plumbing(frame))
    return next(own, next(in_package, 0))


def collective_in(stack: Stack) -> str | None:
    """The name of the collective that the job's own code is in or has called, if any."""
    for frame in reversed(stack[: own_depth(stack) + 1]):
        if _COLLECTIVE.match(frame.function):
            return frame.function
        if frame.file.endswith("distributed_c10d.py") and _TORCH_COLLECTIVE.match(frame.function):
            return frame.function
    return None


def working_thread(threads: tuple[Stack, ...]) -> Stack:
    """The thread that does the job's work: the main one, which is the first, unless that only dispatches."""
    main, *others = threads
    candidates = [stack for stack in others if any(map(is_own, stack))]
    if not candidates:
        return main
    called = "\n".join(f"{frame.file}:{frame.function}" for frame in main[: own_depth(main)])
    if _DISPATCHING.search(called) or not any(map(is_own, main)):
        return candidates[-1]  # a server's newest thread has the latest request
    # A stack does not show which thread is joined, so of several places none can be chosen.
    if _JOINING.search(called) and len(set(map(place_of, candidates))) == 1:
        return candidates[-1]
    return main


def place_of(stack: Stack) -> str:
    """Where a stack is, as `load_batch (data.py:88)`. A collective is named with the line that calls it."""
    frame = stack[own_depth(stack)]
    function = collective_in(stack) or frame.function
    line = "" if frame.line is None else f":{frame.line}"
    return f"{_unquoted(function)} ({_unquoted(os.path.basename(frame.file))}{line})"


def name_ranks(ranks: tuple[int, ...]) -> str:
    """Names ranks, as `rank 2` or `ranks 0, 1 and 3`."""
    noun = "rank" if len(ranks) == 1 else "ranks"
    return f"{noun} {listing(list(map(str, sorted(ranks))), most=8)}"


def name_processes(group: StackGroup) -> str:
    """Names a group by its ranks, or else as `process 4711 ("python")`."""
    if group.ranks:
        return name_ranks(group.ranks)
    noun = "process" if len(group.pids) == 1 else "processes"
    return f"{noun} {listing(list(map(str, group.pids)))} ({quoted(group.name)})"


def _is_plumbing(frame: Frame) -> bool:
    return bool(_RUNTIME.search(frame.file) or _CI_GPU.search(frame.file))


def _unquoted(name: str) -> str:
    """A name that stands in a sentence without quotes. A double quote would seem to begin another name."""
    return shorten(name, _MAX_NAME_CHARACTERS).replace('"', "'")
