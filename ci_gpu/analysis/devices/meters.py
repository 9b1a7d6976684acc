"""What one device's readings add up to: its activity, its memory and its sensors."""

from itertools import compress

from ci_gpu.analysis.devices.columns import Columns
from ci_gpu.analysis.devices.energy import EnergyMeter
from ci_gpu.model.meters import StatsMeter, highest, known
from ci_gpu.model.metrics import GAUGES
from ci_gpu.report.types import Stretch
from ci_gpu.settings.thresholds import RESERVATION_DRIFT_SHARE, RESERVATION_STEP_SHARE


class Activity:
    """Utilization, and the time spent busy, idle and throttled."""

    def __init__(self) -> None:
        self.utilization = StatsMeter()
        self.utilization_peak: float | None = None
        self.busy_ns = self.idle_ns = 0
        self.longest_idle: Stretch | None = None
        self.throttled_ns: int | None = None
        self.throttled_ns_by_reason: dict[str, int] = {}
        self._idle = Stretch(0, 0)  # the latest

    def add(self, columns: Columns, interval_ns: int) -> None:
        utilizations = known(columns.utilization)
        self.utilization.add(utilizations, interval_ns)
        self.utilization_peak = highest(self.utilization_peak, *utilizations, *columns.utilization_peak)
        busy_ns = sum(compress(columns.spans_ns, columns.utilization))
        self.busy_ns += busy_ns
        self.idle_ns += columns.known_ns(columns.utilization) - busy_ns
        self._follow_idle_stretch(columns, interval_ns)
        self._add_throttling(columns)

    def interrupt(self) -> None:
        self._idle = Stretch(0, 0)

    def _follow_idle_stretch(self, columns: Columns, interval_ns: int) -> None:
        start_ns, end_ns = self._idle
        longest_ns = self.longest_idle.duration_ns if self.longest_idle else 0
        touching_ns = interval_ns // 2
        rows = zip(
            columns.times_ns, columns.spans_ns, columns.utilization, columns.utilization_peak, strict=True
        )
        for time_ns, span_ns, utilization, burst in rows:
            if utilization == 0 and not burst:
                if time_ns - end_ns >= touching_ns:
                    start_ns = time_ns
                end_ns = time_ns + span_ns
                if end_ns - start_ns > longest_ns:
                    self.longest_idle = Stretch(start_ns, end_ns)
                    longest_ns = end_ns - start_ns
        self._idle = Stretch(start_ns, end_ns)

    def _add_throttling(self, columns: Columns) -> None:
        if not known(columns.throttle_reasons):
            return
        self.throttled_ns = self.throttled_ns or 0
        rows = zip(columns.spans_ns, columns.utilization, columns.throttle_reasons, strict=True)
        for span_ns, utilization, reasons in compress(rows, columns.throttle_reasons):
            if reasons and utilization != 0:  # idle cards report a power cap too, and it slows nothing
                self.throttled_ns += span_ns
                for reason in reasons:
                    self.throttled_ns_by_reason[reason] = self.throttled_ns_by_reason.get(reason, 0) + span_ns


class Memory:
    """Used memory, its peak, and the plateau of a framework's reservation."""

    def __init__(self) -> None:
        self.used_bytes = StatsMeter()
        self.known_ns = 0
        self.total_bytes: int | None = None
        self.peak_bytes: int | None = None
        self.peak_time_ns: int | None = None
        self.plateau_bytes: int | None = None
        self._last_two: list[int | None] = []

    def add(self, columns: Columns, interval_ns: int) -> None:
        self.used_bytes.add(known(columns.memory_used_bytes), interval_ns)
        self.known_ns += columns.known_ns(columns.memory_used_bytes)
        self.total_bytes = highest(self.total_bytes, *set(columns.memory_total_bytes)) or None
        if (peak_bytes := highest(*columns.memory_peak_bytes)) is not None:
            self.add_read(columns.times_ns[columns.memory_peak_bytes.index(peak_bytes)], peak_bytes)
        self._find_plateau([*self._last_two, *columns.memory_used_bytes])

    def add_read(self, time_ns: int, used_bytes: int) -> None:
        if self.peak_bytes is None or used_bytes > self.peak_bytes:
            self.peak_bytes = used_bytes
            self.peak_time_ns = time_ns

    def interrupt(self) -> None:
        self._last_two = []

    def _find_plateau(self, levels: list[int | None]) -> None:
        self._last_two = levels[-2:]
        if not self.total_bytes:
            return
        step_bytes = self.total_bytes * RESERVATION_STEP_SHARE
        for before, level, after in zip(levels, levels[1:], levels[2:], strict=False):
            if before is None or level is None or after is None or level - before < step_bytes:
                continue
            if abs(after - level) <= self.total_bytes * RESERVATION_DRIFT_SHARE:
                self.plateau_bytes = highest(self.plateau_bytes, level)


class Sensors:
    """The gauges, and the energy counter."""

    def __init__(self) -> None:
        self.gauges = {name: StatsMeter() for name in GAUGES}
        self.energy = EnergyMeter()

    def add(self, columns: Columns, interval_ns: int) -> None:
        for meter, values in zip(self.gauges.values(), columns.gauges, strict=True):
            meter.add(known(values), interval_ns)
        self.energy.add(columns)
