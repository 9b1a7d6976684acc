"""Accumulates one device's figures over one or more runs."""

from bisect import bisect_left
from collections.abc import Collection, Sequence

from ci_gpu.analysis.devices.columns import Columns, to_columns
from ci_gpu.analysis.devices.known_owners import KnownOwnersMeter
from ci_gpu.analysis.devices.meters import ActivityMeter, MemoryMeter, SensorMeters
from ci_gpu.analysis.devices.neighbours import NeighbourLog
from ci_gpu.analysis.devices.ticks import TickCounter
from ci_gpu.analysis.devices.timeline import Timeline
from ci_gpu.analysis.figures import none_if_empty
from ci_gpu.analysis.observations import DeviceObservations, Uncached
from ci_gpu.model.devices import Device, Process
from ci_gpu.model.meters import highest, known
from ci_gpu.model.metrics import GAUGES, Reading
from ci_gpu.report.series import Series, status_codes
from ci_gpu.report.types import DeviceReport, MemoryUse
from ci_gpu.report.unknown_owners import was_used

_READINGS_PER_CHUNK = 256  # readings are aggregated in chunks of this size, for speed


class DeviceTrack:
    """Accumulates everything that is recorded about one device.

    Methods are given Unix times unless they say otherwise, and convert them to Report time, which starts at 0
    with the first run. A "reading" is the full set of metrics from one tick. A "memory read" gives used
    memory alone, and can also be made between ticks.
    """

    def __init__(self, device: Device, host: str, *, timeline: bool, series: bool) -> None:
        self.device = device
        self._host = host
        self._ticks = TickCounter()
        self._activity = ActivityMeter()
        self._memory = MemoryMeter()
        self._sensors = SensorMeters()
        self._known_owners = KnownOwnersMeter()
        self._timeline = Timeline() if timeline else None
        self._series = Series() if series else None
        self._statuses: set[str] = set()
        self._reports_faults: dict[str, bool] = {}  # whether each source can detect faults
        self._reserving_frameworks: set[str] = set()
        self._neighbours = NeighbourLog()
        self._before_job: MemoryUse | None = None
        self._left_by_job: MemoryUse | None = None
        self._uncached: Uncached | None = None
        self._has_counters = False
        # The readings that have not been aggregated yet, and their times.
        self._readings: list[Reading] = []
        self._times_ns: list[int] = []
        # Earlier readings are dropped, so that overlapping runs are not counted twice.
        self._counted_until_ns = 0
        self._interval_ns = 1
        self._offset_ns = 0

    @property
    def has_had_neighbour(self) -> bool:
        """Whether a neighbour's process has been seen on the device."""
        return bool(self._neighbours.processes)

    def open(self, interval_ns: int, offset_ns: int) -> None:
        """Starts a run. Adding `offset_ns` converts that run's Unix times to Report time."""
        self._interval_ns = interval_ns
        self._offset_ns = offset_ns
        self._known_owners.begin_run()
        self._ticks.begin_run()

    def add(self, times_ns: Sequence[int], readings: Sequence[Reading]) -> None:
        """Adds the readings of some ticks, whose times are in order and already in Report time."""
        if times_ns[-1] < self._counted_until_ns:
            return
        first = bisect_left(times_ns, self._counted_until_ns)
        self._counted_until_ns = times_ns[-1]
        self._times_ns += times_ns[first:]
        self._readings += readings[first:]
        while len(self._readings) > _READINGS_PER_CHUNK:
            self._aggregate(_READINGS_PER_CHUNK, until_ns=self._times_ns[_READINGS_PER_CHUNK])

    def add_inventory(self, device: Device) -> None:
        """Merges in a later description of the device.

        A slow driver's inventory arrives late, and the source may change.
        """
        inventory = self.device.inventory | device.inventory
        if "reports_faults" in device.inventory:
            self._reports_faults[device.source] = device.inventory["reports_faults"]
            inventory["reports_faults"] = all(self._reports_faults.values())
        self.device = self.device._replace(inventory=inventory)

    def add_memory(self, time_ns: int, used_bytes: int) -> None:
        """Updates the memory peak from one memory read, made at a tick or between ticks."""
        self._memory.add_change(time_ns + self._offset_ns, used_bytes)

    def add_gap(self, time_ns: int) -> None:
        """Notes that a tick gave no reading."""
        time_ns += self._offset_ns
        if time_ns < self._counted_until_ns:
            return
        self._interrupt(time_ns)
        self._ticks.add_tick(time_ns)

    def add_processes(self, time_ns: int, processes: tuple[Process, ...] | None) -> None:
        """Records the device's process list, which is None if it could not be read."""
        time_ns += self._offset_ns
        self._known_owners.add_list(time_ns, processes, self.device)
        if processes is not None:
            self._neighbours.add(time_ns, processes)

    def add_frameworks(self, names: Collection[str]) -> None:
        """Records only those of the named frameworks that may preallocate memory.

        The names come from one scan of the job's processes, or from one test's counters.
        """
        if "vllm" in names:
            self._reserving_frameworks.add("vllm")
        # PyTorch does not preallocate, and its jobs often load other frameworks only for tools such as
        # TensorBoard.
        elif "torch" not in names:
            self._reserving_frameworks.update(names)

    def add_use_before_job(self, memory_use: MemoryUse) -> None:
        """Records the memory in use just before a watched command began. The largest of all runs is kept."""
        self._before_job = _fuller(self._before_job, memory_use)

    def add_left_by_job(self, growth: MemoryUse) -> None:
        """Records the memory that a watched command left in use. The largest of all runs is kept."""
        self._left_by_job = _fuller(self._left_by_job, growth)

    def add_proven_peak(self, time_ns: int, size_bytes: int) -> None:
        """Updates the memory peak from a framework's counters, which can show a peak that no read saw."""
        if not self._memory.spills_to_host:  # an APU may have given a part of it from system memory
            self._memory.update_peak(time_ns + self._offset_ns, size_bytes)

    def add_uncached_peak(self, peak: Uncached, *, has_counters: bool) -> None:
        """Records a run's peak memory excluding caches. `peak.time_ns` is already in Report time."""
        self._uncached = peak.higher(self._uncached)
        self._has_counters |= has_counters

    def close(self, expected_from_ns: int, end_ns: int) -> None:
        """Ends a run, in which the device should have been sampled from `expected_from_ns` to `end_ns`."""
        expected_from_ns += self._offset_ns
        end_ns = max(end_ns + self._offset_ns, self._counted_until_ns)
        self._interrupt(end_ns)
        self._sensors.energy.end_run()
        self._neighbours.end_run(end_ns)
        self._ticks.end_run(expected_from_ns, self._counted_until_ns, end_ns, self._interval_ns)
        self._counted_until_ns = end_ns

    def was_used(self) -> bool:
        """Whether any process has used the device so far, including in readings not yet aggregated."""
        if was_used(self.device, self._memory.peak_bytes, self._activity.utilization_peak):
            return True
        for reading in self._readings:
            utilization_peak = highest(reading.utilization, reading.utilization_peak)
            if was_used(self.device, reading.memory_peak_bytes, utilization_peak):
                return True
        return False

    def report(self, duration_ns: int, *, owner_is_unknown: bool) -> DeviceReport:
        """The device's totals. Call it after `close`. `duration_ns` is the duration of all runs."""
        device = self.device
        ticks = self._ticks
        activity = self._activity
        memory = self._memory
        # The energy counter cannot cover the interval before the first reading or after the last, so leave
        # those two intervals out of the time that it must cover.
        energy_j = self._sensors.energy.energy_j(ticks.since_first_sample_ns - 2 * self._interval_ns)
        return DeviceReport(
            uuid=device.uuid,
            index=device.index,
            name=device.name,
            vendor=device.vendor,
            source=device.source,
            parent_uuid=device.parent_uuid,
            memory_pool=device.memory_pool,
            inventory=device.inventory,
            host=none_if_empty(self._host),
            owner_is_unknown=owner_is_unknown,
            owners_known_ns=self._known_owners.known_ns,
            foreign_processes=tuple(self._neighbours.processes.values()),
            statuses=tuple(sorted(self._statuses)),
            samples=ticks.samples,
            ticks=ticks.ticks,
            coverage=ticks.coverage,
            since_first_sample_ns=ticks.since_first_sample_ns,
            expected_ns=ticks.expected_ns,
            busy_ns=activity.busy_ns,
            idle_ns=activity.idle_ns,
            unknown_ns=duration_ns - activity.busy_ns - activity.idle_ns,
            utilization=activity.utilization.stats(),
            utilization_peak=activity.utilization_peak,
            longest_idle=activity.longest_idle,
            throttled_ns=activity.throttled_ns,
            throttled_ns_by_reason=activity.throttled_ns_by_reason,
            memory_known_ns=memory.known_ns,
            memory_used_bytes=memory.used_bytes.stats(),
            memory_used_percent=memory.used_percent(),
            memory_peak_bytes=memory.peak_bytes,
            memory_peak_time_ns=memory.peak_time_ns,
            memory_total_bytes=memory.total_bytes,
            memory_reserved_bytes=memory.reserved_bytes,
            has_counters=self._has_counters,
            before_job=self._before_job,
            left_by_job=self._left_by_job,
            gauges={name: meter.stats() for name, meter in self._sensors.gauges.items()},
            energy_j=energy_j,
            timeline=self._timeline.points(memory.peak_bytes, memory.peak_time_ns) if self._timeline else (),
            series=self._series,
        )

    def observations(self) -> DeviceObservations:
        """The evidence about the device. Call it after `close`."""
        return DeviceObservations(
            uncached=self._uncached if self._has_counters else None,
            memory_plateau_bytes=self._memory.plateau_bytes,
            left_peak_ns=self._memory.left_peak_ns,
            reserving_frameworks=tuple(sorted(self._reserving_frameworks)),
            spills_to_host=self._memory.spills_to_host,
            throttled_period=self._activity.throttled_period,
            shared_period=self._neighbours.period,
        )

    def _interrupt(self, time_ns: int) -> None:
        """Aggregates the pending readings, and tells the meters that sampling stops at `time_ns`."""
        if self._readings:
            self._aggregate(len(self._readings), until_ns=time_ns)
        self._activity.interrupt()
        self._memory.interrupt()

    def _aggregate(self, count: int, until_ns: int) -> None:
        """Passes the first pending readings to the meters. The last of them counts until `until_ns`."""
        times_ns = self._times_ns[:count]
        readings = self._readings[:count]
        del self._times_ns[:count]
        del self._readings[:count]
        self._ticks.add_readings(times_ns, readings)
        self._memory.add_layout(readings[-1])
        columns = to_columns(times_ns, readings, until_ns, self._interval_ns)
        self._statuses.update(known(set(columns.status)))
        self._activity.add(columns, self._interval_ns)
        self._memory.add(columns, self._interval_ns)
        self._sensors.add(columns, self._interval_ns)
        self._known_owners.add(columns, self._interval_ns)
        if self._timeline:
            self._timeline.add(columns, self._interval_ns)
        if self._series:
            _extend_series(self._series, columns)


def _extend_series(series: Series, columns: Columns) -> None:
    figures = {
        "utilization": columns.utilization,
        "utilization_peak": columns.utilization_peak,
        "memory_used_bytes": columns.memory_used_bytes,
        "memory_peak_bytes": columns.memory_peak_bytes,
        "status": status_codes(columns.status),
        **dict(zip(GAUGES, columns.gauges, strict=True)),
    }
    series.extend(columns.times_ns, columns.spans_ns, figures)


def _fuller(earlier: MemoryUse | None, later: MemoryUse) -> MemoryUse:
    if earlier is None:
        return later
    return later if later.used_bytes > earlier.used_bytes else earlier
