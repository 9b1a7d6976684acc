"""The binding is imported without the modules that it does not need, and nothing else notices."""

import subprocess
import sys

SCRIPT = """
import sys
from ci_gpu.devices.nvidia.nvml.binding import import_binding
import_binding()
print(sorted({"pynvml", "ctypes.util", "tempfile"} & sys.modules.keys()))
import ctypes.util
print(ctypes.util.__file__.endswith("util.py"))
"""


def test_the_binding_loads_without_ctypes_util_which_stays_available():
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], text=True)
    assert output.splitlines() == ["['pynvml']", "True"]
