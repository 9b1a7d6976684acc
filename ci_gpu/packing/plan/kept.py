"""Estimates the extra memory that a test needs because other tests in its group keep memory allocated.

A group may run in a single process, in collection order, so the memory that its tests keep accumulates. In
the baseline, shards, xdist or packing may have spread those tests over several processes. A test's measured
held memory then includes only part of the group's kept memory, and this module estimates the remainder.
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
    # Memory kept by this test and all earlier tests in its process, since this test may use their cached
    # models.
    kept_so_far_bytes: int


class _BaselineProcess(NamedTuple):
    """One process of the baseline that ran some of the group's tests."""

    tests: Sequence[_BaselineTest]  # In the order in which they ran.
    # The memory kept by each shared fixture that these tests may have used.
    fixtures_bytes: Mapping[str, int]
    # An upper bound on kept memory: the most that the process held beyond any test's own memory.
    most_kept_bytes: int

    @property
    def kept_by_tests_bytes(self) -> int:
        """The memory kept by tests, up to and including the group's last test in this process."""
        return min(self.tests[-1].kept_so_far_bytes, self.most_kept_bytes)


def kept_by_others_bytes(group: Mapping[str, Expectation], history: Sequence[Shard]) -> dict[str, int]:
    """Returns, for each test in the group, the memory to add to its held memory from the baseline."""
    added_bytes: dict[str, int] = {}
    for build in reversed(builds(history)):
        if len(added_bytes) == len(group):
            break
        added_bytes = _added_bytes_by_build(group, build) | added_bytes  # The newest build's value wins.
    return {key: added_bytes.get(key, 0) for key in group}


def _added_bytes_by_build(group: Mapping[str, Expectation], build: Sequence[Shard]) -> dict[str, int]:
    """Returns the memory to add for each test, according to one build.

    A test is included only if this build measured its held memory on the same basis as its expectation.
    """
    processes = [process for shard in build for process in _processes(shard, group)]
    present = {test.key for process in processes for test in process.tests}
    absent = [test for key, test in group.items() if key not in present]
    total_bytes = _total_kept_bytes(processes) + sum(_measured_bytes(test.kept_bytes) for test in absent)
    added_bytes: dict[str, int] = {}
    for process in processes:
        for test in process.tests:
            if test.figures.held_basis == group[test.key].held_basis:
                added_bytes.setdefault(test.key, max(0, total_bytes - _already_counted_bytes(process, test)))
    return added_bytes


def _processes(shard: Shard, group: Mapping[str, Expectation]) -> list[_BaselineProcess]:
    """Returns the shard's processes that ran any of the group's tests."""
    kept_by_worker_bytes = Counter[int | None]()
    tests_by_worker: dict[int | None, list[_BaselineTest]] = {}
    for name, figures in tests_in_run_order(shard):
        kept_by_worker_bytes[figures.worker] += _measured_bytes(figures.memory_kept_bytes)
        key = stable_key(name)
        if key in group:
            test = _BaselineTest(key, figures, kept_by_worker_bytes[figures.worker])
            tests_by_worker.setdefault(figures.worker, []).append(test)
    return [_process(shard, worker, tests) for worker, tests in tests_by_worker.items()]


def _process(shard: Shard, worker: int | None, tests: Sequence[_BaselineTest]) -> _BaselineProcess:
    most_kept_bytes = max(_held_beyond_own_bytes(test.figures) for test in tests)
    fixtures_bytes = {}
    for name, fixture in shard.fixtures:
        kept_bytes = _measured_bytes(fixture.memory_kept_bytes)
        if fixture.worker == worker and kept_bytes <= most_kept_bytes:
            fixtures_bytes[name] = kept_bytes
    return _BaselineProcess(tests, fixtures_bytes, most_kept_bytes)


def tests_in_run_order(shard: Shard) -> list[tuple[str, Figures]]:
    """Returns a shard's tests, with their figures, in the order in which they ran."""
    return sorted(shard.tests.items(), key=lambda pair: _turn(pair[1]))


def _turn(figures: Figures) -> int:
    """Returns a test's position in its shard's run order. An unknown position counts as first."""
    return 0 if figures.turn is None else figures.turn


def _measured_bytes(size_bytes: int | None) -> int:
    """Returns the size, or 0 if it was not measured.

    Only a framework's counters can separate a test's own memory from its kept memory. Without counters,
    nothing is subtracted from the test's held memory, so the GPU size is chosen from the full amount.
    """
    return 0 if size_bytes is None else size_bytes


def _held_beyond_own_bytes(figures: Figures) -> int:
    """Returns the memory that a test's process held in addition to the test's own memory."""
    if not figures.held_bytes:
        return 0
    return max(0, max(figures.held_bytes) - _measured_bytes(figures.memory_own_bytes))


def _total_kept_bytes(processes: Sequence[_BaselineProcess]) -> int:
    """Returns the memory that one process would keep if it ran the tests of all these processes.

    Each shared fixture counts once.
    """
    fixtures_bytes: dict[str, int] = {}
    for process in processes:
        fixtures_bytes.update(process.fixtures_bytes)
    kept_bytes = sum(fixtures_bytes.values()) + sum(process.kept_by_tests_bytes for process in processes)
    return min(kept_bytes, sum(process.most_kept_bytes for process in processes))


def _already_counted_bytes(process: _BaselineProcess, test: _BaselineTest) -> int:
    """Returns the part of the group's kept memory that must not be added for this test.

    That part is either included in the test's held memory already, or allocated only after the test.
    """
    figures = test.figures
    if figures.held_basis != "emptied_cache":  # Not packed, so the tests ran in collection order.
        return _total_kept_bytes([process])
    allocated_bytes = _measured_bytes(figures.memory_own_bytes) + _measured_bytes(figures.memory_kept_bytes)
    # The remainder of the need is the CUDA context plus the shared fixtures that the test requested.
    remainder_bytes = _measured_bytes(figures.memory_need_bytes) - allocated_bytes
    fixtures_bytes = max(0, remainder_bytes - MOST_CONTEXT_BYTES)
    fixtures_bytes = min(fixtures_bytes, sum(process.fixtures_bytes.values()))
    return min(test.kept_so_far_bytes + fixtures_bytes, _held_beyond_own_bytes(figures))
