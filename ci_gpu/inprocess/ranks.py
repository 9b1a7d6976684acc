"""Tells which rank of a distributed job this process is. A job of one process has no ranks."""

import os

from .constants import TEST_PROCESS_VARIABLE
from .mailbox import Namespace, read_variable

TYPE_CHECKING = False  # Importing `typing` would take longer than the whole start-up hook.
if TYPE_CHECKING:
    from typing import Optional, Tuple

    Place = Tuple[Optional[int], Optional[int]]  # a rank and the number of ranks; None where unknown

# The variables for the rank and for the number of ranks. An inner launcher comes before an outer one.
_LAUNCHER_VARIABLES = (
    ("RANK", "WORLD_SIZE"),  # torchrun, DeepSpeed and Accelerate
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),  # Open MPI
    ("PMI_RANK", "PMI_SIZE"),  # MPICH and Intel MPI
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),  # srun
)
_NO_PLACE = (None, None)


def _place_in_variables() -> "Place | None":
    for rank_variable, size_variable in _LAUNCHER_VARIABLES:
        rank = read_variable(rank_variable).strip()
        if not rank.isdecimal():
            continue
        size = read_variable(size_variable).strip()
        if size.isdecimal() and int(rank) < int(size):
            return int(rank), int(size)
    return None


# What is known of this process's place, each a `Place` or None. A forked child inherits it.
_known = Namespace(at_start=_place_in_variables(), in_process_group=None, among_spawned=None)


def current_rank() -> "int | None":
    """Returns this process's rank, or None if it is not one of several ranks."""
    return current_place()[0]


def current_place() -> "Place":
    """Returns this process's rank and the number of ranks.

    A process that runs tests keeps the place with which it was started, since a test may pretend to be a
    rank. For any other process, its process group says most, and its number under `mp.spawn` least.
    """
    runs_tests = read_variable(TEST_PROCESS_VARIABLE).startswith(f"{os.getpid()}:")
    if runs_tests:
        place: Place | None = _known.at_start
    else:
        place = _known.in_process_group or _place_in_variables() or _known.among_spawned
    if place is None or place[1] == 1:
        return _NO_PLACE
    return place


def note_process_group(rank: int, world_size: int) -> None:
    """Records that this process has joined `torch.distributed`'s default group."""
    _known.in_process_group = (rank, world_size)


def note_spawned(index: int) -> None:
    """Records this process's number among those that `torch.multiprocessing.spawn` has started."""
    _known.among_spawned = (index, None)
