"""Finds the time in which all of a run's devices are idle, and joins it to the host's samples."""

from collections.abc import Collection, Sequence

from ci_gpu.analysis.host.use import merged
from ci_gpu.analysis.idle.cause import idle_cause
from ci_gpu.analysis.idle.stretches import IdleStretches, Part
from ci_gpu.model.metrics import HostSample
from ci_gpu.model.units import NS_PER_S

_LEAST_PART_NS = NS_PER_S * 9 // 10  # a download or a compiler shows in bursts over less
_MOST_WAITING = 32


class IdleTime:
    """Times are the Report's. A reading counts for an interval at most, as it does for its device."""

    def __init__(self, stretches: IdleStretches, uuids: Collection[str], interval_ns: int) -> None:
        self._stretches = stretches
        self._uuids = uuids
        self._interval_ns = interval_ns
        self._until_ns: dict[str, int] = {}  # by device: for how long it counts as idle
        self._from_ns = self._all_until_ns = 0
        self._phase: str | None = None
        self._waiting: list[Part] = []  # for the host's sample that covers them
        self._gathered: list[Part] = []

    def add_readings(self, time_ns: int, uuids: Sequence[str], utilizations: Sequence[float | None]) -> None:
        self._advance(time_ns)
        until_ns = time_ns + self._interval_ns
        self._until_ns.update(zip(uuids, [until_ns * (each == 0) for each in utilizations], strict=True))
        is_idle = utilizations.count(0) == len(utilizations)
        self._all_until_ns = min([self._until_ns.get(uuid, 0) for uuid in self._uuids]) if is_idle else 0

    def add_gap(self, time_ns: int, uuids: Collection[str]) -> None:
        self._advance(time_ns)
        self._until_ns.update(dict.fromkeys(uuids, 0))
        self._all_until_ns = 0

    def enter_phase(self, time_ns: int, phase: str | None) -> None:
        self._advance(time_ns)
        self._phase = phase

    def add_host(self, host: HostSample) -> None:
        if not self._waiting:  # as for the last sample, which no tick precedes
            self._advance(host.time_ns)
        waiting = self._waiting
        self._waiting = []
        for part in waiting:
            self._gather(part._replace(host=host) if part.end_ns > host.start_ns else part)

    def close(self, end_ns: int) -> None:
        self._advance(end_ns)
        for part in self._waiting:
            self._gather(part)
        self._pass_on()
        self._stretches.end_stretch()

    def _advance(self, time_ns: int) -> None:
        if (end_ns := min(time_ns, self._all_until_ns)) > self._from_ns:
            self._waiting.append(Part(self._from_ns, end_ns, end_ns - self._from_ns, self._phase))
            if len(self._waiting) > _MOST_WAITING:
                self._gather(self._waiting.pop(0))
        self._from_ns = max(time_ns, self._from_ns)

    def _gather(self, part: Part) -> None:
        if self._gathered:
            last = self._gathered[-1]
            is_alike = last.phase == part.phase and (last.host is None) == (part.host is None)
            if not is_alike or part.start_ns - last.end_ns > self._interval_ns // 2:
                self._pass_on()
        self._gathered.append(part)
        if part.end_ns - self._gathered[0].start_ns >= _LEAST_PART_NS:
            self._pass_on()

    def _pass_on(self) -> None:
        parts = self._gathered
        self._gathered = []
        if parts:
            host = merged([part.host for part in parts if part.host]) if parts[0].host else None
            idle_ns = sum([part.idle_ns for part in parts])
            cause = idle_cause(host) if host else "unknown"
            whole = Part(parts[0].start_ns, parts[-1].end_ns, idle_ns, parts[0].phase, host, cause)
            self._stretches.add(whole, self._interval_ns // 2)
