"""Lists the devices' gaps and faults, up to a limit, and counts them all."""

from collections import Counter
from collections.abc import Sequence

from ci_gpu.analysis.figures import none_if_empty
from ci_gpu.model.records import Fault
from ci_gpu.model.units import NS_PER_MS
from ci_gpu.report.types import DeviceReport, GapReport

MAX_GAPS = 10_000
MAX_FAULTS_PER_KIND = 100  # per device and `Fault.blame`, so that a flood of one kind hides no other kind
_MERGE_TOLERANCE_NS = NS_PER_MS  # pieces of a gap that are at most this far apart are merged


class GapLog:
    """Collects the gaps in sampling. A long gap is recorded in pieces, which are merged here."""

    def __init__(self) -> None:
        self.count = 0
        self._gaps: dict[int, tuple[GapReport, str]] = {}  # each gap and its host, by index
        # The index and the latest gap of each kind.
        self._latest: dict[tuple[object, ...], tuple[int, GapReport]] = {}

    def add(self, gap: GapReport, host: str, offset_ns: int) -> None:
        """Adds a piece of a gap, merging it into the previous gap of the same kind if the two touch.

        Pieces from runs with different `offset_ns` are never merged, since time passed between those runs.
        """
        kind = (gap.reason, gap.uuids, host, offset_ns)
        index, earlier = self._latest.get(kind, (0, None))
        if earlier and earlier.start_ns <= gap.start_ns <= earlier.end_ns + _MERGE_TOLERANCE_NS:
            gap = earlier._replace(duration_ns=max(gap.end_ns, earlier.end_ns) - earlier.start_ns)
        else:
            index = self.count
            self.count += 1
        self._latest[kind] = (index, gap)
        if index < MAX_GAPS:
            self._gaps[index] = (gap, host)

    def reports(self, devices: Sequence[DeviceReport]) -> tuple[GapReport, ...]:
        """The gaps that were kept. A gap's `uuids` is empty if it affects every device in the report."""
        return tuple(_with_affected_uuids(gap, host, devices) for gap, host in self._gaps.values())


class FaultLog:
    """The errors that the devices and their drivers reported."""

    def __init__(self) -> None:
        self.count = 0
        self.kept: list[Fault] = []
        self._counts: Counter[tuple[str, str]] = Counter()  # by UUID and `Fault.blame`, such as "hardware"

    def add(self, fault: Fault) -> None:
        """Counts a fault, and keeps it unless its device has reached the limit for faults of that kind."""
        self.count += 1
        self._counts[fault.uuid, fault.blame] += 1
        if self._counts[fault.uuid, fault.blame] <= MAX_FAULTS_PER_KIND:
            self.kept.append(fault)


def _with_affected_uuids(gap: GapReport, host: str, devices: Sequence[DeviceReport]) -> GapReport:
    """Sets a gap's `uuids` to the affected devices, or to () if all the report's devices are affected."""
    uuids = gap.uuids
    if not uuids:  # in a recording, a gap without UUIDs affects every device on its host
        uuids = tuple(device.uuid for device in devices if device.host == none_if_empty(host))
    is_about_all = len(uuids) >= len(devices)
    return gap._replace(uuids=() if is_about_all else uuids)
