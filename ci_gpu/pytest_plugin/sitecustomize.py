"""Starts ci-gpu's hook, and then runs the job's own `sitecustomize`, which this file hides.

`inject.py` puts this file first on the job's PYTHONPATH. So it must be valid in every version of Python.
"""

import os
import sys

if sys.version_info >= (3, 8):  # noqa: UP036
    _was_not_writing = sys.dont_write_bytecode
    sys.dont_write_bytecode = False  # The bytecode goes into ci-gpu's folder, and saves most of the time.
    try:
        __import__("ci_gpu_pytest.inprocess.hook").inprocess.hook.start("ci_gpu_pytest.pytest_plugin")
    except Exception:
        pass
    finally:
        sys.dont_write_bytecode = _was_not_writing

_folder = os.path.dirname(os.path.abspath(__file__))
_own_entries = [(index, entry) for index, entry in enumerate(sys.path) if os.path.abspath(entry) == _folder]
if _own_entries and __name__ == "sitecustomize":
    _this_module = sys.modules.pop(__name__, None)  # Python 2 empties a module that nothing refers to.
    for _, _entry in _own_entries:
        sys.path.remove(_entry)
    try:
        # If the job has none, `site` gets the ImportError that it would get without ci-gpu, and ignores it.
        __import__(__name__)
    finally:
        for _index, _entry in _own_entries:
            sys.path.insert(_index, _entry)
