"""Asks CUDA which devices the job sees, for the cases in which the masks are ambiguous."""

import os
import re
import sys
from collections.abc import Sequence

from ci_gpu.devices.common.tools import run_tool
from ci_gpu.devices.host import Host
from ci_gpu.devices.nvidia.mps import without_mps
from ci_gpu.devices.source import SourceError
from ci_gpu.model.devices import Device
from ci_gpu.settings import timeouts

_LOOKUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "cuda_lookup.py")


def seen_by_cuda(devices: Sequence[Device], host: Host) -> list[Device]:
    """Returns the devices that CUDA shows to the job, in CUDA's order, or [] if the lookup fails."""
    try:
        output = run_tool(
            [sys.executable, "-I", "-S", _LOOKUP], without_mps(host.environ), timeouts.CUDA_LOOKUP_S
        )
        if output.status:
            raise SourceError(output.complaint())
    except SourceError as error:
        host.warn(f"cannot ask CUDA which devices are the job's: {error}")
        return []
    by_digits = {device.uuid.replace("-", "")[-32:].lower(): device for device in devices}
    seen = re.findall(r"^uuid (\w{32})$", output.stdout, re.MULTILINE)
    return [by_digits[digits] for digits in seen if digits in by_digits]
