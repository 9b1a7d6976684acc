"""Adds up idle time by cause, and joins it into periods of unbroken idleness."""

from collections.abc import Iterable
from itertools import chain
from operator import attrgetter
from typing import TypeVar, get_args

from ci_gpu.analysis.idle.places import Places
from ci_gpu.analysis.idle.stretches import IdleSlice, StretchJoiner
from ci_gpu.model.units import NS_PER_S
from ci_gpu.report.types import DeviceReport, IdleCause, IdlePeriod, IdleStretch, Report

_MOST_LISTED_PERIODS = 100
_MOST_DRAWN_PERIODS = 20_000
_MOST_PARTS_OF_A_PERIOD = 20
_MOST_STRETCHES_OF_A_CAUSE = 20
# When a slow driver's devices take turns, each tick finds some idle and leaves the others unknown.
_LEAST_PARTLY_KNOWN_NS = 5 * NS_PER_S

_Idle = TypeVar("_Idle", IdlePeriod, IdleStretch)


class _OpenPeriod:
    """The period that is under way, in which no device is known to work."""

    def __init__(self, first: IdleSlice) -> None:
        self.first = first
        self.end_ns = first.end_ns
        self.stretches: list[IdleStretch] = []
        self._causes_ns: dict[str, int] = {}
        self._has_host_sample = False

    def add(self, idle: IdleSlice) -> None:
        self.end_ns = idle.end_ns
        self._causes_ns[idle.cause] = self._causes_ns.get(idle.cause, 0) + idle.idle_ns
        self._has_host_sample |= idle.host is not None

    def report(self) -> IdlePeriod:
        parts = self.stretches
        if len(parts) > 1:
            parts = sorted(_longest(parts, _MOST_PARTS_OF_A_PERIOD), key=attrgetter("start_ns"))
        return IdlePeriod(
            start_ns=self.first.start_ns,
            duration_ns=self.end_ns - self.first.start_ns,
            uuids=self.first.devices.idle_uuids,
            others_busy_ns=0,
            unknown_uuids=self.first.devices.unknown_uuids,
            causes_ns=self._causes_ns if self._has_host_sample else None,
            parts=tuple(parts) if self._has_host_sample else (),
        )


class IdlePeriods:
    """The idle time of all runs: the longest periods, and each cause's total and longest stretches.

    With `for_charts`, it keeps even the short periods.
    """

    def __init__(self, *, for_charts: bool) -> None:
        self._most_periods = _MOST_DRAWN_PERIODS if for_charts else _MOST_LISTED_PERIODS
        self._periods: list[IdlePeriod] = []
        self._least_kept_ns = 0  # enough periods are this long, which saves making and sorting shorter ones
        # These two cover only the time in which every device is known to be idle.
        self._causes_ns: dict[str, int] = dict.fromkeys(get_args(IdleCause), 0)
        self._stretches: dict[str, list[IdleStretch]] = {cause: [] for cause in self._causes_ns}
        self._joiner = StretchJoiner(self._keep_stretch)
        self._open: _OpenPeriod | None = None

    def add(self, idle: IdleSlice, tolerance_ns: int) -> None:
        """Adds the next slice. It can extend a period that ended at most `tolerance_ns` earlier."""
        if self._open:
            is_apart = idle.start_ns - self._open.end_ns > tolerance_ns
            if is_apart or idle.devices != self._open.first.devices:
                self.end_period()
        if self._open is None:
            self._open = _OpenPeriod(idle)
        self._open.add(idle)
        self._joiner.add(idle)
        if not idle.devices.unknown_uuids:
            self._causes_ns[idle.cause] += idle.idle_ns

    def end_period(self) -> None:
        """Ends the period that is under way, if there is one."""
        if self._open is None:
            return
        self._joiner.end_stretch()
        period = self._open
        self._open = None
        duration_ns = period.end_ns - period.first.start_ns
        if period.first.devices.unknown_uuids and duration_ns < _LEAST_PARTLY_KNOWN_NS:
            return
        if duration_ns >= self._least_kept_ns:
            self.keep(period.report())

    def keep(self, period: IdlePeriod) -> None:
        """Adds a finished period."""
        if period.duration_ns < self._least_kept_ns:
            return
        self._periods.append(period)
        if len(self._periods) > 2 * self._most_periods:
            self._periods = _longest(_merged(self._periods), self._most_periods)
            if len(self._periods) == self._most_periods:
                self._least_kept_ns = self._periods[-1].duration_ns

    def added_to(self, report: Report) -> Report:
        """Returns the report with the idle periods, the stretches and the totals by cause."""
        periods = _longest(_merged(self._periods), self._most_periods)
        listed = periods[:_MOST_LISTED_PERIODS]
        stretches = _longest(
            chain.from_iterable(
                _longest(of_cause, _MOST_STRETCHES_OF_A_CAUSE) for of_cause in self._stretches.values()
            )
        )
        parts = [part for period in listed for part in period.parts]
        places = Places([*listed, *parts, *stretches], report.tests, report.phases)
        return report._replace(
            idle_causes_ns=self._causes_ns,
            idle_stretches=tuple(map(places.placed, stretches)),
            idle_periods=tuple(_placed(period, places, report) for period in listed),
            shorter_idle_periods=tuple(periods[_MOST_LISTED_PERIODS:]),
        )

    def _keep_stretch(self, stretch: IdleStretch) -> None:
        assert self._open
        _add_bounded(self._open.stretches, stretch, _MOST_PARTS_OF_A_PERIOD)
        if not self._open.first.devices.unknown_uuids:
            _add_bounded(self._stretches[stretch.cause], stretch, _MOST_STRETCHES_OF_A_CAUSE)


def longest_of_each(devices: Iterable[DeviceReport]) -> tuple[IdlePeriod, ...]:
    """Each device's longest idle period, for when it is unknown what the other devices did meanwhile."""
    periods = [
        IdlePeriod(device.longest_idle.start_ns, device.longest_idle.duration_ns, (device.uuid,))
        for device in devices
        if device.longest_idle
    ]
    return tuple(_longest(periods))


def _longest(idle_times: Iterable[_Idle], most: int | None = None) -> list[_Idle]:
    """The `most` longest, with the longest first. Of two that are as long, the earlier comes first."""
    in_order = sorted(idle_times, key=attrgetter("start_ns"))  # two sorts save making a key for each
    return sorted(in_order, key=attrgetter("duration_ns"), reverse=True)[:most]


def _add_bounded(stretches: list[IdleStretch], stretch: IdleStretch, most: int) -> None:
    """Appends a stretch, and now and then drops all but the `most` longest."""
    stretches.append(stretch)
    if len(stretches) > 2 * most:
        stretches[:] = _longest(stretches, most)


def _merged(periods: Iterable[IdlePeriod]) -> list[IdlePeriod]:
    """Makes one period of those that several devices had at the same time."""
    by_time: dict[tuple[int, int], IdlePeriod] = {}
    for period in periods:
        time = (period.start_ns, period.duration_ns)
        earlier_uuids = by_time[time].uuids if time in by_time else ()
        by_time[time] = period._replace(uuids=earlier_uuids + period.uuids) if earlier_uuids else period
    return list(by_time.values())


def _placed(period: IdlePeriod, places: Places, report: Report) -> IdlePeriod:
    """The period with its test and phase, and with its devices in the report's order."""
    idle_uuids = set(period.uuids)
    return places.placed(period)._replace(
        uuids=tuple(device.uuid for device in report.devices if device.uuid in idle_uuids),
        parts=tuple(map(places.placed, period.parts)),
    )
