"""Measures a device's energy use from its energy counter, as long as the counter is reliable."""

from collections.abc import Iterable, Sequence
from operator import itemgetter, lt
from typing import Any

from ci_gpu.analysis.devices.columns import Columns, known_in
from ci_gpu.model.metrics import GAUGES
from ci_gpu.model.units import NS_PER_S
from ci_gpu.report.coverage import is_enough

_POWER_COLUMN = list(GAUGES).index("power_w")
# A stalled counter has caught up if it then rises by this share of the energy that the power readings imply.
_CAUGHT_UP_SHARE = 0.5


class EnergyMeter:
    """Sums the increases of one device's energy counter.

    If the counter stalls while the device is working, that time counts only if the counter later catches up.
    """

    def __init__(self) -> None:
        self._rise_j = 0.0
        self._has_risen = False
        self._followed_ns = 0  # the time that `_rise_j` covers
        self._was_reset = False
        # The counter's latest value in this run, and its time.
        self._count_j: float | None = None
        self._count_time_ns = 0
        # The energy drawn since that time; None unless the counter stalled under load.
        self._uncounted_j: float | None = None

    def energy_j(self, during_ns: int) -> float | None:
        """The energy used, or None unless the counter covered most of `during_ns` and was never reset."""
        if self._was_reset or not self._has_risen:
            return None
        return self._rise_j if is_enough(self._followed_ns, during_ns) else None

    def add(self, columns: Columns) -> None:
        """Adds the next readings."""
        counts_j = columns.energy_j
        if self._count_j is None and counts_j.count(None) == len(counts_j):
            return  # as on a device without a counter
        powers_w = columns.gauges[_POWER_COLUMN] or [None] * len(counts_j)
        figures = (columns.times_ns, columns.spans_ns, counts_j, powers_w, columns.utilization)
        rows: Iterable[tuple[Any, ...]] = zip(*figures, strict=True)
        if len(counts_j) > 3 and _rises_at_each_reading(counts_j):
            # The usual case: the increase from the second reading to the last can be added in one step.
            rows = zip(*map(itemgetter(0, 1, -1), figures), strict=True)
        for time_ns, span_ns, count_j, power_w, utilization in rows:
            is_at_work = bool(power_w or utilization)
            if is_at_work and count_j in (None, self._count_j):
                self._add_uncounted(power_w, span_ns)
            elif count_j is not None:
                self._step_to(time_ns, count_j)

    def end_run(self) -> None:
        """Forgets the counter's value, so that energy used between runs is not charged to the job."""
        self._count_j = None

    def _add_uncounted(self, power_w: float | None, span_ns: int) -> None:
        if self._uncounted_j is None:
            self._uncounted_j = 0.0
        if power_w is not None:
            self._uncounted_j += power_w * span_ns / NS_PER_S

    def _step_to(self, time_ns: int, count_j: float) -> None:
        if self._count_j is not None:
            rise_j = count_j - self._count_j
            self._was_reset |= rise_j < 0
            if self._uncounted_j is None or rise_j > self._uncounted_j * _CAUGHT_UP_SHARE:
                self._rise_j += rise_j
                self._has_risen = True
                self._followed_ns += time_ns - self._count_time_ns
        self._count_j = count_j
        self._count_time_ns = time_ns
        self._uncounted_j = None


def _rises_at_each_reading(counts_j: Sequence[float | None]) -> bool:
    known_j = known_in(counts_j)
    if len(known_j) < len(counts_j):
        return False
    return all(map(lt, known_j, known_j[1:]))
