"""Measures how long each process took before its first test, which is mostly imports and collection."""

from collections.abc import Iterable

from ci_gpu.model.python_processes import PythonProcesses
from ci_gpu.report.types import StartUp, TestReport


def start_ups(tests: Iterable[TestReport], processes: PythonProcesses) -> tuple[StartUp, ...]:
    """Returns the start-up of each process that ran pytest or unittest. `tests` must be in order of start.

    It begins when Python does, as the start-up hook reports. The kernel's start time would be too early for
    a shell that has run other commands and then replaced itself with Python.
    """
    found: dict[int, StartUp] = {}  # by worker
    for test in tests:
        if test.worker is None or test.worker in found:
            continue
        process = processes.get(test.process)
        if process is not None and test.session is not None:
            duration_ns = max(0, test.start_ns - process.time_ns)
            found[test.worker] = StartUp(test.worker, test.rank, process.time_ns, duration_ns)
    return tuple(found.values())
