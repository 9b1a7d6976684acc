"""Records each period in which a vendor has no sample as a gap with a reason."""

from collections.abc import Callable, Mapping

from ci_gpu.model.records import Gap, GapReason
from ci_gpu.model.units import NS_PER_S

_USUAL_START_NS = NS_PER_S  # a first tick that comes within this time leaves no gap


class GapTracker:
    """Tracks how much of the run is covered by samples and gaps, and records the gaps.

    A gap is recorded only after its time has passed, so it never extends into the future.
    """

    def __init__(self, start_ns: int, interval_ns: int, emit: Callable[[Gap], None]) -> None:
        self.next_tick_ns: int | None = None  # Later probes keep the first probe's schedule.
        self._start_ns = start_ns
        self._explained_ns = start_ns
        self._interval_ns = interval_ns
        self._emit = emit
        # Gaps for the devices missing from the latest tick. Their durations are not known yet.
        self._partial_gaps: list[Gap] = []

    @property
    def next_piece_ns(self) -> int:
        """When to call `explain_until` next while no probe samples. A long gap is recorded in pieces."""
        is_starting = self._explained_ns == self._start_ns
        return self._explained_ns + (_USUAL_START_NS if is_starting else self._interval_ns)

    def add_tick(self, tick_ns: int, why_late: GapReason, missing: Mapping[GapReason, list[str]]) -> None:
        """Accounts for a tick and any time before it. `missing` maps gap reasons to the omitted UUIDs."""
        if self._partial_gaps or tick_ns > self._explained_ns:
            self._explain_time_before(tick_ns, why_late)
        start_ns = max(tick_ns, self._explained_ns)
        self.next_tick_ns = tick_ns + self._interval_ns
        self._explained_ns = self.next_tick_ns
        for reason, uuids in missing.items():
            self._partial_gaps.append(Gap(start_ns, 0, reason, tuple(uuids)))

    def explain_until(self, time_ns: int, reason: GapReason, *, least_ns: int = 1) -> None:
        """Records the unexplained time up to `time_ns` as a gap, if it is at least `least_ns` long."""
        unexplained_ns = time_ns - self._explained_ns
        if unexplained_ns >= 0:
            self.end_partial_gaps(self._explained_ns)
        if unexplained_ns >= least_ns:
            self._emit(Gap(self._explained_ns, unexplained_ns, reason))
            self._explained_ns = time_ns

    def end_partial_gaps(self, time_ns: int) -> None:
        """Records the gaps of the devices missing from the latest tick, ending them at this time."""
        gaps = self._partial_gaps
        self._partial_gaps = []
        for gap in gaps:
            if time_ns > gap.time_ns:
                self._emit(gap._replace(duration_ns=time_ns - gap.time_ns))

    def _explain_time_before(self, tick_ns: int, why_late: GapReason) -> None:
        is_usual_start = self._explained_ns == self._start_ns and tick_ns < self._start_ns + _USUAL_START_NS
        if not is_usual_start:
            self.explain_until(tick_ns, why_late)
