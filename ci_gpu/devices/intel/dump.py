"""`xpu-smi dump`, which keeps printing a line for each card, or for each tile."""

import time
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from ci_gpu.devices.common import quantities
from ci_gpu.devices.common.documents import split_csv
from ci_gpu.devices.common.rows import UnknownLayout
from ci_gpu.devices.common.tools import LineStream, Output, ToolTimeout
from ci_gpu.devices.source import SourceError
from ci_gpu.model.metrics import Reading
from ci_gpu.model.units import NS_PER_S
from ci_gpu.settings import timeouts
from ci_gpu.system.clock import Clock

METRICS = "0,1,2,3,18"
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
    """Reads the lines by their header."""

    def __init__(self, of_tiles: bool = False) -> None:
        self._of_tiles = of_tiles
        self._header: list[str] = []

    def parse(self, lines: Sequence[str]) -> dict[Place, Reading]:
        """The last line of each place."""
        latest = {}
        for cells in map(split_csv, map(str.lower, lines)):
            if "deviceid" in cells:
                if _COLUMNS.keys().isdisjoint(cells):
                    raise UnknownLayout("no known column in its dump")
                if ("tileid" in cells) != self._of_tiles:
                    raise UnknownLayout(f"its dump is not one of {'tiles' if self._of_tiles else 'cards'}")
                self._header = cells
            elif len(cells) == len(self._header):
                record = dict(zip(self._header, cells, strict=True))
                if (number := quantities.whole(record["deviceid"])) is not None:
                    found: dict[str, Any] = {
                        field: parse(record[title])
                        for title, (field, parse) in _COLUMNS.items()
                        if title in record
                    }
                    latest[number, quantities.whole(record.get("tileid"))] = Reading("", **found)
        return latest


class Dump:
    """One running dump, whose lines are each used once."""

    def __init__(self, stream: LineStream, clock: Clock, of_tiles: bool, every_s: int) -> None:
        self._stream, self._clock, self._parser = stream, clock, DumpParser(of_tiles)
        self._period_ns = every_s * NS_PER_S
        self._silence_limit_s = timeouts.TOOL_S + every_s
        self._listened_ns = clock.now_ns()
        self._heard = time.monotonic()
        self._unused: dict[Place, Reading] = {}
        self._line_counts = Counter[Place]()
        self._last_lines: list[str] = []

    def await_first_line(self) -> None:
        while not self._unused:
            self._listen(self._silence_limit_s)

    def await_load(self) -> None:
        """A card's first line may lack the load that its second has."""
        deadline = time.monotonic() + _SECOND_LINE_PERIODS * self._period_ns / NS_PER_S
        while any(
            line.utilization is None and self._line_counts[at] < 2 for at, line in self._unused.items()
        ):
            if (left_s := deadline - time.monotonic()) <= 0 or not self._listen(left_s):
                return

    def take(self, places: Collection[Place], waits_s: Iterator[float]) -> dict[Place, Reading]:
        """The lines that have not been used, once each place has one or the waits are over."""
        wait_s: float | None = 0.0
        while wait_s is not None and self._listen(wait_s) and not self._unused.keys() >= set(places):
            wait_s = next(waits_s, None)
        latest = self._unused
        self._unused = {}
        return latest

    def _listen(self, wait_s: float) -> bool:
        """False once the dump has ended. That, or a long silence, is an error when nothing is left to use."""
        status = self._stream.status
        lines = self._stream.lines(wait_s)
        self._last_lines = lines or self._last_lines
        since_ns = self._listened_ns
        self._listened_ns = self._clock.now_ns()
        # A line is no older than the last look into the pipe, nor than the dump's period.
        start_ns = max(since_ns, self._listened_ns - self._period_ns)
        for text in lines:
            for place, line in self._parser.parse([text]).items():
                self._keep(place, line, start_ns)
        if status is not None and not self._unused:
            reason = Output(status, "\n".join(self._last_lines), self._stream.stderr).complaint()
            raise SourceError(f"xpu-smi dump exited with {status}: {reason}")
        if time.monotonic() - self._heard > self._silence_limit_s and not self._unused:
            raise ToolTimeout(f"xpu-smi dump gave no known line for {self._silence_limit_s:g} s")
        return status is None

    def _keep(self, place: Place, line: Reading, start_ns: int) -> None:
        """A tick's last line that has a load gives that and the sensors. Memory is always the newest."""
        earlier = self._unused.get(place)
        if earlier and earlier.utilization is not None and line.utilization is None:
            line = earlier._replace(memory_used_bytes=line.memory_used_bytes)
        self._unused[place] = line._replace(read_start_ns=start_ns, read_end_ns=self._listened_ns)
        self._line_counts[place] += 1
        self._heard = time.monotonic()

    def close(self) -> None:
        self._stream.close()
