"""Adds up one device's readings: its activity, its memory and its sensors."""

from itertools import compress

from ci_gpu.analysis.devices.columns import Columns, highest_in, known_in, known_ns
from ci_gpu.analysis.devices.energy import EnergyMeter
from ci_gpu.model.meters import MetricStats, StatsMeter, highest, known
from ci_gpu.model.metrics import GAUGES, Reading
from ci_gpu.report.types import Stretch
from ci_gpu.settings.thresholds import RESERVATION_DRIFT_SHARE

# A framework that preallocates takes at least this share of the device within one tick.
_RESERVATION_STEP_SHARE = 0.35


class ActivityMeter:
    """A device's utilization, and the time that it spent busy, idle and throttled."""

    def __init__(self) -> None:
        self.utilization = StatsMeter()
        self.utilization_peak: float | None = None
        self.busy_ns = 0
        self.idle_ns = 0
        self.longest_idle: Stretch | None = None
        self.throttled_ns: int | None = None  # None until a reading says whether the device is throttled
        self.throttled_ns_by_reason: dict[str, int] = {}
        self.throttled_period: Stretch | None = None  # from the first throttled reading to the last
        self._latest_idle = Stretch(0, 0)

    def add(self, columns: Columns, interval_ns: int) -> None:
        """Adds the next readings."""
        utilizations = known_in(columns.utilization)
        self.utilization.add(utilizations, interval_ns)
        self.utilization_peak = highest(
            self.utilization_peak, highest_in(utilizations), highest_in(columns.utilization_peak)
        )
        busy_ns = sum(compress(columns.spans_ns, columns.utilization))
        self.busy_ns += busy_ns
        self.idle_ns += known_ns(columns.spans_ns, columns.utilization) - busy_ns
        self._follow_idle_stretch(columns, interval_ns)
        self._add_throttling(columns)

    def interrupt(self) -> None:
        """Notes a gap, which ends an idle stretch."""
        self._latest_idle = Stretch(0, 0)

    def _follow_idle_stretch(self, columns: Columns, interval_ns: int) -> None:
        start_ns, end_ns = self._latest_idle
        longest_ns = self.longest_idle.duration_ns if self.longest_idle else 0
        merge_tolerance_ns = interval_ns // 2
        rows = zip(
            columns.times_ns, columns.spans_ns, columns.utilization, columns.utilization_peak, strict=True
        )
        for time_ns, span_ns, utilization, peak_between_ticks in rows:
            if utilization != 0 or peak_between_ticks:
                continue
            if time_ns - end_ns >= merge_tolerance_ns:
                start_ns = time_ns
            end_ns = time_ns + span_ns
            if end_ns - start_ns > longest_ns:
                self.longest_idle = Stretch(start_ns, end_ns)
                longest_ns = end_ns - start_ns
        self._latest_idle = Stretch(start_ns, end_ns)

    def _add_throttling(self, columns: Columns) -> None:
        if all(reasons is None for reasons in columns.throttle_reasons):
            return
        if self.throttled_ns is None:
            self.throttled_ns = 0
        rows = zip(
            columns.times_ns, columns.spans_ns, columns.utilization, columns.throttle_reasons, strict=True
        )
        for time_ns, span_ns, utilization, reasons in compress(rows, columns.throttle_reasons):
            # Ignore idle cards: they report a power cap too, but lose nothing.
            if reasons and utilization != 0:
                self.throttled_ns += span_ns
                start_ns = self.throttled_period.start_ns if self.throttled_period else time_ns
                self.throttled_period = Stretch(start_ns, time_ns + span_ns)
                for reason in reasons:
                    self.throttled_ns_by_reason[reason] = self.throttled_ns_by_reason.get(reason, 0) + span_ns


class MemoryMeter:
    """Tracks a device's used memory, its peak, and any plateau caused by a framework's preallocation."""

    def __init__(self) -> None:
        self.used_bytes = StatsMeter()
        self.known_ns = 0  # the time for which used memory is known
        self.total_bytes: int | None = None
        self.reserved_bytes: int | None = None  # by the driver
        self.spills_to_host = False
        self.peak_bytes: int | None = None
        self.peak_time_ns: int | None = None
        self.left_peak_ns: int | None = (
            None  # when usage last fell from near its peak; None while it is there
        )
        self.plateau_bytes: int | None = None
        # The previous chunk's last two values, to find a step across chunks.
        self._last_two_bytes: list[int | None] = []

    def add(self, columns: Columns, interval_ns: int) -> None:
        """Adds the next readings."""
        self.used_bytes.add(known_in(columns.memory_used_bytes), interval_ns)
        self.known_ns += known_ns(columns.spans_ns, columns.memory_used_bytes)
        totals_bytes = set(columns.memory_total_bytes) - {0}  # no device has a size of 0
        self.total_bytes = highest(self.total_bytes, *totals_bytes)
        peak_bytes = highest_in(columns.memory_peak_bytes)
        if peak_bytes is not None:
            index = columns.memory_peak_bytes.index(peak_bytes)
            self.update_peak(columns.times_ns[index], peak_bytes)
        self._find_plateau([*self._last_two_bytes, *columns.memory_used_bytes])

    def update_peak(self, time_ns: int, used_bytes: int) -> None:
        """Updates the peak from one memory read, made at a tick or between ticks."""
        if self.peak_bytes is None or used_bytes > self.peak_bytes:
            self.peak_bytes = used_bytes
            self.peak_time_ns = time_ns

    def add_change(self, time_ns: int, used_bytes: int) -> None:
        """Adds a memory read that differs from the read before it."""
        self.update_peak(time_ns, used_bytes)
        if self.peak_bytes and used_bytes >= self.peak_bytes * (1 - RESERVATION_DRIFT_SHARE):
            self.left_peak_ns = None
        elif self.left_peak_ns is None:
            self.left_peak_ns = time_ns

    def add_layout(self, reading: Reading) -> None:
        """Records from one reading how much memory the driver reserves, and whether the device is an APU."""
        self.spills_to_host |= bool(reading.gtt_total_bytes)
        if self.spills_to_host:
            return  # on an APU, memory that is neither used nor free is in use by the host, not reserved
        sizes_bytes = known(
            [reading.memory_total_bytes, reading.memory_used_bytes, reading.memory_free_bytes]
        )
        if len(sizes_bytes) == 3:
            total_bytes, used_bytes, free_bytes = sizes_bytes
            self.reserved_bytes = max(0, total_bytes - used_bytes - free_bytes)

    def interrupt(self) -> None:
        """Records a gap, so that a change across the gap is not mistaken for a step."""
        self._last_two_bytes = []

    def used_percent(self) -> MetricStats | None:
        """The used memory as a percentage of the total."""
        used = self.used_bytes.stats()
        if used is None or self.total_bytes is None:
            return None
        return MetricStats(*(100 * size_bytes / self.total_bytes for size_bytes in used))

    def _find_plateau(self, levels_bytes: list[int | None]) -> None:
        """Records any large step up in used memory that still holds at the next tick."""
        self._last_two_bytes = levels_bytes[-2:]
        if self.total_bytes is None:
            return
        step_bytes = self.total_bytes * _RESERVATION_STEP_SHARE
        drift_bytes = self.total_bytes * RESERVATION_DRIFT_SHARE
        for before, level, after in zip(levels_bytes, levels_bytes[1:], levels_bytes[2:], strict=False):
            if before is None or level is None:
                continue
            if level - before < step_bytes:
                continue
            if after is not None and abs(after - level) <= drift_bytes:
                self.plateau_bytes = highest(self.plateau_bytes, level)


class SensorMeters:
    """A device's gauges, such as its temperature and power, and its energy counter."""

    def __init__(self) -> None:
        self.gauges = {name: StatsMeter() for name in GAUGES}
        self.energy = EnergyMeter()

    def add(self, columns: Columns, interval_ns: int) -> None:
        """Adds the next readings."""
        for meter, values in zip(self.gauges.values(), columns.gauges, strict=True):
            meter.add(known_in(values), interval_ns)
        self.energy.add(columns)
