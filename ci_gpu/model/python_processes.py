"""The table of the job's Python processes, for the live sidecar and for the analysis."""

from collections.abc import Iterator

from ci_gpu.model.records import PythonProcess

_MAX_PROCESSES = 20_000  # Beyond this, the oldest are forgotten.


class PythonProcesses:
    """The latest `PythonProcess` record of each process that has the start-up hook, ended or not."""

    def __init__(self) -> None:
        self._by_identity: dict[str | None, PythonProcess] = {}

    def __iter__(self) -> Iterator[PythonProcess]:
        return iter(self._by_identity.values())

    def __len__(self) -> int:
        return len(self._by_identity)

    def add(self, record: PythonProcess) -> None:
        """Takes in a record. A process keeps the time and the test of its first record."""
        if first := self._by_identity.get(record.process):
            record = record._replace(time_ns=first.time_ns, test=first.test)
        elif len(self._by_identity) >= _MAX_PROCESSES:
            del self._by_identity[next(iter(self._by_identity))]
        self._by_identity[record.process] = record

    def get(self, identity: str | None) -> PythonProcess | None:
        """Returns the process with this `procfs.identity`, or None if it has not reported itself."""
        return self._by_identity.get(identity)

    def is_helper(self, process: PythonProcess) -> bool:
        """Whether a process has only inherited its parent's rank, as a data loader's worker does."""
        parent = self.get(process.parent)
        if parent is None or process.rank is None:
            return False
        return (parent.rank, parent.world_size) == (process.rank, process.world_size)
