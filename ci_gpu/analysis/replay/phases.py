"""Follows the job's named phases."""

from collections import deque

from ci_gpu.analysis.host.use import HostUse
from ci_gpu.model.meters import Log, UtilizationMeter
from ci_gpu.model.metrics import HostSample
from ci_gpu.report.types import PhaseReport

_MAX_NESTING = 1024


class Phases:
    """One run's. One that goes on after an interruption is listed again. A CI step lies below them all."""

    def __init__(self, ended: Log[PhaseReport], offset_ns: int) -> None:
        self.name: str | None = None  # of the phase that is on
        self.meter: UtilizationMeter | None = None
        self._ended = ended
        self._offset_ns = offset_ns
        self._names: deque[str] = deque(maxlen=_MAX_NESTING)  # the latest first
        self._step = ""
        self._start_ns = 0
        self._memory_peak_bytes: int | None = None
        self._host = HostUse()

    def begin(self, time_ns: int, name: str) -> None:
        self._names.appendleft(name)
        self._enter(time_ns)

    def begin_step(self, time_ns: int, name: str) -> None:
        self._step = name
        if not self._names:
            self._enter(time_ns)

    def _enter(self, time_ns: int) -> None:
        self.close(time_ns)
        if self._names or self._step:
            self.name = self._names[0] if self._names else self._step
            self._start_ns = time_ns
            self.meter = UtilizationMeter()
            self._host = HostUse()
            self._memory_peak_bytes = None

    def add_host(self, sample: HostSample) -> None:
        if self.meter and sample.start_ns >= self._start_ns:
            self._host.add(sample)

    def add_memory(self, used_bytes: int, start_ns: int) -> None:
        """A read that began before the phase is not its own."""
        is_higher = self._memory_peak_bytes is None or used_bytes > self._memory_peak_bytes
        if is_higher and start_ns >= self._start_ns:
            self._memory_peak_bytes = used_bytes

    def end(self, time_ns: int, name: str) -> None:
        if name not in self._names:
            return
        if name != self._names[0]:  # a later phase has ended it already
            self._names.remove(name)
            return
        self._names.popleft()
        self._enter(time_ns)

    def close(self, time_ns: int) -> None:
        if (meter := self.meter) and self.name is not None:
            when = (self._start_ns + self._offset_ns, max(time_ns - self._start_ns, 0))
            figures = {"samples": meter.samples, "utilization_max": meter.max, **self._host.figures()}
            self._ended.append(PhaseReport(self.name, *when, meter.mean, self._memory_peak_bytes, **figures))
        self.name = self.meter = None
