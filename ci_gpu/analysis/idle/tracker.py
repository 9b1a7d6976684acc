"""Finds the time in which a run's devices are idle, and matches it with the host's samples."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import compress, repeat
from operator import attrgetter, not_

from ci_gpu.analysis.devices.track import DeviceTrack
from ci_gpu.analysis.host.use import merged
from ci_gpu.analysis.idle.beside_work import IdleBesideWork
from ci_gpu.analysis.idle.cause import idle_cause
from ci_gpu.analysis.idle.periods import IdlePeriods
from ci_gpu.analysis.idle.stretches import DeviceStates, IdleSlice
from ci_gpu.model.metrics import HostSample
from ci_gpu.model.units import NS_PER_S

# The shortest window for finding a cause; in less time, a download or a compiler shows only as bursts.
_LEAST_JUDGED_NS = NS_PER_S * 9 // 10
_MOST_WAITING_SLICES = 32
_Latest = tuple[float | None, int]  # a utilization, and the time until which it counts
_NOT_READ: _Latest = (None, 0)
_reported_uuid = attrgetter("device.uuid")


class IdleTime:
    """Splits one run's idle time into slices, finds each slice's cause, and passes the slices to `periods`.

    `tracks` is a live view of the run's current devices. Times are in Report time. A reading covers at most
    one interval, as in DeviceTrack.
    """

    def __init__(self, periods: IdlePeriods, tracks: Mapping[str, DeviceTrack], interval_ns: int) -> None:
        self._periods = periods
        self._tracks = tracks
        self._interval_ns = interval_ns
        self._tolerance_ns = interval_ns // 2  # a shorter hole is a late tick
        self._beside_work = IdleBesideWork(periods.keep, self._tolerance_ns)
        self._latest: dict[str, _Latest] = {}  # by UUID
        # The latest tick, if it had every device's utilization. Most ticks never have to enter `_latest`.
        self._whole_tick: tuple[Sequence[str], Sequence[float | None], int] | None = None
        self._states = DeviceStates()
        self._states_until_ns = 0
        self._counted_until_ns = 0
        self._phase: str | None = None
        self._waiting: list[IdleSlice] = []  # slices that await the host sample that covers them
        self._gathered: list[IdleSlice] = []  # slices collected until they span _LEAST_JUDGED_NS

    def add_readings(self, time_ns: int, uuids: Sequence[str], utilizations: Sequence[float | None]) -> None:
        """Adds the utilizations of one tick."""
        self._advance(time_ns)
        next_tick_ns = time_ns + self._interval_ns
        if uuids != tuple(self._tracks) or None in utilizations:
            self._update_states(time_ns, zip(uuids, zip(utilizations, repeat(next_tick_ns)), strict=True))
            return
        self._whole_tick = (uuids, utilizations, next_tick_ns)
        are_idle = map(not_, utilizations)
        idle_tracks = compress(self._tracks.values(), are_idle)
        idle_uuids = tuple(map(_reported_uuid, idle_tracks))
        self._states = DeviceStates(idle_uuids, (), any(utilizations))
        self._states_until_ns = next_tick_ns

    def add_gap(self, time_ns: int, uuids: Collection[str]) -> None:
        """Notes that these devices' utilization is unknown from that time on."""
        self._advance(time_ns)
        self._update_states(time_ns, dict.fromkeys(uuids, _NOT_READ).items())

    def enter_phase(self, time_ns: int, phase: str | None) -> None:
        """Records the phase that is active from `time_ns`, if any."""
        self._advance(time_ns)
        self._phase = phase

    def add_host(self, host: HostSample) -> None:
        """Attaches a host sample to the idle time that it covers."""
        if not self._waiting:  # no tick precedes the run's last host sample, so collect the idle time here
            self._advance(host.time_ns)
        for piece in self._waiting:
            if piece.end_ns > host.start_ns:
                piece.host = host
            self._gather(piece)
        self._waiting.clear()

    def close(self, end_ns: int) -> None:
        """Ends the run."""
        self._advance(end_ns)
        for piece in self._waiting:
            self._gather(piece)
        self._judge_gathered()
        self._periods.end_period()
        self._beside_work.end_all_but(())

    def _update_states(self, time_ns: int, readings: Iterable[tuple[str, _Latest]]) -> None:
        """Sorts the devices into idle, busy and unknown, by these readings or else their earlier ones."""
        if self._whole_tick:
            uuids, utilizations, until_ns = self._whole_tick
            self._latest.update(zip(uuids, zip(utilizations, repeat(until_ns)), strict=True))
            self._whole_tick = None
        self._latest.update(readings)
        idle_uuids = []
        unknown_uuids = []
        untils_ns = []
        overdue_ns = time_ns - self._tolerance_ns
        for uuid, track in self._tracks.items():
            utilization, until_ns = self._latest.get(uuid, _NOT_READ)
            if utilization is None or until_ns < overdue_ns:
                unknown_uuids.append(track.device.uuid)
                continue
            untils_ns.append(until_ns)
            if utilization == 0:
                idle_uuids.append(track.device.uuid)
        is_any_busy = len(untils_ns) > len(idle_uuids)
        self._states = DeviceStates(tuple(idle_uuids), tuple(unknown_uuids), is_any_busy)
        self._states_until_ns = min(untils_ns) if untils_ns else time_ns

    def _advance(self, time_ns: int) -> None:
        """Counts the time up to `time_ns`. If no device worked in it, it becomes a slice."""
        start_ns = self._counted_until_ns
        if time_ns <= start_ns:
            return
        self._counted_until_ns = time_ns
        end_ns = min(time_ns, self._states_until_ns)
        if end_ns <= start_ns:
            return
        states = self._states
        self._beside_work.add(start_ns, end_ns, states.idle_uuids, is_any_busy=states.is_any_busy)
        if states.is_any_busy or not states.idle_uuids:
            return
        self._waiting.append(IdleSlice(start_ns, end_ns, self._phase, states))
        if len(self._waiting) > _MOST_WAITING_SLICES:  # the host is not being sampled
            self._gather(self._waiting.pop(0))

    def _gather(self, piece: IdleSlice) -> None:
        if self._gathered and not self._goes_with(self._gathered[-1], piece):
            self._judge_gathered()
        self._gathered.append(piece)
        if piece.end_ns - self._gathered[0].start_ns >= _LEAST_JUDGED_NS:
            self._judge_gathered()

    def _goes_with(self, earlier: IdleSlice, piece: IdleSlice) -> bool:
        """Whether two slices can be judged as one."""
        if earlier.phase != piece.phase or earlier.devices != piece.devices:
            return False
        if (earlier.host is None) != (piece.host is None):
            return False
        return piece.start_ns - earlier.end_ns <= self._tolerance_ns

    def _judge_gathered(self) -> None:
        """Merges the gathered slices into one, finds its cause, and passes it on."""
        pieces = self._gathered
        if not pieces:
            return
        self._gathered = []
        whole = pieces[0]
        if len(pieces) > 1:
            whole.end_ns = pieces[-1].end_ns
            whole.idle_ns = sum(piece.idle_ns for piece in pieces)
            host_samples = [piece.host for piece in pieces if piece.host]
            whole.host = merged(host_samples) if host_samples else None
        if whole.host:
            whole.cause = idle_cause(whole.host)
        self._periods.add(whole, self._tolerance_ns)
