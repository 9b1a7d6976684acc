"""Reports an exception that ends the process, and the children that have failed.

Most processes have neither, so the start-up hook imports this module only once there may be one.
"""

import sys

from .endings import CRASH_SIGNALS
from .failed_children import remember_child
from .library_first import StandardLibraryFirst

TYPE_CHECKING = False  # The job's own `typing.py` might be found first.
if TYPE_CHECKING:
    from types import FrameType

    from .mailbox import Mailbox

# These have the child's pid in the variable `pid`, at most one call above the one that decodes its status.
_COLLECTING_PACKAGES = ("subprocess", "multiprocessing", "asyncio")
_taken_ids: "set[int]" = set()  # of the tracebacks that have been reported


def take_uncaught_error() -> "BaseException | None":
    """Returns the exception that Python has stored, if it ends the program and has not been taken already."""
    traceback = sys.last_traceback
    is_interactive = hasattr(sys, "ps1")
    if traceback is None or is_interactive or id(traceback) in _taken_ids:
        return None
    if traceback.tb_frame.f_globals.get("__name__") not in ("__main__", "runpy"):
        return None
    _taken_ids.add(id(traceback))
    return sys.last_value


def report_error(mailbox: "Mailbox", error: BaseException) -> None:
    """Sends the exception that ends this process."""
    with StandardLibraryFirst():
        from .last_error import send_last_error
    send_last_error(mailbox.inbox, error)


def note_failed_child(mailbox: "Mailbox", exit_code: int, caller: "FrameType") -> "int | None":
    """Remembers a child, reports any crash, and returns the child's pid. `caller` decodes the status."""
    # Reading a frame's variables keeps their values alive until it ends, so the job's own are left alone.
    if caller.f_globals["__name__"].partition(".")[0] not in _COLLECTING_PACKAGES:
        return None
    frame = caller.f_back if caller.f_back and "pid" not in caller.f_locals else caller
    pid = int(frame.f_locals["pid"])
    remember_child(pid, caller)
    if -exit_code in CRASH_SIGNALS:
        members = f',"name":"","failure":"signal","seen_in":"exit","signal":{-exit_code:d}'
        mailbox.post("failure", mailbox.identity(), f'{members},"child_pid":{pid:d}')
    return pid
