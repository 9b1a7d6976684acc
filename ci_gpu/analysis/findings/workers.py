"""What each process that ran tests held of each device, and what such processes could hold together."""

from collections.abc import Sequence
from heapq import nlargest

from ci_gpu.report.types import Report, TestReport
from ci_gpu.settings.thresholds import MOST_CONTEXT_BYTES


class Worker:
    """One process's tests on one device."""

    def __init__(self, start_ns: int) -> None:
        self.start_ns = start_ns
        self.end_ns = start_ns
        self.is_packed = False
        self.held_bytes: list[int] = []  # in each test
        self._kept_bytes = 0
        self._held_between_tests_bytes = 0

    @property
    def lasting_bytes(self) -> int:
        """What its tests and shared fixtures kept to the end. Part of their sum may have been freed."""
        return min(self._kept_bytes, self._held_between_tests_bytes)

    def add_test(self, test: TestReport, held_bytes: int) -> None:
        """Takes its tests in the order of their starts."""
        self.end_ns = max(self.end_ns, test.end_ns)
        self.is_packed |= test.packing is not None
        self.held_bytes.append(held_bytes)
        self._kept_bytes += test.memory_kept_bytes or 0
        self._held_between_tests_bytes = max(0, held_bytes - (test.memory_own_bytes or 0))

    def add_fixture(self, kept_bytes: int) -> None:
        """Takes what one of its shared fixtures keeps."""
        self._kept_bytes += kept_bytes


def workers_by_device(report: Report) -> dict[str | None, list[Worker]]:
    """By UUID, or under None where the device is not known."""
    workers: dict[tuple[str | None, int | None], Worker] = {}
    for test in report.tests:
        if not test.memory_held_bytes or test.memory_need_bytes == 0:
            continue
        for uuid, held_bytes in _held_by_device(test):
            worker = workers.setdefault((uuid, test.worker), Worker(test.start_ns))
            worker.add_test(test, held_bytes)
    for fixture in report.fixtures:
        if (fixture.uuid, fixture.worker) in workers:
            workers[fixture.uuid, fixture.worker].add_fixture(fixture.memory_kept_bytes)
    by_device: dict[str | None, list[Worker]] = {}
    for (uuid, _), worker in workers.items():
        by_device.setdefault(uuid, []).append(worker)
    return by_device


def enough_for_all_bytes(workers: Sequence[Worker]) -> int:
    """What one device must have for the job, however its tests fall to its workers next time."""
    return max(map(_enough_for_session_bytes, _sessions(workers)))


def enough_for_one_bytes(workers: Sequence[Worker]) -> int:
    """What one worker holds that gets the heaviest test, and every test that keeps memory."""
    return max(_heaviest_tests_bytes(session, 1)[0] for session in _sessions(workers))


def _enough_for_session_bytes(session: Sequence[Worker]) -> int:
    at_once = _most_at_once(session)
    if any(worker.is_packed for worker in session):
        # On a smaller device packed tests take turns, but a worker that waits keeps its context.
        return enough_for_one_bytes(session) + (at_once - 1) * MOST_CONTEXT_BYTES
    return sum(_heaviest_tests_bytes(session, at_once))


def _heaviest_tests_bytes(session: Sequence[Worker], count: int) -> list[int]:
    """What the heaviest tests held, each with what was kept in the other processes."""
    all_lasting_bytes = sum(worker.lasting_bytes for worker in session)
    sizes_bytes = (
        held_bytes + all_lasting_bytes - worker.lasting_bytes
        for worker in session
        for held_bytes in worker.held_bytes
    )
    return nlargest(count, sizes_bytes)


def _sessions(workers: Sequence[Worker]) -> list[list[Worker]]:
    """Workers whose times overlap are one session's. They come in the order of their starts."""
    sessions: list[list[Worker]] = []
    end_ns = -1
    for worker in workers:
        if worker.start_ns >= end_ns:
            sessions.append([])
        sessions[-1].append(worker)
        end_ns = max(end_ns, worker.end_ns)
    return sessions


def _most_at_once(session: Sequence[Worker]) -> int:
    most = 0
    ends_ns: list[int] = []
    for worker in session:
        ends_ns = [end_ns for end_ns in ends_ns if end_ns > worker.start_ns]
        ends_ns.append(worker.end_ns)
        most = max(most, len(ends_ns))
    return most


def _held_by_device(test: TestReport) -> list[tuple[str | None, int]]:
    if test.memory_held_by_uuid:
        return list(test.memory_held_by_uuid.items())
    return [(test.uuid, test.memory_held_bytes or 0)]
