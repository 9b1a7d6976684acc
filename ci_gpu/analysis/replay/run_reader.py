"""Dispatches each of one run's records to the trackers that need it."""

from collections.abc import Sequence
from operator import attrgetter

from ci_gpu.analysis.hangs.detector import StallDetector
from ci_gpu.analysis.idle.tracker import IdleTime
from ci_gpu.analysis.interruptions import acquit_interrupted_tests
from ci_gpu.analysis.replay.memory_feed import MemoryFeed
from ci_gpu.analysis.replay.phases import Phases
from ci_gpu.analysis.replay.run_tests import RunTests
from ci_gpu.analysis.replay.sample_feed import SampleFeed
from ci_gpu.analysis.replay.tally import Tally
from ci_gpu.analysis.replay.ticks import Tick, TickMaker
from ci_gpu.analysis.test_memory.ended_tests import EndedTests
from ci_gpu.model.metrics import HostSample
from ci_gpu.model.records import (
    ChildMemory,
    Collected,
    Devices,
    End,
    Failure,
    Fault,
    Gap,
    HostScopes,
    Mark,
    MemoryReads,
    Note,
    OomKill,
    OutsideMask,
    Processes,
    PythonProcess,
    Record,
    RunStart,
    Task,
    Termination,
    TestTimer,
)
from ci_gpu.report.types import GapReport, OutsideDevice, Stall
from ci_gpu.settings.thresholds import DEFAULT_STALL_AFTER_NS

_END_OF_TIME_NS = 1 << 63
_PHASE_CHANGES = {"phase": Phases.begin, "phase_end": Phases.end, "step": Phases.begin_step}


class RunReader:
    """Adds one run's records, which must arrive in time order, to the tally.

    It waits until it has `batch_size` records, since its trackers are faster on many at once. Records carry
    Unix times. Adding `_offset_ns` converts a Unix time to Report time.
    """

    def __init__(self, run: RunStart, tally: Tally, stall_after_ns: int | None, batch_size: int) -> None:
        if stall_after_ns is None:
            stall_after_ns = run.stall_after_ns or DEFAULT_STALL_AFTER_NS
        self._run = run
        self._tally = tally
        self._offset_ns = tally.runs.begin(run)
        tally.progress.begin_run(self._offset_ns)
        self._latest_ns = run.time_ns
        self._end: End | None = None
        self._clean_up_ns: int | None = None  # when ci-gpu began to end leftovers, which is after the job
        self._cancelled_ns: int | None = None
        self._failed_phase: str | None = None
        self._devices = tally.devices.begin_run(run, self._offset_ns)
        self._batch: list[Record] = []
        self._batch_size = batch_size
        self._ticks = TickMaker(run.interval_ns)
        self._phases = Phases(tally.phases, self._offset_ns)
        self._stalls = StallDetector(run.interval_ns, stall_after_ns, tally.devices.owners_on(run.job.host))
        ended_tests = EndedTests(tally.tests, stall_after_ns)
        self._tests = RunTests(
            ended_tests, tally.tests.failures, self._devices.by_uuid, run.interval_ns, self._offset_ns
        )
        self._memory = MemoryFeed(self._devices.tracks, self._phases, self._tests)
        self._idle = IdleTime(tally.idle, self._devices.tracks, run.interval_ns)
        self._feed = SampleFeed(tally, self._devices, self._idle, self._offset_ns)

    def add_all(self, records: Sequence[Record]) -> None:
        """Adds the next records."""
        # The detector does not wait for a batch, since it asks who owns each device at about this time.
        for record in records:
            self._stalls.add(record)
        self._batch += records
        if len(self._batch) >= self._batch_size:
            self._dispatch_batch()

    def stop_waiting(self, time_ns: int) -> None:
        """Emits the tests whose wait for a reading after their end has timed out by `time_ns`."""
        self._dispatch_batch()
        self._memory.advance(time_ns)
        self._tests.stop_waiting(time_ns)

    def close(self) -> None:
        """Ends the run at its latest record, and closes any open phase, test or idle stretch."""
        self._dispatch_batch()
        end_ns = self._latest_ns if self._clean_up_ns is None else self._clean_up_ns
        self._memory.advance(_END_OF_TIME_NS)
        self._phases.close(end_ns)
        self._idle.close(end_ns + self._offset_ns)
        self._close_tests(end_ns)
        self._tally.stalls.add_run(self._stalls, self._reported_stall)
        if self._end:
            self._memory.end_job(self._end.time_ns)
        self._tally.devices.end_run(self._devices, end_ns)
        self._tally.runs.end(
            self._run,
            end_ns,
            self._end,
            cancelled_ns=self._cancelled_ns,
            has_devices=self._devices.has_any,
            failed_phase=self._failed_phase,
        )
        self._tally.progress.end_run(end_ns)
        acquit_interrupted_tests(self._tally.runs.reports[-1], self._tally.tests.reports)

    def _dispatch_batch(self) -> None:
        """Dispatches the records that have been added. The most common types are checked first, for speed."""
        if not self._batch:
            return
        self._batch.sort(key=attrgetter("time_ns"))  # a very late record is out of order
        self._latest_ns = max(self._latest_ns, self._batch[-1].time_ns)
        records = self._ticks.with_ticks(self._batch)
        self._batch = []
        memory = self._memory
        for record in records:
            if memory.pending:
                memory.advance(record.time_ns)
            if type(record) is Mark:
                self._add_mark(record)
            elif type(record) is MemoryReads:
                self._add_reads(record)
            elif type(record) is Tick:
                self._add_tick(record)
            elif type(record) is HostSample:
                self._add_host(record)
            elif type(record) is Processes:
                memory.add_list(record)
                self._feed.lists.append(record)
            else:
                self._add_rare(record)
        self._feed.flush()

    def _add_reads(self, reads: MemoryReads) -> None:
        self._memory.add_reads(reads)
        if reads.repeats_ns and reads.repeats_ns[-1] > self._latest_ns:
            self._latest_ns = reads.repeats_ns[-1]

    def _add_tick(self, tick: Tick) -> None:
        if not self._devices.tracks_all(tick.uuids):
            self._feed.flush()
            self._devices.add_unlisted(tick.uuids)
        self._feed.samples.append(tick)
        self._phases.add_load(tick.load)
        self._memory.add_tick(tick)

    def _add_host(self, sample: HostSample) -> None:
        if sample.frameworks:
            self._devices.add_frameworks(sample.frameworks)
        self._phases.add_host(sample)
        self._tests.add_host(sample)
        self._feed.samples.append(sample)

    def _change_phase(self, mark: Mark) -> None:
        self._feed.flush()
        _PHASE_CHANGES[mark.kind](self._phases, mark.time_ns, mark.name)
        self._idle.enter_phase(self._report_time_ns(mark.time_ns), self._phases.name)
        if mark.outcome == "failed":
            self._tally.has_failed_command = True
            if self._failed_phase is None:
                self._failed_phase = mark.name

    def _add_mark(self, mark: Mark) -> None:
        if mark.time_ns < self._run.time_ns:
            mark = mark._replace(time_ns=self._run.time_ns)
        if mark.kind == "test_start":
            self._tally.progress.start_test(mark)
            self._tally.has_seen_test = True
            self._tally.tests.is_packed |= mark.packing is not None
            self._tests.start(mark, self._memory.now, self._memory.read_ns)
        elif mark.kind == "test_end":
            self._tally.progress.end_test(mark)
            self._tests.end(mark, self._memory.now, self._memory.read_ns)
            for counters in mark.counters:
                self._devices.add_counters(counters, self._tests.devices.uuid_of(counters))
        elif mark.kind in _PHASE_CHANGES:
            self._change_phase(mark)
        elif mark.kind == "began":
            self._memory.begin_job()
            self._devices.begin_job(mark.time_ns)
        elif mark.kind == "fixture":
            self._tests.add_fixture(mark)
        elif mark.kind == "kept":
            self._tests.add_freed(mark)
        elif mark.kind == "session_end":
            self._tests.end_session(mark)
        else:
            self._note_in_tally(mark)

    def _note_in_tally(self, mark: Mark) -> None:
        """Takes up a mark that no tracker needs."""
        if mark.kind == "tests_wanted":
            self._tally.wants_tests = True
        elif mark.kind == "workers_start":
            self._tally.tests.workers_starts_ns.append(self._report_time_ns(mark.time_ns))
        elif mark.kind == "cancelled" and self._cancelled_ns is None:
            self._cancelled_ns = self._report_time_ns(mark.time_ns)

    def _add_rare(self, record: Record | Tick) -> None:
        if type(record) is ChildMemory:
            self._tests.add_child_memory(record)
        elif type(record) is Devices:
            self._feed.flush()
            for dropped_uuid in self._devices.add_listing(record):
                self._memory.forget((dropped_uuid,))
        elif type(record) is Gap:
            self._add_gap(record)
        elif type(record) is Fault:
            self._add_fault(record)
        elif type(record) is Failure:
            self._tests.add_failure(record, self._memory.now)
        elif type(record) is PythonProcess:
            self._tally.python_processes.add(record._replace(time_ns=self._report_time_ns(record.time_ns)))
        elif type(record) is OutsideMask:
            self._devices.add_outside_mask(OutsideDevice(record.uuid, record.index, record.process))
        elif type(record) is OomKill:
            self._tally.host.add_oom_kill(self._report_time_ns(record.time_ns))
        elif type(record) is HostScopes:
            self._tally.host.add_scopes(record)
        elif type(record) is Note:
            self._tally.add_warning(record.message)
        else:
            self._add_about_ending(record)

    def _add_about_ending(self, record: Record | Tick) -> None:
        """Adds a record that tells how far the job got, or how it ended."""
        if type(record) is Collected:
            self._tally.progress.add_collected(record)
        elif type(record) is TestTimer:
            self._tally.progress.add_timer(record)
        elif type(record) is Termination:
            self._tally.runs.add_termination(record)
            if record.reason == "leftovers":
                self._clean_up_ns = record.time_ns
        elif type(record) is Task:
            self._tally.runs.add_task(record)
        elif type(record) is End:
            self._end = record

    def _add_gap(self, gap: Gap) -> None:
        self._feed.flush()
        uuids = gap.uuids or tuple(self._devices.tracks)
        self._devices.add_gap(gap.time_ns, uuids)
        self._memory.forget(uuids)
        self._idle.add_gap(gap.time_ns + self._offset_ns, uuids)
        self._latest_ns = max(self._latest_ns, gap.time_ns + gap.duration_ns)
        reported_uuids = tuple(map(self._devices.reported_uuid, gap.uuids))
        report = GapReport(self._report_time_ns(gap.time_ns), gap.duration_ns, gap.reason, reported_uuids)
        self._tally.gaps.add(report, self._run.job.host, self._offset_ns)

    def _add_fault(self, fault: Fault) -> None:
        uuid = self._devices.reported_uuid(fault.uuid)
        self._tally.faults.add(fault._replace(uuid=uuid, time_ns=self._report_time_ns(fault.time_ns)))
        self._tally.tests.has_seen_hardware_fault |= fault.blame == "hardware"

    def _close_tests(self, end_ns: int) -> None:
        """Ends the tests, and copies the leaks and device peaks that their counters showed to the tally."""
        self._tests.close(end_ns, self._memory.now, self._memory.read_ns)
        self._tally.tests.leaks += self._tests.leaks
        for uuid, (size_bytes, time_ns) in self._tests.proven_peaks.items():
            if uuid in self._devices.tracks:
                self._devices.tracks[uuid].add_proven_peak(time_ns, size_bytes)
        for uuid, peak in self._tests.peaks.by_uuid.items():
            track = self._devices.tracks.get(uuid)
            if track:
                reported_peak = peak._replace(time_ns=self._report_time_ns(peak.time_ns))
                track.add_uncached_peak(reported_peak, has_counters=uuid in self._tests.peaks.counted)

    def _reported_stall(self, stall: Stall) -> Stall:
        return stall._replace(
            start_ns=self._report_time_ns(stall.start_ns),
            end_ns=self._report_time_ns(stall.end_ns),
            uuid=self._devices.reported_uuid(stall.uuid),
        )

    def _report_time_ns(self, unix_time_ns: int) -> int:
        """Converts a Unix time to Report time. A time before the run is clamped to the run's start."""
        return max(unix_time_ns, self._run.time_ns) + self._offset_ns
