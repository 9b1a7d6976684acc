"""Makes the job, phase and test spans. They carry totals, which are the same figures as in the report."""

import threading
from binascii import crc32
from bisect import bisect_right, insort
from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import NamedTuple

from ci_gpu.analysis.build_report import conclude
from ci_gpu.analysis.replay.summarizer import Summarizer, settling_ns
from ci_gpu.export.encode.spans import Event, Span, SpanMaker, bare_span_bytes, interval_bytes, wire_text
from ci_gpu.export.encode.total_attributes import (
    device_attributes,
    job_attributes,
    phase_attributes,
    test_attributes,
)
from ci_gpu.model.records import Failure, Mark, Record, RunStart
from ci_gpu.recording.checkpoint import Batch
from ci_gpu.report.types import PhaseReport, TestReport
from ci_gpu.report.unknown_owners import strip_phase, strip_test
from ci_gpu.settings.declarations import Settings

_MAX_TESTS_WITH_ERRORS = 10_000
_OUTLINE_SHARE = 1 / 8  # of the trace budget
_end_ns = attrgetter("end_ns")


def settled_by_ns(run: RunStart, latest_ns: int) -> int:
    """Returns the latest end time of a phase or a test that no record after `latest_ns` can still change."""
    return latest_ns - settling_ns(run.interval_ns)


def outline_budget_bytes(run: RunStart) -> int:
    """The room that the first trace keeps for the job's outline: its phases and its failed tests."""
    budget_bytes = run.wire.trace_budget_bytes
    return round(budget_bytes * _OUTLINE_SHARE) if budget_bytes else 0


def makes_a_span(run: RunStart, mark: Mark) -> bool:
    """Whether the mark begins or ends something that is sent as a span."""
    if mark.kind.startswith("test"):
        return run.wire.test_spans
    return mark.kind.startswith(("phase", "step"))


class _Ended(NamedTuple):
    """A reference to a finished phase or test. Instances sort in the order in which spans are sent."""

    end_ns: int
    is_test: bool
    start_ns: int
    position: int  # the index among the tally's tests if `is_test`, and otherwise among its phases


class TotalSpans:
    """Summarizes one run's records incrementally, and makes each batch's job, phase and test spans.

    A batch gets the phases and tests that ended in its time range. The final batch also gets the job span,
    whose Report is built only once. One thread adds records while other threads request spans.

    Phases and failed tests go into the job's own trace even after the samples have moved on to another, so
    that a long job's trace still shows what ran and what failed.
    """

    def __init__(self, run: RunStart, maker: SpanMaker) -> None:
        self._run = run
        self._maker = maker
        self._errors: dict[str, list[Failure]] = {}  # by test id
        self._job_span: Span | None = None
        self._lock = threading.Lock()
        self._use_summarizer(self._new_summarizer(frozenset()))

    def add(self, record: Record) -> None:
        """Adds the run's next record."""
        with self._lock:
            if self._job_span is None:
                self._summarizer.add(record)
            if type(record) is Failure and len(self._errors) < _MAX_TESTS_WITH_ERRORS:
                self._errors.setdefault(record.test, []).append(record)

    def start_over(self, left_out_uuids: frozenset[str], records: Iterable[Record]) -> None:
        """Recomputes the totals from `records`, the records added so far, excluding the given devices."""
        summarizer = self._new_summarizer(left_out_uuids)
        for record in records:
            summarizer.add(record)
        with self._lock:
            if self._job_span is None:
                self._use_summarizer(summarizer)

    def spans(self, batch: Batch) -> list[Span]:
        """Returns the batch's spans with totals. Every record up to the batch's last must have been added."""
        with self._lock:
            if self._job_span is None:
                self._settle(batch)
            intervals = self._ended_in(batch)
        spans = [self._interval_span(interval, trace) for interval, trace in intervals]
        if batch.is_final and self._job_span:
            spans.append(self._job_span)
        return spans

    def _new_summarizer(self, left_out_uuids: frozenset[str]) -> Summarizer:
        left_out = {self._run.job.host: left_out_uuids}
        return Summarizer(timelines=False, tests=self._run.wire.test_spans, left_out=left_out)

    def _use_summarizer(self, summarizer: Summarizer) -> None:
        self._summarizer = summarizer
        self._ended: list[_Ended] = []  # sorted
        self._outline: list[tuple[_Ended, int]] = []  # phases and failed tests with their bytes, sorted
        # How many of the tally's phases and tests are in `_ended`.
        self._phase_count = 0
        self._test_count = 0

    def _settle(self, batch: Batch) -> None:
        """Brings the totals up to the end of the batch's time."""
        if batch.is_final:
            self._job_span = self._make_job_span()
        else:
            self._summarizer.settle(batch.until_ns)
        tally = self._summarizer.tally
        for position in range(self._phase_count, len(tally.phases)):
            phase = tally.phases[position]
            self._ended.append(_Ended(phase.end_ns, False, phase.start_ns, position))
            self._add_to_outline(self._ended[-1], phase.name)
        self._phase_count = len(tally.phases)
        if self._run.wire.test_spans:
            for position in range(self._test_count, len(tally.tests.reports)):
                test = tally.tests.reports[position]
                self._ended.append(_Ended(test.end_ns, True, test.start_ns, position))
                if test.has_failed:
                    self._add_to_outline(self._ended[-1], test.id)
            self._test_count = len(tally.tests.reports)
        self._ended.sort()

    def _add_to_outline(self, ended: _Ended, name: str) -> None:
        insort(self._outline, (ended, bare_span_bytes(self._run) + interval_bytes(name)))

    def _outline_within_budget(self) -> Iterator[_Ended]:
        """Yields the earliest phases and failed tests, as far as the first trace has room for them."""
        room_bytes = outline_budget_bytes(self._run)
        for ended, size_bytes in self._outline:
            room_bytes -= size_bytes
            if room_bytes < 0:
                return
            yield ended

    def _ended_in(self, batch: Batch) -> list[tuple[PhaseReport | TestReport, int]]:
        """The phases and tests that ended in the batch's time range, without any neighbour's usage.

        Each comes with the index of its trace.
        """
        first = bisect_right(self._ended, batch.since_ns - self._run.time_ns, key=_end_ns)
        stop = bisect_right(self._ended, batch.until_ns - self._run.time_ns, key=_end_ns)
        tally = self._summarizer.tally
        doubtful_uuids = tally.devices.doubtful_uuids()
        outline = set(self._outline_within_budget())
        intervals: list[tuple[PhaseReport | TestReport, int]] = []
        for ended in self._ended[first:stop]:
            trace = 0 if ended in outline else batch.trace
            if ended.is_test:
                test = tally.tests.reports[ended.position]
                intervals.append((strip_test(test, doubtful_uuids) if doubtful_uuids else test, trace))
            else:
                phase = tally.phases[ended.position]
                intervals.append((strip_phase(phase) if doubtful_uuids else phase, trace))
        return intervals

    def _make_job_span(self) -> Span:
        report = conclude(self._summarizer.finish(), Settings(), may_name_neighbours=False)
        start_ns = self._run.time_ns
        # Time the events at the job's start, as a CI system may close the parent span before the sampler
        # stops.
        events = [
            Event(start_ns, "ci.gpu.device", device_attributes(report, device)) for device in report.devices
        ]
        times_ns = (start_ns, start_ns + report.duration_ns)
        return self._maker.make("job", 0, 0, times_ns, job_attributes(report), events)

    def _interval_span(self, interval: PhaseReport | TestReport, trace: int) -> Span:
        times_ns = (self._run.time_ns + interval.start_ns, self._run.time_ns + interval.end_ns)
        if isinstance(interval, PhaseReport):
            kind = "phase"
            name = interval.name
            attributes = phase_attributes(interval)
        else:
            kind = "test"
            name = interval.id
            attributes = test_attributes(interval, self._error_kind(interval, *times_ns))
        # Derive the serial from the start time and the name, so that every process computes the same span id.
        serial = times_ns[0] + (crc32(name.encode(errors="replace")) << 30)
        # Datadog displays a span under `resource.name`, and Uptrace under `display.name`.
        labels = {"resource.name": name, "display.name": name}
        span = self._maker.make(kind, serial, trace, times_ns, {**labels, **attributes})
        if self._run.wire.named_spans:
            return span._replace(name=wire_text(f"{span.name} {name}"))
        return span

    def _error_kind(self, test: TestReport, start_ns: int, end_ns: int) -> str | None:
        """The kind of the first error that the test had between those Unix times, if any."""
        for error in self._errors.get(test.id, ()):
            if test.rank is not None and error.rank != test.rank:
                continue
            if start_ns <= error.time_ns <= end_ns and error.failure != "unrecognized":
                return error.failure
        return None
