"""Finds the time in which all of a run's devices are idle, and matches it with the host's samples."""

from collections.abc import Collection, Sequence

from ci_gpu.analysis.host.use import merged
from ci_gpu.analysis.idle.cause import idle_cause
from ci_gpu.analysis.idle.stretches import IdlePart, IdleStretches
from ci_gpu.model.metrics import HostSample
from ci_gpu.model.units import NS_PER_S

# The shortest window for finding a cause; in less time, a download or a compiler shows only as bursts.
_LEAST_JUDGED_NS = NS_PER_S * 9 // 10
_MOST_WAITING_PARTS = 32
_NOT_IDLE = 0  # an "idle until" time that has always passed


class IdleTime:
    """Splits one run's idle time into parts, finds each part's cause, and passes the parts to `stretches`.

    `uuids` is a live view of the run's current devices. Times are in Report time. A reading covers at most
    one interval, as in DeviceTrack.
    """

    def __init__(self, stretches: IdleStretches, uuids: Collection[str], interval_ns: int) -> None:
        self._stretches = stretches
        self._uuids = uuids
        self._interval_ns = interval_ns
        self._idle_until_ns: dict[str, int] = {}  # by UUID
        self._all_idle_until_ns = _NOT_IDLE
        self._counted_until_ns = 0
        self._phase: str | None = None
        self._waiting: list[IdlePart] = []  # parts that await the host sample that covers them
        self._gathered: list[IdlePart] = []  # parts collected until they span _LEAST_JUDGED_NS

    def add_readings(self, time_ns: int, uuids: Sequence[str], utilizations: Sequence[float | None]) -> None:
        """Adds the utilizations of one tick."""
        self._advance(time_ns)
        next_tick_ns = time_ns + self._interval_ns
        for uuid, utilization in zip(uuids, utilizations, strict=True):
            self._idle_until_ns[uuid] = next_tick_ns if utilization == 0 else _NOT_IDLE
        if utilizations.count(0) == len(utilizations):
            self._all_idle_until_ns = min([self._idle_until_ns.get(uuid, _NOT_IDLE) for uuid in self._uuids])
        else:
            self._all_idle_until_ns = _NOT_IDLE

    def add_gap(self, time_ns: int, uuids: Collection[str]) -> None:
        """Notes that these devices are not known to be idle from that time on."""
        self._advance(time_ns)
        self._idle_until_ns.update(dict.fromkeys(uuids, _NOT_IDLE))
        self._all_idle_until_ns = _NOT_IDLE

    def enter_phase(self, time_ns: int, phase: str | None) -> None:
        """Records the phase that is active from `time_ns`, if any."""
        self._advance(time_ns)
        self._phase = phase

    def add_host(self, host: HostSample) -> None:
        """Attaches a host sample to the idle time that it covers."""
        if not self._waiting:  # no tick precedes the run's last host sample, so collect the idle time here
            self._advance(host.time_ns)
        waiting = self._waiting
        self._waiting = []
        for part in waiting:
            is_covered = part.end_ns > host.start_ns
            self._gather(part._replace(host=host) if is_covered else part)

    def close(self, end_ns: int) -> None:
        """Ends the run."""
        self._advance(end_ns)
        for part in self._waiting:
            self._gather(part)
        self._judge_gathered()
        self._stretches.end_stretch()

    def _advance(self, time_ns: int) -> None:
        """Turns any idle time up to `time_ns` into a part."""
        start_ns = self._counted_until_ns
        end_ns = min(time_ns, self._all_idle_until_ns)
        if end_ns > start_ns:
            self._waiting.append(IdlePart(start_ns, end_ns, end_ns - start_ns, self._phase))
            if len(self._waiting) > _MOST_WAITING_PARTS:  # the host is not being sampled
                self._gather(self._waiting.pop(0))
        self._counted_until_ns = max(time_ns, start_ns)

    def _gather(self, part: IdlePart) -> None:
        if self._gathered and not self._goes_with(self._gathered[-1], part):
            self._judge_gathered()
        self._gathered.append(part)
        if part.end_ns - self._gathered[0].start_ns >= _LEAST_JUDGED_NS:
            self._judge_gathered()

    def _goes_with(self, earlier: IdlePart, part: IdlePart) -> bool:
        """Whether two parts can be judged as one."""
        if earlier.phase != part.phase:
            return False
        if (earlier.host is None) != (part.host is None):
            return False
        return part.start_ns - earlier.end_ns <= self._interval_ns // 2

    def _judge_gathered(self) -> None:
        """Merges the gathered parts into one, finds its cause, and passes it on."""
        parts = self._gathered
        if not parts:
            return
        self._gathered = []
        host_samples = [part.host for part in parts if part.host]
        host = merged(host_samples) if host_samples else None
        whole = IdlePart(
            start_ns=parts[0].start_ns,
            end_ns=parts[-1].end_ns,
            idle_ns=sum([part.idle_ns for part in parts]),
            phase=parts[0].phase,
            host=host,
            cause=idle_cause(host) if host else "unknown",
        )
        self._stretches.add(whole, merge_tolerance_ns=self._interval_ns // 2)
