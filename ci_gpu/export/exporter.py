"""The export of a run that is still being sampled.

One thread closes batches and spools them, and one per signal sends them, so that a receiver that hangs
holds up neither sampling nor the checkpoint. They read the recording, and import all that is heavy.
"""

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
from ci_gpu.model.records import Gap, Record, RunStart, Sample, is_cancel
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

_EVENTS_PER_WAKE = 512  # well under what fills a batch


class Exporter:
    """Is told of each record, and never holds up the thread that tells it."""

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
        self._closer: threading.Thread | None = None
        self._senders: list[tuple[RetrySender, threading.Event]] = []
        self._threads: list[threading.Thread] = []
        self._deadline = math.inf  # on the monotonic clock; set by `finish`
        self._all_closed = False
        self._queue: BatchQueue | None = None

    def notice(self, record: Record) -> None:
        """For the sampling thread, after each append, Run first. It never waits."""
        is_tick = isinstance(record, Sample | Gap)
        if isinstance(record, RunStart):
            self._run = record
            self._checkpoint = Checkpoint(self._segment, record)
            self._warnings = ExportWarnings(self._checkpoint, self._warn)
        elif is_tick and self._closer is None:
            self._closer = start_worker(self._close_batches, self._warnings.stopped)
        self._unread_events += len(record.readings) if isinstance(record, Sample) else 1
        is_due = record.time_ns >= self._wake_at_ns if is_tick else is_cancel(record)
        if is_due or self._unread_events >= _EVENTS_PER_WAKE:
            self._unread_events = 0
            self._wake_closer.set()

    def finish(self, timeout_s: float) -> None:
        """After End is appended. Sends what it can in the time, and leaves the rest for `flush`."""
        start_s = time.monotonic()
        self._deadline = start_s + timeout_s
        if self._closer is None:
            self._checkpoint.close_batch(NOTHING_TO_SEND, ())
        else:
            self._wake_closer.set()
            join_by([self._closer], self._deadline)
            self._await_senders()
        if self._checkpoint.delivery(exporting=True).is_owing:
            self._warnings.left_unsent(self._deadline - start_s)
            self._give_up_unwritten()
        for sender, _ in self._senders:
            sender.client.abandon()
        self._segment.final_delivery = self._checkpoint.delivery(exporting=True)

    def _await_senders(self) -> None:
        queue = self._queue
        if queue and queue.has_spooled_all():
            is_same = queue.spool_goes_to_the_endpoint
            timeout_s = (
                timeouts.LAST_EXPORT_TO_SPOOLS_RECEIVER_S if is_same else timeouts.LAST_EXPORT_WITH_SPOOL_S
            )
            self._deadline = min(self._deadline, time.monotonic() + timeout_s)
        join_by(self._threads, self._deadline)
        if queue and queue.has_spooled_all() and queue.spool_goes_to_the_endpoint:
            self._checkpoint.mark_sent(list(self._checkpoint.owed("traces")), "traces")

    def _give_up_unwritten(self) -> None:
        """Records that the disk has not taken end with this process, so no `flush` can send them."""
        on_disk = Segment(self._segment.path)
        checkpoint = self._checkpoint
        written = bisect_left(
            range(len(checkpoint)), True, key=lambda at: not reaches(on_disk, checkpoint[at].first)
        )
        for signal in SIGNALS:
            # The job span can still be made from the part that was written.
            owed = checkpoint.owed(signal, written)
            if positions := [at for at in owed if not (written and checkpoint[at].is_final)]:
                self._warnings.lost(positions, signal)

    def _close_batches(self) -> None:
        from ci_gpu.export.queue import BatchQueue

        # The user has already been told of bad settings.
        destinations = find_destinations(
            self._settings, self._environ, lambda _: None, metrics=self._run.wire.metrics
        )
        has_traces = bool(destinations.traces or destinations.spool_dir)
        queue = self._queue = BatchQueue(
            self._segment, self._run, self._checkpoint, destinations, self._warnings, owes_traces=has_traces
        )
        for endpoint in destinations.endpoints:
            from ci_gpu.export.transport.client import Client

            sender = queue.sender(Client(endpoint, self._environ, self._clock), self._clock)
            self._senders.append((sender, wake := threading.Event()))
            self._threads.append(
                start_worker(partial(self._send_batches, sender, wake), self._warnings.stopped)
            )
        while not self._all_closed:
            self._wake_closer.wait()
            self._wake_closer.clear()
            self._catch_up(queue)

    def _catch_up(self, queue: "BatchQueue") -> None:
        is_ending = self._deadline < math.inf
        closed = len(self._checkpoint)
        queue.read_new()
        self._wake_at_ns = queue.closes_at_ns
        if is_ending:
            queue.close_final()
        if len(self._checkpoint) > closed:
            self._all_closed = is_ending
            for _, wake in self._senders:
                wake.set()
            queue.spool_owed()

    def _send_batches(self, sender: "RetrySender", wake: threading.Event) -> None:
        sender.client.warm_up()
        while not self._all_closed:
            again_ns = sender.send_due()
            wake.wait(None if again_ns is None else (again_ns - self._clock.now_ns()) / NS_PER_S)
            wake.clear()
        sender.send_all(timeout_s=max(0, self._deadline - time.monotonic()))
