"""Sends the batches of a recording that are still unsent, whether its sampler has ended or not."""

import contextlib
import os
import time
from collections.abc import Mapping
from functools import partial

from ci_gpu.export.options import find_destinations
from ci_gpu.export.queue import BatchQueue
from ci_gpu.export.transport.client import Client
from ci_gpu.export.transport.endpoint import tell_withheld_credentials
from ci_gpu.export.warnings import ExportWarnings
from ci_gpu.export.worker import join_by, start_worker
from ci_gpu.model.errors import UserError, Warn
from ci_gpu.model.job import Delivery
from ci_gpu.model.records import RunStart
from ci_gpu.recording.checkpoint import SIGNALS, Checkpoint, reaches
from ci_gpu.recording.locks import take_lock
from ci_gpu.recording.reader import Segment
from ci_gpu.settings import timeouts
from ci_gpu.settings.declarations import Settings
from ci_gpu.system.clock import Clock

_FLUSH_LOCK = "flush.lock"


class Flusher:
    """Sends segments one after another, under a single overall timeout, which may be infinite."""

    def __init__(
        self, settings: Settings, environ: Mapping[str, str], clock: Clock, warn: Warn, timeout_s: float
    ) -> None:
        self._environ = environ
        self._clock = clock
        self._warn = warn
        self._timeout_s = timeout_s
        self._deadline = time.monotonic() + timeout_s
        self._destinations = find_destinations(settings, environ, warn, metrics=True)
        if self._destinations.endpoints:
            tell_withheld_credentials(settings, warn)

    @property
    def has_destination(self) -> bool:
        """Whether there is an endpoint or a spool to send to."""
        return any(self._destinations)

    def flush(self, segment: Segment) -> tuple[Delivery, Delivery]:
        """Sends the segment's unsent batches, and returns the delivery state before and after."""
        run = segment.run()
        if run is None:
            raise UserError(f"cannot send {segment.path}: its first record, which names the run, is lost")
        lock = None
        # The lock only prevents duplicate sends, so carry on without it if it cannot be taken.
        with contextlib.suppress(OSError):
            lock = take_lock(os.path.join(segment.directory, _FLUSH_LOCK), timeout_s=self._wait_s() / 2)
        try:
            return self._flush(segment, run)
        finally:
            if lock is not None:
                os.close(lock)

    def _flush(self, segment: Segment, run: RunStart) -> tuple[Delivery, Delivery]:
        # Check this before reading the checkpoint, because an exiting sampler may still update the
        # checkpoint.
        is_live = segment.is_being_written()
        checkpoint = Checkpoint(segment, run)
        exporting = run.wire.exporting or self.has_destination
        before = checkpoint.delivery(exporting)
        if not before.has_unsent or not self.has_destination:
            return before, before
        if is_live and not reaches(segment, checkpoint.latest.last):
            self._warn(f"the sampler could not write all of {segment.path}, and sends the rest from memory")
            return before, before
        self._deliver(segment, run, checkpoint, is_live)
        return before, checkpoint.delivery(exporting)

    def _deliver(self, segment: Segment, run: RunStart, checkpoint: Checkpoint, is_live: bool) -> None:
        """Sends from a thread until the deadline, and then warns about anything left unsent."""
        warnings = ExportWarnings(checkpoint, self._warn)
        destinations = self._destinations
        if not run.wire.metrics:
            destinations = destinations._replace(metrics=None)
        clients = [Client(endpoint, self._environ, self._clock) for endpoint in destinations.endpoints]
        queue = BatchQueue(segment, run, checkpoint, destinations, warnings)
        last_closed = checkpoint.latest.last if is_live else None
        worker = start_worker(partial(self._send, queue, clients, last_closed), warnings.stopped)
        join_by([worker], self._deadline)

        served_signals = {endpoint.signal for endpoint in destinations.endpoints}
        if destinations.spool_dir:
            served_signals.add("traces")
        owed_signals = {signal for signal in SIGNALS if next(checkpoint.owed(signal), None) is not None}
        if worker.is_alive() or owed_signals & served_signals:
            warnings.left_unsent(self._timeout_s)
        for client in clients:
            client.abandon()
        for signal in owed_signals - served_signals:
            self._warn(f"the run's {signal} are unsent, and there is no endpoint for them")
        if error := checkpoint.disk_error:
            self._warn(f"cannot write {checkpoint.path}: {error.strerror}; another flush would send it again")

    def _send(self, queue: BatchQueue, clients: list[Client], last_closed: int | None) -> None:
        """Spools and sends the owed batches.

        While the sampler is running, only the sampler may close batches. In that case `last_closed` is the
        last record of the last closed batch, and reading stops there. Otherwise `last_closed` is None.
        """
        queue.read_new(last_closed)
        if last_closed is None:
            queue.close_final()
        queue.spool_owed()
        for client in clients:
            queue.sender(client, self._clock).send_all(self._wait_s())

    def _wait_s(self) -> float:
        """The timeout for a single wait, either for the lock or for a busy receiver."""
        return max(0, min(timeouts.FLUSH_WAIT_S, self._deadline - time.monotonic()))
