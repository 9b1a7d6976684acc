"""Estimates upper bounds on the encoded size of records, without encoding them."""

from collections.abc import Iterable

from ci_gpu.export.encode.device_history import DeviceHistory
from ci_gpu.export.encode.downsample import Downsampler
from ci_gpu.export.encode.samples import alert_event, fault_event, gap_event, split_gap
from ci_gpu.export.encode.spans import bare_span_bytes, event_bytes, interval_bytes
from ci_gpu.export.encode.totals import makes_a_span
from ci_gpu.model.metrics import HOST_METRICS, METRICS, HostSample, Metric, Reading
from ci_gpu.model.records import Alert, Fault, Gap, Mark, Record, RunStart, Sample
from ci_gpu.model.units import KIB

_NUMERIC_ATTRIBUTE_BYTES = 17  # without its name


def _metrics_bytes(metrics: Iterable[Metric]) -> int:
    return sum(len(metric.attribute) + _NUMERIC_ATTRIBUTE_BYTES for metric in metrics if metric.attribute)


# A reading's last fields come from performance counters, which most devices do not have.
_FIRST_COUNTER = Reading._fields.index("sm_activity")
_COUNTER_NAMES = Reading._fields[_FIRST_COUNTER:]
_NO_COUNTERS = (None,) * len(_COUNTER_NAMES)

# These sizes exclude names and UUIDs. The constants 100 and 150 cover an event's other fixed content.
_COUNTERS_BYTES = _metrics_bytes(METRICS[name] for name in _COUNTER_NAMES if name in METRICS)
_SAMPLE_EVENT_BYTES = 100 + _metrics_bytes(METRICS.values()) - _COUNTERS_BYTES
_HOST_EVENT_BYTES = 150 + _metrics_bytes(HOST_METRICS.values())
_DEVICE_EVENT_BYTES = 1200  # one device's event on the job span
_HOST_TOTALS_BYTES = 1235  # the host's attributes on the job span
_CONCLUSIONS_BYTES = 4 * KIB  # a verdict and a few findings


class WireSizes:
    """Estimates what each record of a run adds to the open batch."""

    def __init__(self, run: RunStart, history: DeviceHistory) -> None:
        self.span_bytes = bare_span_bytes(run)
        self._run = run
        self._history = history
        self._has_host = False
        self._downsampler = Downsampler(run)

    @property
    def job_span_bytes(self) -> int:
        """The size of the job's span, with its event for each device."""
        size_bytes = self.span_bytes + _CONCLUSIONS_BYTES + _DEVICE_EVENT_BYTES * len(self._history.by_uuid)
        return size_bytes + _HOST_TOTALS_BYTES if self._has_host else size_bytes

    def notice(self, record: Record) -> None:
        """Detects whether the run samples its host.

        Call it with every record, even those of closed batches.
        """
        if type(record) is HostSample:
            self._has_host = True

    def begin_batch(self) -> None:
        """Starts a new batch, whose readings merge with no earlier ones."""
        self._downsampler = Downsampler(self._run)

    def add(self, record: Record) -> int:
        """Adds a record to the open batch, and returns the bytes that the record adds."""
        if isinstance(record, Sample):
            return self._add_sample(record)
        if isinstance(record, HostSample):
            is_new_event = self._downsampler.add_host(record)
            return _HOST_EVENT_BYTES if is_new_event else 0
        if isinstance(record, Gap):
            self._downsampler.interrupt(record)
            return sum(event_bytes(gap_event(gap)) for gap in split_gap(record, self._history))
        if isinstance(record, Fault):
            return event_bytes(fault_event(record))
        if isinstance(record, Alert):
            return event_bytes(alert_event(record))
        if isinstance(record, Mark):
            return self._mark_bytes(record)
        return 0

    def _add_sample(self, sample: Sample) -> int:
        if self._run.wire.export_interval_ns:  # a reading that merges into an earlier one adds no event
            earlier_count = len(self._downsampler.points)
            self._downsampler.add(sample, self._history)
            uuids = [point.reading.uuid for point in self._downsampler.points[earlier_count:]]
        else:
            uuids = [reading.uuid for reading in sample.readings]
        devices = self._history.by_uuid
        names = [devices[uuid].name for uuid in uuids if uuid in devices]
        text_bytes = len("".join(uuids + names).encode(errors="replace"))
        bytes_per_event = _SAMPLE_EVENT_BYTES
        if any(reading[_FIRST_COUNTER:] != _NO_COUNTERS for reading in sample.readings):
            bytes_per_event += _COUNTERS_BYTES
        return bytes_per_event * len(uuids) + text_bytes

    def _mark_bytes(self, mark: Mark) -> int:
        is_already_counted = mark.kind == "test_end"  # a test's span is counted when the test starts
        if is_already_counted or not makes_a_span(self._run, mark):
            return 0
        return self.span_bytes + interval_bytes(mark.name)
