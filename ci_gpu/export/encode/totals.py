"""The spans that carry totals: the job, its phases and its tests. The figures are the report's."""

import threading
from binascii import crc32
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from operator import attrgetter

from ci_gpu.analysis.build_report import conclude
from ci_gpu.analysis.findings.evidence import Evidence
from ci_gpu.analysis.replay.summarizer import LATENESS_NS, Summarizer
from ci_gpu.export.encode.host import host_attributes, use_attributes
from ci_gpu.export.encode.results import job_result, result_of_test
from ci_gpu.export.encode.spans import (
    Event,
    RawAttributes,
    Span,
    SpanMaker,
    whole_percent,
    wire_attributes,
    wire_text,
)
from ci_gpu.model.job import Attributes
from ci_gpu.model.records import Failure, Fault, Mark, Record, RunStart
from ci_gpu.model.units import NS_PER_MS
from ci_gpu.recording.checkpoint import Batch
from ci_gpu.report.types import DeviceReport, PhaseReport, Report, TestReport
from ci_gpu.report.unknown_owners import may_show_a_neighbour
from ci_gpu.settings.declarations import Settings

_end_ns = attrgetter("end_ns")
_usage = attrgetter("samples", "utilization_mean", "utilization_max", "memory_peak_bytes")


def settled_by_ns(run: RunStart, latest_ns: int) -> int:
    """Later records cannot change a phase or test that ended by then."""
    return latest_ns - LATENESS_NS - 2 * run.interval_ns


class Totals:
    """One thread adds records while others ask for spans."""

    def __init__(self, run: RunStart, maker: SpanMaker) -> None:
        self._run = run
        self._maker = maker
        self._summarizer = self._new_summarizer(frozenset())
        self._latest_ns = self._latest_mark_ns = self._known_until_ns = 0
        self._ended: list[PhaseReport | TestReport] = []  # by `_known_until_ns`, in order of their ends
        self._errors: dict[str, list[Failure]] = {}  # by test
        self._job_span: Span | None = None
        self._lock = threading.Lock()

    def add(self, record: Record) -> None:
        with self._lock:
            self._summarizer.add(record)
            self._latest_ns = max(self._latest_ns, record.time_ns)
            if isinstance(record, Mark) and makes_a_span(self._run, record):
                self._latest_mark_ns = max(self._latest_mark_ns, record.time_ns)

    def start_over(self, left_out: frozenset[str], records: Iterable[Record]) -> None:
        """Sums up the records that have been added so far again, without those devices."""
        summarizer = self._new_summarizer(left_out)
        for record in records:
            summarizer.add(record)
        with self._lock:
            self._summarizer = summarizer
            self._known_until_ns = 0

    def _new_summarizer(self, left_out: frozenset[str]) -> Summarizer:
        return Summarizer(
            timelines=False, tests=self._run.wire.test_spans, left_out={self._run.job.host: left_out}
        )

    def spans(self, batch: Batch) -> list[Span]:
        with self._lock:
            # A report takes milliseconds, so most batches go without.
            if batch.until_ns > self._known_until_ns and (
                batch.is_final or self._latest_mark_ns > self._known_until_ns
            ):
                self._sum_up(max(batch.until_ns, settled_by_ns(self._run, self._latest_ns)), batch.is_final)
            first, end = (
                bisect_right(self._ended, ns - self._run.time_ns, key=_end_ns)
                for ns in (batch.since_ns, batch.until_ns)
            )
            ended = self._ended[first:end]
        spans = [self._interval_span(interval, batch.trace) for interval in ended]
        return [*spans, self._job_span] if batch.is_final and self._job_span else spans

    def _sum_up(self, until_ns: int, is_final: bool) -> None:
        report = self._summarizer.report_so_far()
        intervals: list[PhaseReport | TestReport] = [
            *report.phases,
            *(report.tests if self._run.wire.test_spans else ()),
        ]
        self._ended = sorted((i for i in intervals if i.end_ns <= until_ns - self._run.time_ns), key=_end_ns)
        self._known_until_ns = until_ns
        self._errors = {}
        for failure in report.failures:
            self._errors.setdefault(failure.error.test, []).append(failure.error)
        if is_final:
            is_killed = report.runs[-1].end_reason is None
            report = report._replace(state="killed" if is_killed else "ended", has_killed_run=is_killed)
            report = conclude(report, Settings(), names_strangers=False)
            times_ns = (self._run.time_ns, self._run.time_ns + report.duration_ns)
            # At the start, since a CI system may close the parent span before it stops the sampler.
            events = [
                Event(times_ns[0], "ci.gpu.device", _device_attributes(report, d)) for d in report.devices
            ]
            self._job_span = self._maker.make("job", 0, 0, times_ns, _job_attributes(report), events)

    def _interval_span(self, interval: PhaseReport | TestReport, trace: int) -> Span:
        if isinstance(interval, PhaseReport):
            kind = "phase"
            name = interval.name
            own_attributes: RawAttributes = {"ci.gpu.phase.name": name}
        else:
            errors = self._errors.get(interval.id, ())
            error_kind = next(
                (e.failure for e in errors if interval.start_ns <= e.time_ns <= interval.end_ns), None
            )
            kind = "test"
            name = interval.id
            own_attributes = {**_test_attributes(interval), **result_of_test(interval, error_kind)}
        times_ns = (self._run.time_ns + interval.start_ns, self._run.time_ns + interval.end_ns)
        serial = times_ns[0] + (crc32(name.encode(errors="replace")) << 30)
        # Datadog lists a span by the first of these, and Uptrace by the second.
        labels = {"resource.name": name, "display.name": name}
        attributes = {
            **labels,
            **own_attributes,
            **_usage_attributes(*_usage(interval)),
            **use_attributes(interval),
        }
        span = self._maker.make(kind, serial, trace, times_ns, attributes)
        return span._replace(name=wire_text(f"{span.name} {name}")) if self._run.wire.named_spans else span


def makes_a_span(run: RunStart, mark: Mark) -> bool:
    """Whether it begins or ends one."""
    return mark.kind.startswith(("phase", "step")) or (run.wire.test_spans and mark.kind.startswith("test"))


def _usage_attributes(
    samples: int, mean: float | None, top: float | None, peak_bytes: int | None
) -> RawAttributes:
    return {
        "gpu.sample.count": samples,
        "gpu.utilization.mean": whole_percent(mean),
        "gpu.utilization.max": whole_percent(top),
        "gpu.memory.peak": peak_bytes,
    }


def _test_attributes(test: TestReport) -> RawAttributes:
    return {
        "test.case.name": test.id,
        "gpu.uuid": test.uuid,
        "gpu.memory.own": test.memory_own_bytes,
        "gpu.memory.held": test.memory_held_bytes,
        "gpu.memory.need": test.memory_need_bytes,
        "gpu.memory.need_basis": test.memory_need_basis,
        "gpu.memory.basis": test.memory_basis,
        "gpu.memory.start": test.memory_start_bytes,
        "gpu.memory.end": test.memory_end_bytes,
        "gpu.memory.framework_peak": test.framework_peak_bytes,
    }


def _time_attributes(devices: Sequence[DeviceReport]) -> RawAttributes:
    return {
        "gpu.busy_ms": sum(device.busy_ns for device in devices) / NS_PER_MS,
        "gpu.idle_ms": sum(device.idle_ns for device in devices) / NS_PER_MS,
        "gpu.unknown_ms": sum(device.unknown_ns for device in devices) / NS_PER_MS,
    }


def _fault_attributes(faults: Sequence[Fault]) -> RawAttributes:
    return {
        "gpu.fault.count": len(faults),
        "gpu.fault.hardware_count": sum(fault.blame == "hardware" for fault in faults),
    }


def _job_attributes(report: Report) -> RawAttributes:
    evidence = Evidence(report, Settings())
    is_in_doubt = any(map(may_show_a_neighbour, report.devices))
    return {
        "ci.gpu.job.id": report.job.id,
        "ci.gpu.job.name": report.job.name,
        "ci.gpu.end.reason": report.runs[-1].end_reason or "killed",
        **job_result(report),
        "process.exit.code": report.exit_status,
        "gpu.device.count": len(report.devices),
        "gpu.device.left_out_count": len(report.left_out_devices) or None,
        "gpu.narrowed_by": report.narrowed_by,
        "gpu.gap.count": len(report.gaps) + report.gaps_left_out,
        "gpu.energy_j": report.energy_j,
        **_usage_attributes(*_usage(report)),
        **host_attributes(report),
        **({} if is_in_doubt else _time_attributes(report.devices)),
        **_fault_attributes(evidence.faults),
    }


def _device_attributes(report: Report, device: DeviceReport) -> Attributes:
    _, mean, top = device.utilization or (None, None, None)
    attributes: RawAttributes = {
        **{
            f"gpu.{key}": value
            for key, value in device.inventory.items()
            if isinstance(value, str | int | float)
        },
        "gpu.uuid": device.uuid,
        "gpu.index": device.index,
        "gpu.name": device.name,
        "gpu.vendor": device.vendor,
        "gpu.source": device.source,
        **{f"gpu.source.{name}": each for name, each in device.inventory.get("metric_sources", {}).items()},
        "gpu.owner_is_unknown": device.owner_is_unknown or None,
        "gpu.parent_uuid": device.parent_uuid,
        "gpu.memory.pool": device.memory_pool,
        "gpu.memory.total": device.memory_total_bytes,
        "gpu.tick.count": device.ticks,
        "gpu.sm.activity.mean": whole_percent(
            active.mean if (active := device.gauges.get("sm_activity")) else None
        ),
        "gpu.energy_j": device.energy_j,
        "gpu.throttled_ms": None if device.throttled_ns is None else device.throttled_ns / NS_PER_MS,
        **_usage_attributes(device.samples, mean, top, device.memory_peak_bytes),
        **_time_attributes([device]),
        **_fault_attributes([f for f in report.faults if f.uuid == device.uuid]),
    }
    return wire_attributes(attributes)
