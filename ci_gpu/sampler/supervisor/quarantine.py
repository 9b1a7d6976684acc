"""Which devices and sources are set aside for hanging or crashing, and when each is tried again."""

from collections.abc import Sequence
from typing import NamedTuple

from ci_gpu.model.devices import Device
from ci_gpu.model.records import GapReason
from ci_gpu.model.units import NS_PER_S
from ci_gpu.sampler.supervisor.probe_process import Failure

_SOURCE_STRIKES = 2  # a lesser source gives less, so one accident does not bring it in


class Backoff:
    """1 s, doubling to 30 s."""

    def __init__(self) -> None:
        self.due_ns = 0
        self._pause_ns = 0

    def fail(self, now_ns: int) -> None:
        self._pause_ns = min(max(2 * self._pause_ns, NS_PER_S), 30 * NS_PER_S)
        self.due_ns = now_ns + self._pause_ns

    def reset(self) -> None:
        self._pause_ns = 0


class Quarantined(NamedTuple):
    """A device or a source that is set aside."""

    source: str
    key: str | None  # None: the source as a whole


class Quarantine:
    """What one vendor has set aside."""

    def __init__(self) -> None:
        self._reasons: dict[Quarantined, GapReason] = {}
        self._strikes: dict[str, int] = {}
        # Outlives a release, so that a device which fails on and off disturbs the others ever less.
        self._backoffs: dict[Quarantined, Backoff] = {}

    def __bool__(self) -> bool:
        return bool(self._reasons)

    def blame(self, failure: Failure, devices: Sequence[Device], now_ns: int) -> bool:
        """Returns whether one device was set aside."""
        source = failure.source
        if source is None:
            return False
        keys = self.keys(source) | {failure.key}
        others_remain = any(device.uuid not in keys for device in devices) if devices else len(keys) <= 2
        if failure.key and others_remain:
            self._add(Quarantined(source, failure.key), failure.reason, now_ns)
            return True
        # All of its devices fail, so the fault is the source's.
        self._reasons = {s: reason for s, reason in self._reasons.items() if s.source != source}
        hung_at_start = failure.reason == "timeout" and not devices
        self._strikes[source] = self._strikes.get(source, 0) + (_SOURCE_STRIKES if hung_at_start else 1)
        if self._strikes[source] >= _SOURCE_STRIKES:
            self._add(Quarantined(source, None), failure.reason, now_ns)
        return False

    def _add(self, entry: Quarantined, reason: GapReason, now_ns: int) -> None:
        self._reasons[entry] = reason
        self.failed_trial(entry, now_ns)

    def failed_trial(self, entry: Quarantined, now_ns: int) -> None:
        self._backoffs.setdefault(entry, Backoff()).fail(now_ns)

    def release(self, entry: Quarantined) -> None:
        self._reasons.pop(entry, None)
        if entry.key is None:
            self._strikes.pop(entry.source, None)

    def keys(self, source: str | None = None) -> frozenset[str]:
        return frozenset(s.key for s in self._reasons if s.key and source in (None, s.source))

    def reason(self, uuid: str) -> GapReason | None:
        return next((reason for entry, reason in self._reasons.items() if entry.key == uuid), None)

    def order(self, sources: Sequence[str]) -> tuple[str, ...]:
        """Sources that are set aside go last, the one that failed most at the very end."""
        return tuple(sorted(sources, key=lambda name: self._strikes.get(name, 0) // _SOURCE_STRIKES))

    def next_trial(self, source_in_use: str) -> tuple[int, Quarantined] | None:
        """The entry whose trial is due first, and when."""
        waiting = (s for s in self._reasons if (s.source == source_in_use) == (s.key is not None))
        return min(((self._backoffs[s].due_ns, s) for s in waiting), key=lambda due: due[0], default=None)
