"""Splits a segment's records into batches.

Boundaries depend only on the records' times and sizes, so the sampler and a later `flush` always agree.
"""

from collections.abc import Iterator

from ci_gpu.export.encode.device_history import DeviceHistory
from ci_gpu.export.encode.totals import outline_budget_bytes, settled_by_ns
from ci_gpu.export.wire_sizes import WireSizes
from ci_gpu.model.records import Gap, Record, RunStart, Sample, is_urgent
from ci_gpu.model.units import KIB
from ci_gpu.recording.checkpoint import END_OF_TIME_NS, NOTHING_TO_SEND, Batch
from ci_gpu.recording.codec import Entry

MAX_BATCH_BYTES = 512 * KIB


class Batcher:
    """Decides where each batch ends, and which trace it belongs to.

    Pass every record to `add`, starting from the segment's first. Only batches after `latest` are produced.
    """

    def __init__(self, run: RunStart, history: DeviceHistory, latest: Batch) -> None:
        # The first tick at or after this time closes the open batch. The value is 0 until the first tick.
        self.closes_at_ns = 0
        self._run = run
        self._latest = latest
        self._sizes = WireSizes(run, history)
        self._period_ns = _batch_period_ns(run)
        self._max_bytes = MAX_BATCH_BYTES
        if run.wire.trace_budget_bytes:
            self._max_bytes = min(MAX_BATCH_BYTES, run.wire.trace_budget_bytes // 2)
        # The state of the open batch.
        self._last_number = latest.last
        self._records_bytes = 0

    def add(self, entry: Entry) -> Iterator[Batch]:
        """Adds the next record, and yields the batches that the record closes."""
        number, record = entry
        is_due = self._ends_period(record)
        self._sizes.notice(record)
        if number <= self._latest.last:
            return
        size_bytes = self._sizes.add(record)
        if self._would_overflow(size_bytes):
            yield self._close(settled_by_ns(self._run, record.time_ns))
            # Measure the record again, because in a new batch it cannot merge with an earlier reading.
            size_bytes = self._sizes.add(record)
        self._records_bytes += size_bytes
        self._last_number = number
        if is_due or self._is_urgent(record):
            yield self._close(settled_by_ns(self._run, record.time_ns))

    def close_final(self) -> Batch:
        """Closes the run's last batch. A run that never ticked has nothing to send."""
        has_ticked = self.closes_at_ns != 0 or self._latest.last >= 0
        return self._close(END_OF_TIME_NS) if has_ticked else NOTHING_TO_SEND

    def _would_overflow(self, size_bytes: int) -> bool:
        if not self._records_bytes:
            return False  # the first record always goes in
        return self._sizes.span_bytes + self._records_bytes + size_bytes > self._max_bytes

    def _is_urgent(self, record: Record) -> bool:
        """Whether the job may soon be killed, so pending records must be sent before the sampler dies."""
        return is_urgent(record) and self._records_bytes > 0

    def _ends_period(self, record: Record) -> bool:
        """Whether the record is the last tick of the batch period.

        If so, this also starts the next period.
        """
        if not isinstance(record, Sample | Gap):
            return False
        if not self.closes_at_ns:
            # Close on the period's last tick, as the next period's first tick could be an hour away. That
            # last tick is one interval before the period ends, and half an interval more allows for jitter.
            self.closes_at_ns = record.time_ns + self._period_ns - self._run.interval_ns * 3 // 2
        late_ns = record.time_ns - self.closes_at_ns
        if late_ns < 0:
            return False
        self.closes_at_ns += (late_ns // self._period_ns + 1) * self._period_ns
        return True

    def _close(self, settled_ns: int) -> Batch:
        previous = self._latest
        size_bytes = self._sizes.span_bytes + self._records_bytes
        if self._fits_in_trace(size_bytes):
            trace = previous.trace
            trace_bytes = previous.trace_bytes + size_bytes
        else:
            trace = previous.trace + 1
            trace_bytes = size_bytes
        self._latest = Batch(
            first=previous.last + 1,
            last=self._last_number,
            trace=trace,
            trace_bytes=trace_bytes,
            since_ns=previous.until_ns,
            until_ns=max(settled_ns, previous.until_ns),
        )
        self._records_bytes = 0
        self._sizes.begin_batch()
        return self._latest

    def _fits_in_trace(self, size_bytes: int) -> bool:
        """Whether a batch of this size stays within the budget of the previous batch's trace."""
        budget_bytes = self._run.wire.trace_budget_bytes
        used_bytes = self._latest.trace_bytes
        if not budget_bytes or not used_bytes:
            return True
        # Reserve room for the job span and the outline, which are added to the first trace later.
        if self._latest.trace == 0:
            used_bytes += self._sizes.job_span_bytes + outline_budget_bytes(self._run)
        return used_bytes + size_bytes <= budget_bytes


def _batch_period_ns(run: RunStart) -> int:
    """The time between batches, rounded up so that each holds whole export intervals."""
    step_ns = run.wire.export_interval_ns
    if not step_ns:
        return run.wire.batch_interval_ns
    steps = (run.wire.batch_interval_ns + step_ns - 1) // step_ns
    return steps * step_ns
