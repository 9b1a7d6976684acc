"""Reads `xpu-smi dump`, which periodically prints a line for each card or for each tile."""

import time
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import chain

from ci_gpu.devices.common import quantities
from ci_gpu.devices.common.documents import split_csv
from ci_gpu.devices.common.rows import UnknownLayout
from ci_gpu.devices.common.tools import LineStream, ToolOutput, ToolTimeout
from ci_gpu.devices.source import MetricValues, SourceError
from ci_gpu.model.metrics import Reading
from ci_gpu.model.units import NS_PER_S
from ci_gpu.settings import timeouts
from ci_gpu.system.clock import Clock

METRICS = "0,1,2,3,18"  # the tool's ids for utilization, power, clock, temperature and used memory
_SECOND_LINE_PERIODS = 1.5  # how many dump periods `await_load` waits for a second line
_COLUMNS = {
    "gpu utilization (%)": ("utilization", quantities.percent),
    "average % utilization of all gpu engines": ("utilization", quantities.percent),
    "gpu power (w)": ("power_w", quantities.watts),
    "gpu frequency (mhz)": ("clock_mhz", quantities.megahertz),
    "gpu core temperature (celsius degree)": ("temperature_c", quantities.celsius),
    "gpu memory used (mib)": ("memory_used_bytes", quantities.size_bytes),
    # The headings since xpu-smi 2.0.
    "utilization.gpu (%)": ("utilization", quantities.percent),
    "power.draw (w)": ("power_w", quantities.watts),
    "clocks.current.graphics (mhz)": ("clock_mhz", quantities.megahertz),
    "temperature.gpu (c)": ("temperature_c", quantities.celsius),
    "memory.used (mib)": ("memory_used_bytes", quantities.size_bytes),
}

CardAndTile = tuple[int, int | None]  # (card number, tile number); the tile is None in a dump of cards


class DumpParser:
    """Parses a dump's CSV lines, using the most recent header line for the column names."""

    def __init__(self, of_tiles: bool = False) -> None:
        self._of_tiles = of_tiles
        self._header: list[str] = []

    def parse(self, lines: Sequence[str]) -> dict[CardAndTile, Reading]:
        """Returns the latest reading in these lines for each card or tile."""
        latest = {}
        for line in lines:
            cells = split_csv(line.lower())
            if "deviceid" in cells:
                self._set_header(cells)
            elif len(cells) == len(self._header):
                record = dict(zip(self._header, cells, strict=True))
                number = quantities.whole(record["deviceid"])
                if number is not None:
                    latest[number, quantities.whole(record.get("tileid"))] = _reading(record)
        return latest

    def _set_header(self, cells: list[str]) -> None:
        if _COLUMNS.keys().isdisjoint(cells):
            raise UnknownLayout("no known column in its dump")
        if ("tileid" in cells) != self._of_tiles:
            raise UnknownLayout(f"its dump is not one of {'tiles' if self._of_tiles else 'cards'}")
        self._header = cells


def _reading(record: dict[str, str]) -> Reading:
    metrics: MetricValues = {}
    for heading, (field, parse) in _COLUMNS.items():
        if heading in record:
            metrics[field] = parse(record[heading])
    return Reading(uuid="", **metrics)


class RunningDump:
    """A running `xpu-smi dump`. Each line is used at most once."""

    def __init__(self, stream: LineStream, clock: Clock, of_tiles: bool, period_s: int) -> None:
        self._stream = stream
        self._clock = clock
        self._parser = DumpParser(of_tiles)
        self._period_ns = period_s * NS_PER_S
        self._silence_limit_s = timeouts.TOOL_S + period_s
        self._pipe_read_ns = clock.now_ns()  # when the pipe was last read
        self._last_line_s = time.monotonic()  # when the last line with figures arrived
        self._unused: dict[CardAndTile, Reading] = {}
        self._line_counts = Counter[CardAndTile]()
        self._last_lines: list[str] = []

    def await_first_line(self) -> None:
        """Waits for a line with figures, and raises a SourceError if the dump ends or stays silent."""
        while not self._unused:
            self._receive(self._silence_limit_s)

    def await_load(self) -> None:
        """Waits for a card's second line, if its first line has no utilization."""
        deadline = time.monotonic() + _SECOND_LINE_PERIODS * self._period_ns / NS_PER_S
        while any(map(self._first_line_lacks_load, self._unused)):
            left_s = deadline - time.monotonic()
            if left_s <= 0 or not self._receive(left_s):
                return

    def _first_line_lacks_load(self, key: CardAndTile) -> bool:
        return self._line_counts[key] < 2 and self._unused[key].utilization is None

    def take(self, keys: Collection[CardAndTile], waits_s: Iterator[float]) -> dict[CardAndTile, Reading]:
        """Returns the unused readings, once every requested card or tile has one or the waits run out."""
        for wait_s in chain([0.0], waits_s):
            is_running = self._receive(wait_s)
            if not is_running or self._unused.keys() >= set(keys):
                break
        latest = self._unused
        self._unused = {}
        return latest

    def _receive(self, wait_s: float) -> bool:
        """Saves the lines that have arrived, and returns whether the dump is still running.

        If no unused line is left, raises a SourceError when the dump has exited or has been silent for too
        long.
        """
        status = self._stream.status
        lines = self._stream.lines(wait_s)
        if lines:
            self._last_lines = lines
        since_ns = self._pipe_read_ns
        self._pipe_read_ns = self._clock.now_ns()
        # A new line was printed after the previous read of the pipe, and within the last dump period.
        start_ns = max(since_ns, self._pipe_read_ns - self._period_ns)
        for text in lines:
            for key, line in self._parser.parse([text]).items():
                self._keep(key, line, start_ns)
        if self._unused:
            return status is None
        if status is not None:
            reason = ToolOutput(status, "\n".join(self._last_lines), self._stream.stderr).complaint()
            raise SourceError(f"xpu-smi dump exited with {status}: {reason}")
        if time.monotonic() - self._last_line_s > self._silence_limit_s:
            raise ToolTimeout(f"xpu-smi dump gave no known line for {self._silence_limit_s:g} s")
        return True

    def _keep(self, key: CardAndTile, line: Reading, start_ns: int) -> None:
        """Saves the newest line for a card or tile.

        If the new line has no utilization but the unused earlier line does, only the memory is updated.
        """
        earlier = self._unused.get(key, line)
        if earlier.utilization is not None and line.utilization is None:
            line = earlier._replace(memory_used_bytes=line.memory_used_bytes)
        self._unused[key] = line._replace(read_start_ns=start_ns, read_end_ns=self._pipe_read_ns)
        self._line_counts[key] += 1
        self._last_line_s = time.monotonic()

    def close(self) -> None:
        """Ends the tool."""
        self._stream.close()
