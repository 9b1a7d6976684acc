"""Reads the rows of a looping nvidia-smi. Each row is used at most once."""

import time
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ci_gpu.devices.common.quantities import whole
from ci_gpu.devices.common.tools import ToolOutput, ToolTimeout, short_waits_s, tick_wait_s
from ci_gpu.devices.host import Host
from ci_gpu.devices.nvidia.smi import formats
from ci_gpu.devices.nvidia.smi.tool import NvidiaSmi
from ci_gpu.devices.source import SourceError
from ci_gpu.model.units import NS_PER_S
from ci_gpu.settings import timeouts

_STALE_AFTER_S = 4.0
_WAIT_SHARE = 0.85  # of the interval, so that the wait for rows ends before the next tick
_LEAST_WAIT_S = 0.5


class TimedRow(NamedTuple):
    """A row, and the time range in which the tool read it."""

    cells: formats.Cells
    start_ns: int
    end_ns: int


class FieldRefused(SourceError):
    """Raised when the tool rejects one of the fields, which fails the whole query."""

    def __init__(self, field: str) -> None:
        super().__init__(f"it does not know the field {field}")
        self.field = field


class SmiFeed:
    """Runs nvidia-smi in loop mode, and returns its newest rows.

    The tool's period is its pause plus its working time, so it drifts relative to the ticks. To compensate,
    the tool runs at twice the tick rate, and a tick that still finds no row waits for one.
    """

    def __init__(
        self, tool: NvidiaSmi, fields: Sequence[str], indices: Sequence[int], pause_s: float, host: Host
    ) -> None:
        self.indices = indices
        self.fields = fields
        self._host = host
        self._pause_ns = round(pause_s * NS_PER_S)
        self._pipe_read_ns = host.clock.now_ns()  # when the pipe was last read
        # The earliest time at which the tool can next read each GPU.
        self._next_read_ns = dict.fromkeys(indices, self._pipe_read_ns)
        self._stream = tool.loop(fields, pause_s)
        self._rows: dict[int, TimedRow] = {}  # the unused rows, by GPU index
        self._silent: set[int] = set()  # the GPUs that had no row at the last tick
        self._position = -1  # the position in `indices` of the latest row's GPU
        self._last_notice = ""  # the last line that was not a row, which may be an error message
        self._taken_s = time.monotonic()  # when rows were last handed out
        self._last_row_s = self._taken_s  # when the latest row came

    def await_first_round(self, timeout_s: float) -> dict[int, formats.Cells]:
        """Waits for each GPU's first row, and returns the rows by index. The first tick also gets them."""
        last_index = self.indices[-1]
        self._await_rows([last_index], timeout_s)
        if last_index not in self._rows and not self._host.is_ending():
            raise ToolTimeout(f"nvidia-smi did not answer within {timeout_s:g} s")
        self._taken_s = time.monotonic()
        return {index: row.cells for index, row in self._rows.items()}

    def has_row_for_every_gpu(self) -> bool:
        """Whether every GPU has an unused row. It does not wait."""
        self._receive(0)
        return self._rows.keys() >= set(self.indices)

    def take(self, wanted: Collection[int]) -> dict[int, TimedRow]:
        """Waits briefly for the wanted GPUs, and returns the newest unused row of each GPU by its index."""
        if time.monotonic() - self._taken_s > _STALE_AFTER_S:
            self._drop_old_rows()
        timeout_s = min(tick_wait_s(self._host), max(_WAIT_SHARE * self._host.interval_s, _LEAST_WAIT_S))
        # Do not wait for GPUs that were silent at the last tick, as that would delay the others.
        answering = set(wanted) - self._silent
        self._await_rows(answering or wanted, timeout_s)
        rows = self._rows
        self._rows = {}
        self._taken_s = time.monotonic()
        self._silent = set(wanted) - rows.keys()
        if self._taken_s - self._last_row_s > timeouts.TOOL_S:
            raise ToolTimeout(f"it has printed no row for {timeouts.TOOL_S:g} s")
        return rows

    def close(self) -> None:
        """Stops the tool."""
        self._stream.close()

    def _await_rows(self, wanted: Collection[int], timeout_s: float) -> None:
        self._receive(0)
        for wait_s in short_waits_s(self._host, timeout_s):
            if self._rows.keys() >= set(wanted):
                return
            self._receive(wait_s)

    def _drop_old_rows(self) -> None:
        """Discards the rows that piled up during a long pause.

        A full pipe blocks the tool, which finishes printing its old round as soon as the pipe is drained. So
        the pipe is drained twice.
        """
        self._receive(0)
        time.sleep(0.02)
        self._receive(0)
        self._rows.clear()

    def _receive(self, wait_s: float) -> None:
        """Saves the rows that have arrived, and raises a SourceError if the tool has exited."""
        status = self._stream.status
        lines = self._stream.lines(wait_s)
        since_ns = self._pipe_read_ns
        self._pipe_read_ns = self._host.clock.now_ns()
        for line in lines:
            if cells := formats.parse_row(line, self.fields):
                self._keep(cells, since_ns)
            elif line.strip():
                self._last_notice = line
        if status is not None:
            refused = formats.refused_field(self._last_notice + self._stream.stderr)
            if refused is not None and refused in self.fields[1:]:  # the first, `index`, cannot be dropped
                raise FieldRefused(refused)
            complaint = ToolOutput(status, self._last_notice, self._stream.stderr).complaint()
            raise SourceError(f"it ended with status {status}: {complaint}")

    def _keep(self, cells: formats.Cells, since_ns: int) -> None:
        """Saves a row that arrived after `since_ns`, with the time range in which the tool read it."""
        cell = cells["index"]
        if whole(cell) in self.indices:
            self._position = self.indices.index(int(cell))
        elif formats.status_of(cell):
            # A lost GPU's row has no index, so infer the GPU from the row order. That guess is good enough
            # for a status, but not for figures, so every field gets the status text.
            self._position = (self._position + 1) % len(self.indices)
            cells = dict.fromkeys(formats.MAIN_FIELDS, cell)
        else:
            return
        index = self.indices[self._position]
        # The tool read the row between the earliest time that it could have, and our read of the pipe.
        start_ns = min(self._next_read_ns[index], self._pipe_read_ns)
        # The tool pauses before it reads this GPU again.
        self._next_read_ns[index] = max(start_ns, since_ns) + self._pause_ns
        self._rows[index] = TimedRow(cells, start_ns, self._pipe_read_ns)
        self._last_row_s = time.monotonic()
