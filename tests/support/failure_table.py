"""The table of scenarios: each shape of job, crossed with each failure and with its twins.

`--long` runs all of it. Otherwise each shape runs its usual failure and that failure's healthy twin.
"""

import shutil
import textwrap
from typing import NamedTuple

import pytest

from ci_gpu.model.records import Failure
from tests.support import failing_work
from tests.support.program import need_program

# The cause, the kind and the retry of each function in `failing_work`.
VERDICTS = {
    "out_of_memory": ("out_of_memory", None, False),
    "device_assert": ("crash", "device_assert", False),
    "port_in_use": ("environment", "port_in_use", False),
    "disk_full": ("environment", "disk_full", False),
    "download": ("environment", "download", True),
    "segfault": ("crash", "signal", False),
}
NO_CAUSE = ("other", None, False)


class Shape(NamedTuple):
    command: str
    usual_failure: str
    files: dict = {}
    flags: tuple = ("--python-hook",)
    tests: tuple = ()  # the ends of the ids that the verdict must name
    ranks: list | None = None
    is_guess: bool = False  # nothing proves that the job fails with the process, so no retry is advised


def rows(shapes, is_long):
    """The arguments of `check`, for `pytest.mark.parametrize`."""
    fates = ("fails", "recovers", "recovers and fails") if is_long else ("fails", "recovers")
    return [
        pytest.param(shape, failure, fate, id=f"{name}-{failure}-{fate}")
        for name, shape in shapes.items()
        for failure in (VERDICTS if is_long else [shape.usual_failure])
        for fate in fates
    ]


def check(program, shape, failure, fate):
    shutil.copy(failing_work.__file__, program.cwd / "work.py")
    for name, text in shape.files.items():
        (program.cwd / name).write_text(textwrap.dedent(text))
    name, *arguments = shape.command.split()
    job = program.start("run", *shape.flags, "--", need_program(name), *arguments, FAILURE=failure, FATE=fate)
    stdout, stderr = job.communicate(timeout=180)
    verdict = program.report()["verdict"]
    if fate == "recovers":
        assert (job.returncode, verdict, program.records(Failure)) == (0, None, []), stdout + stderr
        return
    cause, kind, retry = VERDICTS[failure] if fate == "fails" else NO_CAUSE
    expected = (cause, kind, retry and not shape.is_guess)
    assert (verdict["cause"], verdict["kind"], verdict["retry"]) == expected, stdout + stderr
    assert verdict["ranks"] == shape.ranks, verdict
    assert [test.replace("::", ".").rpartition(".")[2] for test in verdict["tests"]] == list(shape.tests)
