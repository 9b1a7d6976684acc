"""The pytest plugin, which combines `inprocess` and `packing`, and the means to get all three into a job.

`inject.py` copies them into a folder on the job's PYTHONPATH, with `sitecustomize.py`. That starts the
start-up hook, which adds this plugin to any pytest.

The plugin's way in is the one hook in `hooks.py`. It does nothing unless CI_GPU_INBOX or CI_GPU_PLAN_GROUP is
set. It raises only for a plan that it cannot follow, and waits only when tests are packed.

PYTEST_DONT_REWRITE
"""

from .hooks import pytest_sessionstart

__all__ = ["pytest_sessionstart"]
