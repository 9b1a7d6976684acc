"""Follows the job's named phases."""

from collections import deque

from ci_gpu.analysis.host.use import HostUse
from ci_gpu.model.meters import Load, UtilizationMeter
from ci_gpu.model.metrics import HostSample
from ci_gpu.model.step_names import overlapping_steps
from ci_gpu.report.types import PhaseReport

_MAX_NESTING = 1024


class _OpenPhase:
    """The current phase, and its figures so far."""

    def __init__(self, name: str, start_ns: int, shared_by: tuple[str, ...] | None = None) -> None:
        self.name = name
        self.shared_by = shared_by
        self.start_ns = start_ns
        self.utilization = UtilizationMeter()
        self.host = HostUse()
        self.memory_peak_bytes: int | None = None

    def report(self, end_ns: int, offset_ns: int) -> PhaseReport:
        return PhaseReport(
            name=self.name,
            start_ns=self.start_ns + offset_ns,
            duration_ns=max(end_ns - self.start_ns, 0),
            samples=self.utilization.samples,
            utilization_mean=self.utilization.mean,
            utilization_max=self.utilization.max,
            memory_peak_bytes=self.memory_peak_bytes,
            shared_by=self.shared_by,
            **self.host.figures(),
        )


class Phases:
    """Tracks the phases of one run, and appends each phase's report to `ended`.

    Only one phase is active at a time. A new phase interrupts the active one, which gets a second report if
    it resumes. A step of the CI system counts as a phase while no named phase is active.

    Figures cannot be divided among steps that run at the same time, so such steps make one phase together.
    """

    def __init__(self, ended: list[PhaseReport], offset_ns: int) -> None:
        self._ended = ended
        self._offset_ns = offset_ns
        # The phases that have not ended, innermost first.
        self._names: deque[str] = deque(maxlen=_MAX_NESTING)
        self._step_name = ""
        self._open: _OpenPhase | None = None

    @property
    def name(self) -> str | None:
        """The name of the active phase, if any."""
        return self._open.name if self._open else None

    def begin(self, time_ns: int, name: str) -> None:
        """Begins a phase, which interrupts the active one."""
        self._names.appendleft(name)
        self._switch(time_ns)

    def begin_step(self, time_ns: int, name: str) -> None:
        """Changes the running steps of the CI system. An empty name means that none is running."""
        had_overlap = bool(overlapping_steps(self._step_name))
        self._step_name = name
        if had_overlap or overlapping_steps(name) or not self._names:
            self._switch(time_ns)

    def end(self, time_ns: int, name: str) -> None:
        """Ends the named phase, and resumes the phase that it interrupted."""
        if name not in self._names:
            return
        is_active = name == self._names[0]
        self._names.remove(name)
        if is_active:
            self._switch(time_ns)

    def add_load(self, load: Load | None) -> None:
        """Adds one sample's utilization to the active phase."""
        if self._open:
            self._open.utilization.add_sample(load)

    def add_host(self, sample: HostSample) -> None:
        """Adds a host sample to the active phase, unless the sample began before the phase."""
        if self._open and sample.start_ns >= self._open.start_ns:
            self._open.host.add(sample)

    def add_memory(self, used_bytes: int, start_ns: int) -> None:
        """Updates the active phase's peak with the fullest device's memory, if read within the phase."""
        phase = self._open
        if phase is None or start_ns < phase.start_ns:
            return
        if phase.memory_peak_bytes is None or used_bytes > phase.memory_peak_bytes:
            phase.memory_peak_bytes = used_bytes

    def close(self, time_ns: int) -> None:
        """Ends the active phase, and appends its report."""
        if self._open:
            self._ended.append(self._open.report(time_ns, self._offset_ns))
        self._open = None

    def _switch(self, time_ns: int) -> None:
        """Ends the active phase, and opens the innermost remaining phase, or else the current CI step."""
        self.close(time_ns)
        if steps := overlapping_steps(self._step_name):
            name = f"{self._names[0]} ({self._step_name})" if self._names else self._step_name
            shared_by = tuple(sorted({*steps, *self._names}))
            self._open = _OpenPhase(name, time_ns, shared_by)
        elif self._names:
            self._open = _OpenPhase(self._names[0], time_ns)
        elif self._step_name:
            self._open = _OpenPhase(self._step_name, time_ns)
