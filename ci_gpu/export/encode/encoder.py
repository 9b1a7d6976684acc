"""Builds any closed batch again from the recording, so that none has to be kept in memory."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from ci_gpu.analysis.devices.owners import DeviceOwners
from ci_gpu.export.encode.device_history import DeviceHistory
from ci_gpu.export.encode.samples import BatchRecords, OtherDevices
from ci_gpu.export.encode.spans import Span, SpanMaker, resource_of
from ci_gpu.export.encode.totals import Totals
from ci_gpu.model.job import Attributes
from ci_gpu.model.records import Devices, RunStart, Unknown
from ci_gpu.model.units import KIB
from ci_gpu.recording.checkpoint import Batch, Signal
from ci_gpu.recording.codec import Entry
from ci_gpu.recording.reader import Segment

MAX_REQUEST_BYTES = 1000 * KIB  # under the 1 MiB that many receivers allow


class Encoded(NamedTuple):
    """A batch as the bodies of OTLP requests. Joined end to end, several bodies are one."""

    bodies: list[bytes]
    is_lost: bool  # the batch's samples are gone, though spans with totals may be left


class Encoder:
    """Turns a batch into OTLP requests. It must have been given every record up to the batch's last."""

    def __init__(self, segment: Segment, run: RunStart) -> None:
        self.history = DeviceHistory()
        self._segment, self._run, self._resource = segment, run, resource_of(run)
        self._maker = SpanMaker(run)
        self._totals = Totals(run, self._maker)
        self._owners = DeviceOwners()
        self._others = [(0, OtherDevices())]  # from which record's number on

    def add(self, entry: Entry) -> None:
        if isinstance(entry.record, Devices):
            self.history.add(entry.number, entry.record)
        if not isinstance(entry.record, Unknown):
            self._totals.add(entry.record)
            self._follow_owners(entry)

    def _follow_owners(self, entry: Entry) -> None:
        self._owners.add(entry.record)
        earlier = self._others[-1][1]
        others = OtherDevices(self._owners.neighbours, self._owners.unknown)
        if others != earlier:
            self._others.append((entry.number, others))
        if others.neighbours != earlier.neighbours:
            records = (each.record for each in self._segment.entries(0, entry.number))
            self._totals.start_over(others.neighbours, (r for r in records if not isinstance(r, Unknown)))

    def encode(self, batch: Batch, signal: Signal) -> Encoded:
        if signal == "traces":
            from ci_gpu.export.encode.traces import encode_traces

            spans, is_lost = self.spans(batch)
            return Encoded(self._bodies(spans, encode_traces), is_lost)
        from ci_gpu.export.encode.metrics import encode_ticks

        records = self._records(batch)
        return Encoded(
            self._bodies([*records.ticks, *records.host_samples], encode_ticks), records.are_lost(batch)
        )

    def spans(self, batch: Batch) -> tuple[list[Span], bool]:
        """The batch's spans, and whether its samples are lost."""
        records = self._records(batch)
        samples = records.span(self._maker, batch)
        return ([samples] if samples else []) + self._totals.spans(batch), records.are_lost(batch)

    def _records(self, batch: Batch) -> BatchRecords:
        entries = self._segment.entries(batch.first, batch.last)
        # As at the batch's end, so that it is the same whenever it is built.
        _, others = self._others[bisect_right(self._others, max(batch.last, 0), key=itemgetter(0)) - 1]
        return BatchRecords(self._run, self.history.before(batch.first), entries, others)

    def _bodies(self, items: Sequence[Any], encode: Callable[[Any, Attributes], bytes]) -> list[bytes]:
        body = encode(items, self._resource) if items else b""
        if len(body) <= MAX_REQUEST_BYTES or len(items) == 1:
            return [body] if body else []
        return self._bodies(items[: len(items) // 2], encode) + self._bodies(items[len(items) // 2 :], encode)
