"""How nvidia-smi is found and called."""

import copy
import time
from collections.abc import Sequence

from ci_gpu.devices.common.locate import find_tool
from ci_gpu.devices.common.tools import Call, LineStream, run_tool
from ci_gpu.devices.host import Host
from ci_gpu.devices.nvidia.smi import formats
from ci_gpu.devices.source import Absent, SourceError
from ci_gpu.settings import timeouts

_NAMES = ("nvidia-smi", "/usr/lib/wsl/lib/nvidia-smi")
_NO_DEVICE = 6
_NO_DRIVER = 9
_NO_LIBRARY = 12


class Tool:
    """Runs nvidia-smi, on all GPUs or on chosen ones."""

    def __init__(self, host: Host) -> None:
        path = next(filter(None, (find_tool(name, host.environ) for name in _NAMES)), None)
        if path is None:
            raise Absent("nvidia-smi was not found")
        self._path = path
        self._environ = {k: v for k, v in host.environ.items() if k != "NVML_MPS_DEVICE_ENUMERATION"}
        self._start_deadline_s = time.monotonic() + timeouts.NVIDIA_SMI_START_S
        self._chosen: list[str] = []

    @property
    def start_left_s(self) -> float:
        return max(0, round(self._start_deadline_s - time.monotonic()))

    def list_gpus(self) -> list[formats.Listed]:
        output = run_tool([self._path, "-L"], self._environ, self.start_left_s)
        gpus = formats.parse_listing(output.stdout)
        if not any(gpu.name for gpu in gpus):
            is_absent = not gpus and output.status in (0, _NO_DEVICE, _NO_DRIVER, _NO_LIBRARY)
            raise (Absent if is_absent else SourceError)(output.complaint())
        if not all(gpu.name for gpu in gpus):  # one that cannot be opened would fail every query
            self._chosen = _only([gpu.number for gpu in gpus if gpu.name])
        return gpus

    def narrowed_to(self, indices: Sequence[int]) -> "Tool":
        narrowed = copy.copy(self)
        narrowed._chosen = _only(indices)
        return narrowed

    def start(self, what: str, fields: Sequence[str]) -> Call:
        return Call(self._command(what, fields), self._environ)

    def loop(self, fields: Sequence[str], period_s: float) -> LineStream:
        return LineStream([*self._command("gpu", fields), "-lms", str(round(period_s * 1000))], self._environ)

    def _command(self, what: str, fields: Sequence[str]) -> list[str]:
        query = f"--query-{what}={','.join(fields)}"
        return [self._path, query, "--format=csv,noheader,nounits", *self._chosen]


def _only(indices: Sequence[int]) -> list[str]:
    return ["-i", ",".join(map(str, indices))]
