"""Estimates the memory that other tests of a group keep, and that a test did not meet in the baseline.

A group may run in one process, in the order of collection. Shards, xdist and packing spread the tests that
keep memory over several processes, so what one process held has only a part of that memory in it.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ci_gpu.baseline.expectations import Expectation
from ci_gpu.baseline.figures import Figures
from ci_gpu.baseline.history import Shard, builds
from ci_gpu.inprocess.ids import stable_key
from ci_gpu.settings.thresholds import MOST_CONTEXT_BYTES


class _BaselineTest(NamedTuple):
    """One of the group's tests, as it ran in the baseline."""

    key: str
    figures: Figures
    kept_so_far_bytes: int  # by it and by all earlier tests of its process, whose models it may use


class _BaselineProcess(NamedTuple):
    """One process of the baseline that ran some of the group's tests."""

    tests: Sequence[_BaselineTest]  # in their order
    fixtures_bytes: Mapping[str, int]  # what each shared fixture keeps that those tests may have had
    most_kept_bytes: int  # no more can have been live beside a test's own memory

    @property
    def kept_by_tests_bytes(self) -> int:
        return min(self.tests[-1].kept_so_far_bytes, self.most_kept_bytes)


def kept_by_others_bytes(group: Mapping[str, Expectation], history: Sequence[Shard]) -> dict[str, int]:
    """Says for each test of the group how much to add to the memory that it held in the baseline."""
    added_bytes: dict[str, int] = {}
    for build in reversed(builds(history)):
        if len(added_bytes) == len(group):
            break
        added_bytes = _added_bytes_by_build(group, build) | added_bytes  # a later build's figure stands
    return {key: added_bytes.get(key, 0) for key in group}


def _added_bytes_by_build(group: Mapping[str, Expectation], build: Sequence[Shard]) -> dict[str, int]:
    """What to add for each test that this build has measured in the way that its expectation goes by."""
    processes = [process for shard in build for process in _processes(shard, group)]
    present = {test.key for process in processes for test in process.tests}
    absent = [test for key, test in group.items() if key not in present]
    total_bytes = _total_kept_bytes(processes) + sum(_proven_bytes(test.kept_bytes) for test in absent)
    added_bytes: dict[str, int] = {}
    for process in processes:
        for test in process.tests:
            if test.figures.held_basis == group[test.key].held_basis:
                added_bytes.setdefault(test.key, max(0, total_bytes - _met_bytes(process, test)))
    return added_bytes


def _processes(shard: Shard, group: Mapping[str, Expectation]) -> list[_BaselineProcess]:
    """The shard's processes that ran any of the group's tests."""
    kept_by_worker_bytes = Counter[int | None]()
    tests_by_worker: dict[int | None, list[_BaselineTest]] = {}
    for name, figures in in_order(shard):
        kept_by_worker_bytes[figures.worker] += _proven_bytes(figures.memory_kept_bytes)
        key = stable_key(name)
        if key in group:
            test = _BaselineTest(key, figures, kept_by_worker_bytes[figures.worker])
            tests_by_worker.setdefault(figures.worker, []).append(test)
    return [_process(shard, worker, tests) for worker, tests in tests_by_worker.items()]


def _process(shard: Shard, worker: int | None, tests: Sequence[_BaselineTest]) -> _BaselineProcess:
    most_kept_bytes = max(_beside_own_bytes(test.figures) for test in tests)
    fixtures_bytes = {}
    for name, fixture in shard.fixtures:
        kept_bytes = _proven_bytes(fixture.memory_kept_bytes)
        if fixture.worker == worker and kept_bytes <= most_kept_bytes:
            fixtures_bytes[name] = kept_bytes
    return _BaselineProcess(tests, fixtures_bytes, most_kept_bytes)


def in_order(shard: Shard) -> list[tuple[str, Figures]]:
    """Returns a shard's tests, with their figures, in the order in which they ran."""
    return sorted(shard.tests.items(), key=lambda pair: _turn(pair[1]))


def _turn(figures: Figures) -> int:
    """A test's place in its shard's order. One whose place is unknown is taken to have run first."""
    return 0 if figures.turn is None else figures.turn


def _proven_bytes(size_bytes: int | None) -> int:
    """A size, or 0 if it was not measured.

    Only a framework's counters tell a test's own memory from what it keeps. Without them no part of what it
    held is set apart, and its size is chosen by the whole of that.
    """
    return 0 if size_bytes is None else size_bytes


def _beside_own_bytes(figures: Figures) -> int:
    """What a test's process held beyond the test's own memory."""
    if not figures.held_bytes:
        return 0
    return max(0, max(figures.held_bytes) - _proven_bytes(figures.memory_own_bytes))


def _total_kept_bytes(processes: Sequence[_BaselineProcess]) -> int:
    """What one process would keep if it ran all their tests, and set each shared fixture up once."""
    fixtures_bytes: dict[str, int] = {}
    for process in processes:
        fixtures_bytes.update(process.fixtures_bytes)
    kept_bytes = sum(fixtures_bytes.values()) + sum(process.kept_by_tests_bytes for process in processes)
    return min(kept_bytes, sum(process.most_kept_bytes for process in processes))


def _met_bytes(process: _BaselineProcess, test: _BaselineTest) -> int:
    """The part of the group's kept memory that is in what the test held, or that will come only after it."""
    figures = test.figures
    if figures.held_basis != "emptied_cache":  # its process ran in the order of collection
        return _total_kept_bytes([process])
    allocated_bytes = _proven_bytes(figures.memory_own_bytes) + _proven_bytes(figures.memory_kept_bytes)
    # The rest of its need is its context, and the shared fixtures that it asked for.
    rest_bytes = _proven_bytes(figures.memory_need_bytes) - allocated_bytes
    fixtures_bytes = max(0, rest_bytes - MOST_CONTEXT_BYTES)
    fixtures_bytes = min(fixtures_bytes, sum(process.fixtures_bytes.values()))
    return min(test.kept_so_far_bytes + fixtures_bytes, _beside_own_bytes(figures))
