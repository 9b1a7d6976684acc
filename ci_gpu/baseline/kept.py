"""Finds growth in the memory that tests and shared fixtures keep, beyond what their order can explain."""

from collections.abc import Iterator, Sequence

from ci_gpu.baseline.change import Change, Kind, largest_first
from ci_gpu.baseline.figures import IMPORTS, OTHER_TESTS, Figures
from ci_gpu.baseline.order import Process, running
from ci_gpu.model.units import MIB
from ci_gpu.report.sections.changes import KEPT_BY_JOB

_NOISE_BYTES = 64 * MIB  # the workspaces of cuBLAS
_NOISE_SHARE = 0.02


def kept_growth(before: Sequence[Process], now: Sequence[Process]) -> list[Change]:
    """The largest first. What a new test or fixture keeps is no growth."""
    before = [process for process in before if process.knows_kept_memory]
    grown: dict[str, Change] = {}
    for process in now:
        for change in filter(_growth_bytes, _changes(before, process)):
            grown[change.name] = max(change, grown.get(change.name, change), key=_growth_bytes)
    whole = grown.pop(KEPT_BY_JOB, None)
    if whole and _growth_bytes(whole) > sum(map(_growth_bytes, grown.values())) + _NOISE_BYTES:
        grown[KEPT_BY_JOB] = whole
    if (imports := _of_imports(before, now)) and _growth_bytes(imports):
        grown[IMPORTS] = imports
    return sorted(grown.values(), key=largest_first)


def _changes(before: Sequence[Process], now: Process) -> Iterator[Change]:
    """Of each step of a process that kept memory and is not new, and of them all together."""
    known = [name for name in now.keepers if _is_judged(name, now) and running(name, before)]
    for name in known:
        kept_bytes = now.kept_bytes(name)
        earlier = running(name, before)
        if kept_bytes > min(process.kept_bytes(name) for process in earlier) + _NOISE_BYTES:
            ceiling_bytes, base_bytes = min(_ceiling_and_base_bytes(name, each, now) for each in earlier)
            kind: Kind = "fixture" if now.steps[name].is_fixture else "test"
            yield _change(kind, name, base_bytes, ceiling_bytes, kept_bytes)
    total_bytes = sum(_joint_ceiling_bytes(known, process, now) for process in before)
    yield _change("job", KEPT_BY_JOB, total_bytes, total_bytes, sum(map(now.kept_bytes, known)))


def _is_judged(name: str, process: Process) -> bool:
    step = process.steps[name]
    return name not in (OTHER_TESTS, IMPORTS) and (step.is_fixture or step.first == step.last)


def _ceiling_and_base_bytes(name: str, before: Process, now: Process) -> tuple[int, int]:
    base_bytes = before.kept_bytes(name)
    return base_bytes + before.movable_bytes(name, now), base_bytes


def _joint_ceiling_bytes(names: Sequence[str], before: Process, now: Process) -> int:
    """All that `before` had kept by the end of these steps, which includes every model that they use."""
    shared = [name for name in names if name in before.steps]
    if not shared:
        return 0
    last = max(before.steps[name].last for name in shared)
    kept_bytes = sum(before.kept_bytes(name) for name in before.keepers if before.steps[name].first <= last)
    garbage_bytes = sum(max(0, before.steps[name].own_bytes - now.steps[name].own_bytes) for name in shared)
    return kept_bytes + garbage_bytes - min(before.kept_bytes(IMPORTS), now.kept_bytes(IMPORTS))


def _of_imports(before: Sequence[Process], now: Sequence[Process]) -> Change | None:
    """Any file may take memory as it is imported, so this is known only for the very same files."""
    if _files(before) != _files(now):
        return None
    sizes_bytes = [process.kept_bytes(IMPORTS) for process in before]
    base_bytes = max(sizes_bytes, default=0)
    # Where shards imported different files, a process may now import those of them all.
    ceiling_bytes = base_bytes if len(set(sizes_bytes)) == 1 else sum(sizes_bytes)
    kept_bytes = max((process.kept_bytes(IMPORTS) for process in now), default=0)
    return _change("fixture", IMPORTS, base_bytes, ceiling_bytes, kept_bytes) if base_bytes else None


def _files(processes: Sequence[Process]) -> set[str]:
    return {file for process in processes for file in process.files}


def _change(kind: Kind, name: str, base_bytes: int, ceiling_bytes: int, kept_bytes: int) -> Change:
    noise_bytes = max(_NOISE_BYTES, ceiling_bytes * _NOISE_SHARE)
    return Change(
        kind,
        name,
        Figures(memory_kept_bytes=base_bytes)[:],
        Figures(memory_kept_bytes=kept_bytes)[:],
        noise={"memory_bytes": (noise_bytes, noise_bytes)},
        explained={"memory_bytes": (0, ceiling_bytes)},
        is_of_kept_memory=True,
    )


def _growth_bytes(change: Change) -> float:
    return change.real_growth("memory_bytes")
