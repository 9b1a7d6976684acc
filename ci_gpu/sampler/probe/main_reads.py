"""Reads the two highest-priority metrics, utilization and memory, and notes when each was read."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

from ci_gpu.devices.source import DevicesChanged, MetricValues, Source
from ci_gpu.model.devices import Device
from ci_gpu.model.metrics import Status
from ci_gpu.model.records import MemoryReads
from ci_gpu.model.units import MIB, NS_PER_MS, NS_PER_S
from ci_gpu.sampler.probe.peaks import Peaks
from ci_gpu.sampler.probe.processes import ProcessTracker

_ONE_MOMENT_NS = 5 * NS_PER_MS  # Reads that take less than this in total share one timestamp.
_QUICK_CALL_NS = NS_PER_MS
_CALLS_PER_READING = 2
_MAX_CALLS_PER_LISTING = 2.5  # Caps the extra time that a tick gets for listing processes, in driver calls.
_REMEMBERED_DURATIONS = 9
_QUICK_DRIVER_GRACE_NS = NS_PER_S // 2
# A device counts as in use for _IN_USE_FOR_NS after its used memory last exceeded _IN_USE_BYTES.
_IN_USE_BYTES = 32 * MIB
_IN_USE_FOR_NS = 30 * NS_PER_S


SampleMetrics = dict[str, MetricValues]  # by UUID
# A sample in the making: its time, its values, and how long they took to read. It is made at each tick, and a
# plain tuple saves a call.
Draft = tuple[int, SampleMetrics, int]


class MainReads:
    """Reads each device's utilization and memory, and keeps its process list up to date.

    It also measures how fast the driver is. If a tick is too short for all devices, they take turns.
    """

    def __init__(self, source: Source, processes: ProcessTracker, peaks: Peaks) -> None:
        self.is_quick = True  # Whether the driver is so fast that only a busy host can delay a tick.
        self.has_listed = False  # Whether the latest sample spent time listing processes.
        self._source = source
        self._processes = processes
        self._peaks = peaks
        self._now_ns = source.host.clock.now_ns
        self._working_on = source.host.working_on
        self._readers: dict[str, Callable[[], MetricValues]] = {}  # by UUID
        self._durations_ns: deque[int] = deque(maxlen=_REMEMBERED_DURATIONS)  # of the latest readings
        self._turn = 0  # the position of the device that is read first in the next tick
        self._idle_turn = 0  # The same for the idle devices, in reads between ticks.
        self._last_in_use_ns: dict[str, int] = {}  # by UUID

    @property
    def call_ns(self) -> int:
        """How long a call into this driver usually takes. It is 0 until a device has been read."""
        if not self._durations_ns:
            return 0
        median_ns = sorted(self._durations_ns)[(len(self._durations_ns) - 1) // 2]
        return median_ns // _CALLS_PER_READING

    def read_sample(self, devices: Sequence[Device], until_ns: float) -> Draft:
        """Reads as many of the devices as there is time for, and at least one."""
        if not devices:
            return self._now_ns(), {}, 0
        if self._source.reads_all_at_once:
            return self._read_all_at_once(devices)
        return self._read_in_turn(devices, until_ns)

    def read_memory(self, devices: Sequence[Device]) -> None:
        """Reads only memory, between ticks or at the end, and passes the results to `Peaks`."""
        reads = []  # (UUID, used bytes, start time, duration) for each device
        has_new_processes = False
        start_ns = self._now_ns()
        before_ns = start_ns
        for device in devices:
            self._working_on(device.uuid)
            used_bytes = self._source.read_memory(device)
            if used_bytes is not None:
                has_new_processes |= self._follow_memory(device, used_bytes, None, start_ns)
                after_ns = self._now_ns()
                reads.append((device.uuid, used_bytes, before_ns, after_ns - before_ns))
                before_ns = after_ns
        total_ns = before_ns - start_ns
        if total_ns > _ONE_MOMENT_NS:
            for uuid, used_bytes, time_ns, duration_ns in reads:
                record = MemoryReads(time_ns, {uuid: used_bytes}, (), duration_ns)
                self._peaks.add(record, has_new_processes=has_new_processes)
        elif reads:
            used_by_uuid = {uuid: used_bytes for uuid, used_bytes, _, _ in reads}
            record = MemoryReads(start_ns, used_by_uuid, (), total_ns)
            self._peaks.add(record, has_new_processes=has_new_processes)

    def find_lost(self, devices: Sequence[Device]) -> Iterator[str]:
        """Reads each device once more, and yields the UUIDs of those that the driver has lost."""
        for device in devices:
            self._working_on(device.uuid)
            with contextlib.suppress(DevicesChanged):
                readings = self._source.read((device,))
                yield from (reading.uuid for reading in readings if reading.status == "lost")

    def worth_reading(self, devices: Sequence[Device], interval_ns: int) -> Sequence[Device]:
        """Selects the devices for a memory read that repeats every `interval_ns`.

        If reading all devices takes at most a fifth of the interval, it selects them all. Otherwise it
        selects the devices in use, plus as many idle devices in rotation as fit into a third of the interval
        (at least one).
        """
        if self.call_ns * len(devices) <= interval_ns // 5:
            return devices
        since_ns = self._now_ns() - _IN_USE_FOR_NS
        in_use = [device for device in devices if self._last_in_use_ns.get(device.uuid, 0) > since_ns]
        idle = [device for device in devices if device not in in_use]
        affordable_calls = interval_ns // 3 // self.call_ns
        idle_count = min(max(1, affordable_calls - len(in_use)), len(idle))
        self._idle_turn += idle_count
        chosen_idle = [idle[(self._idle_turn + step) % len(idle)] for step in range(idle_count)]
        return [*in_use, *chosen_idle]

    def _read_in_turn(self, devices: Sequence[Device], until_ns: float) -> Draft:
        """Reads one device after another, starting with the one that the last tick had no time for."""
        metrics: SampleMetrics = {}
        first = self._turn % len(devices)
        listed_at_bytes = self._processes.listed_at_bytes
        is_slow = False
        self.has_listed = False
        start_ns = self._now_ns()
        before_ns = start_ns
        times_ns = [start_ns]  # Each reading was taken between two neighbours in this list.
        for device in (*devices[first:], *devices[:first]) if first else devices:
            may_be_late = is_slow or before_ns > until_ns  # On a quick driver, this skips a call per device.
            if may_be_late and self._must_stop(len(metrics), before_ns, until_ns):
                break
            uuid = device.uuid
            if uuid not in self._readers:
                self._readers[uuid] = self._source.value_reader(device)
            self._working_on(uuid)
            values = self._readers[uuid]()
            after_ns = self._now_ns()
            self._durations_ns.append(after_ns - before_ns)
            if not self.is_quick or after_ns - before_ns > _QUICK_CALL_NS:  # A quick tick saves the median.
                self.is_quick = self.call_ns < _QUICK_CALL_NS
                is_slow = not self.is_quick
            used_bytes = values["memory_used_bytes"]
            is_unchanged = used_bytes is not None and used_bytes == listed_at_bytes.get(uuid)
            if is_unchanged:  # the usual case, which saves two calls
                if used_bytes > _IN_USE_BYTES:
                    self._last_in_use_ns[uuid] = start_ns
            elif self._follow_memory(device, used_bytes, values["status"], start_ns):
                listed_ns = self._now_ns()
                until_ns += self._extra_time_for_listing_ns(listed_ns - after_ns)
                after_ns = listed_ns
            metrics[uuid] = values
            times_ns.append(after_ns)
            before_ns = after_ns
        has_read_all = len(metrics) == len(devices)
        self._turn = 0 if has_read_all else (first + len(metrics)) % len(devices)
        duration_ns = before_ns - start_ns
        if duration_ns > _ONE_MOMENT_NS:
            for values, (read_start_ns, read_end_ns) in zip(
                metrics.values(), pairwise(times_ns), strict=True
            ):
                values.update(read_start_ns=read_start_ns, read_end_ns=read_end_ns)
        if first > 0:  # Restore the devices' order.
            metrics = {device.uuid: metrics[device.uuid] for device in devices if device.uuid in metrics}
        return start_ns, metrics, duration_ns

    def _must_stop(self, read_count: int, now_ns: int, until_ns: float) -> bool:
        """Whether the tick has no time for another device."""
        if read_count == 0:
            return False
        if self.is_quick:  # The delay is due to a busy host, so allow extra time.
            return now_ns > until_ns + _QUICK_DRIVER_GRACE_NS
        return now_ns + self.call_ns * _CALLS_PER_READING > until_ns or self._source.host.is_ending()

    def _extra_time_for_listing_ns(self, listing_ns: int) -> float:
        """Returns the extra time a tick gets for its first process listing, so that no device is skipped."""
        if self.has_listed or listing_ns <= self.call_ns:
            return 0
        self.has_listed = True
        return min(listing_ns, _MAX_CALLS_PER_LISTING * self.call_ns)

    def _read_all_at_once(self, devices: Sequence[Device]) -> Draft:
        """Reads a source, such as a tool, that answers for all devices together."""
        start_ns = self._now_ns()
        self._working_on("")
        by_uuid = {device.uuid: device for device in devices}
        metrics = {}
        for reading in self._source.read(devices):
            before_ns = self._now_ns()
            self._follow_memory(by_uuid[reading.uuid], reading.memory_used_bytes, reading.status, start_ns)
            listed_ns = self._now_ns()
            if listed_ns - before_ns > _ONE_MOMENT_NS:  # The listing needed another run of the tool.
                reading = reading._replace(read_end_ns=listed_ns)
            metrics[reading.uuid] = reading._asdict()
        return start_ns, metrics, self._now_ns() - start_ns

    def _follow_memory(
        self, device: Device, used_bytes: int | None, status: Status | None, time_ns: int
    ) -> bool:
        """Updates a device's processes after a read of its memory. Returns whether a new list was sent."""
        if used_bytes is None:
            if status in ("lost", "error"):
                self._processes.forget(device.uuid, time_ns)
                return False
        elif used_bytes > _IN_USE_BYTES:
            self._last_in_use_ns[device.uuid] = time_ns
        return self._processes.update(device, used_bytes, time_ns)
