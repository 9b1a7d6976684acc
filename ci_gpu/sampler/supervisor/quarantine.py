"""Tracks the devices and sources that hang or crash a probe, and when each should be retried."""

from collections.abc import Sequence
from typing import NamedTuple

from ci_gpu.model.devices import Device
from ci_gpu.model.records import GapReason
from ci_gpu.model.units import NS_PER_S
from ci_gpu.sampler.supervisor.probe_process import ProbeFailure

_FIRST_PAUSE_NS = NS_PER_S
_LONGEST_PAUSE_NS = 30 * NS_PER_S
# Failures before a source is quarantined. Fallback sources give less data, so one failure is tolerated.
_SOURCE_STRIKES = 2
# During discovery the device count is unknown, so blame the source if more devices than this fail.
_MAX_SET_ASIDE_IN_DISCOVERY = 2


class Backoff:
    """The pause before another attempt: 1 s after the first failure, and doubling up to 30 s."""

    def __init__(self) -> None:
        self.due_ns = 0  # when the next attempt may be made
        self._pause_ns = 0

    def fail(self, now_ns: int) -> None:
        """Delays the next attempt, for longer than last time."""
        self._pause_ns = min(max(2 * self._pause_ns, _FIRST_PAUSE_NS), _LONGEST_PAUSE_NS)
        self.due_ns = now_ns + self._pause_ns

    def reset(self) -> None:
        """Resets the delay, so that the next failure counts as the first."""
        self._pause_ns = 0


class QuarantineEntry(NamedTuple):
    """A quarantined device or source."""

    source: str
    device_key: str | None  # None: the source as a whole


class DueTrial(NamedTuple):
    """When a quarantined device or source should be retried."""

    due_ns: int
    entry: QuarantineEntry


class Quarantine:
    """One vendor's quarantined devices and sources. The object is truthy while there are any."""

    def __init__(self) -> None:
        self._reasons: dict[QuarantineEntry, GapReason] = {}
        self._strikes: dict[str, int] = {}  # by source: the failures not caused by a single device
        # Backoffs are kept after a release, so that an intermittently failing device is retried less and less
        # often.
        self._backoffs: dict[QuarantineEntry, Backoff] = {}

    def __bool__(self) -> bool:
        return bool(self._reasons)

    def blame(self, failure: ProbeFailure, devices: Sequence[Device], now_ns: int) -> bool:
        """Attributes a failure to its device, or else its source. Returns whether a device was quarantined.

        `devices` is empty if the probe failed while opening the source.
        """
        source = failure.source
        if not source:
            return False
        if failure.device_key and self._others_remain(source, failure.device_key, devices):
            self._add(QuarantineEntry(source, failure.device_key), failure.reason, now_ns)
            return True
        # No single device is to blame, so blame the source and release its devices.
        self._reasons = {entry: reason for entry, reason in self._reasons.items() if entry.source != source}
        has_hung_at_start = failure.reason == "timeout" and not devices
        new_strikes = _SOURCE_STRIKES if has_hung_at_start else 1
        self._strikes[source] = self._strikes.get(source, 0) + new_strikes
        if self._strikes[source] >= _SOURCE_STRIKES:
            self._add(QuarantineEntry(source, device_key=None), failure.reason, now_ns)
        return False

    def postpone_trial(self, entry: QuarantineEntry, now_ns: int) -> None:
        """Delays an entry's next trial, after a failure."""
        self._backoffs.setdefault(entry, Backoff()).fail(now_ns)

    def release(self, entry: QuarantineEntry) -> None:
        """Takes a device or a source out of quarantine."""
        self._reasons.pop(entry, None)
        if entry.device_key is None:
            self._strikes.pop(entry.source, None)

    def device_keys(self) -> frozenset[str]:
        """Returns the keys of the quarantined devices."""
        return frozenset(entry.device_key for entry in self._reasons if entry.device_key)

    def reason(self, uuid: str) -> GapReason | None:
        """Returns why a device is quarantined, or None if it is not."""
        for entry, reason in self._reasons.items():
            if entry.device_key == uuid:
                return reason
        return None

    def order(self, sources: Sequence[str]) -> tuple[str, ...]:
        """Sorts sources so that quarantined sources come last, ordered by how often they have failed."""
        return tuple(sorted(sources, key=lambda name: self._strikes.get(name, 0) // _SOURCE_STRIKES))

    def next_trial(self, source_in_use: str) -> DueTrial | None:
        """Returns the earliest trial, among the current source's devices and the other sources."""
        trials = []
        for entry in self._reasons:
            is_device = entry.device_key is not None
            is_of_source_in_use = entry.source == source_in_use
            if is_device == is_of_source_in_use:
                trials.append(DueTrial(self._backoffs[entry].due_ns, entry))
        return min(trials, key=lambda trial: trial.due_ns, default=None)

    def _others_remain(self, source: str, device_key: str, devices: Sequence[Device]) -> bool:
        """Whether a source would have any device left if this device were quarantined too."""
        keys = {entry.device_key for entry in self._reasons if entry.source == source} - {None}
        keys.add(device_key)
        if not devices:
            return len(keys) <= _MAX_SET_ASIDE_IN_DISCOVERY
        return any(device.uuid not in keys for device in devices)

    def _add(self, entry: QuarantineEntry, reason: GapReason, now_ns: int) -> None:
        self._reasons[entry] = reason
        self.postpone_trial(entry, now_ns)
