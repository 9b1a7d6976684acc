"""The rise of a device's energy counter, where the counter can be believed."""

from operator import lt

from ci_gpu.analysis.devices.columns import Columns
from ci_gpu.model.metrics import GAUGES
from ci_gpu.model.units import NS_PER_S
from ci_gpu.report.coverage import is_enough
from ci_gpu.settings.thresholds import ENERGY_CAUGHT_UP_SHARE

_POWER_COLUMN = list(GAUGES).index("power_w")


class EnergyMeter:
    """A counter that stands still while the device works is followed again only if it then catches up."""

    def __init__(self) -> None:
        self._energy_j: float | None = None
        self._followed_ns = 0
        self._was_reset = False
        self._latest: tuple[int, float] | None = None  # the counter's time and value, in this run
        self._owed_j: float | None = None  # what was drawn since then; None unless the device was at work

    def energy_j(self, during_ns: int) -> float | None:
        """Unknown unless the counter was followed for most of that time."""
        return self._energy_j if not self._was_reset and is_enough(self._followed_ns, during_ns) else None

    def add(self, columns: Columns) -> None:
        times_ns = columns.times_ns
        counts_j = columns.energy_j
        if self._latest is None and counts_j.count(None) == len(counts_j):
            return
        powers_w = columns.gauges[_POWER_COLUMN] or [None] * len(counts_j)
        rows = list(zip(times_ns, columns.spans_ns, counts_j, powers_w, columns.utilization, strict=True))
        if len(rows) > 3 and None not in counts_j and all(map(lt, counts_j, counts_j[1:])):  # type: ignore[arg-type]
            del rows[2:-1]  # it rises at each reading, as is usual, so the rest is one step
        for time_ns, span_ns, count_j, power_w, utilization in rows:
            is_at_work = bool(power_w or utilization)
            stands_still = is_at_work and self._latest is not None and count_j == self._latest[1]
            if count_j is not None and not stands_still:
                self._step_to(time_ns, count_j)
            elif is_at_work:
                self._owed_j = (self._owed_j or 0) + (power_w or 0) * span_ns / NS_PER_S

    def end_run(self) -> None:
        """The counter runs on through a gap, but what it counts between two runs is not the job's."""
        self._latest = None

    def _step_to(self, time_ns: int, count_j: float) -> None:
        if self._latest:
            rise_j = count_j - self._latest[1]
            self._was_reset |= rise_j < 0
            if self._owed_j is None or rise_j > self._owed_j * ENERGY_CAUGHT_UP_SHARE:
                self._energy_j = (self._energy_j or 0.0) + rise_j
                self._followed_ns += time_ns - self._latest[0]
        self._latest = (time_ns, count_j)
        self._owed_j = None
