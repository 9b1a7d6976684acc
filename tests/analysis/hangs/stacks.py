"""Made-up stacks."""

from ci_gpu.model.records import Stacks
from ci_gpu.model.stacks import Frame, StackGroup

TORCH = "/venv/lib/python3.11/site-packages/torch"
ALL_REDUCE = (
    Frame(f"{TORCH}/distributed/distributed_c10d.py", 2900, "all_reduce"),
    Frame(f"{TORCH}/distributed/c10d_logger.py", 81, "wrapper"),
    Frame("src/train.py", 41, "step"),
)
LOAD_BATCH = (Frame("/usr/lib/python3.11/queue.py", 171, "get"), Frame("src/data.py", 88, "load_batch"))


def own(function, line=1):
    return (Frame("job.py", line, function),)


def ranks(frames, *numbers, **fields):
    return StackGroup(tuple(100 + number for number in numbers), numbers, frames, name="python", **fields)


def process(pid, frames, **fields):
    return StackGroup((pid,), (), frames, **{"name": "python", "state": "S"} | fields)


def looked(run, at_s, outcome, *groups, since_s=0, **fields):
    """Adds the result of an observation to a recording."""
    if not groups and outcome != "moving":
        groups = (ranks(ALL_REDUCE, 0, 1, 3), ranks(LOAD_BATCH, 2))
    return run.add(Stacks(run.ns(at_s), run.ns(since_s), outcome, groups, **fields))
