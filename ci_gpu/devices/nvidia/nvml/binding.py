"""Imports NVIDIA's binding, pynvml, without a module that the binding imports and never calls."""

import importlib
import sys
from types import ModuleType

_UNUSED = "ctypes.util"


def import_binding() -> None:
    """Imports pynvml while a stand-in takes the place of `ctypes.util`.

    The real module loads `subprocess`, `shutil` and `tempfile`, which cost each probe over 1 MiB.
    """
    if "pynvml" in sys.modules or _UNUSED in sys.modules:
        return
    stand_in = ModuleType(_UNUSED)
    vars(stand_in)["find_library"] = _find_library
    sys.modules[_UNUSED] = stand_in
    try:
        importlib.import_module("pynvml")
    finally:
        del sys.modules[_UNUSED]


def _find_library(name: str) -> str | None:
    """Calls the real function, should a later release of the binding use it."""
    from ctypes.util import find_library

    return find_library(name)
