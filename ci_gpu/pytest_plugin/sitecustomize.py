# Python runs this file at its start, because `inject.py` puts it first on the job's PYTHONPATH. It is valid
# in every version of Python, and as short as can be, since a read-only copy may be compiled at every start.
# ruff: noqa: D100
import marshal
import os
import sys

folder = os.path.dirname(__file__)
cache = folder if os.access(folder, os.W_OK) else os.environ.get("CI_GPU_INBOX", folder)
try:
    with open(cache + "/bundle." + sys.implementation.cache_tag, "rb") as stream:
        start, modules = marshal.loads(stream.read())
except Exception:
    with open(folder + "/ci_gpu_pytest/start.py", "rb") as stream:
        start = stream.read()
exec(start)
