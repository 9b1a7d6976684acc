"""The watcher's thread: waits until a hang is suspected, makes sure of it, and says so."""

import random
import time
from functools import partial

from ci_gpu.analysis.hangs.wording import describe_stall
from ci_gpu.model.records import Alert, RunStart, Stacks, StacksOutcome
from ci_gpu.model.units import NS_PER_S
from ci_gpu.report.types import Stall
from ci_gpu.sidecar.hangs.channel import remove_answer_files
from ci_gpu.sidecar.hangs.exchange import Exchange, KnownHang
from ci_gpu.sidecar.hangs.grouping import group_processes, only_waits
from ci_gpu.sidecar.hangs.members import Member
from ci_gpu.sidecar.hangs.observation import Observation
from ci_gpu.sidecar.hangs.output import WriteWatch
from ci_gpu.sidecar.hangs.stack_reader import StackReader
from ci_gpu.sidecar.hangs.suspicion import Suspicion, Suspicions
from ci_gpu.sidecar.plan import SessionPlan
from ci_gpu.sidecar.recorder import Recorder
from ci_gpu.sidecar.user_commands import StallCommand
from ci_gpu.system.clock import Clock

# An observation begins with a glance, whose stacks are recorded at once in case the job is killed.
_GLANCE_LOOKS = 4
_GLANCE_NS = NS_PER_S // 2
_FURTHER_LOOKS = 16  # With 20 in all, a loop that is elsewhere half the time is missed once in 25,000 times.
_LEAST_PAUSE_NS = NS_PER_S // 50
_MOST_SILENCE_NS = 20 * NS_PER_S  # rarer output is taken for a watchdog's, which often warns once a minute


class Monitor:
    """Observes the job whenever it is suspected to hang."""

    def __init__(
        self,
        plan: SessionPlan,
        run: RunStart,
        exchange: Exchange,
        clock: Clock,
        recorder: Recorder,
        inbox: str,
    ) -> None:
        self._interval_ns = run.interval_ns
        self._inbox = inbox
        self._exchange = exchange
        self._clock = clock
        self._redact = recorder.redact_name
        self._suspicions = Suspicions(plan, run)
        self._detector = self._suspicions.detector
        self._progress = self._detector.progress
        self._job = self._suspicions.job
        self._readers: dict[tuple[int, int], StackReader] = {}
        self._output = WriteWatch(self._readers, min(self._suspicions.half_ns, _MOST_SILENCE_NS))
        exchange.closers.append(partial(remove_answer_files, inbox))
        self._command: StallCommand | None = None
        if plan.settings.on_stall:
            self._command = StallCommand(plan.settings.on_stall, plan, recorder.warn)
            exchange.closers.append(self._command.close)
        self._latest: Stacks | None = None  # the result of the latest observation
        self._announced_ns = 0  # when the latest stall was announced
        self._known_ns = 0  # when the job was last known to hang

    def run(self) -> None:
        """Runs until the run ends."""
        while not self._exchange.is_closed:
            self._exchange.wake.clear()
            self._catch_up()
            suspicion = self._next_suspicion()
            if suspicion is None:
                if self._clock.now_ns() - self._progress.changed_ns >= self._suspicions.half_ns:
                    self._scan()  # An observation alone may be too short to see the job's output.
                self._exchange.wake.wait(self._suspicions.sleep_ns(self._clock.now_ns()) / NS_PER_S)
                continue
            hang = self._examine(suspicion)
            if hang:
                self._exchange.results.append(hang)

    def _next_suspicion(self) -> Suspicion | None:
        suspicions = self._suspicions
        now_ns = self._clock.now_ns()
        is_glance_wanted = self._exchange.is_glance_wanted
        self._exchange.is_glance_wanted = False
        suspicion = suspicions.at(now_ns)
        latest = self._latest_of_this_period()
        if suspicion is None:
            return suspicions.glance_at(now_ns) if is_glance_wanted else None
        if latest and self._is_announced():  # What is left to notice is that the job moves again.
            duration_ns = 4 * _GLANCE_NS if is_glance_wanted else suspicions.half_ns
            return Suspicion(latest.since_ns, duration_ns, latest.is_overdue)
        is_new_stall = self._detector.ongoing is not None
        if latest and not is_new_stall and now_ns - latest.time_ns < suspicions.half_ns:
            # The latest observation could not tell, and nothing has changed.
            return suspicions.glance_at(now_ns) if is_glance_wanted else None
        return suspicion

    def _scan(self) -> list[Member]:
        """Lists the job's processes, and notes whether they have written anything."""
        members = self._job.scan(self._progress.holder_pids())
        self._output.read(members, self._clock.now_ns(), self._progress.changed_ns)
        return members

    def _examine(self, suspicion: Suspicion) -> KnownHang | None:
        """Observes the job, and records and announces the result."""
        observation = Observation(self._scan(), self._readers, self._inbox)
        # Most jobs that are at work show it to the harmless signal alone, and their idle helpers get none.
        if not self._look(observation, suspicion, _GLANCE_LOOKS, _GLANCE_NS, is_gentle=True):
            return None
        if not self._look(observation, suspicion, _GLANCE_LOOKS, _GLANCE_NS):
            return None
        if not observation.has_moved():
            if not self._is_announced():
                self._record(self._stacks_of(observation, suspicion, "unknown"))
            if not suspicion.duration_ns:
                return None
            if not self._look(observation, suspicion, _FURTHER_LOOKS, suspicion.duration_ns - 2 * _GLANCE_NS):
                return None
        stacks = self._conclude(observation, suspicion)
        if stacks.outcome == "moving":
            return None
        if self._detector.ongoing is None:  # A period that has only just become long enough needs a tick.
            self._pause(self._interval_ns * 3 // 2)
        stall = self._detector.ongoing
        if stall is None:
            return None
        may_be_ended = self._may_be_ended(observation, stall)
        if not self._is_announced():
            self._announce(stall)
            self._catch_up()
        if not may_be_ended or self._detector.ongoing is None or stall.start_ns < self._known_ns:
            return None
        self._known_ns = self._clock.now_ns()
        return KnownHang(stacks)

    def _look(
        self,
        observation: Observation,
        suspicion: Suspicion,
        count: int,
        duration_ns: int,
        *,
        is_gentle: bool = False,
    ) -> bool:
        """Takes `count` looks, or fewer if the job moves. Returns False if the suspicion ends meanwhile."""
        began_ns = self._clock.now_ns()
        # The looks come at random times, so that they cannot fall in step with a loop.
        shares = [(look + random.random()) / count for look in range(count - 1)]
        for number, share in enumerate([*shares, 1, 1]):
            is_extra = number == count  # for a process that the last look has caught between two waits
            if observation.has_moved() or (is_extra and not observation.has_stray_process()):
                break
            due_ns = began_ns + round(share * duration_ns)
            self._pause(max(due_ns - self._clock.now_ns(), _LEAST_PAUSE_NS))
            if self._exchange.is_closed or self._suspicions.is_over(suspicion):
                return False
            members = self._scan()
            is_loaded = self._progress.is_loaded()
            observation.look(members, is_device_loaded=is_loaded, is_gentle=is_gentle)
        return True

    def _conclude(self, observation: Observation, suspicion: Suspicion) -> Stacks:
        """Records what an observation has shown, unless that is known already."""
        outcome = observation.outcome(is_device_loaded=self._progress.is_loaded())
        if outcome == "still" and self._may_work_unseen():
            outcome = "unknown"
        stacks = self._stacks_of(observation, suspicion, outcome)
        earlier = self._latest_of_this_period()
        if outcome == "moving" or (earlier and _has_moved(earlier, stacks)):
            # Whatever ends a hung job moves its stacks too. Wait, so that such an end is recorded first.
            self._pause(2 * min(self._interval_ns, NS_PER_S))
            stacks = Stacks(self._clock.now_ns(), suspicion.since_ns, "moving")
        if not (earlier and self._is_announced() and _adds_nothing(earlier, stacks)):
            self._record(stacks)
        self._latest = stacks
        return stacks

    def _stacks_of(self, observation: Observation, suspicion: Suspicion, outcome: StacksOutcome) -> Stacks:
        groups = tuple(group.redacted(self._redact) for group in group_processes(observation.processes))
        ended_ranks = self._job.ended_ranks([process.member for process in observation.processes])
        now_ns = self._clock.now_ns()
        return Stacks(now_ns, suspicion.since_ns, outcome, groups, ended_ranks, suspicion.is_overdue)

    def _may_be_ended(self, observation: Observation, stall: Stall) -> bool:
        """Whether all of the job's work was in sight, and none of it may yet finish."""
        if not observation.processes or observation.has_unseen_work() or self._may_work_unseen():
            return False
        if only_waits(observation.processes, is_device_loaded=self._progress.is_loaded()):
            return True
        return self._suspicions.is_longer_than_ever(stall.duration_ns)

    def _may_work_unseen(self) -> bool:
        """Whether the job may be at work in a way that its stacks cannot show."""
        return self._progress.misses_work or self._output.has_written_lately()

    def _announce(self, stall: Stall) -> None:
        self._announced_ns = self._clock.now_ns()
        tests = list(dict.fromkeys(start.name for start in self._job.running_tests.values()))
        device_name = f"GPU {self._suspicions.owners.devices[stall.uuid].index}"
        message = describe_stall(stall, tests, device_name, "stood still", has_hook=self._job.has_hook)
        self._exchange.results.append(Alert(self._announced_ns, "stall", message))
        if self._command and not self._exchange.is_closed:
            self._command.run(self._progress.holder_pids())

    def _is_announced(self) -> bool:
        stall = self._detector.ongoing
        return stall is not None and stall.start_ns < self._announced_ns

    def _latest_of_this_period(self) -> Stacks | None:
        """The result of the latest observation, unless the job has shown progress since."""
        if self._latest and self._latest.since_ns >= self._progress.changed_ns:
            return self._latest
        return None

    def _record(self, stacks: Stacks) -> None:
        self._catch_up()
        self._detector.add(stacks)
        self._exchange.results.append(stacks)

    def _pause(self, duration_ns: int) -> None:
        time.sleep(duration_ns / NS_PER_S)
        self._catch_up()

    def _catch_up(self) -> None:
        records = self._exchange.records
        while records:
            record = records.popleft()
            if type(record) is not Stacks:  # `_record` has added those already
                self._suspicions.add(record)


def _adds_nothing(earlier: Stacks, later: Stacks) -> bool:
    """Whether two observations have one outcome, and the second has no stack of a further process."""
    return earlier.outcome == later.outcome and _pids_with_stacks(later) <= _pids_with_stacks(earlier)


def _pids_with_stacks(stacks: Stacks) -> set[int]:
    return {pid for group in stacks.groups if group.frames for pid in group.pids}


def _has_moved(earlier: Stacks, later: Stacks) -> bool:
    """Whether a process that gave its stack in two observations is at another place in the second."""
    places = {pid: group.frames for group in earlier.groups for pid in group.pids if group.frames}
    with_stacks = [group for group in later.groups if group.frames]
    return any(places.get(pid, group.frames) != group.frames for group in with_stacks for pid in group.pids)
