"""Works out the memory that each worker held on each device, and what workers could hold together."""

from collections.abc import Sequence
from heapq import nlargest

from ci_gpu.analysis.figures import lower_bound
from ci_gpu.report.types import Report, TestReport
from ci_gpu.settings.thresholds import MOST_CONTEXT_BYTES


class WorkerMemory:
    """What one process held of one device, in each of its tests and between them."""

    def __init__(self, start_ns: int) -> None:
        self.start_ns = start_ns
        self.end_ns = start_ns
        self.is_packed = False
        self.held_bytes: list[int] = []  # one value for each test
        self._kept_bytes = 0
        self._held_between_tests_bytes = 0

    @property
    def lasting_bytes(self) -> int:
        """The memory that the worker's tests and shared fixtures kept to the end.

        This is the sum of what they kept, capped at what the worker still held after its last test.
        """
        return min(self._kept_bytes, self._held_between_tests_bytes)

    def add_test(self, test: TestReport, held_bytes: int) -> None:
        """Adds the worker's next test, with the memory that the worker held on the device during it."""
        self.end_ns = max(self.end_ns, test.end_ns)
        self.is_packed |= test.packing is not None
        self.held_bytes.append(held_bytes)
        if test.memory_kept_bytes is not None:
            self._kept_bytes += test.memory_kept_bytes
        self._held_between_tests_bytes = max(0, held_bytes - lower_bound(test.memory_own_bytes))

    def add_fixture(self, kept_bytes: int) -> None:
        """Adds the memory that one of the worker's shared fixtures keeps."""
        self._kept_bytes += kept_bytes


def workers_by_device(report: Report) -> dict[str | None, list[WorkerMemory]]:
    """Each device's workers in order of their starts, keyed by UUID, or by None if that is unknown."""
    workers: dict[tuple[str | None, int | None], WorkerMemory] = {}
    for test in report.tests:
        if not test.memory_held_bytes or test.memory_need_bytes == 0:
            continue
        held_by_uuid = test.memory_held_by_uuid
        shares = held_by_uuid.items() if held_by_uuid else [(test.uuid, test.memory_held_bytes)]
        for uuid, held_bytes in shares:
            if (uuid, test.worker) not in workers:
                workers[uuid, test.worker] = WorkerMemory(test.start_ns)
            workers[uuid, test.worker].add_test(test, held_bytes)
    for fixture in report.fixtures:
        if (fixture.uuid, fixture.worker) in workers:
            workers[fixture.uuid, fixture.worker].add_fixture(fixture.memory_kept_bytes)
    by_device: dict[str | None, list[WorkerMemory]] = {}
    for (uuid, _), worker in workers.items():
        by_device.setdefault(uuid, []).append(worker)
    return by_device


def enough_for_all_bytes(workers: Sequence[WorkerMemory]) -> int:
    """The memory that a device needs for the job, however the tests are distributed among the workers."""
    return max(map(_enough_for_session_bytes, _sessions(workers)))


def enough_for_one_bytes(workers: Sequence[WorkerMemory]) -> int:
    """The memory that one worker would hold if it ran the heaviest test and every test that keeps memory."""
    return max(_heaviest_tests_bytes(session, 1)[0] for session in _sessions(workers))


def _enough_for_session_bytes(session: Sequence[WorkerMemory]) -> int:
    at_once = _most_at_once(session)
    if any(worker.is_packed for worker in session):
        # On a smaller device packed tests take turns, but a worker that waits keeps its context.
        return enough_for_one_bytes(session) + (at_once - 1) * MOST_CONTEXT_BYTES
    return sum(_heaviest_tests_bytes(session, at_once))


def _heaviest_tests_bytes(session: Sequence[WorkerMemory], count: int) -> list[int]:
    """The memory held by the `count` heaviest tests, each plus the memory that other workers kept."""
    all_lasting_bytes = sum(worker.lasting_bytes for worker in session)
    sizes_bytes = (
        held_bytes + all_lasting_bytes - worker.lasting_bytes
        for worker in session
        for held_bytes in nlargest(count, worker.held_bytes)
    )
    return nlargest(count, sizes_bytes)


def _sessions(workers: Sequence[WorkerMemory]) -> list[list[WorkerMemory]]:
    """Groups the workers into pytest sessions. Workers whose times overlap belong to the same session."""
    sessions: list[list[WorkerMemory]] = []
    end_ns = -1
    for worker in workers:
        if worker.start_ns >= end_ns:
            sessions.append([])
        sessions[-1].append(worker)
        end_ns = max(end_ns, worker.end_ns)
    return sessions


def _most_at_once(session: Sequence[WorkerMemory]) -> int:
    most = 0
    ends_ns: list[int] = []
    for worker in session:
        ends_ns = [end_ns for end_ns in ends_ns if end_ns > worker.start_ns]
        ends_ns.append(worker.end_ns)
        most = max(most, len(ends_ns))
    return most
