"""Tracks a segment's export progress, in `run-0001.delivery` beside `run-0001.jsonl`.

Each line holds either a batch's bounds and its unsent signals, or the latest error. Once any line marks a
signal as sent, it stays sent. Several processes can therefore append, and a lost line causes at most a
resend. A batch whose samples were gone before a receiver accepted them is "lost", and counts as neither sent
nor unsent.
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
    """A range of records that are sent together. The same spans can be rebuilt from it and the recording."""

    first: int  # `first` and `last` are record numbers, both inclusive.
    last: int
    trace: int  # The index of the batch's trace within the run, from 0.
    trace_bytes: int  # The size of that trace, including this batch.
    # The batch carries the phases and tests that ended after `since_ns`, up to and including `until_ns`.
    since_ns: int
    until_ns: int

    @property
    def is_final(self) -> bool:
        """Whether it is the run's last batch, which carries the job's span."""
        return self.until_ns == END_OF_TIME_NS


NO_BATCH = Batch(first=0, last=-1, trace=0, trace_bytes=0, since_ns=0, until_ns=0)
"""A placeholder that precedes the first batch."""
NOTHING_TO_SEND = NO_BATCH._replace(until_ns=END_OF_TIME_NS)
"""The only batch of a run that had no devices."""


class Checkpoint:
    """A segment's batches, indexed by position, and their delivery state. It is thread-safe.

    The state is stored in arrays, at a few dozen bytes per batch, because a run can last weeks.
    """

    def __init__(self, segment: Segment, run: RunStart) -> None:
        self.path = segment.path.removesuffix(".jsonl") + ".delivery"
        self.last_error: str | None = None
        self.disk_error: OSError | None = None  # Set while a failed write has left the file out of date.
        self._run_id = run.run_id
        self._wire = run.wire
        self._columns = [array("q") for _ in Batch._fields]
        self._owed = {signal: bytearray() for signal in SIGNALS}  # 1 for each batch that is unsent
        self._rejected_spans = array("q")
        self._lost: set[int] = set()  # The positions of the lost batches.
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
        """The newest batch, or `NO_BATCH`."""
        return self[-1] if len(self) else NO_BATCH

    def owed(self, signal: Signal, start: int = 0) -> Iterator[int]:
        """Yields the positions of the batches that have yet to be sent as this signal, oldest first."""
        while (position := self._owed[signal].find(1, start)) >= 0:
            yield position
            start = position + 1

    def close_batch(self, batch: Batch, signals: Iterable[Signal]) -> None:
        """Adds a new batch, which is to be sent as these signals."""
        with self._lock:
            position = self._merge(batch, list(signals), rejected_spans=0)
            self._save([self._batch_line(position)])

    def mark_sent(self, positions: Iterable[int], signal: Signal, rejected_spans: int = 0) -> None:
        """Marks these batches as sent in one request, of which the receiver dropped `rejected_spans`."""
        with self._lock:
            lines = []
            for position in positions:
                self._owed[signal][position] = 0
                self._rejected_spans[position] += rejected_spans
                rejected_spans = 0  # Attribute all rejected spans to the first batch.
                lines.append(self._batch_line(position))
            self._save(lines)

    def mark_lost(self, positions: Iterable[int], signal: Signal) -> None:
        """Notes that these batches can never be sent, because their samples are gone."""
        with self._lock:
            positions = list(positions)
            self._lost.update(positions)
            self.mark_sent(positions, signal)

    def note_error(self, message: str) -> None:
        """Stores the reason why the latest request failed."""
        with self._lock:
            if message != self.last_error:
                self.last_error = message
                self._save([self._error_line()])

    def delivery(self, exporting: bool) -> Delivery:
        """Summarizes what was sent.

        If the run is `exporting`, unbatched records count as one unsent batch.
        """
        with self._lock:
            if self.latest == NOTHING_TO_SEND:
                return Delivery()
            has_begun = exporting or len(self) > 0
            has_open_batch = has_begun and not self.latest.is_final
            sent, unsent = self._counts("metrics" if self._wire.only_metrics else "traces", has_open_batch)
            delivery = Delivery(sent, unsent, sum(self._rejected_spans), self._problem(has_open_batch))
            if not self._wire.metrics:
                return delivery
            metrics_sent, metrics_unsent = self._counts("metrics", has_open_batch)
            return delivery._replace(metrics_sent=metrics_sent, metrics_unsent=metrics_unsent)

    def _counts(self, signal: Signal, has_open_batch: bool) -> tuple[int, int]:
        """Returns how many batches have and have not been sent as this signal."""
        owed = self._owed[signal]
        lost_count = sum(not owed[position] for position in self._lost)
        return owed.count(0) - lost_count, owed.count(1) + int(has_open_batch)

    def _problem(self, has_open_batch: bool) -> str | None:
        """Describes any lost batches, and the last error if anything is still unsent."""
        problems = []
        if lost_count := sum(not self._owed_signals(position) for position in self._lost):
            problems.append(f"the samples of {count_batches(lost_count)} were lost before they could be sent")
        has_unsent = has_open_batch or any(1 in owed for owed in self._owed.values())
        if has_unsent and self.last_error:
            problems.append(self.last_error)
        return "; ".join(problems) if problems else None

    def _owed_signals(self, position: int) -> list[Signal]:
        return [signal for signal in SIGNALS if self._owed[signal][position]]

    def refresh(self) -> None:
        """Rereads the file to learn which known batches another process has sent."""
        self._read(new_batches=False)

    def _read(self, *, new_batches: bool) -> None:
        """Reads the lines that have been added to the file since the last time."""
        with self._lock, contextlib.suppress(OSError), open(self.path, "rb") as stream:
            stream.seek(self._read_bytes)
            for line in read_lines(stream):
                if line.endswith(b"\n"):
                    self._read_bytes = stream.tell()
                if fields := unseal(line):
                    with contextlib.suppress(KeyError, OverflowError, TypeError, ValueError):
                        self._apply_line(fields, new_batches)

    def _apply_line(self, fields: dict[str, Any], new_batches: bool) -> None:
        """Applies one line of the file. A line about an unknown batch is ignored unless `new_batches`."""
        if fields["run"] != self._run_id:  # left by an earlier segment of the same name
            return
        if "error" in fields:
            self.last_error = str(fields["error"])
            return
        # Building an array validates the values: it accepts only 64-bit integers.
        *numbers, rejected_spans = array("q", [fields[name] for name in (*Batch._fields, "rejected_spans")])
        batch = Batch._make(numbers)
        is_known = len(self) > 0 and batch.first <= self.latest.first
        if not is_known and not new_batches:
            return
        position = self._merge(batch, list(fields["owed"]), rejected_spans)
        if fields.get("lost") and self._is_stored_at(position, batch):
            self._lost.add(position)

    def _is_stored_at(self, position: int, batch: Batch) -> bool:
        """Whether the batch stored at `position` covers the same records as `batch`."""
        known = self[position]
        return (known.first, known.last) == (batch.first, batch.last)

    def _merge(self, batch: Batch, owed: list[Signal], rejected_spans: int) -> int:
        """Adds a batch, or updates it if it is known. Returns its position."""
        position = bisect_left(self._columns[0], batch.first)
        if position == len(self):
            self._fill_hole_before(batch, owed)
            position = self._append(batch, owed)
        elif not self._is_stored_at(position, batch):
            return position  # The batch lies within a filled hole, which is sent as a single batch.
        for signal in SIGNALS:
            if signal not in owed:
                self._owed[signal][position] = 0
        self._rejected_spans[position] = max(self._rejected_spans[position], rejected_spans)
        return position

    def _fill_hole_before(self, batch: Batch, owed: list[Signal]) -> None:
        """Adds a batch for any earlier records that are in no batch, as happens when a line was damaged."""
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
        state = {
            "owed": self._owed_signals(position),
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
        """Appends lines to the file. If the file was removed or a write has failed, it writes all lines."""
        try:
            descriptor = os.open(self.path, os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            with open(descriptor, "ab") as stream:
                size = os.fstat(descriptor).st_size
                if size == 0:
                    self._read_bytes = 0
                elif os.pread(descriptor, 1, size - 1) != b"\n":
                    stream.write(b"\n")  # ends a torn line
                is_behind = size == 0 or self.disk_error is not None
                stream.writelines(self._all_lines() if is_behind else lines)
        except OSError as error:
            self.disk_error = error.with_traceback(None)
        else:
            self.disk_error = None


def reaches(segment: Segment, number: int) -> bool:
    """Whether a segment has the record of this number, or a later one."""
    try:
        return next(segment.entries(number), None) is not None
    except UserError:  # there is no file
        return False


def count_batches(number: int) -> str:
    """Formats a number of batches, as in "1 batch"."""
    noun = "batch" if number == 1 else "batches"
    return f"{number:,} {noun}"


def read_delivery(segment: Segment) -> Delivery:
    """Returns how much of a segment has been sent, according to its checkpoint."""
    if segment.final_delivery is not None:
        return segment.final_delivery
    run = segment.run()
    return Checkpoint(segment, run).delivery(run.wire.exporting) if run else Delivery()
