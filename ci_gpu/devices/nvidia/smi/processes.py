"""Lists processes through nvidia-smi. One run covers every GPU, and is charged to the lock budget."""

import contextlib

from ci_gpu.devices.common.tools import short_waits_s
from ci_gpu.devices.host import Host
from ci_gpu.devices.nvidia.smi import formats
from ci_gpu.devices.nvidia.smi.tool import NvidiaSmi
from ci_gpu.devices.source import Deferred, SourceError
from ci_gpu.model.devices import Process
from ci_gpu.settings import timeouts

_FIELDS = ("gpu_uuid", "pid", "used_gpu_memory")
_CALLS_PER_GPU = 2


class SmiProcessLists:
    """The process lists of one tick, which all come from one run of the tool."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._has_run = False
        self._rows: list[formats.Cells] | None = None

    def read(self, uuid: str, tool: NvidiaSmi, gpu_count: int) -> list[Process] | None:
        """Lists one GPU's processes, or returns None if the run failed. May raise Deferred."""
        if not self._has_run:
            calls = _CALLS_PER_GPU * gpu_count
            if not self._host.lock_budget.allows("processes", calls):
                raise Deferred
            self._has_run = True
            with contextlib.suppress(SourceError):
                self._rows = self._host.lock_budget.spend("processes", calls, self._query, tool)
        if self._rows is None:
            return None
        processes = (formats.to_process(row) for row in self._rows if row["gpu_uuid"] == uuid)
        return [process for process in processes if process]

    def _query(self, tool: NvidiaSmi) -> list[formats.Cells] | None:
        with contextlib.closing(tool.start("compute-apps", _FIELDS)) as call:
            for wait_s in short_waits_s(self._host, timeouts.QUICK_TOOL_S):
                if output := call.wait(wait_s):
                    return formats.parse_rows(output.stdout, _FIELDS) if output.status == 0 else None
        return None
