# Python runs this file at its start, because `inject.py` puts it first on the job's PYTHONPATH. It is valid
# in every version of Python, and as short as can be, since a read-only copy may be compiled at every start.
# ruff: noqa: D100
import marshal
import sys

folder = __file__.rpartition("/")[0]
try:
    with open(folder + "/__pycache__/bundle." + sys.implementation.cache_tag, "rb", 0) as stream:
        start, modules = marshal.loads(stream.read())
except Exception:
    with open(folder + "/ci_gpu_pytest/start.py", "rb") as stream:
        start = stream.read()
exec(start)
