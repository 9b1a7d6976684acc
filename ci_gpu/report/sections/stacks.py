"""The section on where the job's processes were when it stood still."""

from ci_gpu.model.phrasing import count, listing, shorten, word
from ci_gpu.model.stacks import Frame, Stack, StackGroup
from ci_gpu.report.blocks import Block, Lines, Room, Section, Text
from ci_gpu.report.places import WHY_NO_STACK, is_own, name_processes, own_depth
from ci_gpu.report.types import Report

_MOST_SHORT_STACKS = 4
_LINES_PER_ROW = 20  # the lines of stacks that a format has room for, for each row of a table
_MOST_PIDS = 8
_MOST_OWN_FRAMES = 3  # in a short stack


def short_section(report: Report, room: Room) -> Section | None:
    """The job's own innermost frames in each group that has any, with the function that they have called."""
    groups = [group for group in report.stacks if group.ranks or any(map(is_own, group.frames))]
    groups = [group for group in groups if group.frames]
    blocks: list[Block] = []
    for group in groups[: min(_MOST_SHORT_STACKS, room.most_rows)]:
        blocks += [Text(f"{_heading(group)}:"), _lines(_shortened(group.frames))]
    return Section("Where it waited", blocks) if blocks else None


def section(report: Report, room: Room) -> Section | None:
    """Each group's whole stacks as far as there is room, and what the processes without any waited for."""
    blocks: list[Block] = []
    left_lines = room.most_rows * _LINES_PER_ROW - sum(len(group.frames) for group in report.stacks)
    left_out_count = 0
    for group in report.stacks[: room.most_rows]:
        blocks.append(Text(_describe(group)))
        if group.frames:
            blocks.append(_lines(group.frames))
        for thread in group.other_threads:
            left_lines -= len(thread.frames)
            if left_lines < 0:
                left_out_count += 1
            else:
                blocks += [Text("Another thread:", tone="aside"), _lines(thread.frames)]
    left_out_count += len(report.stacks[room.most_rows :])
    if left_out_count:
        blocks.append(Text(f"The JSON report has {count(left_out_count, 'more stack')}.", tone="aside"))
    return Section("Stacks", blocks, weight="detail") if blocks else None


def _describe(group: StackGroup) -> str:
    pids = f" (pid {listing(list(map(str, group.pids)), _MOST_PIDS)})" if group.ranks else ""
    wait = f" in the kernel's {word(group.waits_on, 40)}" if group.waits_on else ""
    ending = ":" if group.frames else ", with no stack."
    if group.why_no_stack:
        ending = f", with no stack {WHY_NO_STACK[group.why_no_stack]}."
    return f"{_heading(group)}{pids}, in state {word(group.state)}{wait}{ending}"


def _heading(group: StackGroup) -> str:
    name = name_processes(group)
    return name[0].upper() + name[1:]


def _shortened(stack: Stack) -> Stack:
    depth = own_depth(stack)
    callers = [frame for frame in stack[depth + 1 :] if is_own(frame)]
    innermost = stack[:1] if depth else ()
    return (*innermost, stack[depth], *callers[: _MOST_OWN_FRAMES - 1])


def _lines(stack: Stack) -> Lines:
    return Lines(list(map(_line, stack)))


def _line(frame: Frame) -> str:
    line = "" if frame.line is None else f":{frame.line}"
    file = frame.file.rpartition("-packages/")[2]
    return f"{shorten(frame.function)} ({shorten(file)}{line})"
