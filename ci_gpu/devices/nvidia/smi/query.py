"""A query that nvidia-smi answers while the ticks go on."""

from collections.abc import Iterator, Sequence

from ci_gpu.devices.common.tools import Call
from ci_gpu.devices.nvidia.smi import formats
from ci_gpu.devices.nvidia.smi.tool import Tool
from ci_gpu.devices.source import SourceError
from ci_gpu.model.units import NS_PER_S
from ci_gpu.system.clock import Clock

_WAIT_S = 0.02
_HUNG_AFTER_NS = 60 * NS_PER_S


class Query:
    """One run serves all GPUs. A field that the driver lacks is dropped, and the run is made again."""

    def __init__(self, what: str, fields: Sequence[str], clock: Clock) -> None:
        self.rows: dict[str, formats.Cells] = {}  # of the latest run, by their first field
        self.start_ns = -1  # of that run
        self.fields = list(fields)
        self._what = what
        self._clock = clock
        self._call: Call | None = None
        self._call_start_ns = 0

    def waits(self, tool: Tool, not_before_ns: int) -> Iterator[None]:
        """Yields after each short wait, until there are rows from a run that began since that time."""
        while self.start_ns < not_before_ns and len(self.fields) > 1:
            try:
                self._wait(tool, not_before_ns)
            except SourceError:
                self._finish("")
            if self._call:
                yield

    def close(self) -> None:
        if self._call:
            self._call.close()
            self._call = None

    def _wait(self, tool: Tool, not_before_ns: int) -> None:
        if not self._call:
            self._call_start_ns = max(self._clock.now_ns(), not_before_ns)
            self._call = tool.start(self._what, self.fields)
        output = self._call.wait(_WAIT_S)
        if output is None:
            if self._clock.now_ns() - self._call_start_ns > _HUNG_AFTER_NS:
                self._finish("")
        elif (refused := formats.refused_field(output.stdout + output.stderr)) in self.fields[1:]:
            self.fields.remove(refused)
            self._call = None
        else:
            self._finish(output.stdout)

    def _finish(self, text: str) -> None:
        self.close()
        self.rows = {row[self.fields[0]]: row for row in formats.parse_rows(text, self.fields)}
        self.start_ns = self._call_start_ns
