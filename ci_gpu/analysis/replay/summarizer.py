"""Sums up records as they come, in memory that grows with phases and tests but not with samples."""

from bisect import bisect_left
from collections.abc import Mapping
from operator import attrgetter

from ci_gpu.analysis.devices.owners import DeviceOwners, without_devices
from ci_gpu.analysis.replay.run_reader import RunReader
from ci_gpu.analysis.replay.tally import Tally
from ci_gpu.model.meters import Log
from ci_gpu.model.records import Record, RunStart
from ci_gpu.model.units import NS_PER_S
from ci_gpu.recording.runs import stand_in_run
from ci_gpu.report.types import Report

LATENESS_NS = 6 * NS_PER_S  # a record may be this far behind the others, and a gap one interval more
_RECORDS_PER_SORT = 64
_time_ns = attrgetter("time_ns")


class Summarizer:
    """Takes the records of one segment, or of several in the order of their starts.

    Without `tests` it keeps only those that a verdict or a finding may name.
    With `series` it keeps every sample.
    It passes over the devices in `left_out`, which has their UUIDs by host.
    """

    def __init__(
        self,
        *,
        timelines: bool = True,
        tests: bool = True,
        series: bool = False,
        stall_after_ns: int = 0,
        left_out: Mapping[str, frozenset[str]] | None = None,
    ) -> None:
        self._left_out = left_out or {}
        self._left_out_of_run: frozenset[str] = frozenset()
        self._owners = DeviceOwners()  # of the run's host
        self._tally = Tally(timelines=timelines, tests=tests, series=series)
        self._stall_after_ns = stall_after_ns  # in place of each run's own
        self._reader: RunReader | None = None
        self._unsorted: Log[Record] = Log()
        self._sort_at = _RECORDS_PER_SORT
        self._lateness_ns = LATENESS_NS

    @property
    def neighbours_devices(self) -> dict[str, frozenset[str]]:
        """What `left_out` should be, by the records so far."""
        return {host: owners.neighbours for host, owners in self._tally.owners.items() if owners.neighbours}

    def add(self, record: Record) -> None:
        if isinstance(record, RunStart):
            self._end_run()
            self._left_out_of_run = self._left_out.get(record.job.host, frozenset())
            self._owners = self._tally.owners.setdefault(record.job.host, DeviceOwners())
            self._owners.add(record)
            self._reader = RunReader(record, self._tally, self._stall_after_ns)
            self._lateness_ns = LATENESS_NS + record.interval_ns
            return
        if self._reader is None:
            self.add(stand_in_run(record.time_ns))
        self._owners.add(record)
        if (kept := without_devices(record, self._left_out_of_run)) is not None:
            self._unsorted.append(kept)
        if len(self._unsorted) >= self._sort_at:
            self._pass_on(record.time_ns - self._lateness_ns)

    def report_so_far(self) -> Report:
        """As if the recording ended here. More records can be added afterwards."""
        from copy import deepcopy

        return deepcopy(self).finish()

    def finish(self) -> Report:
        self._end_run()
        return self._tally.report(self._left_out)

    def _pass_on(self, before_ns: float) -> None:
        records = self._unsorted
        records.sort(key=_time_ns)  # stable, so a list of processes stays ahead of its reading
        count = bisect_left(records, before_ns, key=_time_ns)
        if self._reader:
            for record in records[:count]:
                self._reader.add(record)
        del records[:count]
        self._sort_at = 2 * len(records) + _RECORDS_PER_SORT

    def _end_run(self) -> None:
        self._pass_on(float("inf"))
        if self._reader:
            self._reader.close()
