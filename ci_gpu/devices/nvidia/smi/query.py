"""Runs an nvidia-smi query in the background, without blocking the ticks."""

from collections.abc import Iterator, Sequence

from ci_gpu.devices.common.tools import ToolCall
from ci_gpu.devices.nvidia.smi import formats
from ci_gpu.devices.nvidia.smi.tool import NvidiaSmi
from ci_gpu.devices.source import SourceError
from ci_gpu.model.units import NS_PER_S
from ci_gpu.system.clock import Clock

_WAIT_S = 0.02
_HUNG_AFTER_NS = 60 * NS_PER_S


class BackgroundQuery:
    """One query for all GPUs, which runs in the background.

    `what` completes the flag `--query-<what>`. The first field identifies a row. If the tool rejects any
    other field, that field is dropped and the query is run again.
    """

    def __init__(self, what: str, fields: Sequence[str], clock: Clock) -> None:
        self.rows: dict[str, formats.Cells] = {}  # the latest run's rows, keyed by their first field
        self.start_ns = -1  # when the latest finished run started, or -1 if there is none
        self.fields = list(fields)
        self._what = what
        self._clock = clock
        self._call: ToolCall | None = None
        self._call_start_ns = 0

    def waits(self, tool: NvidiaSmi, not_before_ns: int) -> Iterator[None]:
        """Runs the query until it has rows from a run that began at `not_before_ns` or later.

        It yields after each short wait, so that the caller can go back to its ticks.
        """
        while self.start_ns < not_before_ns and len(self.fields) > 1:
            try:
                self._wait(tool, not_before_ns)
            except SourceError:
                self._finish("")
            if self._call:
                yield

    def close(self) -> None:
        """Kills the run in progress, if there is one."""
        if self._call:
            self._call.close()
            self._call = None

    def _wait(self, tool: NvidiaSmi, not_before_ns: int) -> None:
        """Starts a run if none is in progress, and waits for it briefly."""
        if not self._call:
            self._call_start_ns = max(self._clock.now_ns(), not_before_ns)
            self._call = tool.start(self._what, self.fields)
        output = self._call.wait(_WAIT_S)
        if output is None:
            if self._clock.now_ns() - self._call_start_ns > _HUNG_AFTER_NS:
                self._finish("")
            return
        refused = formats.refused_field(output.stdout + output.stderr)
        if refused in self.fields[1:]:
            self.fields.remove(refused)
            self._call = None
        else:
            self._finish(output.stdout)

    def _finish(self, text: str) -> None:
        self.close()
        self.rows = {row[self.fields[0]]: row for row in formats.parse_rows(text, self.fields)}
        self.start_ns = self._call_start_ns
