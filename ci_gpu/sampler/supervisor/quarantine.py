"""Keeps track of the devices and sources that hang or crash a probe, and of when each is tried again."""

from collections.abc import Sequence
from typing import NamedTuple

from ci_gpu.model.devices import Device
from ci_gpu.model.records import GapReason
from ci_gpu.model.units import NS_PER_S
from ci_gpu.sampler.supervisor.probe_process import ProbeFailure

_FIRST_PAUSE_NS = NS_PER_S
_LONGEST_PAUSE_NS = 30 * NS_PER_S
_SOURCE_STRIKES = 2  # a lesser source gives less, so one accident does not bring it in
_MAX_SET_ASIDE_IN_DISCOVERY = 2  # there is no list of devices yet, by which to tell that all of them fail


class Backoff:
    """The pause before another attempt: 1 s after the first failure, and doubling up to 30 s."""

    def __init__(self) -> None:
        self.due_ns = 0  # when the next attempt may be made
        self._pause_ns = 0

    def fail(self, now_ns: int) -> None:
        """Puts off the next attempt, for longer than last time."""
        self._pause_ns = min(max(2 * self._pause_ns, _FIRST_PAUSE_NS), _LONGEST_PAUSE_NS)
        self.due_ns = now_ns + self._pause_ns

    def reset(self) -> None:
        """Has the next failure count as the first."""
        self._pause_ns = 0


class QuarantineEntry(NamedTuple):
    """A device or a source that is set aside."""

    source: str
    device_key: str | None  # None: the source as a whole


class DueTrial(NamedTuple):
    """When something that is set aside should be tried again."""

    due_ns: int
    entry: QuarantineEntry


class Quarantine:
    """The devices and sources of one vendor that are set aside. It is true while there are any."""

    def __init__(self) -> None:
        self._reasons: dict[QuarantineEntry, GapReason] = {}
        self._strikes: dict[str, int] = {}  # by source: its failures for which no single device was to blame
        # These outlive a release, so that a device which fails on and off disturbs the others ever less.
        self._backoffs: dict[QuarantineEntry, Backoff] = {}

    def __bool__(self) -> bool:
        return bool(self._reasons)

    def blame(self, failure: ProbeFailure, devices: Sequence[Device], now_ns: int) -> bool:
        """Holds a failure against its device, or else its source. Returns whether a device was set aside.

        `devices` is empty if the probe failed as it opened the source.
        """
        source = failure.source
        if not source:
            return False
        if failure.device_key and self._others_remain(source, failure.device_key, devices):
            self._add(QuarantineEntry(source, failure.device_key), failure.reason, now_ns)
            return True
        # All of its devices fail, so the fault is the source's.
        self._reasons = {entry: reason for entry, reason in self._reasons.items() if entry.source != source}
        has_hung_at_start = failure.reason == "timeout" and not devices
        new_strikes = _SOURCE_STRIKES if has_hung_at_start else 1
        self._strikes[source] = self._strikes.get(source, 0) + new_strikes
        if self._strikes[source] >= _SOURCE_STRIKES:
            self._add(QuarantineEntry(source, device_key=None), failure.reason, now_ns)
        return False

    def postpone_trial(self, entry: QuarantineEntry, now_ns: int) -> None:
        """Puts off an entry's next trial, after a failure."""
        self._backoffs.setdefault(entry, Backoff()).fail(now_ns)

    def release(self, entry: QuarantineEntry) -> None:
        """Takes a device or a source out of quarantine."""
        self._reasons.pop(entry, None)
        if entry.device_key is None:
            self._strikes.pop(entry.source, None)

    def device_keys(self) -> frozenset[str]:
        """Returns the keys of the devices that are set aside."""
        return frozenset(entry.device_key for entry in self._reasons if entry.device_key)

    def reason(self, uuid: str) -> GapReason | None:
        """Returns why a device is set aside, or None if it is not."""
        for entry, reason in self._reasons.items():
            if entry.device_key == uuid:
                return reason
        return None

    def order(self, sources: Sequence[str]) -> tuple[str, ...]:
        """Sorts sources so that those in quarantine come last, the one that failed most at the very end."""
        return tuple(sorted(sources, key=lambda name: self._strikes.get(name, 0) // _SOURCE_STRIKES))

    def next_trial(self, source_in_use: str) -> DueTrial | None:
        """Returns the trial that is due first: of a device of the source in use, or of another source."""
        trials = []
        for entry in self._reasons:
            is_device = entry.device_key is not None
            is_of_source_in_use = entry.source == source_in_use
            if is_device == is_of_source_in_use:
                trials.append(DueTrial(self._backoffs[entry].due_ns, entry))
        return min(trials, key=lambda trial: trial.due_ns, default=None)

    def _others_remain(self, source: str, device_key: str, devices: Sequence[Device]) -> bool:
        """Whether a source would have a device left if this one were set aside too."""
        keys = {entry.device_key for entry in self._reasons if entry.source == source} - {None}
        keys.add(device_key)
        if not devices:
            return len(keys) <= _MAX_SET_ASIDE_IN_DISCOVERY
        return any(device.uuid not in keys for device in devices)

    def _add(self, entry: QuarantineEntry, reason: GapReason, now_ns: int) -> None:
        self._reasons[entry] = reason
        self.postpone_trial(entry, now_ns)
