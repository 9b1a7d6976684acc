"""The pytest plugin, which combines `inprocess` and `packing`. `inject.py` copies all three into a job.

The way in is the one hook in `hooks.py`. It does nothing unless CI_GPU_INBOX or CI_GPU_PLAN_GROUP is set. It
raises only for a plan that it cannot follow, and waits only when tests are packed.

Any pytest of the job loads this file, so it must be valid in every version of Python.

PYTEST_DONT_REWRITE
"""

import sys


class ByName:
    """The same plugin for a second entry point, since pytest cannot register one object under two names."""


if sys.version_info >= (3, 8):  # noqa: UP036
    from .hooks import pytest_sessionstart

    ByName.pytest_sessionstart = staticmethod(pytest_sessionstart)  # type: ignore[attr-defined]
