"""Builds ids for unittest's tests in pytest's style, such as `tests/test_model.py::Training::test_step`.

unittest's own ids hold the module's name, which is `__main__` under `python test_model.py`. A path is the
same however the tests are started.
"""

from __future__ import annotations

import os
import sys
from typing import Any, NamedTuple

# These modules wrap any function or docstring in one class, whose method is always `runTest`.
_WRAPPING_MODULES = ("doctest", "unittest.case")


class UnittestIds(NamedTuple):
    """The ids of a test and of its two shared fixtures."""

    test: str
    class_fixture: str
    module_fixture: str


class UnittestNamer:
    """Names tests by the path of their file below `root`, the folder in which the process started."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._paths_by_module: dict[str, str] = {}

    def ids(self, test: Any) -> UnittestIds:
        """Returns the ids for a `TestCase`, or for any other callable in a suite."""
        test_class = type(test)
        path = self._path(test_class.__module__)
        class_id = f"{path}::{test_class.__name__}"
        return UnittestIds(self._test_id(test, class_id), f"{class_id}::setUpClass", f"{path}::setUpModule")

    def _test_id(self, test: Any, class_id: str) -> str:
        module_name = type(test).__module__
        method_name = getattr(test, "_testMethodName", None)
        if module_name == "unittest.loader":
            # The loader stands in for a module that failed or skipped on import, and names the test after it.
            return self._path_of_unimported(str(method_name))
        if method_name is not None and module_name not in _WRAPPING_MODULES:
            return f"{class_id}::{method_name}"
        return str(test.id()) if hasattr(test, "id") else class_id

    def _path(self, module_name: str) -> str:
        if module_name not in self._paths_by_module:
            file = getattr(sys.modules.get(module_name), "__file__", None)
            self._paths_by_module[module_name] = self._relative(file, module_name) if file else module_name
        return self._paths_by_module[module_name]

    def _path_of_unimported(self, module_name: str) -> str:
        for folder in sys.path:
            stem = os.path.join(self._root, folder, *module_name.split("."))
            for path in (f"{stem}.py", stem):
                if os.path.exists(path):
                    return self._relative(path, module_name)
        return module_name

    def _relative(self, path: str, module_name: str) -> str:
        """The path below the root. A file elsewhere is named after its module, whatever the machine."""
        folder, file_name = os.path.split(os.path.join(self._root, path))
        for spelling in (folder, os.path.realpath(folder)):  # The root is a real path.
            relative = os.path.relpath(os.path.join(spelling, file_name), self._root)
            if not relative.startswith("../"):
                return relative
        packages = module_name.split(".")[:-1]
        return "/".join([*packages, file_name])
