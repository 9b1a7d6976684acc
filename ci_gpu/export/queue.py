"""The queue of one segment's batches, for the sidecar and for `flush`.

No batch is held in memory. The checkpoint lists the unsent batches, and each is rebuilt from the recording.
"""

from typing import TYPE_CHECKING

from ci_gpu.export.batcher import Batcher
from ci_gpu.export.encode.encoder import Encoder
from ci_gpu.export.encode.spans import Span
from ci_gpu.export.options import Destinations
from ci_gpu.export.transport.spool import Spool
from ci_gpu.export.warnings import ExportWarnings
from ci_gpu.model.records import RunStart
from ci_gpu.recording.checkpoint import NOTHING_TO_SEND, Batch, Checkpoint, Signal
from ci_gpu.recording.reader import Segment
from ci_gpu.system.clock import Clock

if TYPE_CHECKING:
    from ci_gpu.export.retry import RetrySender
    from ci_gpu.export.transport.client import Client


class BatchQueue:
    """Closes batches as records come, writes them to the spool, and hands them to senders."""

    def __init__(
        self,
        segment: Segment,
        run: RunStart,
        checkpoint: Checkpoint,
        destinations: Destinations,
        warnings: ExportWarnings,
        *,
        owes_traces: bool = True,
    ) -> None:
        self._segment = segment
        self._checkpoint = checkpoint
        self._destinations = destinations
        self._warnings = warnings
        self._encoder = Encoder(segment, run)
        self._batcher = Batcher(run, self._encoder.history, checkpoint.latest)
        self._spool = Spool(destinations.spool_dir, run.run_id) if destinations.spool_dir else None
        self._signals: list[Signal] = ["traces"] if owes_traces else []
        if run.wire.metrics:
            self._signals.append("metrics")
        self._next_number = 0  # the number of the first unread record
        self._has_spool_failed = False

    @property
    def closes_at_ns(self) -> int:
        """The first tick at or after this time closes the open batch."""
        return self._batcher.closes_at_ns

    def read_new(self, last: int | None = None) -> None:
        """Reads new records, up to number `last` if given, and closes the batches that they complete."""
        is_open = not self._checkpoint.latest.is_final
        for entry in self._segment.entries(self._next_number, last):
            self._next_number = entry.number + 1
            self._encoder.add(entry)
            if is_open:
                for batch in self._batcher.add(entry):
                    self._close(batch)

    def close_final(self) -> None:
        """Closes the run's last batch, unless that has been done."""
        if not self._checkpoint.latest.is_final:
            self._close(self._batcher.close_final())

    def spool_owed(self) -> None:
        """If there is no traces endpoint, writes the unsent batches to the spool and marks them as sent."""
        if self._destinations.traces:
            return
        for position in self._checkpoint.owed("traces"):
            batch = self._checkpoint[position]
            spans, is_lost = self._encoder.spans(batch)
            if not self._write_to_spool(batch, spans):
                break
            if is_lost:
                self._warnings.lost([position], "traces")
            else:
                self._checkpoint.mark_sent([position], "traces")

    @property
    def spool_goes_to_the_endpoint(self) -> bool:
        """Whether the CI system uploads the spool to the same receiver that spans are sent to."""
        return self._destinations.spool_is_fallback

    def has_spooled_all(self) -> bool:
        """Whether the run has ended, and every batch of it was written to the spool."""
        if self._spool is None or self._has_spool_failed:
            return False
        return self._checkpoint.latest.is_final

    def sender(self, client: "Client", clock: Clock) -> "RetrySender":
        """Makes a sender that delivers this queue's batches to the client's endpoint."""
        from ci_gpu.export.retry import RetrySender

        on_sent = self._remove_from_spool if client.endpoint.signal == "traces" else lambda _: None
        return RetrySender(self._checkpoint, client, self._encoder, clock, self._warnings, on_sent)

    def _close(self, batch: Batch) -> None:
        if batch == NOTHING_TO_SEND:
            self._checkpoint.close_batch(batch, ())
            return
        # Write the spool file first. Once the batch is closed, a sender may deliver it and delete that file.
        if self._spool and self._destinations.traces:
            spans, _ = self._encoder.spans(batch)
            self._write_to_spool(batch, spans)
        self._checkpoint.close_batch(batch, self._signals)

    def _write_to_spool(self, batch: Batch, spans: list[Span]) -> bool:
        """Writes the batch's file, and returns whether that worked."""
        if self._spool is None:
            return False
        try:
            self._spool.write(batch, spans)
        except OSError as error:
            self._has_spool_failed = True
            self._warnings.not_spooled(self._spool.directory, error)
            return False
        return True

    def _remove_from_spool(self, batch: Batch) -> None:
        if self._spool and self._destinations.spool_is_fallback:
            self._spool.remove(batch)
