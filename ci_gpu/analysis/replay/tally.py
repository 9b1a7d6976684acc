"""What is kept from one run to the next."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from operator import attrgetter

from ci_gpu.analysis.devices.owners import DeviceOwners
from ci_gpu.analysis.devices.track import DeviceTrack
from ci_gpu.analysis.host.track import HostTrack
from ci_gpu.analysis.idle.stretches import IdleStretches
from ci_gpu.model.devices import Device
from ci_gpu.model.meters import Log, UtilizationMeter, highest
from ci_gpu.model.records import End, Fault, RunStart
from ci_gpu.model.units import NS_PER_S, iso_time
from ci_gpu.report.compact_list import PackedList
from ci_gpu.report.types import (
    DeviceReport,
    FailureReport,
    FixtureReport,
    GapReport,
    JobReport,
    Leak,
    LeftOutDevice,
    OutsideDevice,
    PhaseReport,
    Report,
    RunReport,
    Stall,
    TestReport,
)
from ci_gpu.report.unknown_owners import without_doubtful_figures

MAX_GAPS = 10_000
MAX_FAULTS_OF_A_SORT = 100  # per device and blame, so that a storm of one sort hides no other
MAX_WARNINGS = 100
_TOUCHING_NS = 1_000_000


class Tally:
    """Takes runs in the order of their starts, and makes the Report."""

    def __init__(self, *, timelines: bool, tests: bool, series: bool = False) -> None:
        self.keeps_all_tests = tests
        self.unmeasured_tests = 0
        self.has_hardware_fault = self.is_packed = self.has_failed_command = False
        self.skipped_tests = 0
        self.workers_starts_ns: list[int] = []
        self.owners: dict[str, DeviceOwners] = {}  # by host
        self.outside_mask: dict[str, OutsideDevice] = {}  # by UUID
        self.has_unwatched_mask = False
        self.stalls: Log[Stall] = Log()
        self.meter = UtilizationMeter()
        self.host = HostTrack(series=series)
        self.idle = IdleStretches()
        self.phases: Log[PhaseReport] = Log()
        self.tests = PackedList(TestReport)
        self.fixtures: dict[tuple[str, int], FixtureReport] = {}  # by id and worker
        self.worker_count = 0
        self.leaks: Log[Leak] = Log()
        self.failures: Log[FailureReport] = Log()
        self.oom_kills_ns: Log[int] = Log()
        self._runs: Log[RunReport] = Log()
        self._until_ns = self._offset_ns = 0  # the latest Unix time, and what makes it a time of the Report's
        self._narrowed_by: dict[str | None, None] = {}
        self._is_simulated = self._has_overlap = False
        self._keeps_timelines = timelines
        self._keeps_series = series
        self._tracks: dict[tuple[str, str], DeviceTrack] = {}
        self._gaps: Log[tuple[GapReport, str]] = Log()  # with their hosts
        self._latest_gaps: dict[tuple[object, ...], tuple[int, GapReport]] = {}  # with their places
        self._gap_count = 0
        self._faults: Log[Fault] = Log()
        self._fault_counts: Counter[tuple[str, str]] = Counter()
        self._warnings: dict[str, None] = {}

    def begin_run(self, run: RunStart) -> int:
        """Returns what to add to its Unix times."""
        self._has_overlap |= self._until_ns - run.time_ns > 2 * run.interval_ns + NS_PER_S
        self._offset_ns -= max(0, run.time_ns - self._until_ns)
        return self._offset_ns

    def end_run(
        self,
        run: RunStart,
        end_ns: int,
        end: End | None,
        cancelled_ns: int | None,
        narrowed_by: Collection[str | None],
    ) -> None:
        self._until_ns = max(self._until_ns, end_ns)
        self._narrowed_by |= dict.fromkeys(narrowed_by)
        self._is_simulated |= run.simulated
        self._runs.append(
            RunReport(
                run_id=run.run_id or None,
                job=_job_report(run),
                start_ns=run.time_ns + self._offset_ns,
                duration_ns=end_ns - run.time_ns,
                interval_ns=run.interval_ns,
                exit_status=end.exit_status if end else None,
                end_reason=end.reason if end else None,
                exporting=run.wire.exporting,
                has_devices=bool(narrowed_by),
                job_status=end.job_status if end else None,
                cancelled_ns=cancelled_ns,
                ignored_findings=run.ignored_findings,
            )
        )

    def track(self, host: str, device: Device) -> DeviceTrack:
        key = (host, device.uuid)
        if key not in self._tracks:
            if any(uuid == device.uuid for _, uuid in self._tracks):  # made from a bus address, perhaps
                device = device._replace(uuid=f"{device.uuid}@{host}")
            self._tracks[key] = DeviceTrack(
                device, host, timeline=self._keeps_timelines, series=self._keeps_series
            )
        return self._tracks[key]

    def add_gap(self, gap: GapReport, host: str) -> None:
        """Joins it to the piece that it touches."""
        key = (gap.reason, gap.uuids, host, self._offset_ns)
        place, latest = self._latest_gaps.get(key, (0, None))
        if latest and latest.start_ns <= gap.start_ns <= latest.end_ns + _TOUCHING_NS:
            gap = latest._replace(duration_ns=max(gap.end_ns, latest.end_ns) - latest.start_ns)
        else:
            place = self._gap_count
            self._gap_count += 1
        self._latest_gaps[key] = (place, gap)
        if place < MAX_GAPS:
            self._gaps[place : place + 1] = [(gap, host)]

    def add_fault(self, fault: Fault) -> None:
        self.has_hardware_fault |= fault.blame == "hardware"
        self._fault_counts[fault.uuid, fault.blame] += 1
        if self._fault_counts[fault.uuid, fault.blame] <= MAX_FAULTS_OF_A_SORT:
            self._faults.append(fault)

    def add_warning(self, message: str) -> None:
        if len(self._warnings) < MAX_WARNINGS:
            self._warnings[message] = None

    def report(self, left_out: Mapping[str, Collection[str]]) -> Report:
        """Without what only `build_report` knows, such as the findings. `left_out` has UUIDs by host."""
        duration_ns = self._until_ns + self._offset_ns
        devices = tuple(self._device_report(host, uuid, duration_ns) for host, uuid in self._tracks)
        sampled = {uuid for _, uuid in self._tracks}
        statuses = [run.exit_status for run in self._runs]
        self.tests.sort(attrgetter("start_ns"))
        # Each run knows only its own devices, so in runs side by side it is unknown when all were idle.
        knows_idle = self.meter.mean is not None and not self._has_overlap
        report = Report(
            simulated=self._is_simulated or any(device.source == "simulated" for device in devices),
            state="ended",
            duration_ns=duration_ns,
            exit_status=next(filter(None, statuses), statuses[-1] if statuses else None),
            narrowed_by=None
            if None in self._narrowed_by
            else ", ".join(filter(None, self._narrowed_by)) or None,
            job=self._runs[0].job if self._runs else JobReport(),
            samples=self.meter.samples,
            utilization_mean=self.meter.mean,
            utilization_max=self.meter.max,
            memory_peak_bytes=highest(*(device.memory_peak_bytes for device in devices)),
            energy_j=_energy_j(devices),
            runs=tuple(self._runs),
            devices=devices,
            gaps=tuple(_with_its_devices(gap, host, devices) for gap, host in self._gaps),
            gaps_left_out=self._gap_count - len(self._gaps),
            faults=tuple(self._faults),
            faults_left_out=self._fault_counts.total() - len(self._faults),
            phases=tuple(self.phases),
            tests=self.tests,
            unfinished_tests=tuple(test.id for test in self.tests if not test.finished),
            fixtures=tuple(self.fixtures.values()),
            host=self.host.report(len(self.oom_kills_ns)),
            idle_causes_ns=self.idle.causes_ns if knows_idle else None,
            idle_stretches=self.idle.longest_first(self.tests) if knows_idle else (),
            warnings=tuple(self._warnings),
            stall=max(self.stalls, key=attrgetter("duration_ns"), default=None),
            latest_stall=max(self.stalls, key=attrgetter("end_ns"), default=None),
            unmeasured_tests=self.unmeasured_tests,
            is_packed=self.is_packed,
            workers_starts_ns=tuple(self.workers_starts_ns),
            has_failed_command=self.has_failed_command,
            leaks=tuple(self.leaks),
            failures=tuple(sorted(self.failures, key=lambda failure: failure.error.time_ns)),
            oom_kills_ns=tuple(self.oom_kills_ns),
            left_out_devices=tuple(self._left_out_devices(left_out)),
            # A command that was given other devices than the job's has had them sampled in a run of its own.
            devices_outside_mask=tuple(d for d in self.outside_mask.values() if d.uuid not in sampled),
            has_unwatched_mask=self.has_unwatched_mask,
            skipped_tests=self.skipped_tests,
        )
        return without_doubtful_figures(report)

    def _device_report(self, host: str, uuid: str, duration_ns: int) -> DeviceReport:
        owners = self.owners[host]
        report = self._tracks[host, uuid].report(duration_ns)
        return report._replace(
            # A neighbour's device is here only if that became known after its figures were counted.
            owner_is_unknown=uuid in owners.unknown or uuid in owners.neighbours,
            is_used_by_job=uuid in owners.used_by_job,
            has_only_known_owners=owners.has_only_known_owners(uuid),
        )

    def _left_out_devices(self, left_out: Mapping[str, Collection[str]]) -> Iterator[LeftOutDevice]:
        for host, owners in self.owners.items():
            for uuid, device in owners.devices.items():
                if uuid in left_out.get(host, ()):
                    faults = owners.hardware_faults[uuid]
                    yield LeftOutDevice(uuid, device.index, device.name, host or None, faults)


def _job_report(run: RunStart) -> JobReport:
    job = run.job
    names = ("cicd.pipeline.run.id", "vcs.ref.head.revision", "ci.gpu.change.head_revision")
    build_id, revision, head_revision = (str(job.resource.get(name, "")) or None for name in names)
    where = (job.id, job.name, job.url, job.host or None, iso_time(run.time_ns))
    return JobReport(*where, job.key, build_id, job.shard, job.attempt, revision, head_revision)


def _energy_j(devices: Collection[DeviceReport]) -> float | None:
    """Of all devices, and so unknown unless each one's is known. Those that share memory count once."""
    boards = {(d.host, d.memory_pool or d.uuid): d.energy_j for d in devices}
    return sum(filter(None, boards.values())) if boards and None not in boards.values() else None


def _with_its_devices(gap: GapReport, host: str, devices: Collection[DeviceReport]) -> GapReport:
    """In a recording, a gap without UUIDs is about every device of its own host."""
    uuids = gap.uuids or tuple(d.uuid for d in devices if (d.host or "") == host)
    return gap._replace(uuids=() if len(uuids) >= len(devices) else uuids)
