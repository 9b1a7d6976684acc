"""Finds and imports `amdsmi`."""

import contextlib
import importlib
import io
import os
import sys
from types import ModuleType

from ci_gpu.devices.source import Absent


def import_binding(rocm: str) -> ModuleType:
    """Imports `amdsmi`, or raises Absent. `rocm` is the folder in which ROCm is installed.

    ROCm's own copy is tried first, as a copy from PyPI may not match the library's structs. A failed import
    prints to stdout and may raise any exception, so its output is discarded and every error is caught.
    """
    own = os.path.join(rocm, "share", "amd_smi")
    path = sys.path
    search_paths = [[own, *path], path] if os.path.isdir(own) else [path]
    for folders in search_paths:
        sys.path = folders
        try:
            with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
                return importlib.import_module("amdsmi")
        except (Exception, SystemExit) as error:
            problem = f"{type(error).__name__}: {error}"
            for name in [name for name in sys.modules if name.partition(".")[0] == "amdsmi"]:
                del sys.modules[name]
        finally:
            sys.path = path
    raise Absent(f"amdsmi cannot be imported ({problem})")
