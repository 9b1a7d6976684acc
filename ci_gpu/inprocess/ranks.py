"""Tells which rank of a distributed job this process is. A job of one process has no ranks."""

import posix

from .constants import LAUNCHER_VARIABLES, TEST_PROCESS_VARIABLE
from .mailbox import VARIABLES_AT_START, read_variable, system

TYPE_CHECKING = False  # A rank imports this module at its start, so `typing` must stay out.
if TYPE_CHECKING:
    from typing import Optional, Tuple

    Place = Tuple[Optional[int], Optional[int]]  # a rank and the number of ranks; None where unknown

_NO_PLACE = (None, None)


def _place_in(variables: "dict[bytes, bytes]") -> "Place | None":
    for rank_variable, size_variable in LAUNCHER_VARIABLES.items():
        rank = variables.get(rank_variable, b"").strip()
        size = variables.get(size_variable, b"").strip()
        if rank.isdigit() and size.isdigit() and int(rank) < int(size):
            return int(rank), int(size)
    return None


class _Known:
    """What is known of this process's place. A forked child inherits it."""

    at_start = _place_in(VARIABLES_AT_START)
    in_process_group: "Place | None" = None
    among_spawned: "Place | None" = None


def current_rank() -> "int | None":
    """Returns this process's rank, or None if it is not one of several ranks."""
    return current_place()[0]


def current_place() -> "Place":
    """Returns this process's rank and the number of ranks.

    A process that runs tests keeps the place with which it was started, since a test may pretend to be a
    rank. For any other process, its process group says most, and its number under `mp.spawn` least.
    """
    runs_tests = read_variable(TEST_PROCESS_VARIABLE).startswith(f"{system.getpid()}:")
    if runs_tests:
        place = _Known.at_start
    else:
        place = _Known.in_process_group or _place_in(posix.environ) or _Known.among_spawned
    if place is None or place[1] == 1:
        return _NO_PLACE
    return place


def note_process_group(rank: int, world_size: int) -> None:
    """Records that this process has joined `torch.distributed`'s default group."""
    _Known.in_process_group = (rank, world_size)


def note_spawned(index: int) -> None:
    """Records this process's number among those that `torch.multiprocessing.spawn` has started."""
    _Known.among_spawned = (index, None)
