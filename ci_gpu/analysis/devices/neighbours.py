"""Keeps the neighbours' processes that were seen on one device, and when they were there."""

from ci_gpu.model.devices import Process
from ci_gpu.model.meters import highest
from ci_gpu.report.types import Stretch
from ci_gpu.settings.thresholds import is_neighbour

_MAX_PROCESSES = 32


class NeighbourLog:
    """The neighbours on one device. Times are Report time."""

    def __init__(self) -> None:
        self.processes: dict[int, Process] = {}  # by pid, each with the most memory that it has held
        self.period: Stretch | None = None  # from the first neighbour's arrival until the last had left
        self._has_neighbour_now = False

    def add(self, time_ns: int, processes: tuple[Process, ...]) -> None:
        """Adds the device's process list, which holds until the next one."""
        neighbours = list(filter(is_neighbour, processes))
        if neighbours or self._has_neighbour_now:
            start_ns = self.period.start_ns if self.period else time_ns
            self.period = Stretch(start_ns, max(start_ns, time_ns))
        self._has_neighbour_now = bool(neighbours)
        for process in neighbours:
            self._add_process(process)

    def end_run(self, end_ns: int) -> None:
        """Ends the stay of any neighbour that is still there."""
        self.add(end_ns, ())

    def _add_process(self, process: Process) -> None:
        earlier = self.processes.get(process.pid)
        if earlier:
            most_bytes = highest(process.memory_bytes, earlier.memory_bytes)
            self.processes[process.pid] = process._replace(memory_bytes=most_bytes)
        elif len(self.processes) < _MAX_PROCESSES:
            self.processes[process.pid] = process
