"""How far a segment's export has come: `run-0001.delivery`, beside `run-0001.jsonl`.

A line is a batch's bounds and the signals that it still owes, or the latest error. A signal that any line
gives as settled is settled, so several processes may append, and a lost line costs at most a resend. A batch
whose samples were gone before a receiver took them is lost: it counts as neither sent nor unsent.
"""

import contextlib
import os
import threading
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

from ci_gpu.model.errors import UserError
from ci_gpu.model.job import Delivery
from ci_gpu.model.records import RunStart
from ci_gpu.recording.codec import seal, unseal
from ci_gpu.recording.reader import Segment, read_lines

Signal = Literal["traces", "metrics"]
SIGNALS: tuple[Signal, ...] = ("traces", "metrics")
END_OF_TIME_NS = (1 << 63) - 1


class Batch(NamedTuple):
    """All that is needed, beside the recording, to build the same spans again."""

    first: int  # record numbers, both included
    last: int
    trace: int  # 0: the run's first trace
    trace_bytes: int  # that trace's size with this batch in it
    since_ns: int  # it carries the phases and tests that ended after this...
    until_ns: int  # ...and by this

    @property
    def is_final(self) -> bool:
        """If so, it carries the job span."""
        return self.until_ns == END_OF_TIME_NS


NO_BATCH = Batch(first=0, last=-1, trace=0, trace_bytes=0, since_ns=0, until_ns=0)
"""What comes before the first batch."""
NOTHING_TO_SEND = NO_BATCH._replace(until_ns=END_OF_TIME_NS)
"""The only batch of a run that had no devices."""


class Checkpoint:
    """Which batches are closed, and which sent. Any thread may use it.

    It is kept in arrays, a few dozen bytes a batch, since a run can last weeks.
    """

    def __init__(self, segment: Segment, run: RunStart) -> None:
        self.path = segment.path.removesuffix(".jsonl") + ".delivery"
        self.last_error: str | None = None
        self.disk_error: OSError | None = None  # set while the file is behind
        self._run_id = run.run_id
        self._wire = run.wire
        self._columns = [array("q") for _ in Batch._fields]
        self._owed = {signal: bytearray() for signal in SIGNALS}
        self._rejected_spans = array("q")
        self._lost: set[int] = set()  # positions
        self._read_bytes = 0
        self._lock = threading.RLock()
        self._read(new_batches=True)

    def __len__(self) -> int:
        return len(self._rejected_spans)

    def __getitem__(self, position: int) -> Batch:
        with self._lock:
            return Batch._make(column[position] for column in self._columns)

    @property
    def latest(self) -> Batch:
        return self[-1] if len(self) else NO_BATCH

    def owed(self, signal: Signal, start: int = 0) -> Iterator[int]:
        """The positions of the batches that owe this signal, oldest first."""
        while (position := self._owed[signal].find(1, start)) >= 0:
            yield position
            start = position + 1

    def close_batch(self, batch: Batch, signals: Iterable[Signal]) -> None:
        with self._lock:
            self._save([self._batch_line(self._merge(batch, list(signals), 0))])

    def mark_sent(self, positions: Iterable[int], signal: Signal, rejected_spans: int = 0) -> None:
        """These went in one request, of whose spans the receiver dropped `rejected_spans`."""
        with self._lock:
            lines = []
            for position in positions:
                self._owed[signal][position] = 0
                self._rejected_spans[position] += rejected_spans
                rejected_spans = 0
                lines.append(self._batch_line(position))
            self._save(lines)

    def mark_lost(self, positions: Iterable[int], signal: Signal) -> None:
        with self._lock:
            self._lost.update(positions := list(positions))
            self.mark_sent(positions, signal)

    @property
    def lost(self) -> int:
        with self._lock:
            return sum(not any(owed[position] for owed in self._owed.values()) for position in self._lost)

    def note_error(self, message: str) -> None:
        with self._lock:
            if message != self.last_error:
                self.last_error = message
                self._save([self._error_line()])

    def delivery(self, exporting: bool) -> Delivery:
        with self._lock:
            if self.latest == NOTHING_TO_SEND:
                return Delivery()
            is_open = (exporting or len(self) > 0) and not self.latest.is_final
            error = self.last_error if is_open or any(1 in owed for owed in self._owed.values()) else None
            if lost := self.lost:
                loss = f"the samples of {count_batches(lost)} were lost before they could be sent"
                error = f"{loss}; {error}" if error else loss
            main = self._counts("metrics" if self._wire.only_metrics else "traces", is_open)
            metrics = self._counts("metrics", is_open) if self._wire.metrics else (None, None)
            return Delivery(*main, sum(self._rejected_spans), error, *metrics)

    def _counts(self, signal: Signal, is_open: bool) -> tuple[int, int]:
        """Sent and unsent."""
        owed = self._owed[signal]
        return owed.count(0) - sum(not owed[position] for position in self._lost), owed.count(1) + is_open

    def refresh(self) -> None:
        """Learns which of its batches another process has sent."""
        self._read(new_batches=False)

    def _read(self, *, new_batches: bool) -> None:
        with self._lock, contextlib.suppress(OSError), open(self.path, "rb") as stream:
            stream.seek(self._read_bytes)
            for line in read_lines(stream):
                if line.endswith(b"\n"):
                    self._read_bytes = stream.tell()
                with contextlib.suppress(KeyError, OverflowError, TypeError, ValueError):
                    self._take_in(unseal(line) or {}, new_batches)

    def _take_in(self, fields: dict[str, Any], new_batches: bool) -> None:
        if fields["run"] != self._run_id:  # left by an earlier segment of the same name
            return
        if "error" in fields:
            self.last_error = str(fields["error"])
            return
        *numbers, rejected_spans = array("q", [fields[name] for name in (*Batch._fields, "rejected_spans")])
        batch = Batch._make(numbers)
        if new_batches or (len(self) and batch.first <= self.latest.first):
            position = self._merge(batch, list(fields["owed"]), rejected_spans)
            if fields.get("lost") and self[position][:2] == batch[:2]:
                self._lost.add(position)

    def _merge(self, batch: Batch, owed: list[Signal], rejected_spans: int) -> int:
        position = bisect_left(self._columns[0], batch.first)
        if position == len(self):
            self._fill_hole_before(batch, owed)
            position = self._append(batch, owed)
        elif self[position][:2] != batch[:2]:
            return position  # part of a hole that spans several batches, and is sent as one
        for signal in SIGNALS:
            self._owed[signal][position] &= signal in owed
        self._rejected_spans[position] = max(self._rejected_spans[position], rejected_spans)
        return position

    def _fill_hole_before(self, batch: Batch, owed: list[Signal]) -> None:
        """A batch whose line was damaged is whatever lies between its neighbours."""
        before = self.latest
        if batch.first > before.last + 1:
            hole = before._replace(first=before.last + 1, last=batch.first - 1)
            hole = hole._replace(since_ns=before.until_ns, until_ns=batch.since_ns)
            self._append(hole, ["traces", *owed])

    def _append(self, batch: Batch, owed: list[Signal]) -> int:
        for column, value in zip(self._columns, batch, strict=True):
            column.append(value)
        self._rejected_spans.append(0)
        for signal in SIGNALS:
            self._owed[signal].append(signal in owed)
        return len(self) - 1

    def _batch_line(self, position: int) -> bytes:
        owed = [signal for signal in SIGNALS if self._owed[signal][position]]
        state = {
            "owed": owed,
            "rejected_spans": self._rejected_spans[position],
            "lost": position in self._lost,
        }
        return seal({"run": self._run_id, **self[position]._asdict(), **state})

    def _error_line(self) -> bytes:
        return seal({"run": self._run_id, "error": self.last_error})

    def _all_lines(self) -> Iterator[bytes]:
        yield from map(self._batch_line, range(len(self)))
        if self.last_error:
            yield self._error_line()

    def _save(self, lines: Iterable[bytes]) -> None:
        """Writes everything again if the file has missed something, or was removed."""
        try:
            descriptor = os.open(self.path, os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            with open(descriptor, "ab") as stream:
                size = os.fstat(descriptor).st_size
                if size == 0:
                    self._read_bytes = 0
                elif os.pread(descriptor, 1, size - 1) != b"\n":
                    stream.write(b"\n")  # ends a torn line
                stream.writelines(self._all_lines() if size == 0 or self.disk_error else lines)
        except OSError as error:
            self.disk_error = error.with_traceback(None)
        else:
            self.disk_error = None


def reaches(segment: Segment, number: int) -> bool:
    """Whether it has this record or a later one."""
    try:
        return next(segment.entries(number), None) is not None
    except UserError:  # there is no file
        return False


def count_batches(number: int) -> str:
    return f"{number:,} {'batch' if number == 1 else 'batches'}"


def read_delivery(segment: Segment) -> Delivery:
    """What a run with somewhere to send has not yet put in a batch counts as one unsent batch."""
    if segment.final_delivery is not None:
        return segment.final_delivery
    run = segment.run()
    return Checkpoint(segment, run).delivery(run.wire.exporting) if run else Delivery()
