"""Which rank a process takes itself for."""

import os
from unittest import mock

import pytest

from ci_gpu.inprocess import ranks
from ci_gpu.model.python_processes import PythonProcesses
from ci_gpu.model.records import PythonProcess


@pytest.fixture(autouse=True)
def _new_process(monkeypatch):
    for name in ("at_start", "in_process_group", "among_spawned"):
        monkeypatch.setattr(ranks._Known, name, None)
    with mock.patch.dict(os.environ, clear=True):
        yield


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        ("RANK=2 WORLD_SIZE=4", (2, 4)),
        ("OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2", (1, 2)),
        ("SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 RANK=9 WORLD_SIZE=16", (9, 16)),
        ("SLURM_PROCID=0 SLURM_NTASKS=8", (None, None)),  # a batch script, which is no rank
        ("RANK=0 WORLD_SIZE=1", (None, None)),
        ("RANK=-1 WORLD_SIZE=2", (None, None)),
        ("RANK=2 WORLD_SIZE=2", (None, None)),
        ("RANK=3", (None, None)),
    ],
)
def test_the_launchers_variables(variables, place):
    os.environ.update(pair.split("=") for pair in variables.split())
    assert ranks.current_place() == place


def test_a_process_group_says_more_than_variables_and_those_more_than_spawn():
    ranks.note_spawned(1)
    assert ranks.current_place() == (1, None)
    os.environ.update(RANK="3", WORLD_SIZE="4")
    assert ranks.current_rank() == 3
    ranks.note_process_group(5, 8)
    assert ranks.current_place() == (5, 8)


def test_a_test_that_pretends_to_be_a_rank_changes_nothing():
    os.environ.update(RANK="3", WORLD_SIZE="4", CI_GPU_TEST_PROCESS=f"{os.getpid()}:1")
    ranks.note_process_group(5, 8)
    assert ranks.current_rank() is None


def test_a_child_that_only_inherits_its_rank_is_a_helper():
    table = PythonProcesses()
    table.add(PythonProcess(1, "1:1"))
    table.add(PythonProcess(2, "2:1", "1:1", test="first"))
    table.add(PythonProcess(3, "2:1", "1:1", 0, 2, test="later"))
    table.add(PythonProcess(4, "3:1", "2:1", 0, 2))
    assert [(each.time_ns, each.rank, each.test, table.is_helper(each)) for each in table] == [
        (1, None, "", False),
        (2, 0, "first", False),
        (4, 0, "", True),
    ]
