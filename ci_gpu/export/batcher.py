"""Cuts a segment's records into batches, by their own times and sizes alone: any process cuts alike."""

from collections.abc import Iterator

from ci_gpu.export.encode.device_history import DeviceHistory
from ci_gpu.export.encode.downsample import Downsampler
from ci_gpu.export.encode.samples import fault_event, gap_event, split_gap
from ci_gpu.export.encode.spans import attributes_bytes, event_bytes, wire_attributes, wire_text
from ci_gpu.export.encode.totals import makes_a_span, settled_by_ns
from ci_gpu.model.metrics import HOST_METRICS, METRICS, HostSample, Reading
from ci_gpu.model.records import Fault, Gap, Mark, Record, RunStart, Sample, is_cancel
from ci_gpu.model.units import KIB
from ci_gpu.recording.checkpoint import END_OF_TIME_NS, NOTHING_TO_SEND, Batch
from ci_gpu.recording.codec import Entry

MAX_BATCH_BYTES = 512 * KIB

# Upper bounds on the wire, less names and UUIDs.
_FIRST_COUNTER = Reading._fields.index("sm_activity")  # most devices have none of the metrics from there on
_NO_COUNTERS = (None,) * len(Reading._fields[_FIRST_COUNTER:])
_ATTRIBUTE_BYTES = {name: len(m.attribute) + 17 for name, m in METRICS.items() if m.attribute}
_COUNTERS_BYTES = sum(_ATTRIBUTE_BYTES.get(name, 0) for name in Reading._fields[_FIRST_COUNTER:])
_SAMPLE_EVENT_BYTES = 100 + sum(_ATTRIBUTE_BYTES.values()) - _COUNTERS_BYTES
_HOST_EVENT_BYTES = 150 + sum(len(m.attribute) + 17 for m in HOST_METRICS.values() if m.attribute)
_SPAN_BYTES = 900
_HOST_TOTALS_BYTES, _HOST_USE_BYTES = 1200, 180  # on the job's span, and on a phase's or a test's
_NAMES_IN_A_SPAN = 4
_CONCLUSIONS_BYTES = 4 * KIB  # a verdict and a few findings
_DEVICE_EVENT_BYTES = 1200


class Batcher:
    """Decides where each batch ends, and in which trace it goes."""

    def __init__(self, run: RunStart, history: DeviceHistory, latest: Batch) -> None:
        """Takes every record from the first, and goes on after `latest`."""
        self.closes_at_ns = 0  # the tick at or after this time is the last of the open batch
        self._run = run
        self._history = history
        self._latest = latest
        wire = run.wire
        step_ns = wire.export_interval_ns or 1
        self._period_ns = -(-wire.batch_interval_ns // step_ns) * step_ns  # holds whole export intervals
        self._max_bytes = min(MAX_BATCH_BYTES, (wire.trace_budget_bytes or 2 * MAX_BATCH_BYTES) // 2)
        self._span_bytes = _SPAN_BYTES + attributes_bytes(wire_attributes(run.job.span_attributes))
        self._last_number = latest.last
        self._bytes = 0
        self._has_host = False
        self._downsampler = Downsampler(run)

    def add(self, entry: Entry) -> Iterator[Batch]:
        """The batches that this record closes."""
        number, record = entry
        is_due = self._is_due(record)
        self._has_host |= type(record) is HostSample
        if number <= self._latest.last:
            return
        size_bytes = self._size_bytes(record)
        if self._bytes and self._span_bytes + self._bytes + size_bytes > self._max_bytes:
            yield self._close(settled_by_ns(self._run, record.time_ns))
            size_bytes = self._size_bytes(record)  # a new batch begins new events
        self._bytes += size_bytes
        self._last_number = number
        if is_due or (self._bytes and is_cancel(record)):
            yield self._close(settled_by_ns(self._run, record.time_ns))

    def close_final(self) -> Batch:
        has_ticked = self.closes_at_ns or self._latest.last >= 0
        return self._close(END_OF_TIME_NS) if has_ticked else NOTHING_TO_SEND

    def _is_due(self, record: Record) -> bool:
        if not isinstance(record, Sample | Gap):
            return False
        # A batch leaves with its last tick, not with the next one's first, which can be an hour away.
        self.closes_at_ns = (
            self.closes_at_ns or record.time_ns + self._period_ns - self._run.interval_ns * 3 // 2
        )
        late_ns = record.time_ns - self.closes_at_ns
        if late_ns >= 0:
            self.closes_at_ns += (late_ns // self._period_ns + 1) * self._period_ns
        return late_ns >= 0

    def _size_bytes(self, record: Record) -> int:
        if isinstance(record, Sample):
            uuids = [reading.uuid for reading in record.readings]
            if self._run.wire.export_interval_ns:
                counted = len(self._downsampler.ticks)
                self._downsampler.add(record, self._history)
                uuids = [tick.reading.uuid for tick in self._downsampler.ticks[counted:]]
            names = "".join(
                [uuid + d.name if (d := self._history.by_uuid.get(uuid)) else uuid for uuid in uuids]
            )
            has_counters = any(reading[_FIRST_COUNTER:] != _NO_COUNTERS for reading in record.readings)
            each_bytes = _SAMPLE_EVENT_BYTES + _COUNTERS_BYTES * has_counters
            return each_bytes * len(uuids) + len(names.encode(errors="replace"))
        if isinstance(record, HostSample):
            return _HOST_EVENT_BYTES * self._downsampler.add_host(record)
        if isinstance(record, Gap):
            self._downsampler.interrupt(record)
            return sum(event_bytes(gap_event(gap)) for gap in split_gap(record, self._history))
        if isinstance(record, Fault):
            return event_bytes(fault_event(record))
        if isinstance(record, Mark) and record.kind != "test_end" and makes_a_span(self._run, record):
            names_bytes = _NAMES_IN_A_SPAN * len(wire_text(record.name).encode())
            return self._span_bytes + names_bytes + _HOST_USE_BYTES * self._has_host
        return 0

    def _close(self, settled_ns: int) -> Batch:
        before = self._latest
        budget_bytes = self._run.wire.trace_budget_bytes
        size_bytes = self._span_bytes + self._bytes
        trace = before.trace
        trace_bytes = before.trace_bytes + size_bytes
        job_span_bytes = (
            0
            if trace
            else self._span_bytes
            + _CONCLUSIONS_BYTES
            + _HOST_TOTALS_BYTES * self._has_host
            + _DEVICE_EVENT_BYTES * len(self._history.by_uuid)
        )
        if budget_bytes and before.trace_bytes and trace_bytes + job_span_bytes > budget_bytes:
            trace = trace + 1
            trace_bytes = size_bytes
        until_ns = max(settled_ns, before.until_ns)
        self._latest = Batch(
            before.last + 1, self._last_number, trace, trace_bytes, before.until_ns, until_ns
        )
        self._bytes = 0
        self._downsampler = Downsampler(self._run)
        return self._latest
