"""The rows of one looping nvidia-smi. Each is used once at most."""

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


class TimedRow(NamedTuple):
    """A row, and the times between which the tool read it."""

    cells: formats.Cells
    start_ns: int
    end_ns: int


class FieldRefused(SourceError):
    """Raised when the tool does not know one of the fields, and so answers for none."""

    def __init__(self, field: str) -> None:
        super().__init__(f"it does not know the field {field}")
        self.field = field


class SmiFeed:
    """Runs nvidia-smi in a loop, and hands out its newest rows.

    The tool's period is its pause plus its work, so it drifts against the ticks. It therefore runs at twice
    their rate, and a tick that still finds no row waits for one.
    """

    def __init__(
        self, tool: NvidiaSmi, fields: Sequence[str], indices: Sequence[int], pause_s: float, host: Host
    ) -> None:
        self.indices = indices
        self.fields = fields
        self._host = host
        self._pause_ns = round(pause_s * NS_PER_S)
        self._listened_ns = host.clock.now_ns()
        self._next_read_ns = dict.fromkeys(indices, self._listened_ns)  # each GPU's, at the earliest
        self._stream = tool.loop(fields, pause_s)
        self._rows: dict[int, TimedRow] = {}  # the unused ones, by index
        self._silent: set[int] = set()  # the GPUs that had no row at the last tick
        self._position = -1  # in `indices`, of the latest row's GPU
        self._last_notice = ""  # the tool prints its errors among its rows
        self._taken_s = time.monotonic()  # when rows were last handed out
        self._heard_s = self._taken_s  # when the latest row came

    def await_first_round(self, timeout_s: float) -> dict[int, formats.Cells]:
        """Waits for each GPU's first row, and returns them by index. They stay unused, for the first tick."""
        last_index = self.indices[-1]
        self._await_rows([last_index], timeout_s)
        if last_index not in self._rows and not self._host.is_ending():
            raise ToolTimeout(f"nvidia-smi did not answer within {timeout_s:g} s")
        self._taken_s = time.monotonic()
        return {index: row.cells for index, row in self._rows.items()}

    def has_begun(self) -> bool:
        """Whether every GPU has an unused row. It does not wait."""
        self._receive(0)
        return self._rows.keys() >= set(self.indices)

    def take(self, wanted: Collection[int]) -> dict[int, TimedRow]:
        """Waits briefly for the wanted GPUs, and returns the newest unused row of each GPU by its index."""
        if time.monotonic() - self._taken_s > _STALE_AFTER_S:
            self._drop_old_rows()
        timeout_s = min(tick_wait_s(self._host), max(0.85 * self._host.interval_s, 0.5))
        # Waiting again for one that stays silent would delay the others.
        answering = set(wanted) - self._silent
        self._await_rows(answering or wanted, timeout_s)
        rows = self._rows
        self._rows = {}
        self._taken_s = time.monotonic()
        self._silent = set(wanted) - rows.keys()
        if self._taken_s - self._heard_s > timeouts.TOOL_S:
            raise ToolTimeout(f"it has printed no row for {timeouts.TOOL_S:g} s")
        return rows

    def close(self) -> None:
        """Ends the tool."""
        self._stream.close()

    def _await_rows(self, wanted: Collection[int], timeout_s: float) -> None:
        self._receive(0)
        for wait_s in short_waits_s(self._host, timeout_s):
            if self._rows.keys() >= set(wanted):
                return
            self._receive(wait_s)

    def _drop_old_rows(self) -> None:
        """Discards the rows that piled up during a long pause.

        A full pipe stops the tool, which then finishes an old round as soon as there is room.
        """
        self._receive(0)
        time.sleep(0.02)
        self._receive(0)
        self._rows.clear()

    def _receive(self, wait_s: float) -> None:
        """Keeps the rows that have come, and raises a SourceError if the tool has ended."""
        status = self._stream.status
        lines = self._stream.lines(wait_s)
        since_ns = self._listened_ns
        self._listened_ns = self._host.clock.now_ns()
        for line in lines:
            if cells := formats.parse_row(line, self.fields):
                self._keep(cells, since_ns)
            elif line.strip():
                self._last_notice = line
        if status is not None:
            refused = formats.refused_field(self._last_notice + self._stream.stderr)
            if refused is not None and refused in self.fields[1:]:
                raise FieldRefused(refused)
            complaint = ToolOutput(status, self._last_notice, self._stream.stderr).complaint()
            raise SourceError(f"it ended with status {status}: {complaint}")

    def _keep(self, cells: formats.Cells, since_ns: int) -> None:
        """Keeps a row that came after `since_ns`, with the times between which the tool must have read it."""
        cell = cells["index"]
        if whole(cell) in self.indices:
            self._position = self.indices.index(int(cell))
        elif formats.status_of(cell):
            # A lost GPU has no index, only its place in the round. That is enough for a status, not a figure.
            self._position = (self._position + 1) % len(self.indices)
            cells = dict.fromkeys(formats.MAIN_FIELDS, cell)
        else:
            return
        index = self.indices[self._position]
        start_ns = min(self._next_read_ns[index], self._listened_ns)
        # The tool pauses before it reads this GPU again.
        self._next_read_ns[index] = max(start_ns, since_ns) + self._pause_ns
        self._rows[index] = TimedRow(cells, start_ns, self._listened_ns)
        self._heard_s = time.monotonic()
