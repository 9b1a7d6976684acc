"""Reads utilization and memory, which come before all else, and notes when each was read."""

import contextlib
from collections import deque
from collections.abc import Iterator, Sequence

from ci_gpu.devices.source import DevicesChanged, Source
from ci_gpu.model.devices import Device
from ci_gpu.model.metrics import Reading
from ci_gpu.model.records import MemoryReads, Sample
from ci_gpu.model.units import MIB, NS_PER_MS, NS_PER_S
from ci_gpu.sampler.probe.peaks import Peaks
from ci_gpu.sampler.probe.processes import ProcessTracker

_ONE_MOMENT_NS = 5 * NS_PER_MS  # readings that took less, all together, share their time
_QUICK_CALL_NS = NS_PER_MS
_CALLS_PER_READING = 2
_IN_USE_BYTES = 32 * MIB
_IN_USE_FOR_NS = 30 * NS_PER_S


class MainReads:
    """Where time is too short for all devices, they take turns."""

    def __init__(self, source: Source, processes: ProcessTracker, peaks: Peaks) -> None:
        self.call_ns = 0  # how long a call into this driver usually takes
        self.has_listed = False  # whether the latest sample took time for a list of processes
        self._source = source
        self._processes = processes
        self._peaks = peaks
        self._now_ns = source.host.clock.now_ns
        self._working_on = source.host.working_on
        self._durations_ns: deque[int] = deque(maxlen=9)
        self._turn = self._idle_turn = 0
        self._in_use_ns: dict[str, int] = {}

    @property
    def is_quick(self) -> bool:
        return self.call_ns < _QUICK_CALL_NS

    def read_sample(self, devices: Sequence[Device], until_ns: float) -> Sample:
        start_ns = self._now_ns()
        if self._source.reads_all_at_once:
            return self._read_all_at_once(devices, start_ns)
        readings: dict[int, Reading] = {}
        times_ns = {}
        first = self._turn % len(devices)
        before_ns = start_ns
        is_slow = self.has_listed = False
        for place in (*range(first, len(devices)), *range(first)):
            if readings and (is_slow or before_ns > until_ns) and self._is_out_of_time(before_ns, until_ns):
                break
            device = devices[place]
            self._working_on(device.uuid)
            [reading] = self._source.read((device,))
            after_ns = self._now_ns()
            self._durations_ns.append(after_ns - before_ns)
            if after_ns - before_ns > _QUICK_CALL_NS or place == first:
                self.call_ns = (
                    sorted(self._durations_ns)[(len(self._durations_ns) - 1) // 2] // _CALLS_PER_READING
                )
                is_slow = not self.is_quick
            if self._follow_processes(device, reading, start_ns):
                read_ns = after_ns
                after_ns = self._now_ns()
                listing_ns = after_ns - read_ns
                if listing_ns > self.call_ns and not self.has_listed:  # it must not cost a device its turn
                    until_ns = until_ns + min(listing_ns, 2.5 * self.call_ns)
                    self.has_listed = True
            readings[place] = reading
            times_ns[place] = (before_ns, after_ns)
            before_ns = after_ns
        self._turn = (first + len(readings)) % len(devices) if len(readings) < len(devices) else 0
        if before_ns - start_ns > _ONE_MOMENT_NS:
            readings = {place: _timed(readings[place], *times_ns[place]) for place in sorted(readings)}
        elif first:
            readings = dict(sorted(readings.items()))
        return Sample(start_ns, tuple(readings.values()), before_ns - start_ns)

    def read_memory(self, devices: Sequence[Device]) -> None:
        """Between ticks, and at the end."""
        all_reads = []
        start_ns = self._now_ns()
        has_new_processes = False
        before_ns = start_ns
        for device in devices:
            self._working_on(device.uuid)
            if (used_bytes := self._source.read_memory(device)) is not None:
                has_new_processes |= self._follow_memory(device, used_bytes, start_ns)
                after_ns = self._now_ns()
                all_reads.append((device.uuid, used_bytes, before_ns, after_ns - before_ns))
                before_ns = after_ns
        if before_ns - start_ns > _ONE_MOMENT_NS:
            records = [MemoryReads(at, {uuid: used}, (), took) for uuid, used, at, took in all_reads]
        else:
            used_by_uuid = {uuid: used for uuid, used, _, _ in all_reads}
            records = [MemoryReads(start_ns, used_by_uuid, (), before_ns - start_ns)] if all_reads else []
        for record in records:
            self._peaks.add(record, has_new_processes=has_new_processes)

    def find_lost(self, devices: Sequence[Device]) -> Iterator[str]:
        for device in devices:
            self._working_on(device.uuid)
            with contextlib.suppress(DevicesChanged):
                yield from (r.uuid for r in self._source.read((device,)) if r.status == "lost")

    def worth_reading(self, devices: Sequence[Device], interval_ns: int) -> Sequence[Device]:
        """For a read between ticks: all, or on a slow driver those in use, and the others in turns."""
        if self.call_ns * len(devices) <= interval_ns // 5:
            return devices
        since_ns = self._now_ns() - _IN_USE_FOR_NS
        in_use = [device for device in devices if self._in_use_ns.get(device.uuid, 0) > since_ns]
        idle = [device for device in devices if device not in in_use]
        count = min(max(1, interval_ns // 3 // self.call_ns - len(in_use)), len(idle))
        self._idle_turn += count
        return [*in_use, *(idle[(self._idle_turn + step) % len(idle)] for step in range(count))]

    def _read_all_at_once(self, devices: Sequence[Device], start_ns: int) -> Sample:
        self._working_on("")
        by_uuid = {device.uuid: device for device in devices}
        readings = []
        for reading in self._source.read(devices):
            before_ns = self._now_ns()
            self._follow_processes(by_uuid[reading.uuid], reading, start_ns)
            readings.append(reading)
            if (listed_ns := self._now_ns()) - before_ns > _ONE_MOMENT_NS:  # by another run of the tool
                readings[-1] = reading._replace(read_end_ns=listed_ns)
        return Sample(start_ns, tuple(readings), self._now_ns() - start_ns)

    def _is_out_of_time(self, now_ns: int, until_ns: float) -> bool:
        if self.is_quick:  # only a busy host holds it up, so it gets half a second more
            return now_ns > until_ns + NS_PER_S // 2
        return now_ns + self.call_ns * _CALLS_PER_READING > until_ns or self._source.host.is_ending()

    def _follow_processes(self, device: Device, reading: Reading, time_ns: int) -> bool:
        if reading.status in ("lost", "error") and reading.memory_used_bytes is None:
            self._processes.forget(device.uuid, time_ns)
            return False
        return self._follow_memory(device, reading.memory_used_bytes, time_ns)

    def _follow_memory(self, device: Device, used_bytes: int | None, time_ns: int) -> bool:
        if used_bytes and used_bytes > _IN_USE_BYTES:
            self._in_use_ns[device.uuid] = time_ns
        return self._processes.update(device, used_bytes, time_ns)


def _timed(reading: Reading, start_ns: int, end_ns: int) -> Reading:
    return reading._replace(read_start_ns=start_ns, read_end_ns=end_ns)
