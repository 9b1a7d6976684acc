"""`xpu-smi dump`, which keeps printing a line for each card, or for each tile."""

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
_SECOND_LINE_PERIODS = 1.5
_COLUMNS = {
    "gpu utilization (%)": ("utilization", quantities.percent),
    "average % utilization of all gpu engines": ("utilization", quantities.percent),
    "gpu power (w)": ("power_w", quantities.watts),
    "gpu frequency (mhz)": ("clock_mhz", quantities.megahertz),
    "gpu core temperature (celsius degree)": ("temperature_c", quantities.celsius),
    "gpu memory used (mib)": ("memory_used_bytes", quantities.size_bytes),
    # From 2.0.
    "utilization.gpu (%)": ("utilization", quantities.percent),
    "power.draw (w)": ("power_w", quantities.watts),
    "clocks.current.graphics (mhz)": ("clock_mhz", quantities.megahertz),
    "temperature.gpu (c)": ("temperature_c", quantities.celsius),
    "memory.used (mib)": ("memory_used_bytes", quantities.size_bytes),
}

Place = tuple[int, int | None]  # the card's number, and the tile's in a dump of tiles


class DumpParser:
    """Reads a dump's CSV lines by the latest header among them."""

    def __init__(self, of_tiles: bool = False) -> None:
        self._of_tiles = of_tiles
        self._header: list[str] = []

    def parse(self, lines: Sequence[str]) -> dict[Place, Reading]:
        """Returns the reading in the last of these lines for each card or tile."""
        latest = {}
        for line in lines:
            cells = split_csv(line.lower())
            if "deviceid" in cells:
                self._take_header(cells)
            elif len(cells) == len(self._header):
                record = dict(zip(self._header, cells, strict=True))
                number = quantities.whole(record["deviceid"])
                if number is not None:
                    latest[number, quantities.whole(record.get("tileid"))] = _reading(record)
        return latest

    def _take_header(self, cells: list[str]) -> None:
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


class Dump:
    """One running dump, whose lines are each used once."""

    def __init__(self, stream: LineStream, clock: Clock, of_tiles: bool, every_s: int) -> None:
        self._stream = stream
        self._clock = clock
        self._parser = DumpParser(of_tiles)
        self._period_ns = every_s * NS_PER_S
        self._silence_limit_s = timeouts.TOOL_S + every_s
        self._listened_ns = clock.now_ns()
        self._heard_s = time.monotonic()
        self._unused: dict[Place, Reading] = {}
        self._line_counts = Counter[Place]()
        self._last_lines: list[str] = []

    def await_first_line(self) -> None:
        """Waits for a line with figures, and raises a SourceError if the dump ends or stays silent."""
        while not self._unused:
            self._listen(self._silence_limit_s)

    def await_load(self) -> None:
        """Waits for a card's second line, if its first lacks the load."""
        deadline = time.monotonic() + _SECOND_LINE_PERIODS * self._period_ns / NS_PER_S
        while any(map(self._first_line_lacks_load, self._unused)):
            left_s = deadline - time.monotonic()
            if left_s <= 0 or not self._listen(left_s):
                return

    def _first_line_lacks_load(self, place: Place) -> bool:
        return self._line_counts[place] < 2 and self._unused[place].utilization is None

    def take(self, places: Collection[Place], waits_s: Iterator[float]) -> dict[Place, Reading]:
        """Returns the unused lines, once each of the places has one or the waits are used up."""
        for wait_s in chain([0.0], waits_s):
            is_running = self._listen(wait_s)
            if not is_running or self._unused.keys() >= set(places):
                break
        latest = self._unused
        self._unused = {}
        return latest

    def _listen(self, wait_s: float) -> bool:
        """Keeps the lines that have come, and returns whether the dump is still running.

        Its end, or a long silence, is an error once no line is left to use.
        """
        status = self._stream.status
        lines = self._stream.lines(wait_s)
        if lines:
            self._last_lines = lines
        since_ns = self._listened_ns
        self._listened_ns = self._clock.now_ns()
        # A line is no older than the last look into the pipe, nor than the dump's period.
        start_ns = max(since_ns, self._listened_ns - self._period_ns)
        for text in lines:
            for place, line in self._parser.parse([text]).items():
                self._keep(place, line, start_ns)
        if self._unused:
            return status is None
        if status is not None:
            reason = ToolOutput(status, "\n".join(self._last_lines), self._stream.stderr).complaint()
            raise SourceError(f"xpu-smi dump exited with {status}: {reason}")
        if time.monotonic() - self._heard_s > self._silence_limit_s:
            raise ToolTimeout(f"xpu-smi dump gave no known line for {self._silence_limit_s:g} s")
        return True

    def _keep(self, place: Place, line: Reading, start_ns: int) -> None:
        """Keeps a place's newest line. One that has no load updates only the memory of one that has."""
        earlier = self._unused.get(place, line)
        if earlier.utilization is not None and line.utilization is None:
            line = earlier._replace(memory_used_bytes=line.memory_used_bytes)
        self._unused[place] = line._replace(read_start_ns=start_ns, read_end_ns=self._listened_ns)
        self._line_counts[place] += 1
        self._heard_s = time.monotonic()

    def close(self) -> None:
        """Ends the tool."""
        self._stream.close()
