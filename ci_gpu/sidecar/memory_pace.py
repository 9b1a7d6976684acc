"""Decides how often memory is read between ticks, which depends on whether tests are running."""

from ci_gpu.model.records import Mark
from ci_gpu.model.units import NS_PER_S
from ci_gpu.sampler.protocol import Pace
from ci_gpu.sampler.supervisor.sampler import Sampler
from ci_gpu.sidecar.marks import RunningTests

_PEAK_INTERVAL_IN_TESTS_S = 0.1
# Frequent memory reads continue this long after a mark with counters, to measure a short suite's context.
_AFTER_COUNTERS_NS = NS_PER_S


class MemoryPace:
    """Follows the job's tests, and sets the pace at which the probes read memory."""

    def __init__(self, sampler: Sampler, tests: RunningTests, peak_interval_s: float | None) -> None:
        self._sampler = sampler
        self._tests = tests
        self._peak_interval_s = peak_interval_s  # None: memory is read between ticks only while tests run
        self._last_test_process: str | None = None
        self._quick_reads_until_ns = 0  # 0 while it does not apply

    def follow_test(self, mark: Mark) -> None:
        """Tracks a test's start or end, and notifies the probes if tests run in parallel."""
        was_running_tests = bool(self._tests)
        self._tests.note(mark)
        if mark.counters:
            self._quick_reads_until_ns = mark.time_ns + _AFTER_COUNTERS_NS
        # Under --pack, one process may take over the memory that another has just freed.
        takes_over = mark.packing is not None and mark.process != self._last_test_process
        self._last_test_process = mark.process
        if self._tests and (was_running_tests or takes_over):
            self._sampler.note_overlapping_test()

    def is_testing(self) -> bool:
        """Whether a test is running, or one with counters has only just ended."""
        return bool(self._tests or self._quick_reads_until_ns)

    def step(self, now_ns: int) -> None:
        """Slows down once the last mark with counters is old enough."""
        if 0 < self._quick_reads_until_ns < now_ns:
            self._quick_reads_until_ns = 0
            self.apply()

    def apply(self) -> None:
        """Tells the probes how often to read memory between ticks."""
        is_testing = self.is_testing()
        interval_s = self._peak_interval_s
        if interval_s is None and is_testing:
            interval_s = _PEAK_INTERVAL_IN_TESTS_S
        interval_ns = round(interval_s * NS_PER_S) if interval_s else None
        self._sampler.set_pace(Pace(interval_ns, is_testing))
