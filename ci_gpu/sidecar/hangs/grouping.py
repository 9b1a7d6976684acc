"""Groups observed processes by their stacks, and decides whether a job that stands still may be ended."""

import os
from collections.abc import Iterable

from ci_gpu.model.stacks import OtherThread, Stack, StackGroup
from ci_gpu.report.places import collective_in, is_own, working_thread
from ci_gpu.sidecar.hangs.observation import ObservedProcess

# These two keep a record within one line of the recording, whatever its names are.
_MAX_GROUPS = 64
_MAX_STACK_BYTES = 600_000
_FRAME_BYTES = 50  # besides the names
_MAX_OTHER_THREADS = 32


def group_processes(processes: list[ObservedProcess]) -> tuple[StackGroup, ...]:
    """Returns a group for each distinct stack or wait: ranks first, then the others that have stacks."""
    rank_holders = _one_for_each_rank(processes)
    groups: dict[tuple[object, ...], StackGroup] = {}
    for process in processes:
        group = _group_of_one(process, is_rank=process in rank_holders)
        place = group.frames or (group.name, group.state, group.waits_on, group.why_no_stack)
        key = (place, group.has_failed, bool(group.ranks))
        groups[key] = _merged(groups[key], group) if key in groups else group
    ordered = sorted(groups.values(), key=lambda group: (not group.ranks, group.ranks, not group.frames))
    return _within_size(ordered[:_MAX_GROUPS])


def only_waits(processes: list[ObservedProcess], *, is_device_loaded: bool) -> bool:
    """Whether no process spins, but for ranks for which other ranks wait.

    One long call into C that uses the CPU looks just like a loop that spins, and may yet return.
    """
    spinners = [process for process in processes if process.is_spinning and not _is_in_collective(process)]
    waiting_ranks = _ranks(processes) - _ranks(spinners)
    if is_device_loaded:  # CUDA spins while it waits for a device
        waiting_ranks |= _ranks(process for process in spinners if _waits_for_device(process))
    for spinner in spinners:
        if spinner.member.rank is None or not waiting_ranks - {spinner.member.rank}:
            return False
    return True


def _ranks(processes: Iterable[ObservedProcess]) -> set[int]:
    return {process.member.rank for process in processes if process.member.rank is not None}


def _waits_for_device(process: ObservedProcess) -> bool:
    return process.reader is not None and process.reader.is_in_one_call


def _is_in_collective(process: ObservedProcess) -> bool:
    return bool(process.threads and collective_in(working_thread(process.threads)))


def _one_for_each_rank(processes: list[ObservedProcess]) -> list[ObservedProcess]:
    """Chooses the process that stands for each rank. Its children, such as data loaders, share its rank."""

    def claim(process: ObservedProcess) -> tuple[bool, bool]:
        return _is_in_collective(process), process.member.holds_device

    oldest_first = processes[::-1]
    by_rank = [[each for each in oldest_first if each.member.rank == rank] for rank in _ranks(processes)]
    return [max(candidates, key=claim) for candidates in by_rank]


def _group_of_one(process: ObservedProcess, *, is_rank: bool) -> StackGroup:
    member = process.member
    threads = tuple(_with_short_paths(stack, member.stat.pid) for stack in process.threads)
    frames = working_thread(threads) if threads else ()
    return StackGroup(
        pids=(member.stat.pid,),
        ranks=(member.rank,) if is_rank and member.rank is not None else (),
        frames=frames,
        other_threads=tuple(dict.fromkeys(OtherThread(stack) for stack in threads if stack != frames)),
        name=member.stat.name,
        state=member.stat.state.decode(),
        waits_on=process.waits_on,
        is_spinning=process.is_spinning,
        holds_device=member.holds_device,
        has_failed=member.has_failed,
        why_no_stack=process.why_no_stack,
    )


def _with_short_paths(stack: Stack, pid: int) -> Stack:
    """Makes the job's own files relative to the process's working directory."""
    try:
        folder = os.path.join(os.readlink(f"/proc/{pid}/cwd"), "")
    except OSError:
        return stack
    return tuple(
        frame._replace(file=frame.file.removeprefix(folder)) if is_own(frame) else frame for frame in stack
    )


def _merged(group: StackGroup, other: StackGroup) -> StackGroup:
    return group._replace(
        pids=tuple(sorted(group.pids + other.pids)),
        ranks=tuple(sorted(group.ranks + other.ranks)),
        other_threads=tuple(dict.fromkeys(group.other_threads + other.other_threads)),
        is_spinning=group.is_spinning or other.is_spinning,
        holds_device=group.holds_device or other.holds_device,
    )


def _within_size(groups: list[StackGroup]) -> tuple[StackGroup, ...]:
    """Gives each group an equal share of the record, and drops the threads and outer frames beyond it."""
    kept = []
    for group in groups:
        left_bytes = _MAX_STACK_BYTES // len(groups)
        stacks = []
        for stack in (group.frames, *(thread.frames for thread in group.other_threads[:_MAX_OTHER_THREADS])):
            frames = []
            for frame in stack:
                left_bytes -= _FRAME_BYTES + len(ascii(frame.file + frame.function))
                if left_bytes > 0:
                    frames.append(frame)
            stacks.append(tuple(frames))
        other_threads = tuple(OtherThread(stack) for stack in stacks[1:] if stack)
        kept.append(group._replace(frames=stacks[0], other_threads=other_threads))
    return tuple(kept)
