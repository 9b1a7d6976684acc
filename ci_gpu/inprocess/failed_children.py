"""Remembers the children that have failed, to tell which of them a process had gone past when it failed."""

import os
import sys

TYPE_CHECKING = False  # The job's own `typing.py` might be found first.
if TYPE_CHECKING:
    from types import FrameType

_MAX_CHILDREN = 64  # the latest are kept

# The hook and the pytest plugin can be of two copies of this package, one injected and one installed. So the
# list is an attribute of the hook's wrapper. Python's own function has no attributes.
_HOOKS_ATTRIBUTES = getattr(getattr(os, "waitstatus_to_exitcode", None), "__dict__", None)
failed_children: "list[FailedChild]" = []
if _HOOKS_ATTRIBUTES is not None:
    failed_children = _HOOKS_ATTRIBUTES.setdefault("failed_children", failed_children)


class FailedChild:
    """A child whose status was not 0. `frame` is the one that has collected the status."""

    def __init__(self, pid: int, frame: "FrameType | None") -> None:
        self.pid = pid
        self.is_command = False  # it ran from start to end in one call, so that it cannot have been a server
        is_forgotten = False
        while frame and frame.f_globals.get("__name__") == "subprocess":
            if frame.f_code.co_name == "__init__":  # A new `Popen` collects any children that were forgotten.
                is_forgotten = True
                break
            self.is_command |= frame.f_code.co_name in ("run", "call")
            frame = frame.f_back
        is_after_error = not self.is_command and sys.exc_info()[0] is not None  # as by `finally`
        self.is_cleaned_up = is_forgotten or is_after_error


def remember_child(pid: int, frame: "FrameType") -> None:
    """Remembers a child that has failed."""
    failed_children.append(FailedChild(pid, frame))
    del failed_children[:-_MAX_CHILDREN]


def survived_pids(*, is_check: bool) -> "list[int]":
    """The failed children that this process has gone past. A check of a status is about the last child."""
    children = [child for child in failed_children if not child.is_cleaned_up]
    if is_check and children and children[-1].is_command:  # It was run although the others had failed.
        return [child.pid for child in children[:-1]]
    return [child.pid for child in (children[:-1] if is_check else children) if child.is_command]
