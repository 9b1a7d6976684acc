"""What a test meets in its group that it did not meet in the baseline: memory that other tests keep.

A group may run in one process, in the order of collection. Shards, xdist and packing spread the tests that
keep memory over several processes, so what one process held has only a part of that memory in it.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ci_gpu.baseline.expectations import Expectation
from ci_gpu.baseline.figures import Figures
from ci_gpu.baseline.history import Shard, builds
from ci_gpu.inprocess.ids import stable_key
from ci_gpu.settings.thresholds import MOST_CONTEXT_BYTES


class _Member(NamedTuple):
    """One of the group's tests, as it ran in the baseline."""

    key: str
    figures: Figures
    kept_so_far_bytes: int  # by it and by all earlier tests of its process, whose models it may use


class _Process(NamedTuple):
    """One process of the baseline that ran some of the group's tests."""

    members: Sequence[_Member]  # in their order
    fixtures_bytes: Mapping[str, int]  # what each shared fixture keeps that its members may have had
    most_kept_bytes: int  # no more can have been live beside a member's own memory

    @property
    def kept_by_tests_bytes(self) -> int:
        return min(self.members[-1].kept_so_far_bytes, self.most_kept_bytes)


def kept_by_others_bytes(group: Mapping[str, Expectation], history: Sequence[Shard]) -> dict[str, int]:
    """For each test of the group, what to add to the memory that it held."""
    added_bytes: dict[str, int] = {}
    for build in reversed(builds(history)):
        if len(added_bytes) == len(group):
            break
        processes = [process for shard in build for process in _processes(shard, group)]
        present = {member.key for process in processes for member in process.members}
        total_bytes = _total_kept_bytes(processes)
        total_bytes += sum(test.kept_bytes or 0 for key, test in group.items() if key not in present)
        for process in processes:
            for member in process.members:
                if member.figures.held_basis == group[member.key].held_basis:  # the run that it goes by
                    added_bytes.setdefault(member.key, max(0, total_bytes - _met_bytes(process, member)))
    return {key: added_bytes.get(key, 0) for key in group}


def _processes(shard: Shard, group: Mapping[str, Expectation]) -> list[_Process]:
    kept_bytes: dict[int | None, int] = {}  # these two are by worker
    members: dict[int | None, list[_Member]] = {}
    for name, figures in sorted(shard.tests.items(), key=lambda pair: pair[1].turn or 0):
        worker = figures.worker
        kept_bytes[worker] = kept_bytes.get(worker, 0) + (figures.memory_kept_bytes or 0)
        if (key := stable_key(name)) in group:
            members.setdefault(worker, []).append(_Member(key, figures, kept_bytes[worker]))
    processes = []
    for worker, own_members in members.items():
        most_bytes = max(_beside_own_bytes(member.figures) for member in own_members)
        fixtures_bytes = {
            name: fixture.memory_kept_bytes or 0
            for name, fixture in shard.fixtures
            if fixture.worker == worker and (fixture.memory_kept_bytes or 0) <= most_bytes
        }
        processes.append(_Process(own_members, fixtures_bytes, most_bytes))
    return processes


def _beside_own_bytes(figures: Figures) -> int:
    return max(0, max(figures.held_bytes or (0,)) - (figures.memory_own_bytes or 0))


def _total_kept_bytes(processes: Sequence[_Process]) -> int:
    """In one process that runs all of their members. It sets up each shared fixture once."""
    fixtures_bytes = {name: size for process in processes for name, size in process.fixtures_bytes.items()}
    kept_bytes = sum(fixtures_bytes.values()) + sum(process.kept_by_tests_bytes for process in processes)
    return min(kept_bytes, sum(process.most_kept_bytes for process in processes))


def _met_bytes(process: _Process, member: _Member) -> int:
    """The part of the total that is in what the test held, or that will come only after it."""
    figures = member.figures
    if figures.held_basis != "emptied_cache":  # its process ran in the order of collection
        return _total_kept_bytes([process])
    allocated_bytes = (figures.memory_own_bytes or 0) + (figures.memory_kept_bytes or 0)
    fixtures_bytes = max(0, (figures.memory_need_bytes or 0) - allocated_bytes - MOST_CONTEXT_BYTES)
    fixtures_bytes = min(fixtures_bytes, sum(process.fixtures_bytes.values()))
    return min(member.kept_so_far_bytes + fixtures_bytes, _beside_own_bytes(figures))
