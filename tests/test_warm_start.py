"""The copies that save the tests their imports look like the new Pythons that they stand in for."""

import json
import os
import re
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.packing.suite import pack, write
from tests.support.warm_start.client import WarmProcess, can_start_warm, command_server

SIGNAL_SETS = re.compile(r"^Sig(?:Ign|Cgt):\s*(\w+)", re.MULTILINE)
OWN_SIGNALS_OF_GLIBC = 0b11 << 31  # it takes them with a process's first thread
NOTES_ITSELF = """
    def test_it():
        import psutil
        own = psutil.Process()
        note(
            "self",
            commands=[each.cmdline() for each in (own, own.parent(), own.parent().parent())],
            variables=sorted(os.environ.keys() - {"COLUMNS", "LINES"}),  # readline sets those
            path=sys.path,
            has_ci_gpu="ci_gpu" in sys.modules,
            is_copy="jinja2" in sys.modules,
        )
"""


@pytest.fixture(autouse=True)
def _needs_copies():
    if command_server() is None:
        pytest.skip("this kernel cannot make copies")


def as_seen_in_proc(process):
    """What /proc shows of a process, without the pids that differ from run to run."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return {
        "command": process.cmdline(),
        "variables": {name: value for name, value in process.environ().items() if "RUN_ID" not in name},
        "directory": process.cwd(),
        "parent's command": process.parent().cmdline(),
        "leads a session": os.getsid(process.pid) == process.pid,
        "signals": [int(mask, 16) & ~OWN_SIGNALS_OF_GLIBC for mask in SIGNAL_SETS.findall(status)],
        "streams": [os.readlink(f"/proc/{process.pid}/fd/{number}").split(":")[0] for number in range(3)],
    }


def test_a_command_its_sidecar_and_its_probe_look_the_same(program, nvidia):
    nvidia.add_gpu()
    seen = {}
    for starts_warm in (True, False):
        program.starts_warm = starts_warm
        run = program.start(
            "run", "--", "sh", "-c", "echo; cat; exit 7", stdin=subprocess.PIPE, start_new_session=True
        )
        assert isinstance(run, WarmProcess) == starts_warm
        run.stdout.readline()
        program.wait_for_samples(2)
        [probe] = program.probes()
        family = (psutil.Process(run.pid), probe.parent(), probe)
        seen[starts_warm] = [as_seen_in_proc(process) for process in family]
        is_copy = any("_ssl" in region.path for region in probe.memory_maps())
        assert is_copy == starts_warm
        assert any("libnvidia-ml" in region.path for region in probe.memory_maps())
        program.finish(run, 7)
        program.wait_for_no_process()
    assert seen[True] == seen[False]


def test_a_worker_of_pytest_sees_the_same(program, nvidia):
    nvidia.add_gpu()
    write(program, NOTES_ITSELF)
    for starts_warm in (True, False):
        program.starts_warm = starts_warm
        pack(program, "-n1")
    warm, cold = map(json.loads, (program.folder / "events").read_text().splitlines())
    assert (warm["is_copy"], cold["is_copy"]) == (True, False)
    for key in ("commands", "variables", "path", "has_ci_gpu"):
        assert warm[key] == cold[key]


@pytest.mark.parametrize(
    ("variables", "options", "is_possible"),
    [
        ({}, {}, True),
        ({"PYTHONPATH": "elsewhere"}, {}, False),
        ({"PYTHONPROFILEIMPORTTIME": "1"}, {}, False),
        ({"LD_PRELOAD": "clock.so"}, {}, False),
        ({"LANG": "C"}, {}, False),
        ({}, {"pass_fds": [5]}, False),
        ({}, {"stdout": 5}, False),
    ],
)
def test_what_a_copy_cannot_take_on_gets_a_new_python(program, variables, options, is_possible):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    assert can_start_warm(program.env | variables, pipes | options) == is_possible
