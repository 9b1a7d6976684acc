"""Lists the devices' gaps and faults, up to a limit, and counts them all."""

from collections import Counter
from collections.abc import Sequence

from ci_gpu.analysis.figures import unless_empty
from ci_gpu.model.records import Fault
from ci_gpu.model.units import NS_PER_MS
from ci_gpu.report.types import DeviceReport, GapReport

MAX_GAPS = 10_000
MAX_FAULTS_OF_A_SORT = 100  # per device and blame, so that a storm of one sort hides no other
_TOUCHING_NS = NS_PER_MS


class GapLog:
    """The times without samples. A long gap is recorded piece by piece, and is joined here."""

    def __init__(self) -> None:
        self.count = 0
        self._gaps: dict[int, tuple[GapReport, str]] = {}  # by number, each with its host
        self._latest: dict[tuple[object, ...], tuple[int, GapReport]] = {}  # of each sort, with its number

    def add(self, gap: GapReport, host: str, offset_ns: int) -> None:
        """Takes a piece. Pieces of runs with different `offset_ns` had time between them, and stay apart."""
        sort = (gap.reason, gap.uuids, host, offset_ns)
        number, earlier = self._latest.get(sort, (0, None))
        if earlier and earlier.start_ns <= gap.start_ns <= earlier.end_ns + _TOUCHING_NS:
            gap = earlier._replace(duration_ns=max(gap.end_ns, earlier.end_ns) - earlier.start_ns)
        else:
            number = self.count
            self.count += 1
        self._latest[sort] = (number, gap)
        if number < MAX_GAPS:
            self._gaps[number] = (gap, host)

    def reports(self, devices: Sequence[DeviceReport]) -> tuple[GapReport, ...]:
        """The gaps that were kept. Each names its devices, unless it is about all in the report."""
        return tuple(_naming_its_devices(gap, host, devices) for gap, host in self._gaps.values())


class FaultLog:
    """The errors that the devices and their drivers reported."""

    def __init__(self) -> None:
        self.count = 0
        self.kept: list[Fault] = []
        self._counts: Counter[tuple[str, str]] = Counter()  # by UUID and blame

    def add(self, fault: Fault) -> None:
        """Counts a fault, and keeps it unless there are too many of its sort."""
        self.count += 1
        self._counts[fault.uuid, fault.blame] += 1
        if self._counts[fault.uuid, fault.blame] <= MAX_FAULTS_OF_A_SORT:
            self.kept.append(fault)


def _naming_its_devices(gap: GapReport, host: str, devices: Sequence[DeviceReport]) -> GapReport:
    uuids = gap.uuids
    if not uuids:  # in a recording, that means every device of its own host
        uuids = tuple(device.uuid for device in devices if device.host == unless_empty(host))
    is_about_all = len(uuids) >= len(devices)
    return gap._replace(uuids=() if is_about_all else uuids)
