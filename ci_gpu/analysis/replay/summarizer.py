"""Aggregates records as they arrive. Memory use grows with phases and tests, but not with samples."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from itertools import islice
from math import inf
from operator import attrgetter

from ci_gpu.analysis.devices.owners import DeviceOwners, without_devices
from ci_gpu.analysis.replay.run_reader import RunReader
from ci_gpu.analysis.replay.tally import Tally
from ci_gpu.model.records import Record, RunStart
from ci_gpu.model.units import NS_PER_S
from ci_gpu.recording.runs import stand_in_run

_LATENESS_NS = 6 * NS_PER_S  # A record may arrive this late, and a `Gap` one sampling interval later.
_RECORDS_PER_SORT = 64  # records are buffered and sorted in batches of at least this many
# A whole run is dispatched in larger batches, for speed. A sidecar has no memory to spare for them.
_RECORDS_PER_DISPATCH = 256
_time_ns = attrgetter("time_ns")


def settling_ns(interval_ns: int) -> int:
    """How long the figures of a phase or a test can still change after it has ended."""
    return _lateness_ns(interval_ns) + _wait_for_readings_ns(interval_ns)


def _lateness_ns(interval_ns: int) -> int:
    return _LATENESS_NS + interval_ns


def _wait_for_readings_ns(interval_ns: int) -> int:
    """How long to wait after a test for its last reading: one and a half ticks, plus a slow read."""
    slow_read_ns = NS_PER_S
    return max(interval_ns, NS_PER_S) * 3 // 2 + slow_read_ns


class Summarizer:
    """Sorts the records of one or more runs by time, and aggregates them in `tally`.

    Runs must be added in order of their start times. If `tests` is false, only the tests that a verdict or a
    finding may name are kept. If `series` is true, every sample is kept. Up to `plain_tests` tests are kept
    unpacked, which is faster and takes more memory. `stall_after_ns` overrides each run's own setting.
    `left_out` maps each host to the UUIDs of devices to skip.
    """

    def __init__(
        self,
        *,
        timelines: bool = True,
        tests: bool = True,
        series: bool = False,
        plain_tests: int = 0,
        stall_after_ns: int | None = None,
        left_out: Mapping[str, frozenset[str]] = {},
    ) -> None:
        self.tally = Tally(
            timelines=timelines, tests=tests, series=series, plain_tests=plain_tests, left_out=left_out
        )
        self._left_out = left_out
        self._stall_after_ns = stall_after_ns
        self._unsorted: list[Record] = []
        self._sort_at_length = _RECORDS_PER_SORT
        # The state of the current run.
        self._reader: RunReader | None = None
        self._left_out_uuids: frozenset[str] = frozenset()
        self._owners = DeviceOwners()
        self._interval_ns = NS_PER_S

    def add(self, record: Record) -> None:
        """Adds the next record, in the order of the recording."""
        if isinstance(record, RunStart):
            self._begin_run(record)
            return
        if self._reader is None:
            self._begin_run(stand_in_run(record.time_ns))
        self._owners.add(record)
        kept = without_devices(record, self._left_out_uuids) if self._left_out_uuids else record
        if kept is not None:
            self._unsorted.append(kept)
        if len(self._unsorted) >= self._sort_at_length:
            self._pass_on_batch(record.time_ns)

    def add_run(self, run: RunStart, records: Iterator[Record]) -> None:
        """Adds a run and all its other records, as `add` would. It saves a call and its checks for each."""
        self._begin_run(run, _RECORDS_PER_DISPATCH)
        if self._left_out_uuids:
            for record in records:
                self.add(record)
            return
        while batch := list(islice(records, self._sort_at_length - len(self._unsorted))):
            for record in batch:
                self._owners.add(record)
            self._unsorted += batch
            if len(self._unsorted) >= self._sort_at_length:
                self._pass_on_batch(batch[-1].time_ns)

    def settle(self, ended_by_ns: int) -> None:
        """Ensures that the tally includes the phases and tests that ended by this Unix time.

        Before calling it, add all records up to `settling_ns` after that time. More can be added later.
        """
        time_ns = ended_by_ns + _wait_for_readings_ns(self._interval_ns)
        self._pass_on(before_ns=time_ns)
        if self._reader:
            self._reader.stop_waiting(time_ns)

    def finish(self) -> Tally:
        """Ends the last run, and returns the totals."""
        self._end_run()
        return self.tally

    def _begin_run(self, run: RunStart, batch_size: int = 1) -> None:
        self._end_run()
        self._left_out_uuids = self._left_out.get(run.job.host, frozenset())
        self._owners = self.tally.devices.owners_on(run.job.host)
        self._owners.add(run)
        self._interval_ns = run.interval_ns
        self._reader = RunReader(run, self.tally, self._stall_after_ns, batch_size)

    def _end_run(self) -> None:
        self._pass_on(before_ns=inf)
        if self._reader:
            self._reader.close()
        self._reader = None

    def _pass_on_batch(self, latest_ns: int) -> None:
        """Passes on the records that no later record can precede any more."""
        self._pass_on(before_ns=latest_ns - _lateness_ns(self._interval_ns))
        self._sort_at_length = 2 * len(self._unsorted) + _RECORDS_PER_SORT

    def _pass_on(self, before_ns: float) -> None:
        """Passes the records older than `before_ns` to the reader, in time order."""
        if self._reader is None:
            return
        records = self._unsorted
        records.sort(key=_time_ns)  # stable, so a process list stays before the sample of the same time
        count = bisect_left(records, before_ns, key=_time_ns)
        self._reader.add_all(records[:count])
        del records[:count]
