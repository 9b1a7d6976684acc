"""Imports ci-gpu and pytest, and then makes a copy of itself for each request on its stdin."""

import gc
import importlib
import inspect
import os
import pkgutil
import socket
import sys

from _pytest.config import default_plugins

import ci_gpu
from tests.support.warm_start import children, copies, kernel

_NOT_IMPORTED = (
    # They run in the job.
    "ci_gpu.api",
    "ci_gpu.inprocess",
    "ci_gpu.packing",
    "ci_gpu.pytest_plugin",
    # gRPC does not survive a fork.
    "ci_gpu.devices.tpu",
    "ci_gpu.export.transport.grpc",
    # `python -m` runs it.
    "ci_gpu.__main__",
)
_ALSO_IMPORTED = (
    "ci_gpu.pytest_plugin.inject",
    "ci_gpu.packing.outside.publisher",
    "pytest",
    "execnet",
    # pytest imports these only once it runs.
    "pdb",
    *(f"_pytest.{name}" for name in default_plugins),
    # A job's pytest imports its own copy of the plugin, and finds the compiled patterns in the cache of `re`.
    "ci_gpu.inprocess.recorder",
)


def _import_with_submodules(name):
    module = importlib.import_module(name)
    for submodule in pkgutil.iter_modules(getattr(module, "__path__", ()), f"{name}."):
        if submodule.name not in _NOT_IMPORTED:
            _import_with_submodules(submodule.name)


def main():
    os.closerange(3, 2**31 - 1)  # as Popen would for each command
    connection = socket.socket(fileno=os.dup(0))
    if not kernel.can_make_copies():
        connection.send(b"refused")
        return
    gc.disable()
    _import_with_submodules(ci_gpu.__name__)
    for name in _ALSO_IMPORTED:
        importlib.import_module(name)
    inspect.getsource(main)  # as xdist does, which compiles the patterns of `tokenize`
    assert "grpc" not in sys.modules
    gc.freeze()
    children.install()
    connection.send(b"ready")
    argv = copies.serve(connection)
    if argv[1:3] == ["-m", "pytest"]:
        children.become_pytest(argv, os.environ)
    copies.run_python(argv)


if __name__ == "__main__":
    main()
