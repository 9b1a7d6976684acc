"""Finds growth in the kept memory of tests and shared fixtures that test order cannot explain."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ci_gpu.baseline.comparing.change import Change, Kind, largest_first
from ci_gpu.baseline.comparing.moves import Allowance, StepInTwoRuns, uncollected_bytes
from ci_gpu.baseline.comparing.order import ProcessOrder, processes_that_ran
from ci_gpu.baseline.figures import Figures
from ci_gpu.inprocess.constants import IMPORTS
from ci_gpu.model.units import MIB
from ci_gpu.report.reserved_names import KEPT_BY_JOB, OTHER_TESTS

_NOISE_BYTES = 64 * MIB  # Large enough to cover cuBLAS workspaces.
_NOISE_SHARE = 0.02  # Growth below this fraction of the ceiling is noise too.


class _Ceiling(NamedTuple):
    """The most that unchanged code could keep."""

    possible_bytes: int
    shown_bytes: int  # Allows only for the memory that is shown to have moved.
    base_bytes: int  # What was kept in the earlier run.


def kept_growth(before: Sequence[ProcessOrder], now: Sequence[ProcessOrder]) -> list[Change]:
    """Lists the steps that keep more memory in the processes `now` than `before`, largest growth first.

    Memory kept by a new test or fixture does not count as growth. A step whose rise may be a move, but is
    not shown to be one, is listed too.
    """
    before = [process for process in before if process.knows_kept_memory]
    grown: dict[str, Change] = {}
    for process in now:
        for change in filter(_growth_bytes, _changes_in_process(before, process)):
            grown[change.name] = max(change, grown.get(change.name, change), key=_growth_bytes)
    # List the job's total only if it grew by more than the listed tests and fixtures account for.
    total = grown.pop(KEPT_BY_JOB, None)
    if total and _growth_bytes(total) > sum(map(_growth_bytes, grown.values())) + _NOISE_BYTES:
        grown[KEPT_BY_JOB] = total
    imports = _change_of_imports(before, now)
    if imports and _growth_bytes(imports):
        grown[IMPORTS] = imports
    return sorted(grown.values(), key=largest_first)


def _changes_in_process(before: Sequence[ProcessOrder], now: ProcessOrder) -> Iterator[Change]:
    """Yields a change for each step that keeps more than before, then a change for all steps together."""
    names = [name for name in now.keepers if _is_judged(name, now) and processes_that_ran(name, before)]
    # The sums of what each step keeps, up to its own ceiling. They reveal many rises that are each noise.
    possible_bytes = 0
    shown_bytes = 0
    for name in names:
        kept_bytes = now.kept_bytes(name)
        ceiling = _ceiling(name, before, now)
        possible_bytes += min(kept_bytes, ceiling.possible_bytes)
        shown_bytes += min(kept_bytes, ceiling.shown_bytes)
        if kept_bytes > ceiling.shown_bytes + _NOISE_BYTES:
            kind: Kind = "fixture" if now.steps[name].is_fixture else "test"
            yield _change(kind, name, ceiling, kept_bytes)
    # Each step's ceiling allows for the same displaced memory, which only one of the steps can have taken.
    joint_bytes = sum(_joint_ceiling_bytes(names, process, now) for process in before)
    shown_bytes = min(shown_bytes, joint_bytes)
    ceiling = _Ceiling(min(possible_bytes, joint_bytes), shown_bytes, base_bytes=shown_bytes)
    yield _change("job", KEPT_BY_JOB, ceiling, sum(map(now.kept_bytes, names)))


def _is_judged(name: str, process: ProcessOrder) -> bool:
    if name in (OTHER_TESTS, IMPORTS):
        return False
    step = process.steps[name]
    return step.is_fixture or step.is_test_with_turn


def _ceiling(name: str, before: Sequence[ProcessOrder], now: ProcessOrder) -> _Ceiling:
    """Returns a step's lowest ceiling over the earlier processes that ran it."""
    ceilings = []
    for process in processes_that_ran(name, before):
        base_bytes = process.kept_bytes(name)
        allowance = Allowance(0, 0)
        if now.kept_bytes(name) > base_bytes:
            allowance = StepInTwoRuns(name, process, now).kept_allowance()
        ceilings.append(
            _Ceiling(base_bytes + allowance.possible_bytes, base_bytes + allowance.shown_bytes, base_bytes)
        )
    return min(ceilings)


def _joint_ceiling_bytes(names: Sequence[str], before: ProcessOrder, now: ProcessOrder) -> int:
    """Returns the most memory that the named steps together could keep with unchanged code.

    This is everything that `before` had kept by the end of those steps, which includes every model they use.
    """
    shared = [name for name in names if name in before.steps]
    if not shared:
        return 0
    last_turn = max(before.steps[name].last_turn for name in shared)
    keepers = [name for name in before.keepers if before.steps[name].first_turn <= last_turn]
    kept_bytes = sum(map(before.kept_bytes, keepers))
    if OTHER_TESTS in before.steps:  # A failed attempt has no kept memory, but may have loaded a model.
        kept_bytes += before.steps[OTHER_TESTS].listed_bytes
    if not all(before.is_same_until(name, now) for name in shared):  # An evicted model may be loaded again.
        kept_bytes += sum(step.released_bytes for step in now.releasers)
    garbage_bytes = sum(uncollected_bytes(before.steps[name], now.steps[name]) for name in shared)
    still_imported_bytes = min(before.kept_bytes(IMPORTS), now.kept_bytes(IMPORTS))
    return kept_bytes + garbage_bytes - still_imported_bytes


def _change_of_imports(before: Sequence[ProcessOrder], now: Sequence[ProcessOrder]) -> Change | None:
    """Compares the memory kept by importing the tests.

    Any test file can add to that memory, so the result is None unless both runs have the same files.
    """
    if _files(before) != _files(now):
        return None
    sizes_bytes = [process.kept_bytes(IMPORTS) for process in before]
    if not any(sizes_bytes):
        return None
    base_bytes = max(sizes_bytes)
    # If the earlier shards imported different files, one process may now import all of those files.
    ceiling_bytes = base_bytes if len(set(sizes_bytes)) == 1 else sum(sizes_bytes)
    kept_bytes = max((process.kept_bytes(IMPORTS) for process in now), default=0)
    return _change("fixture", IMPORTS, _Ceiling(ceiling_bytes, ceiling_bytes, base_bytes), kept_bytes)


def _files(processes: Sequence[ProcessOrder]) -> set[str]:
    return {file for process in processes for file in process.files}


def _change(kind: Kind, name: str, ceiling: _Ceiling, kept_bytes: int) -> Change:
    noise_bytes = max(_NOISE_BYTES, ceiling.shown_bytes * _NOISE_SHARE)
    return Change(
        kind,
        name,
        base=tuple(Figures(memory_kept_bytes=ceiling.base_bytes)),
        new=tuple(Figures(memory_kept_bytes=kept_bytes)),
        noise={"memory_bytes": (noise_bytes, noise_bytes)},
        # The range starts at 0, because a decrease in kept memory is never reported.
        explained={"memory_bytes": (0, ceiling.possible_bytes)},
        is_of_kept_memory=True,
        doubtful_bytes=ceiling.possible_bytes - ceiling.shown_bytes,
    )


def _growth_bytes(change: Change) -> float:
    """The growth, including the part that may be a move."""
    return change.without_doubt().real_growth("memory_bytes")
