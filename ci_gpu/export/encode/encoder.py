"""Rebuilds any closed batch from the recording, so that no batch has to be kept in memory."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import NamedTuple, TypeVar

from ci_gpu.analysis.devices.owners import DeviceOwners
from ci_gpu.export.encode.device_history import DeviceHistory
from ci_gpu.export.encode.downsample import ExportPoint
from ci_gpu.export.encode.samples import BatchRecords, OtherDevices
from ci_gpu.export.encode.spans import Span, SpanMaker, resource_of
from ci_gpu.export.encode.totals import TotalSpans
from ci_gpu.model.job import Attributes
from ci_gpu.model.metrics import HostSample
from ci_gpu.model.records import Devices, RunStart, Unknown
from ci_gpu.model.units import KIB
from ci_gpu.recording.checkpoint import Batch, Signal
from ci_gpu.recording.codec import Entry
from ci_gpu.recording.reader import Segment

MAX_REQUEST_BYTES = 1000 * KIB  # under the 1 MiB that many receivers allow


_Item = TypeVar("_Item")


class Encoded(NamedTuple):
    """A batch encoded as OTLP request bodies. Concatenating several bodies gives one valid body."""

    bodies: list[bytes]
    is_lost: bool  # the batch's samples are missing from the recording, though spans with totals may remain


class Encoder:
    """Turns a batch into OTLP requests. Call `add` with every record up to the batch's last one first."""

    def __init__(self, segment: Segment, run: RunStart) -> None:
        self.history = DeviceHistory()
        self._segment = segment
        self._run = run
        self._resource = resource_of(run)
        self._maker = SpanMaker(run)
        self._totals = TotalSpans(run, self._maker)
        self._owners = DeviceOwners()
        # The history of which devices may be a neighbour's, as (record number, state from that record on).
        self._other_devices = [(0, OtherDevices())]

    def add(self, entry: Entry) -> None:
        """Adds the segment's next record."""
        if isinstance(entry.record, Devices):
            self.history.add(entry.number, entry.record)
        if not isinstance(entry.record, Unknown):
            self._totals.add(entry.record)
            self._follow_owners(entry)

    def encode(self, batch: Batch, signal: Signal) -> Encoded:
        """The batch's traces or its metrics, as the bodies of requests."""
        # The encoders are imported lazily, because they load protobuf.
        if signal == "traces":
            from ci_gpu.export.encode.traces import encode_traces

            spans, is_lost = self.spans(batch)
            return Encoded(self._bodies(spans, encode_traces), is_lost)
        from ci_gpu.export.encode.metrics import encode_ticks

        records = self._records(batch)
        samples: list[ExportPoint | HostSample] = [*records.points, *records.host_samples]
        return Encoded(self._bodies(samples, encode_ticks), records.are_lost(batch))

    def spans(self, batch: Batch) -> tuple[list[Span], bool]:
        """The batch's spans, and whether its samples are lost."""
        records = self._records(batch)
        spans = self._totals.spans(batch)
        samples_span = records.span(self._maker, batch)
        if samples_span:
            spans.insert(0, samples_span)
        return spans, records.are_lost(batch)

    def _follow_owners(self, entry: Entry) -> None:
        """Tracks which devices may be a neighbour's, and removes confirmed neighbours from the totals."""
        self._owners.add(entry.record)
        _, earlier = self._other_devices[-1]
        others = OtherDevices(self._owners.neighbours, self._owners.unknown)
        if others != earlier:
            self._other_devices.append((entry.number, others))
        if others.neighbours != earlier.neighbours:
            entries = self._segment.entries(0, entry.number)
            records = (record for _, record in entries if not isinstance(record, Unknown))
            self._totals.start_over(others.neighbours, records)

    def _records(self, batch: Batch) -> BatchRecords:
        entries = self._segment.entries(batch.first, batch.last)
        # Use the ownership as of the batch's last record, so that rebuilding the batch gives the same result.
        change_count = bisect_right(self._other_devices, max(batch.last, 0), key=itemgetter(0))
        _, others = self._other_devices[change_count - 1]
        return BatchRecords(self._run, self.history.before(batch.first), entries, others)

    def _bodies(
        self, items: Sequence[_Item], encode: Callable[[Sequence[_Item], Attributes], bytes]
    ) -> list[bytes]:
        """Encodes the items, splitting the list in half until each body fits in a request."""
        body = encode(items, self._resource) if items else b""
        if not body:
            return []
        if len(body) <= MAX_REQUEST_BYTES or len(items) == 1:
            return [body]
        half = len(items) // 2
        return self._bodies(items[:half], encode) + self._bodies(items[half:], encode)
