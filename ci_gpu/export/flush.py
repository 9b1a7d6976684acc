"""Sends what a recording still owes, after its sampler has gone or beside it."""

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
    """Sends segments one after another, within one time limit."""

    def __init__(
        self, settings: Settings, environ: Mapping[str, str], clock: Clock, warn: Warn, timeout_s: float
    ) -> None:
        """`timeout_s` is for all segments together, and may be infinite."""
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
        return any(self._destinations)

    def flush(self, segment: Segment) -> tuple[Delivery, Delivery]:
        """The segment's state before and after."""
        run = segment.run()
        if run is None:
            raise UserError(f"cannot send {segment.path}: its first record, which names the run, is lost")
        lock = None
        # The lock only spares the receiver a second copy, so one that cannot be had is no obstacle.
        with contextlib.suppress(OSError):
            lock = take_lock(os.path.join(segment.directory, _FLUSH_LOCK), timeout_s=self._wait_s() / 2)
        try:
            return self._flush(segment, run)
        finally:
            if lock is not None:
                os.close(lock)

    def _flush(self, segment: Segment, run: RunStart) -> tuple[Delivery, Delivery]:
        # Before the checkpoint is read, which a dying sampler may yet complete.
        is_live = segment.is_being_written()
        checkpoint = Checkpoint(segment, run)
        exporting = run.wire.exporting or self.has_destination
        before = checkpoint.delivery(exporting)
        if not before.is_owing or not self.has_destination:
            return before, before
        if is_live and not reaches(segment, checkpoint.latest.last):
            self._warn(f"the sampler could not write all of {segment.path}, and sends the rest from memory")
            return before, before
        warnings = ExportWarnings(checkpoint, self._warn)
        destinations = self._destinations
        if not run.wire.metrics:
            destinations = destinations._replace(metrics=None)
        clients = [Client(endpoint, self._environ, self._clock) for endpoint in destinations.endpoints]
        queue = BatchQueue(segment, run, checkpoint, destinations, warnings)
        worker = start_worker(
            partial(self._send, queue, clients, checkpoint.latest.last if is_live else None),
            warnings.stopped,
        )
        join_by([worker], self._deadline)
        served = {client.endpoint.signal for client in clients} | (
            {"traces"} if destinations.spool_dir else set()
        )
        owed = {signal for signal in SIGNALS if next(checkpoint.owed(signal), None) is not None}
        if worker.is_alive() or owed & served:
            warnings.left_unsent(self._timeout_s)
        for client in clients:
            client.abandon()
        for signal in owed - served:
            self._warn(f"the run's {signal} are unsent, and there is no endpoint for them")
        if error := checkpoint.disk_error:
            self._warn(f"cannot write {checkpoint.path}: {error.strerror}; another flush would send it again")
        return before, checkpoint.delivery(exporting)

    def _send(self, queue: BatchQueue, clients: list[Client], last_closed: int | None) -> None:
        """`last_closed` is given while a sampler lives, which alone may close batches."""
        queue.read_new(last_closed)
        if last_closed is None:
            queue.close_final()
        queue.spool_owed()
        for client in clients:
            queue.sender(client, self._clock).send_all(self._wait_s())

    def _wait_s(self) -> float:
        return max(0, min(timeouts.FLUSH_WAIT_S, self._deadline - time.monotonic()))
