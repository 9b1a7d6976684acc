"""Enters one run's records, which come in the order of their times, into the tally."""

from itertools import islice
from operator import attrgetter

from ci_gpu.analysis.devices.track import DeviceTrack
from ci_gpu.analysis.idle.stall import StallDetector
from ci_gpu.analysis.idle.tracker import IdleTime
from ci_gpu.analysis.replay.ended_tests import EndedTests
from ci_gpu.analysis.replay.memory_feed import MemoryFeed, Read
from ci_gpu.analysis.replay.phases import Phases
from ci_gpu.analysis.replay.tally import Tally
from ci_gpu.analysis.test_memory.attribution import Attribution
from ci_gpu.model.devices import Device, is_mask
from ci_gpu.model.meters import Load, load_of
from ci_gpu.model.metrics import HostSample
from ci_gpu.model.records import (
    Counters,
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
    Record,
    RunStart,
    Sample,
)
from ci_gpu.report.types import GapReport, OutsideDevice, Stall
from ci_gpu.settings.thresholds import DEFAULT_STALL_AFTER_NS, START_UP_NS

_END_OF_TIME_NS = 1 << 63
_PHASE_CHANGES = {"phase": Phases.begin, "phase_end": Phases.end, "step": Phases.begin_step}
_read_end_ns = attrgetter("read_end_ns")


class RunReader:
    """Hands each record to the part of the analysis that it concerns."""

    def __init__(self, run: RunStart, tally: Tally, stall_after_ns: int) -> None:
        self._run = run
        self._tally = tally
        self._end: End | None = None
        self._cancelled_ns: int | None = None
        self._latest_ns = run.time_ns
        self._expected_from_ns = run.time_ns + START_UP_NS
        self._devices: dict[str, Device] = {}  # all that the run has had, by the UUID in its records
        self._tracks: dict[str, DeviceTrack] = {}  # those that it has now
        self._joined_ns: dict[str, int] = {}  # those that came later than their vendor's first
        self._narrowed_by: dict[str, str | None] = {}
        self._early_gap_ns: int | None = None  # the first that came before its devices were listed
        self._offset_ns = tally.begin_run(run)
        self._phases = Phases(tally.phases, self._offset_ns)
        stall_after_ns = stall_after_ns or run.stall_after_ns or DEFAULT_STALL_AFTER_NS
        self._stalls = StallDetector(stall_after_ns, tally.owners[run.job.host])
        self._stalls.add(run)
        self._ended = EndedTests(tally, stall_after_ns)
        self._tests = Attribution(
            self._ended, tally.failures, self._devices, run.interval_ns, self._offset_ns
        )
        self._memory = MemoryFeed(self._tracks, self._phases, self._tests)
        self._idle = IdleTime(tally.idle, self._tracks, run.interval_ns)
        self._top_utilization: float | None = None  # since the host's last sample

    def add(self, record: Record) -> None:
        time_ns = record.time_ns
        if time_ns > self._latest_ns:
            self._latest_ns = time_ns
        self._stalls.add(record)
        if self._memory.under_way:
            self._memory.advance(time_ns)
        if type(record) is Mark:
            self._add_mark(record)
        elif type(record) is MemoryReads:
            self._add_reads(record)
        elif type(record) is Sample:
            self._add_sample(record)
        elif type(record) is HostSample:
            self._add_host(record)
        elif type(record) is Processes:
            self._memory.add_list(record)
        else:
            self._add_rare(record)

    def _add_rare(self, record: Record) -> None:
        if type(record) is Devices:
            self._add_devices(record)
        elif type(record) is Gap:
            self._add_gap(record)
        elif type(record) is Fault:
            time_ns = self._elapsed_ns(record.time_ns)
            self._tally.add_fault(record._replace(uuid=self._listed_uuid(record.uuid), time_ns=time_ns))
        elif type(record) is Failure:
            self._tests.add_failure(record, self._memory.now)
        elif type(record) is OutsideMask:
            self._tally.outside_mask[record.uuid] = OutsideDevice(record.uuid, record.index, record.process)
        elif type(record) is OomKill:
            self._tally.oom_kills_ns.append(self._elapsed_ns(record.time_ns))
        elif type(record) is HostScopes:
            self._tally.host.add_scopes(record)
        elif type(record) is Note:
            self._tally.add_warning(record.message)
        elif type(record) is End:
            self._end = record

    def close(self) -> None:
        end_ns = self._latest_ns
        self._memory.advance(_END_OF_TIME_NS)
        self._phases.close(end_ns)
        self._idle.close(end_ns + self._offset_ns)
        self._tests.close(end_ns, self._memory.now, self._memory.read_ns)
        self._take_needs()
        for start_ns, stall_end_ns, held in filter(None, (self._stalls.longest, self._stalls.latest)):
            held = held._replace(uuid=self._listed_uuid(held.uuid))
            self._tally.stalls.append(Stall(start_ns + self._offset_ns, stall_end_ns + self._offset_ns, held))
        if self._end:
            self._memory.end_job(self._end.time_ns)
        for uuid in list(self._tracks):
            self._drop_device(uuid, end_ns)
        self._tally.end_run(self._run, end_ns, self._end, self._cancelled_ns, self._narrowed_by.values())

    def _take_needs(self) -> None:
        needs = self._tests.needs
        self._tally.leaks += needs.leaks
        for uuid, peak in needs.peaks.by_uuid.items():
            if track := self._tracks.get(uuid):
                track.uncached = peak._replace(time_ns=self._elapsed_ns(peak.time_ns)).higher(track.uncached)
                track.has_counters |= uuid in needs.peaks.counted

    def _add_devices(self, record: Devices) -> None:
        listed = {device.uuid for device in record.devices}
        for uuid in [u for u in self._tracks if self._devices[u].vendor == record.vendor and u not in listed]:
            self._drop_device(uuid, record.time_ns)
        for device in record.devices:
            if device.uuid not in self._tracks:
                self._take_device(device)
                if record.vendor in self._narrowed_by:
                    self._joined_ns[device.uuid] = record.time_ns
                elif self._early_gap_ns is not None:
                    self._tracks[device.uuid].add_gap(self._early_gap_ns)
            track = self._tracks[device.uuid]
            track.add_inventory(device)
            self._devices[device.uuid] = track.device
        if record.devices:
            self._narrowed_by[record.vendor] = record.narrowed_by
            self._tally.has_unwatched_mask |= is_mask(record.narrowed_by) and not record.watches_mask

    def _take_device(self, device: Device) -> DeviceTrack:
        track = self._tracks[device.uuid] = self._tally.track(self._run.job.host, device)
        self._devices[device.uuid] = track.device
        track.open(self._run.interval_ns, self._offset_ns)
        return track

    def _take_unlisted(self, uuid: str) -> DeviceTrack:
        """Without the record that lists it, a device is known by its UUID alone."""
        return self._take_device(Device(uuid, len(self._devices), "unknown", "", ""))

    def _drop_device(self, uuid: str, time_ns: int) -> None:
        self._tracks.pop(uuid).close(self._joined_ns.pop(uuid, self._expected_from_ns), time_ns)
        self._memory.forget((uuid,))

    def _elapsed_ns(self, time_ns: int) -> int:
        return max(time_ns, self._run.time_ns) + self._offset_ns

    def _listed_uuid(self, uuid: str) -> str:
        return self._devices[uuid].uuid if uuid in self._devices else uuid

    def _add_sample(self, sample: Sample) -> None:
        time_ns, readings, duration_ns = sample
        if not readings:
            return
        uuids, utilizations, used_bytes = islice(zip(*readings, strict=True), 3)
        for uuid, reading in zip(uuids, readings, strict=True):
            (self._tracks.get(uuid) or self._take_unlisted(uuid)).add(time_ns, reading)
        load = load_of(utilizations, self._run.interval_ns)
        self._tally.meter.add_sample(load)
        self._idle.add_readings(time_ns + self._offset_ns, uuids, utilizations)
        if load:
            self._top_utilization = max(load[2], self._top_utilization or 0)
        if self._phases.meter:
            self._phases.meter.add_sample(load)
        read = dict(zip(uuids, used_bytes, strict=True))
        if None in used_bytes:
            self._memory.forget(uuids)
            read = {uuid: used for uuid, used in read.items() if used is not None}
        if not any(map(_read_end_ns, readings)):
            self._memory.under_way.append(Read((time_ns,), duration_ns, read, (load,)))
        else:
            self._memory.under_way += _timed_reads(sample, load)

    def _add_host(self, sample: HostSample) -> None:
        if sample.frameworks:
            for track in self._tracks.values():
                track.add_frameworks(sample.frameworks)
        self._phases.add_host(sample)
        self._tests.add_host(sample)
        sample = HostSample._make((sample.time_ns + self._offset_ns, *sample[1:]))
        self._idle.add_host(sample)
        self._tally.host.add(sample, self._top_utilization)
        self._top_utilization = None

    def _add_reads(self, reads: MemoryReads) -> None:
        self._memory.under_way.append(
            Read((reads.time_ns, *reads.repeats_ns), reads.duration_ns, reads.used_bytes)
        )
        if reads.repeats_ns and reads.repeats_ns[-1] > self._latest_ns:
            self._latest_ns = reads.repeats_ns[-1]

    def _add_gap(self, gap: Gap) -> None:
        uuids = gap.uuids or tuple(self._tracks)
        if self._early_gap_ns is None and not any(uuid in self._tracks for uuid in uuids):
            self._early_gap_ns = gap.time_ns
        for uuid in uuids:
            if uuid in self._tracks:
                self._tracks[uuid].add_gap(gap.time_ns)
        self._memory.forget(uuids)
        self._idle.add_gap(gap.time_ns + self._offset_ns, uuids)
        self._latest_ns = max(self._latest_ns, gap.time_ns + gap.duration_ns)
        listed = tuple(map(self._listed_uuid, gap.uuids))
        self._tally.add_gap(
            GapReport(self._elapsed_ns(gap.time_ns), gap.duration_ns, gap.reason, listed), self._run.job.host
        )

    def _add_mark(self, mark: Mark) -> None:
        if mark.time_ns < self._run.time_ns:
            mark = mark._replace(time_ns=self._run.time_ns)
        if mark.kind == "began":
            self._memory.begin_job()
            self._expected_from_ns = max(self._expected_from_ns, mark.time_ns)
        elif mark.kind in _PHASE_CHANGES:
            _PHASE_CHANGES[mark.kind](self._phases, mark.time_ns, mark.name)
            self._tally.has_failed_command |= mark.outcome == "failed"
            self._idle.enter_phase(mark.time_ns + self._offset_ns, self._phases.name)
        elif mark.kind == "test_start":
            self._tally.is_packed |= mark.packing is not None
            self._tests.start(mark, self._memory.now, self._memory.read_ns)
        elif mark.kind == "test_end":
            self._tests.end(mark, self._memory.now, self._memory.read_ns)
            for counters in mark.counters:
                self._note_if_outside_mask(counters)
                if track := self._tracks.get(self._tests.needs.uuid_of(counters) or ""):
                    track.add_frameworks([counters.framework])
        elif mark.kind == "fixture":
            self._tests.add_fixture(mark)
        elif mark.kind == "session_end":
            self._tests.needs.end_session(mark)
        elif mark.kind == "workers_start":
            self._tally.workers_starts_ns.append(self._elapsed_ns(mark.time_ns))
        elif mark.kind == "cancelled" and self._cancelled_ns is None:
            self._cancelled_ns = self._elapsed_ns(mark.time_ns)

    def _note_if_outside_mask(self, counters: Counters) -> None:
        """Only a whole NVIDIA GPU is sure to have the same UUID in a framework as in the driver."""
        if not counters.is_used or not counters.uuid or self._tests.needs.uuid_of(counters):
            return
        is_masked = is_mask(self._narrowed_by.get("nvidia"))
        are_whole_gpus = all((d.mask_value or "").startswith("GPU-") for d in self._devices.values())
        if is_masked and are_whole_gpus:
            uuid = "GPU-" + counters.uuid.removeprefix("GPU-")
            self._tally.outside_mask.setdefault(uuid, OutsideDevice(uuid))


def _timed_reads(sample: Sample, load: Load | None) -> list[Read]:
    """Each device's memory has its own time. The load is that of them all, and so spans all their times."""
    reads = []
    for reading in sample.readings:
        start_ns = reading.read_start_ns or sample.time_ns
        used_bytes = reading.memory_used_bytes
        read = {} if used_bytes is None else {reading.uuid: used_bytes}
        reads.append(Read((start_ns,), sample.time_of(reading) - start_ns, read))
    start_ns = min(read.starts_ns[0] for read in reads)
    return [*reads, Read((start_ns,), max(map(sample.time_of, sample.readings)) - start_ns, {}, (load,))]
