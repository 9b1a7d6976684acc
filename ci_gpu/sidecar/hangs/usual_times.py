"""Looks up in the baseline how long the job and its tests have taken on main."""

from collections.abc import Collection, Sequence
from functools import cached_property

from ci_gpu.baseline.history import Shard
from ci_gpu.baseline.identity import kind_of
from ci_gpu.baseline.storage.file import read_baseline
from ci_gpu.inprocess.ids import stable_key
from ci_gpu.model.devices import Device
from ci_gpu.model.errors import UserError
from ci_gpu.model.meters import known
from ci_gpu.model.records import Mark, RunStart
from ci_gpu.model.units import NS_PER_S

# A test is overdue once it has run for this many times its longest time on main, and for a minute.
_OVERDUE_FACTOR = 3
_LEAST_OVERDUE_NS = 60 * NS_PER_S


class UsualTimes:
    """The longest times in a job's baseline. Without a usable baseline, no time is known."""

    def __init__(self, path: str, run: RunStart, devices: Collection[Device]) -> None:
        is_simulated = run.simulated or any(device.source == "simulated" for device in devices)
        kind = kind_of((device.name for device in devices), is_simulated=is_simulated)
        self._shards: Sequence[Shard]
        try:
            self._shards = read_baseline(path).shards(run.job.key or run.job.name or "", kind)
        except UserError:  # the summary says what is wrong with the baseline
            self._shards = ()

    def are_overdue(self, starts: Collection[Mark], now_ns: int) -> bool:
        """Whether tests are running, and all are overdue. `starts` has their `test_start` marks."""
        for start in starts:
            longest_ns = self._longest_ns_by_test.get(stable_key(start.name))
            if longest_ns is None:
                return False
            if now_ns - start.time_ns < max(_OVERDUE_FACTOR * longest_ns, _LEAST_OVERDUE_NS):
                return False
        return bool(starts)

    def never_took(self, duration_ns: int, starts: Collection[Mark]) -> bool:
        """Whether the running tests, or without any the whole job, always took less time on main."""
        if starts:
            times_ns = [self._longest_ns_by_test.get(stable_key(start.name)) for start in starts]
            return all(time_ns is not None and time_ns < duration_ns for time_ns in times_ns)
        times_s = known(shard.job.duration_s for shard in self._shards)
        return bool(times_s) and max(times_s) * NS_PER_S < duration_ns

    @cached_property
    def _longest_ns_by_test(self) -> dict[str, int]:
        longest_ns: dict[str, int] = {}
        for shard in self._shards:
            for name, test in shard.tests.items():
                if test.duration_s is not None and test.outcome != "skipped":
                    key = stable_key(name)
                    longest_ns[key] = max(longest_ns.get(key, 0), round(test.duration_s * NS_PER_S))
        return longest_ns
