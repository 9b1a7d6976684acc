"""Says in sentences who waits where in a job that stands still, and which ranks are to blame."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from ci_gpu.model.phrasing import listing, quoted, word
from ci_gpu.model.stacks import StackGroup
from ci_gpu.model.units import format_duration_ns, format_size
from ci_gpu.report.places import WHY_NO_STACK, collective_in, is_own, name_processes, name_ranks, place_of
from ci_gpu.report.types import Report, Stall

_MAX_PLACES = 3  # named in a sentence; the report has all stacks
_STATES = {"D": "in an uninterruptible wait", "T": "stopped", "t": "stopped by a debugger"}


class Diagnosis(NamedTuple):
    """What a job's stacks show."""

    text: str = ""  # sentences, each with a space before it
    kind: Literal["collective", "deadlock"] | None = None
    ranks: tuple[int, ...] | None = None  # the ranks to blame


def where_it_waits(report: Report) -> str:
    """Sentences about the report's stacks, each with a space before it. Empty if there are no stacks."""
    return diagnose(report.stacks).text


def diagnose_stall(stall: Stall) -> Diagnosis:
    """What a stall's stacks show, if it has any."""
    if stall.stacks is None:
        return Diagnosis()
    return diagnose(stall.stacks.groups, stall.stacks.ended_ranks, is_loaded=bool(stall.utilization))


def describe_stall(stall: Stall, tests: Sequence[str], device_name: str, verb: str, *, has_hook: bool) -> str:
    """Says what hung, for how long and where. `verb` is such as "hung"."""
    subject = "The job"
    if tests:
        noun = "Test" if len(tests) == 1 else "Tests"
        subject = f"{noun} {listing(list(map(quoted, tests)), most=2)}"
    opening = f"{subject} {verb} for {format_duration_ns(stall.duration_ns)}"
    diagnosis = diagnose_stall(stall)
    if diagnosis.kind:
        return f"{opening}.{diagnosis.text}"
    load = "" if stall.utilization is None else f" at {stall.utilization:.0f}% utilization"
    advice = "" if has_hook else " For the stacks of Python processes, turn on --python-hook."
    return (
        f"{opening}: nothing changed while {device_name} held {format_size(stall.memory_used_bytes)}{load}."
        f"{diagnosis.text}{advice}"
    )


def diagnose(
    groups: Sequence[StackGroup], ended_ranks: tuple[int, ...] = (), *, is_loaded: bool = False
) -> Diagnosis:
    """Names the odd ranks, or else the processes that tell most. `is_loaded`: a device showed load."""
    places = _by_place([group for group in groups if group.ranks])
    if places:
        diagnosis = _diagnose_ranks(places, ended_ranks, is_loaded=is_loaded)
        # Once ranks are blamed, their launcher's stack no longer matters.
        suspects = [group for group in groups if group.ranks or not diagnosis.ranks]
        return diagnosis._replace(text=diagnosis.text + _missing_stacks(suspects))
    telling = _by_place(_most_telling(groups))[:_MAX_PLACES]
    text = _sentence(list(map(_doing, telling))) + _failures(telling) + _missing_stacks(groups)
    if not any(group.frames for group in groups):
        return Diagnosis(text)
    is_collective = any(collective_in(group.frames) for group in telling)
    return Diagnosis(text, "collective" if is_collective else "deadlock")


def _diagnose_ranks(places: list[StackGroup], ended_ranks: tuple[int, ...], *, is_loaded: bool) -> Diagnosis:
    places.sort(key=lambda group: (not collective_in(group.frames), group.has_failed, -len(group.ranks)))
    waiting, *others = places
    in_collective = [group for group in places if collective_in(group.frames)]
    odd = _odd_ones(places, in_collective)
    clauses = [_doing(waiting, is_waiting=bool(in_collective or odd))]
    for group in others[: _MAX_PLACES - 1]:
        if in_collective and group in odd:
            it_is = "it is" if len(group.ranks) == 1 else "they are"
            clauses.append(f"{name_ranks(group.ranks)} never got there: {it_is} {_where(group)}")
        else:
            clauses.append(_doing(group))
    if ended_ranks:
        clauses.append(f"{name_ranks(ended_ranks)} had exited")
    failed = [group for group in places if group.has_failed]
    # NCCL's calls return at once, so ranks wait for a collective wherever they next wait for their device.
    is_collective = bool(in_collective) or (is_loaded and bool(others or ended_ranks or waiting.ranks[1:]))
    blamed = tuple(rank for group in failed or odd for rank in group.ranks)
    if ended_ranks and not failed:
        # Outside a collective, the ranks that have exited may simply have finished.
        blamed = ended_ranks if is_collective else tuple(rank for group in places for rank in group.ranks)
    text = _sentence(clauses) + _failures(places)
    return Diagnosis(text, "collective" if is_collective else "deadlock", tuple(sorted(blamed)) or None)


def _odd_ones(places: list[StackGroup], in_collective: list[StackGroup]) -> list[StackGroup]:
    """The ranks that are not in a collective while others are, or else those apart from the majority."""
    # A rank that gave no stack may be in the collective too.
    if 0 < len(in_collective) < len(places):
        return [group for group in places if group not in in_collective and not group.why_no_stack]
    if any(group.why_no_stack for group in places):
        return []
    first, *others = places
    if len(first.ranks) > sum(len(group.ranks) for group in others):
        return others
    return [group for group in others if group.has_failed and not first.has_failed]


def _most_telling(groups: Sequence[StackGroup]) -> list[StackGroup]:
    """The groups worth a sentence, best first. The sidecar lists children before their parents."""
    telling = [group for group in groups if _tells_something(group)]
    if not telling:
        telling = [group for group in groups if group.frames][:1]
    return sorted(telling, key=lambda group: not group.holds_device)


def _tells_something(group: StackGroup) -> bool:
    if group.holds_device or group.state in _STATES:
        return True
    return any(map(is_own, group.frames))


def _by_place(groups: Sequence[StackGroup]) -> list[StackGroup]:
    """Merges the groups that a sentence would describe in the same words."""
    merged: dict[tuple[str, bool], StackGroup] = {}
    for group in groups:
        key = (_where(group), group.has_failed)
        if earlier := merged.get(key):
            merged[key] = earlier._replace(pids=earlier.pids + group.pids, ranks=earlier.ranks + group.ranks)
        else:
            merged[key] = group
    return list(merged.values())


def _where(group: StackGroup) -> str:
    if group.frames:
        return f"in {place_of(group.frames)}"
    if group.state in _STATES:
        return _STATES[group.state] + (f" ({word(group.waits_on, 40)})" if group.waits_on else "")
    if group.waits_on:
        return f"in the kernel's {word(group.waits_on, 40)}"
    return "at an unknown place"


def _doing(group: StackGroup, *, is_waiting: bool = False) -> str:
    """A clause such as `ranks 0 and 1 wait in all_reduce (train.py:41)`."""
    is_one = len(group.ranks or group.pids) == 1
    if not group.frames and group.state in _STATES:
        verb = "is" if is_one else "are"
    else:
        spins = group.is_spinning and not is_waiting and not collective_in(group.frames)
        verb = ("spin" if spins else "wait") + ("s" if is_one else "")
    return f"{name_processes(group)} {verb} {_where(group)}"


def _failures(groups: Sequence[StackGroup]) -> str:
    failed = [group for group in groups if group.has_failed]
    if not failed:
        return ""
    ranks = tuple(rank for group in failed for rank in group.ranks)
    who = name_ranks(ranks) if ranks else name_processes(failed[0])
    return _sentence([f"{who} had already failed before the hang"])


def _missing_stacks(groups: Sequence[StackGroup]) -> str:
    """Says which Python processes gave no stack and why, since the hang may be in one of them."""
    missing = [(group, group.why_no_stack) for group in groups if group.why_no_stack][:_MAX_PLACES]
    clauses = [f"{name_processes(group)} gave no stack {WHY_NO_STACK[why]}" for group, why in missing]
    return _sentence(clauses)


def _sentence(clauses: list[str]) -> str:
    if not clauses:
        return ""
    *first, last = clauses
    text = f"{', '.join(first)}, and {last}" if first else last
    return f" {text[0].upper()}{text[1:]}."
