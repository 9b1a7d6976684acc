"""Accounts for all of one vendor's time that has no sample."""

from collections.abc import Callable, Mapping

from ci_gpu.model.records import Gap, GapReason
from ci_gpu.model.units import NS_PER_S

_USUAL_START_NS = NS_PER_S


class Gaps:
    """A gap is recorded once its time is over, so it never claims time that has not passed."""

    def __init__(self, start_ns: int, interval_ns: int, emit: Callable[[Gap], None]) -> None:
        self.next_tick_ns: int | None = None  # on the first probe's schedule, which later ones keep
        self._start_ns = self._explained_ns = start_ns
        self._interval_ns = interval_ns
        self._emit = emit
        self._partial: list[Gap] = []  # of the devices that the latest tick lacks

    @property
    def next_piece_ns(self) -> int:
        """While no probe is sampling: when to call `explain_until` again."""
        is_starting = self._explained_ns == self._start_ns
        return self._explained_ns + (_USUAL_START_NS if is_starting else self._interval_ns)

    def add_tick(self, tick_ns: int, why_late: GapReason, missing: Mapping[GapReason, list[str]]) -> None:
        is_usual_start = self._explained_ns == self._start_ns and tick_ns < self._start_ns + _USUAL_START_NS
        if (self._partial or tick_ns > self._explained_ns) and not is_usual_start:
            self.explain_until(tick_ns, why_late)
        start_ns = max(tick_ns, self._explained_ns)
        self._explained_ns = self.next_tick_ns = tick_ns + self._interval_ns
        for reason, uuids in missing.items():
            self._partial.append(Gap(start_ns, 0, reason, tuple(uuids)))

    def explain_until(self, time_ns: int, reason: GapReason, *, least_ns: int = 1) -> None:
        if time_ns >= self._explained_ns:
            self.end_partial_gaps(self._explained_ns)
        if time_ns - self._explained_ns >= least_ns:
            self._emit(Gap(self._explained_ns, time_ns - self._explained_ns, reason))
            self._explained_ns = time_ns

    def end_partial_gaps(self, time_ns: int) -> None:
        gaps = self._partial
        self._partial = []
        for gap in gaps:
            if time_ns > gap.time_ns:
                self._emit(gap._replace(duration_ns=time_ns - gap.time_ns))
