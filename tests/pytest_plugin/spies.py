"""For a job's conftest.py: mocks whole modules, and notes each call that ci-gpu makes through a mock."""

import contextlib
import importlib
import inspect
import sys
from unittest import mock

LIBRARY = """
ctypes fcntl gc io json linecache os os.path re resource signal subprocess tempfile time traceback warnings
"""


@contextlib.contextmanager
def spying(module_names=LIBRARY):
    """Fails, at its end, if the plugin has called any of the modules' functions, or `open`."""
    calls = set()

    def spy_on(name, function):
        def spy(*args, **kwargs):
            caller = sys._getframe(1).f_code
            if "/ci_gpu_pytest/" in caller.co_filename or "/ci_gpu/" in caller.co_filename:
                calls.add(f"{caller.co_name} calls {name}")
            return function(*args, **kwargs)

        return spy

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch("builtins.open", spy_on("open", open)))
        for module in map(importlib.import_module, module_names.split()):
            for name, function in inspect.getmembers(module, inspect.isroutine):
                if not name.startswith("_"):
                    stack.enter_context(mock.patch.object(module, name, spy_on(name, function)))
        yield
    assert not calls, sorted(calls)
