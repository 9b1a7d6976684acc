"""Works out what each process that ran tests held of each device, and what they could hold together."""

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
        self.held_bytes: list[int] = []  # in each test
        self._kept_bytes = 0
        self._held_between_tests_bytes = 0

    @property
    def lasting_bytes(self) -> int:
        """What its tests and shared fixtures kept to the end: their sum, unless some of that was freed."""
        return min(self._kept_bytes, self._held_between_tests_bytes)

    def add_test(self, test: TestReport, held_bytes: int) -> None:
        """Takes the process's next test, and what the process held of the device in it."""
        self.end_ns = max(self.end_ns, test.end_ns)
        self.is_packed |= test.packing is not None
        self.held_bytes.append(held_bytes)
        if test.memory_kept_bytes is not None:
            self._kept_bytes += test.memory_kept_bytes
        self._held_between_tests_bytes = max(0, held_bytes - lower_bound(test.memory_own_bytes))

    def add_fixture(self, kept_bytes: int) -> None:
        """Takes what one of its shared fixtures keeps."""
        self._kept_bytes += kept_bytes


def workers_by_device(report: Report) -> dict[str | None, list[WorkerMemory]]:
    """The workers on each device in the order of their starts: by UUID, or under None if that is unknown."""
    workers: dict[tuple[str | None, int | None], WorkerMemory] = {}
    for test in report.tests:
        if not test.memory_held_bytes or test.memory_need_bytes == 0:
            continue
        held_by_uuid = test.memory_held_by_uuid
        shares = held_by_uuid.items() if held_by_uuid else [(test.uuid, test.memory_held_bytes)]
        for uuid, held_bytes in shares:
            worker = workers.setdefault((uuid, test.worker), WorkerMemory(test.start_ns))
            worker.add_test(test, held_bytes)
    for fixture in report.fixtures:
        if (fixture.uuid, fixture.worker) in workers:
            workers[fixture.uuid, fixture.worker].add_fixture(fixture.memory_kept_bytes)
    by_device: dict[str | None, list[WorkerMemory]] = {}
    for (uuid, _), worker in workers.items():
        by_device.setdefault(uuid, []).append(worker)
    return by_device


def enough_for_all_bytes(workers: Sequence[WorkerMemory]) -> int:
    """What one device must have for the job, however its tests fall to its workers next time."""
    return max(map(_enough_for_session_bytes, _sessions(workers)))


def enough_for_one_bytes(workers: Sequence[WorkerMemory]) -> int:
    """What one worker holds that gets the heaviest test, and every test that keeps memory."""
    return max(_heaviest_tests_bytes(session, 1)[0] for session in _sessions(workers))


def _enough_for_session_bytes(session: Sequence[WorkerMemory]) -> int:
    at_once = _most_at_once(session)
    if any(worker.is_packed for worker in session):
        # On a smaller device packed tests take turns, but a worker that waits keeps its context.
        return enough_for_one_bytes(session) + (at_once - 1) * MOST_CONTEXT_BYTES
    return sum(_heaviest_tests_bytes(session, at_once))


def _heaviest_tests_bytes(session: Sequence[WorkerMemory], count: int) -> list[int]:
    """What the heaviest tests held, each with what was kept in the other processes."""
    all_lasting_bytes = sum(worker.lasting_bytes for worker in session)
    sizes_bytes = (
        held_bytes + all_lasting_bytes - worker.lasting_bytes
        for worker in session
        for held_bytes in worker.held_bytes
    )
    return nlargest(count, sizes_bytes)


def _sessions(workers: Sequence[WorkerMemory]) -> list[list[WorkerMemory]]:
    """Groups the workers into pytest sessions: those whose times overlap are one session's."""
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
