"""Exports a run while it is being sampled.

One thread closes and spools batches, and one thread per signal sends them. A hung receiver therefore blocks
neither sampling nor the checkpoint. These threads also read the recording, and do all the slow imports.
"""

import gc
import math
import threading
import time
from bisect import bisect_left
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING

from ci_gpu.export.options import find_destinations
from ci_gpu.export.warnings import ExportWarnings
from ci_gpu.export.worker import join_by, start_worker
from ci_gpu.model.errors import Warn
from ci_gpu.model.records import Gap, Record, RunStart, Sample, is_urgent
from ci_gpu.model.units import NS_PER_S
from ci_gpu.recording.checkpoint import NOTHING_TO_SEND, SIGNALS, Checkpoint, reaches
from ci_gpu.recording.reader import Segment
from ci_gpu.recording.writer import LiveSegment
from ci_gpu.settings import timeouts
from ci_gpu.settings.declarations import Settings
from ci_gpu.system.clock import Clock

if TYPE_CHECKING:
    from ci_gpu.export.queue import BatchQueue
    from ci_gpu.export.retry import RetrySender
    from ci_gpu.export.transport.endpoint import Endpoint

_EVENTS_PER_WAKE = 512  # wake the closing thread after this many events, well before a batch can fill up


class Exporter:
    """Sends a run's records in the background, without ever blocking the sampling thread."""

    def __init__(
        self, segment: LiveSegment, settings: Settings, environ: Mapping[str, str], clock: Clock, warn: Warn
    ) -> None:
        self._segment = segment
        self._settings = settings
        self._environ = environ
        self._clock = clock
        self._warn = warn
        self._wake_closer = threading.Event()
        self._wake_at_ns = 0
        self._unread_events = 0
        # The thread that closes batches, started at the first tick.
        self._closer: threading.Thread | None = None
        self._senders: list[tuple[RetrySender, threading.Event]] = []  # each sender, with its wake-up event
        self._sender_threads: list[threading.Thread] = []
        self._deadline = math.inf  # on the monotonic clock; set by `finish`
        self._all_closed = False
        self._queue: BatchQueue | None = None

    def notice(self, record: Record) -> None:
        """Call this with each record appended to the segment, starting with the RunStart. It never blocks."""
        is_tick = type(record) is Sample or type(record) is Gap
        if isinstance(record, RunStart):
            self._run = record
            self._checkpoint = Checkpoint(self._segment, record)
            self._warnings = ExportWarnings(self._checkpoint, self._warn)
        elif is_tick and self._closer is None:
            self._closer = start_worker(self._close_batches, self._warnings.stopped)
        self._unread_events += len(record.readings) if isinstance(record, Sample) else 1
        is_due = record.time_ns >= self._wake_at_ns if is_tick else is_urgent(record)
        if is_due or self._unread_events >= _EVENTS_PER_WAKE:
            self._unread_events = 0
            self._wake_closer.set()

    def finish(self, timeout_s: float) -> None:
        """Sends as much as the timeout allows, and leaves the rest for `flush`.

        Call it after appending End.
        """
        start_s = time.monotonic()
        self._deadline = start_s + timeout_s
        if self._closer is None:
            self._checkpoint.close_batch(NOTHING_TO_SEND, ())
        else:
            self._wake_closer.set()
            join_by([self._closer], self._deadline)
            self._await_senders()
        if self._checkpoint.delivery(exporting=True).has_unsent:
            self._warnings.left_unsent(self._deadline - start_s)
            self._mark_unwritten_as_lost()
        for sender, _ in self._senders:
            sender.client.abandon()
        self._segment.final_delivery = self._checkpoint.delivery(exporting=True)

    def _await_senders(self) -> None:
        """Waits for the last requests, but only briefly if the spool has everything."""
        if self._is_all_spooled():
            self._deadline = min(self._deadline, time.monotonic() + self._wait_with_spool_s())
        join_by(self._sender_threads, self._deadline)
        if self._is_all_spooled() and self._spool_goes_to_the_endpoint():
            self._checkpoint.mark_sent(list(self._checkpoint.owed("traces")), "traces")

    def _is_all_spooled(self) -> bool:
        return self._queue.has_spooled_all() if self._queue else False

    def _spool_goes_to_the_endpoint(self) -> bool:
        return self._queue.spool_goes_to_the_endpoint if self._queue else False

    def _wait_with_spool_s(self) -> float:
        if self._spool_goes_to_the_endpoint():
            return timeouts.LAST_EXPORT_TO_SPOOLS_RECEIVER_S
        return timeouts.LAST_EXPORT_WITH_SPOOL_S

    def _mark_unwritten_as_lost(self) -> None:
        """Marks the batches that were never written to disk as lost, because `flush` could not send them."""
        on_disk = Segment(self._segment.path)
        checkpoint = self._checkpoint

        def is_unwritten(position: int) -> bool:
            return not reaches(on_disk, checkpoint[position].first)

        written_count = bisect_left(range(len(checkpoint)), True, key=is_unwritten)
        for signal in SIGNALS:
            positions = list(checkpoint.owed(signal, written_count))
            if written_count:  # the job's span can still be made from the part that was written
                positions = [position for position in positions if not checkpoint[position].is_final]
            if positions:
                self._warnings.lost(positions, signal)

    def _close_batches(self) -> None:
        """The closing thread: starts the senders, then closes batches whenever it is woken."""
        from ci_gpu.export.queue import BatchQueue

        # Discard warnings here, because bad settings have already been reported.
        destinations = find_destinations(
            self._settings, self._environ, lambda _: None, metrics=self._run.wire.metrics
        )
        queue = BatchQueue(
            self._segment,
            self._run,
            self._checkpoint,
            destinations,
            self._warnings,
            owes_traces=destinations.takes_traces,
        )
        self._queue = queue
        for endpoint in destinations.endpoints:
            self._start_sender(queue, endpoint)
        while not self._all_closed:
            self._wake_closer.wait()
            self._wake_closer.clear()
            self._catch_up(queue)

    def _start_sender(self, queue: "BatchQueue", endpoint: "Endpoint") -> None:
        from ci_gpu.export.transport.client import Client

        sender = queue.sender(Client(endpoint, self._environ, self._clock), self._clock)
        wake = threading.Event()
        self._senders.append((sender, wake))
        thread = start_worker(partial(self._send_batches, sender, wake), self._warnings.stopped)
        self._sender_threads.append(thread)

    def _catch_up(self, queue: "BatchQueue") -> None:
        """Reads the new records, and hands the batches that they close to the senders and the spool."""
        is_ending = self._deadline < math.inf
        closed_count = len(self._checkpoint)
        queue.read_new()
        self._wake_at_ns = queue.closes_at_ns
        if is_ending:
            queue.close_final()
        if len(self._checkpoint) > closed_count:
            self._all_closed = is_ending
            for _, wake in self._senders:
                wake.set()
            queue.spool_owed()

    def _send_batches(self, sender: "RetrySender", wake: threading.Event) -> None:
        """A sending thread: sends batches as they become due, and retries all unsent batches at the end."""
        sender.client.warm_up()
        gc.freeze()  # The libraries stay loaded, and a full collection would spend 35 ms on their objects.
        while not self._all_closed:
            next_attempt_ns = sender.send_due()
            wake.wait(
                None if next_attempt_ns is None else (next_attempt_ns - self._clock.now_ns()) / NS_PER_S
            )
            wake.clear()
        sender.send_all(timeout_s=max(0, self._deadline - time.monotonic()))
