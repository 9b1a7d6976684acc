"""Follows what tests' subprocesses report of their memory, and says what each held during a test."""

from collections.abc import Callable
from typing import NamedTuple

from ci_gpu.analysis.devices.framework_devices import FrameworkDevices
from ci_gpu.analysis.figures import lower_bound
from ci_gpu.analysis.test_memory.process_roles import is_of_fixture
from ci_gpu.analysis.test_memory.readings import DriverReadings
from ci_gpu.model.devices import Process
from ci_gpu.model.meters import highest, known
from ci_gpu.model.records import ChildMemory, Mark, Processes
from ci_gpu.settings.thresholds import MEMORY_NOISE_BYTES, MOST_CONTEXT_BYTES, MOST_USUAL_OUTSIDE_BYTES

_MAX_CHILDREN = 4096  # Beyond this, the oldest are forgotten.


class ChildHolding(NamedTuple):
    """The most that one subprocess had on one device during a stretch of a test."""

    uuid: str | None  # as the Report names the device
    start_ns: int
    end_ns: int
    reserved_bytes: int
    context_bytes: int | None  # what it had outside its allocator; None if the driver never showed that
    is_tests_own: bool  # the test, or a shared fixture that the test requests, has started the subprocess
    live_peak_bytes: int | None = None  # the peak of its live memory; None unless the test itself started it
    has_exited: bool = False  # It has reported until its end.
    beside_bytes: int | None = None  # the most that the test's own process was seen to hold beside it
    may_skip: bool = False  # It may have skipped readings since its latest report.


class ChildrenOfTest(NamedTuple):
    """What a test's subprocesses have reported."""

    holdings: tuple[ChildHolding, ...] = ()
    has_silent_child: bool = False  # one of them started a GPU, and may have taken more than it reported
    # One that the test itself started may have worked after its last report, so its peak is unknown.
    has_unreported_work: bool = False


NO_CHILDREN = ChildrenOfTest()


class _OnDevice:
    """What is known of one subprocess on one device."""

    def __init__(self) -> None:
        self.reserved_bytes = 0  # at its latest report
        self.most_reserved_bytes = 0
        self.live_peak_bytes = 0
        # The rest comes from the driver's lists of processes.
        self.least_listed_bytes: int | None = None
        self.most_listed_bytes = 0
        self.beside_bytes: int | None = None
        self.listed_ns = 0  # the time of the latest list that had the subprocess
        self.first_listed_bytes: int | None = None  # in the first list after its latest report
        self.has_outgrown_report = False

    def compare_with_report(self, listed_bytes: int) -> None:
        """Notes whether a list shows more than the latest report, with a context and libraries, explains."""
        if self.first_listed_bytes is None:
            self.first_listed_bytes = listed_bytes
        most_bytes = min(self.first_listed_bytes, self.most_reserved_bytes + MOST_USUAL_OUTSIDE_BYTES)
        self.has_outgrown_report |= listed_bytes > most_bytes + MEMORY_NOISE_BYTES

    def context_bytes(self) -> int | None:
        """The memory outside the allocator, from a list made at the peak or before any large allocation."""
        beyond_peak_bytes = self.most_listed_bytes - self.most_reserved_bytes
        if beyond_peak_bytes > MEMORY_NOISE_BYTES:
            return beyond_peak_bytes
        if self.least_listed_bytes is not None and self.least_listed_bytes <= MOST_CONTEXT_BYTES:
            return self.least_listed_bytes
        return None


class _Child:
    """A subprocess that has reported its memory."""

    def __init__(self, first: ChildMemory) -> None:
        self.first = first
        self.latest = first
        self.holder = Process(0, lineage=(first.process, first.test_process))  # until a list has it
        self.devices: dict[str | None, _OnDevice] = {}

    def has_unreported_work(self) -> bool:
        """Whether the subprocess never reported its memory, skips readings, or grew after its last report."""
        if self.latest.has_exited:
            return False
        if self.latest.may_skip:
            return True
        return not self.latest.counters or any(device.has_outgrown_report for device in self.devices.values())

    def is_started_by(self, test_start_ns: int, end: Mark) -> bool:
        """Whether a test has started the subprocess itself, and not through a shared fixture."""
        is_shared = is_of_fixture(self.holder, self.first.test_process, end.fixture_ticks)
        return self.first.time_ns >= test_start_ns and not is_shared

    def on(self, uuid: str | None) -> _OnDevice:
        return self.devices.setdefault(uuid, _OnDevice())


class _ReservedStretch(NamedTuple):
    """The most that a subprocess had reserved on a device between two moments."""

    uuid: str | None
    start_ns: int
    end_ns: int
    reserved_bytes: int


class _TestSoFar(NamedTuple):
    start_ns: int
    stretches: dict[_Child, list[_ReservedStretch]]


class Children:
    """Tracks the subprocesses of one run's tests."""

    def __init__(self, devices: FrameworkDevices, note_peak: Callable[[str | None, int, int], None]) -> None:
        """`note_peak` gets a device's UUID, a size that a subprocess has held on it, and the time."""
        self._devices = devices
        self._note_peak = note_peak
        self._children: dict[str, _Child] = {}  # by identity, until they exit
        self._tests: dict[str | None, _TestSoFar] = {}  # the running tests, by process
        self._listed_ns: dict[str | None, int] = {}  # by UUID: the time of the latest list

    def start_test(self, start: Mark) -> None:
        """Begins to gather the reports of the subprocesses below the test's process."""
        if start.process:
            self._tests[start.process] = _TestSoFar(start.time_ns, {})

    def add(self, record: ChildMemory) -> None:
        """Takes in a subprocess's report."""
        child = self._children.setdefault(record.process, _Child(record))
        previous_ns = child.latest.time_ns
        child.latest = record
        if record.has_exited:
            del self._children[record.process]
        elif len(self._children) > _MAX_CHILDREN:
            del self._children[next(iter(self._children))]
        test = self._tests.get(record.test_process)
        stretches = test.stretches.setdefault(child, []) if test else []
        start_ns = max(previous_ns, test.start_ns) if test else previous_ns
        for counters in record.counters:
            uuid = self._devices.uuid_of(counters)
            device = child.on(uuid)
            device.reserved_bytes = lower_bound(counters.end_reserved_bytes)
            most_bytes = max(device.reserved_bytes, lower_bound(counters.most_reserved_bytes))
            device.most_reserved_bytes = max(device.most_reserved_bytes, most_bytes)
            device.live_peak_bytes = counters.least_peak_bytes
            device.first_listed_bytes = None
            device.has_outgrown_report = False
            self._note_peak(uuid, most_bytes, record.time_ns)
            # If the previous report is older than the test, the peak since then may be an earlier test's.
            size_bytes = most_bytes if previous_ns == start_ns else device.reserved_bytes
            stretches.append(_ReservedStretch(uuid, start_ns, record.time_ns, size_bytes))

    def add_list(self, listed: Processes) -> None:
        """Notes what the driver says that the subprocesses hold."""
        if not self._children or listed.processes is None or listed.outdated:
            return
        self._listed_ns[listed.uuid] = listed.time_ns
        holders = {holder.lineage[0]: holder for holder in listed.processes if holder.lineage}
        for identity in holders.keys() & self._children.keys():
            child = self._children[identity]
            child.holder = holders[identity]
            device = child.on(listed.uuid)
            device.listed_ns = listed.time_ns
            if size_bytes := child.holder.memory_bytes:
                device.least_listed_bytes = min(known([device.least_listed_bytes, size_bytes]))
                device.most_listed_bytes = max(device.most_listed_bytes, size_bytes)
                device.compare_with_report(size_bytes)
            if parent := holders.get(child.first.test_process):
                device.beside_bytes = highest(device.beside_bytes, parent.memory_bytes)

    def end_test(self, end: Mark, readings: DriverReadings) -> ChildrenOfTest:
        """Returns what the subprocesses held during a test that has ended."""
        test = self._tests.pop(readings.start.process, None)
        if test is None or not test.stretches:
            return NO_CHILDREN
        holdings = []
        for child, stretches in test.stretches.items():
            holdings += self._holdings(child, stretches + self._rests(child, end.time_ns), test.start_ns, end)
        reporters = {child.first.process for child in test.stretches}
        for uuid in {holding.uuid for holding in holdings}:
            holdings += _quiet_servers(uuid, readings, end, reporters)
        holdings = [holding._replace(uuid=self._devices.reported_uuid(holding.uuid)) for holding in holdings]
        has_silent_child = not all(
            child.latest.has_exited and child.latest.counters for child in test.stretches
        )
        started = [child for child in test.stretches if child.is_started_by(test.start_ns, end)]
        has_unreported_work = any(child.has_unreported_work() for child in started)
        return ChildrenOfTest(tuple(holdings), has_silent_child, has_unreported_work)

    def _rests(self, child: _Child, test_end_ns: int) -> list[_ReservedStretch]:
        """What a subprocess went on holding after its latest report, for as long as the driver showed it."""
        if child.latest.has_exited:
            return []
        rests = []
        for uuid, device in child.devices.items():
            is_still_listed = device.listed_ns == self._listed_ns.get(uuid)
            end_ns = test_end_ns if is_still_listed else device.listed_ns
            if end_ns > child.latest.time_ns and device.most_reserved_bytes:
                rests.append(_ReservedStretch(uuid, child.latest.time_ns, end_ns, device.reserved_bytes))
        return rests

    def _holdings(
        self, child: _Child, stretches: list[_ReservedStretch], test_start_ns: int, end: Mark
    ) -> list[ChildHolding]:
        is_shared = is_of_fixture(child.holder, child.first.test_process, end.fixture_ticks)
        is_new = child.first.time_ns >= test_start_ns
        holdings = []
        for stretch in stretches:
            device = child.devices[stretch.uuid]
            holding = ChildHolding(
                *stretch,
                context_bytes=device.context_bytes(),
                is_tests_own=is_new or is_shared,
                live_peak_bytes=device.live_peak_bytes if is_new and not is_shared else None,
                has_exited=child.latest.has_exited,
                beside_bytes=device.beside_bytes if is_new else None,
                may_skip=child.latest.may_skip,
            )
            holdings.append(holding)
        return holdings


def _quiet_servers(
    uuid: str | None, readings: DriverReadings, end: Mark, reporters: set[str]
) -> list[ChildHolding]:
    """What the servers of the test's shared fixtures held on a device, if they reported nothing."""
    listed = readings.lists_before.get(uuid or "")
    process = readings.start.process
    holdings = []
    for holder in (listed.processes or ()) if listed else ():
        is_shared = is_of_fixture(holder, process, end.fixture_ticks)
        if is_shared and holder.lineage[0] not in reporters:
            size_bytes = lower_bound(holder.memory_bytes)
            holdings.append(ChildHolding(uuid, readings.start.time_ns, end.time_ns, size_bytes, 0, True))
    return holdings
