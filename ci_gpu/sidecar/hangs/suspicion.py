"""Decides when a job is suspected to hang. A job that is not suspected never gets a signal.

A job is suspected once it has shown no progress for half of `--stall-after`. It is suspected sooner if its
tests are overdue, as `usual_times.py` defines that, or if its time limit is near.
"""

from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from ci_gpu.analysis.devices.owners import DeviceOwners
from ci_gpu.analysis.hangs.detector import StallDetector
from ci_gpu.model.records import Record, RunStart, Termination, is_cancel
from ci_gpu.model.units import NS_PER_S
from ci_gpu.settings.thresholds import DEFAULT_STALL_AFTER_NS
from ci_gpu.sidecar.hangs.members import JobMembers
from ci_gpu.sidecar.plan import SessionPlan

if TYPE_CHECKING:
    from ci_gpu.sidecar.hangs.usual_times import UsualTimes

_LEAST_OBSERVATION_NS = 2 * NS_PER_S
_MOST_OBSERVATION_NS = 6 * NS_PER_S  # for a job that has certainly done nothing for long enough
# A job must have stood still for this long before an overdue test or the time limit leads to a look.
_LEAST_STILL_NS = 30 * NS_PER_S
_LEAST_SLEEP_NS = NS_PER_S // 10
_MOST_SLEEP_NS = 10 * NS_PER_S
_RECENT_TICKS = 3


class Suspicion(NamedTuple):
    """A reason to look at the job's stacks."""

    since_ns: int  # since when the job may have stood still
    duration_ns: int  # over how long the looks are spread; 0 for a glance that proves nothing
    is_overdue: bool = False  # the running tests have taken far longer than on main


class Suspicions:
    """Follows a run's records, and says when its job is suspected."""

    def __init__(self, plan: SessionPlan, run: RunStart) -> None:
        self.after_ns = run.stall_after_ns or DEFAULT_STALL_AFTER_NS
        self.half_ns = max(self.after_ns // 2, _LEAST_OBSERVATION_NS)
        self.owners = DeviceOwners()
        self.owners.add(run)
        self.detector = StallDetector(run.interval_ns, self.after_ns, self.owners)
        self.job = JobMembers(plan.watched)
        self._run = run
        self._baseline = plan.settings.baseline
        self._progress = self.detector.progress
        self._progress.note_change(run.time_ns)
        self._cancelled_ns = 0  # when the job was last told to end

    def add(self, record: Record) -> None:
        """Processes the next record."""
        if is_cancel(record) or type(record) is Termination:
            self._cancelled_ns = record.time_ns
        self.owners.add(record)
        self.detector.add(record)
        self.job.add(record)

    def at(self, now_ns: int) -> Suspicion | None:
        """The reason to suspect the job now, if there is one."""
        suspicion = self._strongest_at(now_ns)
        return None if suspicion is None or self.is_over(suspicion) else suspicion

    def _strongest_at(self, now_ns: int) -> Suspicion | None:
        progress = self._progress
        if not self._may_look(now_ns):
            return None
        short_ns = min(self.half_ns, _MOST_OBSERVATION_NS)
        if stall := self.detector.ongoing:
            return Suspicion(stall.start_ns, short_ns)
        if not self.job.has_hook:
            return None
        if now_ns - progress.quiet_since_ns >= self.after_ns:
            return Suspicion(progress.quiet_since_ns, short_ns)
        still_ns = now_ns - progress.changed_ns
        if still_ns >= _LEAST_STILL_NS and self._are_tests_overdue(now_ns):
            return Suspicion(progress.changed_ns, short_ns, is_overdue=True)
        # While the CPU or a device is busy, only the stacks can show for how long the job stands still. So
        # they are followed for the second half of the time.
        is_busy = now_ns - progress.doubted_ns <= _RECENT_TICKS * self._run.interval_ns
        if is_busy and still_ns >= self.after_ns // 2:
            return Suspicion(now_ns - self.after_ns // 2, self.half_ns)
        return None

    def glance_at(self, now_ns: int) -> Suspicion | None:
        """A glance at a job that is about to be killed, if the job has stood still for a while."""
        still_ns = now_ns - self._progress.changed_ns
        least_ns = min(_LEAST_STILL_NS, self.after_ns // 2)
        if self._run.time_limit:
            least_ns = min(least_ns, self._run.time_limit.duration_ns // 4)
        if self._may_look(now_ns) and still_ns >= least_ns:
            return Suspicion(self._progress.changed_ns, 0)
        return None

    def is_over(self, suspicion: Suspicion) -> bool:
        """Whether the job has since shown progress, or has been told to end."""
        return max(self._progress.changed_ns, self._cancelled_ns) > suspicion.since_ns

    def sleep_ns(self, now_ns: int) -> int:
        """How long the job cannot become suspected, or else a time after which to ask again."""
        one_tick_later_ns = self._progress.quiet_since_ns + self.after_ns + self._run.interval_ns
        due_times_ns = (self._progress.changed_ns + self.after_ns // 2, one_tick_later_ns)
        waits_ns = [due_ns - now_ns for due_ns in due_times_ns if due_ns > now_ns]
        # Just after progress, not even an overdue test is suspected. A healthy job thus has few wake-ups.
        most_ns = max(_MOST_SLEEP_NS, self._progress.changed_ns + _LEAST_STILL_NS - now_ns)
        return max(_LEAST_SLEEP_NS, min(most_ns, self.after_ns // 8, *waits_ns))

    def is_longer_than_ever(self, duration_ns: int) -> bool:
        """Whether the baseline shows that what is running never took this long."""
        starts = self.job.running_tests.values()
        return self._usual_times is not None and self._usual_times.never_took(duration_ns, starts)

    def _may_look(self, now_ns: int) -> bool:
        """Whether the devices are being sampled, and the job is not just shutting down."""
        if self._progress.fullest(now_ns) is None:
            return False
        return now_ns - self._cancelled_ns >= self.after_ns

    def _are_tests_overdue(self, now_ns: int) -> bool:
        starts = self.job.running_tests.values()
        if not starts or self._usual_times is None:
            return False
        return self._usual_times.are_overdue(starts, now_ns)

    @cached_property
    def _usual_times(self) -> "UsualTimes | None":
        if not self._baseline:
            return None
        from ci_gpu.sidecar.hangs.usual_times import UsualTimes  # a baseline's readers are slow to import

        devices = self.owners.devices
        own_uuids = devices.keys() - self.owners.neighbours
        return UsualTimes(self._baseline, self._run, [devices[uuid] for uuid in own_uuids])
