"""How nvidia-smi is found and called."""

import copy
import time
from collections.abc import Sequence

from ci_gpu.devices.common.locate import find_first_tool
from ci_gpu.devices.common.tools import LineStream, ToolCall, run_tool
from ci_gpu.devices.host import Host
from ci_gpu.devices.nvidia.smi import formats
from ci_gpu.devices.source import Absent, SourceError
from ci_gpu.devices.vendors import VENDORS_BY_NAME
from ci_gpu.settings import timeouts

# The tool's exit statuses.
_NO_DEVICE = 6
_NO_DRIVER = 9
_NO_LIBRARY = 12


class NvidiaSmi:
    """Runs nvidia-smi, on all GPUs or on chosen ones."""

    def __init__(self, host: Host) -> None:
        path = find_first_tool(VENDORS_BY_NAME["nvidia"].tools, host.environ)
        if path is None:
            raise Absent("nvidia-smi was not found")
        self._path = path
        self._environ = dict(host.environ)
        # This variable switches NVML to a view that has hardly any figures.
        self._environ.pop("NVML_MPS_DEVICE_ENUMERATION", None)
        self._start_deadline_s = time.monotonic() + timeouts.NVIDIA_SMI_START_S
        self._chosen: list[str] = []  # the flags that choose GPUs

    @property
    def start_left_s(self) -> float:
        """The seconds that remain before the source's startup deadline."""
        return max(0, round(self._start_deadline_s - time.monotonic()))

    def list_gpus(self) -> list[formats.ListedGpu]:
        """Runs `nvidia-smi -L`. Later queries leave out any GPU that it could not open."""
        output = run_tool([self._path, "-L"], self._environ, self.start_left_s)
        gpus = formats.parse_listing(output.stdout)
        if not gpus and output.status in (0, _NO_DEVICE, _NO_DRIVER, _NO_LIBRARY):
            raise Absent(output.complaint())
        opened = [gpu.number for gpu in gpus if gpu.name]
        if not opened:
            raise SourceError(output.complaint())
        if len(opened) < len(gpus):  # a GPU that cannot be opened would fail every query
            self._chosen = _choice_flags(opened)
        return gpus

    def narrowed_to(self, indices: Sequence[int]) -> "NvidiaSmi":
        """Returns a copy that asks about these GPUs only."""
        narrowed = copy.copy(self)
        narrowed._chosen = _choice_flags(indices)
        return narrowed

    def start(self, what: str, fields: Sequence[str]) -> ToolCall:
        """Starts one run of `--query-<what>` for these fields."""
        return ToolCall(self._command(what, fields), self._environ)

    def loop(self, fields: Sequence[str], period_s: float) -> LineStream:
        """Starts a run that prints these fields for each GPU, again and again."""
        return LineStream([*self._command("gpu", fields), "-lms", str(round(period_s * 1000))], self._environ)

    def _command(self, what: str, fields: Sequence[str]) -> list[str]:
        query = f"--query-{what}={','.join(fields)}"
        return [self._path, query, "--format=csv,noheader,nounits", *self._chosen]


def _choice_flags(indices: Sequence[int]) -> list[str]:
    return ["-i", ",".join(map(str, indices))]
