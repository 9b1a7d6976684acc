"""Finds growth in the kept memory of tests and shared fixtures that test order cannot explain."""

from collections.abc import Iterator, Sequence

from ci_gpu.baseline.comparing.change import Change, Kind, largest_first
from ci_gpu.baseline.comparing.order import ProcessOrder, processes_that_ran
from ci_gpu.baseline.figures import Figures
from ci_gpu.inprocess.constants import IMPORTS
from ci_gpu.model.units import MIB
from ci_gpu.report.reserved_names import KEPT_BY_JOB, OTHER_TESTS

_NOISE_BYTES = 64 * MIB  # Large enough to cover cuBLAS workspaces.
_NOISE_SHARE = 0.02  # Growth below this fraction of the ceiling is noise too.


def kept_growth(before: Sequence[ProcessOrder], now: Sequence[ProcessOrder]) -> list[Change]:
    """Lists the steps that keep more memory in the processes `now` than `before`, largest growth first.

    Memory kept by a new test or fixture does not count as growth.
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
    for name in names:
        kept_bytes = now.kept_bytes(name)
        earlier = processes_that_ran(name, before)
        if kept_bytes > min(process.kept_bytes(name) for process in earlier) + _NOISE_BYTES:
            ceiling_bytes, base_bytes = min(
                _ceiling_and_base_bytes(name, process, now) for process in earlier
            )
            kind: Kind = "fixture" if now.steps[name].is_fixture else "test"
            yield _change(kind, name, base_bytes, ceiling_bytes, kept_bytes)
    total_bytes = sum(_joint_ceiling_bytes(names, process, now) for process in before)
    now_bytes = sum(now.kept_bytes(name) for name in names if not _is_reloaded(name, before, now))
    yield _change("job", KEPT_BY_JOB, total_bytes, total_bytes, now_bytes)


def _is_reloaded(name: str, before: Sequence[ProcessOrder], now: ProcessOrder) -> bool:
    """Whether a test's kept memory may just be a model that was reloaded after a cache eviction."""
    return any(process.reloadable_bytes(name, now) for process in processes_that_ran(name, before))


def _is_judged(name: str, process: ProcessOrder) -> bool:
    if name in (OTHER_TESTS, IMPORTS):
        return False
    step = process.steps[name]
    return step.is_fixture or step.is_test_with_turn


def _ceiling_and_base_bytes(name: str, before: ProcessOrder, now: ProcessOrder) -> tuple[int, int]:
    base_bytes = before.kept_bytes(name)
    return base_bytes + before.movable_kept_bytes(name, now), base_bytes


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
    garbage_bytes = sum(before.garbage_bytes(name, now) for name in shared)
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
    return _change("fixture", IMPORTS, base_bytes, ceiling_bytes, kept_bytes)


def _files(processes: Sequence[ProcessOrder]) -> set[str]:
    return {file for process in processes for file in process.files}


def _change(kind: Kind, name: str, base_bytes: int, ceiling_bytes: int, kept_bytes: int) -> Change:
    noise_bytes = max(_NOISE_BYTES, ceiling_bytes * _NOISE_SHARE)
    return Change(
        kind,
        name,
        base=tuple(Figures(memory_kept_bytes=base_bytes)),
        new=tuple(Figures(memory_kept_bytes=kept_bytes)),
        noise={"memory_bytes": (noise_bytes, noise_bytes)},
        # The range starts at 0, because a decrease in kept memory is never reported.
        explained={"memory_bytes": (0, ceiling_bytes)},
        is_of_kept_memory=True,
    )


def _growth_bytes(change: Change) -> float:
    return change.real_growth("memory_bytes")
