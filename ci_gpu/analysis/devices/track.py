"""One device through one or more runs: its ticks, and the time for which each reading counts."""

from collections.abc import Collection
from math import inf

from ci_gpu.analysis.devices.columns import to_columns
from ci_gpu.analysis.devices.meters import Activity, Memory, Sensors
from ci_gpu.analysis.devices.timeline import Timeline
from ci_gpu.model.devices import Device, Process
from ci_gpu.model.meters import Log, MetricStats, highest, known
from ci_gpu.model.metrics import GAUGES, Reading
from ci_gpu.report.series import Series, status_codes
from ci_gpu.report.types import DeviceReport, MemoryUse, Uncached
from ci_gpu.settings.thresholds import idle_use_bytes, is_neighbour

_READINGS_PER_CHUNK = 256
_MAX_FOREIGN_PROCESSES = 32


class DeviceTrack:
    """It is given Unix times, and keeps the Report's."""

    def __init__(self, device: Device, host: str, *, timeline: bool, series: bool = False) -> None:
        self.device = device
        self._memory = Memory()
        self.before_job: MemoryUse | None = None
        self.left_by_job: MemoryUse | None = None
        self.uncached: Uncached | None = None
        self.has_counters = False
        self._host = host
        self._activity = Activity()
        self._sensors = Sensors()
        self._timeline = Timeline() if timeline else None
        self._series = Series() if series else None
        self._statuses: set[str] = set()
        self._reports_faults: dict[str, bool] = {}  # by source
        self._reserving_frameworks: set[str] = set()
        self._foreign: dict[int, Process] = {}
        self._reserved_bytes: int | None = None
        self._spills_to_host = False
        self._samples = self._ticks = self._since_first_sample_ns = self._expected_ns = 0
        self._times_ns: Log[int] = Log()
        self._readings: Log[Reading] = Log()
        self._counted_until_ns = 0  # where runs overlap, the device's time is the earlier run's
        self._interval_ns = 1
        self._offset_ns = 0
        self._owners_known_up_to_bytes: float = -1  # of used memory, by the latest list of processes
        self._owners_known_ns = 0
        self._first_tick_ns: int | None = None
        self._first_sample_ns: int | None = None
        self._last_sample_ns = self._readings_in_run = 0

    @property
    def has_had_neighbour(self) -> bool:
        return bool(self._foreign)

    def open(self, interval_ns: int, offset_ns: int) -> None:
        self._interval_ns = interval_ns
        self._offset_ns = offset_ns
        self._owners_known_up_to_bytes = -1
        self._first_tick_ns = self._first_sample_ns = None
        self._readings_in_run = 0

    def add(self, time_ns: int, reading: Reading) -> None:
        time_ns += self._offset_ns
        if time_ns < self._counted_until_ns:
            return
        if len(self._times_ns) >= _READINGS_PER_CHUNK:
            self._add_up(time_ns)
        self._counted_until_ns = time_ns
        self._times_ns.append(time_ns)
        self._readings.append(reading)
        used_bytes = reading.memory_used_bytes
        if (inf if used_bytes is None else used_bytes) <= self._owners_known_up_to_bytes:
            self._owners_known_ns += self._interval_ns

    def add_inventory(self, device: Device) -> None:
        """Takes a later description: a slow driver's inventory comes late, and the source may change."""
        inventory = self.device.inventory | device.inventory
        if "reports_faults" in device.inventory:
            self._reports_faults[device.source] = device.inventory["reports_faults"]
            inventory["reports_faults"] = all(self._reports_faults.values())
        self.device = self.device._replace(inventory=inventory)

    def add_memory(self, time_ns: int, used_bytes: int) -> None:
        self._memory.add_read(time_ns + self._offset_ns, used_bytes)

    def add_gap(self, time_ns: int) -> None:
        time_ns += self._offset_ns
        if time_ns < self._counted_until_ns:
            return
        self._interrupt(time_ns)
        if self._first_tick_ns is None:
            self._first_tick_ns = time_ns

    def add_processes(self, processes: tuple[Process, ...] | None) -> None:
        if processes is None or any(process.owner == "unknown" for process in processes):
            self._owners_known_up_to_bytes = -1
        else:  # an empty list beside used memory may be a PID namespace's doing
            self._owners_known_up_to_bytes = inf if processes else idle_use_bytes(self.device)
        for process in processes or ():
            if is_neighbour(process):
                earlier = self._foreign.get(process.pid)
                if earlier or len(self._foreign) < _MAX_FOREIGN_PROCESSES:
                    most_bytes = highest(process.memory_bytes, earlier.memory_bytes if earlier else None)
                    self._foreign[process.pid] = process._replace(memory_bytes=most_bytes)

    def add_frameworks(self, names: Collection[str]) -> None:
        """Takes the frameworks that one look at the job, or one test's counters, have named."""
        if "vllm" in names:
            self._reserving_frameworks.add("vllm")
        elif "torch" not in names:  # a PyTorch job often loads the others too, as for TensorBoard
            self._reserving_frameworks.update(names)

    def close(self, expected_from_ns: int, end_ns: int) -> None:
        """Ends the device's part in a run, in which it should have been sampled from `expected_from_ns`."""
        expected_from_ns += self._offset_ns
        end_ns = max(end_ns + self._offset_ns, self._counted_until_ns)
        self._interrupt(end_ns)
        self._sensors.energy.end_run()
        if self._first_tick_ns is not None:
            # A tick that fell due just before the end was not missed: it was never waited for.
            due = round((end_ns - self._first_tick_ns) / self._interval_ns)
            if self._first_sample_ns is not None:
                due = max(due, round((self._last_sample_ns - self._first_tick_ns) / self._interval_ns) + 1)
            self._ticks += max(due, self._readings_in_run)
        if self._first_sample_ns is None:
            self._expected_ns += max(0, end_ns - max(expected_from_ns, self._counted_until_ns))
        else:
            self._since_first_sample_ns += end_ns - self._first_sample_ns
            self._expected_ns += end_ns - min(expected_from_ns, self._first_sample_ns)
        self._counted_until_ns = end_ns

    def report(self, duration_ns: int) -> DeviceReport:
        activity = self._activity
        memory = self._memory
        sensors = self._sensors
        used = memory.used_bytes.stats()
        total_bytes = memory.total_bytes
        return DeviceReport(
            **{name: getattr(self.device, name) for name in Device._fields if name in DeviceReport._fields},
            host=self._host or None,
            coverage=self._samples / self._ticks if self._ticks else 0.0,
            unknown_ns=duration_ns - activity.busy_ns - activity.idle_ns,
            owners_known_ns=self._owners_known_ns,
            samples=self._samples,
            ticks=self._ticks,
            busy_ns=activity.busy_ns,
            idle_ns=activity.idle_ns,
            memory_known_ns=memory.known_ns,
            since_first_sample_ns=self._since_first_sample_ns,
            expected_ns=self._expected_ns,
            utilization=activity.utilization.stats(),
            utilization_peak=activity.utilization_peak,
            memory_used_bytes=used,
            memory_used_percent=MetricStats(*(100 * v / total_bytes for v in used))
            if used and total_bytes
            else None,
            memory_peak_bytes=memory.peak_bytes,
            memory_peak_time_ns=memory.peak_time_ns,
            memory_total_bytes=memory.total_bytes,
            memory_reserved_bytes=self._reserved_bytes,
            memory_plateau_bytes=memory.plateau_bytes,
            reserving_frameworks=tuple(sorted(self._reserving_frameworks)),
            uncached=self.uncached if self.has_counters else None,
            spills_to_host=self._spills_to_host,
            gauges={name: meter.stats() for name, meter in sensors.gauges.items()},
            energy_j=sensors.energy.energy_j(self._since_first_sample_ns - 2 * self._interval_ns),
            throttled_ns=activity.throttled_ns,
            throttled_ns_by_reason=activity.throttled_ns_by_reason,
            longest_idle=activity.longest_idle,
            statuses=tuple(sorted(self._statuses)),
            before_job=self.before_job,
            left_by_job=self.left_by_job,
            foreign_processes=tuple(self._foreign.values()),
            timeline=self._timeline.points(memory.peak_bytes, memory.peak_time_ns) if self._timeline else (),
            series=self._series,
        )

    def _interrupt(self, time_ns: int) -> None:
        self._add_up(time_ns)
        self._activity.interrupt()
        self._memory.interrupt()

    def _add_up(self, until_ns: int) -> None:
        times_ns = self._times_ns
        readings = self._readings
        if not times_ns:
            return
        self._times_ns = Log()
        self._readings = Log()
        if self._first_sample_ns is None:
            self._first_sample_ns = times_ns[0]
        if self._first_tick_ns is None:
            self._first_tick_ns = times_ns[0]
        self._last_sample_ns = times_ns[-1]
        self._readings_in_run += len(times_ns)
        self._samples += len(
            [r for r in readings if r.utilization is not None or r.memory_used_bytes is not None]
        )
        self._note_layout(readings[-1])
        columns = to_columns(times_ns, readings, until_ns, self._interval_ns)
        self._statuses.update(known(set(columns.status)))
        for meter in (self._activity, self._memory, self._sensors):
            meter.add(columns, self._interval_ns)
        if self._timeline:
            self._timeline.add(columns, self._interval_ns)
        if self._series:
            figures = {
                "utilization": columns.utilization,
                "utilization_peak": columns.utilization_peak,
                "memory_used_bytes": columns.memory_used_bytes,
                "memory_peak_bytes": columns.memory_peak_bytes,
                "status": status_codes(columns.status),
            }
            self._series.extend(
                times_ns, columns.spans_ns, figures | dict(zip(GAUGES, columns.gauges, strict=True))
            )

    def _note_layout(self, reading: Reading) -> None:
        self._spills_to_host |= bool(reading.gtt_total_bytes)
        total = reading.memory_total_bytes
        used = reading.memory_used_bytes
        free = reading.memory_free_bytes
        # What an APU has neither used nor free is the host's for the moment, and no reservation.
        if total is not None and used is not None and free is not None and not self._spills_to_host:
            self._reserved_bytes = max(0, total - used - free)
