"""Finds a run's stalls, from its signs of progress and from the stacks that the sidecar took."""

from ci_gpu.analysis.devices.owners import DeviceOwners
from ci_gpu.analysis.hangs.progress import SignsOfProgress
from ci_gpu.model.records import Record, Sample, Stacks
from ci_gpu.report.types import Stall


class StallDetector:
    """Finds the periods of at least `after_ns` in which one run makes no progress.

    Such a period is a stall if the job's stacks stood still, or if the job held device memory and certainly
    did nothing. Otherwise it is only a possible stall. The caller must keep `owners` up to date.
    """

    def __init__(self, interval_ns: int, after_ns: int, owners: DeviceOwners) -> None:
        self.progress = SignsOfProgress(interval_ns, after_ns, owners)
        self.stalls: list[Stall] = []
        self.possible_stalls: list[Stall] = []
        self.standstill: Stall | None = None  # the latest period with stacks, however short it was
        self._after_ns = after_ns
        self._stacks: Stacks | None = None  # the latest of the present period without progress
        self._sampled_ns = 0

    @property
    def ongoing(self) -> Stall | None:
        """The stall in which the job is now, if any."""
        return self.stalls[-1] if self._is_ongoing(self.stalls) else None

    def add(self, record: Record) -> None:
        """Processes the next record."""
        self.progress.add(record)
        if type(record) is Sample:
            self._sampled_ns = record.time_ns
            if self._stacks or record.time_ns - self.progress.changed_ns >= self._after_ns:
                self._judge(record.time_ns)
        elif type(record) is Stacks:
            self._add_stacks(record)

    def _is_ongoing(self, stalls: list[Stall]) -> bool:
        if not stalls:
            return False
        return stalls[-1].end_ns == self._sampled_ns and stalls[-1].start_ns >= self.progress.changed_ns

    def _add_stacks(self, stacks: Stacks) -> None:
        if stacks.outcome == "moving":
            self._note_movement(stacks)
            return
        if stacks.outcome == "still" or not self._confirming_stacks():
            self._stacks = stacks
        self._judge(self._sampled_ns)

    def _note_movement(self, stacks: Stacks) -> None:
        """Withdraws the present stall, unless earlier stacks have confirmed it."""
        if not self._confirming_stacks():
            for stalls in (self.stalls, self.possible_stalls):
                if self._is_ongoing(stalls):
                    stalls.pop()
            if self._stacks:
                self.standstill = None
        self.progress.note_change(stacks.time_ns)

    def _confirming_stacks(self) -> Stacks | None:
        """The stacks that stood still, unless there has been progress since they did."""
        if self._stacks and self._stacks.since_ns < self.progress.changed_ns:
            self._stacks = None
        return self._stacks if self._stacks and self._stacks.outcome == "still" else None

    def _judge(self, time_ns: int) -> None:
        """Records a stall, or a possible one, that lasts until `time_ns`."""
        progress = self.progress
        still = self._confirming_stacks()
        fullest = progress.fullest(time_ns)
        if fullest is None or fullest.memory_used_bytes is None:
            return
        stall = Stall(
            progress.changed_ns, time_ns, fullest.uuid, fullest.memory_used_bytes, fullest.utilization
        )
        if self._stacks:
            stall = stall._replace(stacks=self._stacks)
            self.standstill = stall
        if still:
            if still.is_overdue or time_ns - still.since_ns >= self._after_ns:
                _extend(self.stalls, stall._replace(start_ns=still.since_ns))
                self._forget_possible_stall()
        elif time_ns - progress.quiet_since_ns >= self._after_ns and progress.held_bytes(fullest):
            _extend(self.stalls, stall._replace(start_ns=progress.quiet_since_ns))
            self._forget_possible_stall()
        elif stall.duration_ns >= self._after_ns:
            _extend(self.possible_stalls, stall)

    def _forget_possible_stall(self) -> None:
        """Drops the possible stall that has now turned out to be one."""
        if self.possible_stalls and self.possible_stalls[-1].start_ns >= self.progress.changed_ns:
            self.possible_stalls.pop()


def _extend(stalls: list[Stall], stall: Stall) -> None:
    """Appends a stall, in place of the last one if that is an earlier view of the same."""
    if stalls and stalls[-1].end_ns > stall.start_ns:
        stalls.pop()
    stalls.append(stall)
