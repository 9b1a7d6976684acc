"""Reports an exception that ends the process, or a child that has crashed.

Most processes have neither, so the start-up hook imports this module only once there may be one.
"""

import sys

from .library_first import StandardLibraryFirst

TYPE_CHECKING = False  # The job's own `typing.py` might be found first.
if TYPE_CHECKING:
    from types import FrameType

    from .mailbox import Mailbox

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


def report_crash_of_child(mailbox: "Mailbox", number: int, caller: "FrameType") -> None:
    """Sends the signal that has killed a child. `caller` is the frame that decodes the child's status."""
    # `subprocess`, `multiprocessing` and `asyncio` have the pid in this variable, at most one call up.
    pid = caller.f_locals.get("pid")
    if pid is None and caller.f_back:
        pid = caller.f_back.f_locals["pid"]
    members = f',"name":"","failure":"signal","seen_in":"exit","signal":{number:d},"child_pid":{pid:d}'
    mailbox.post("failure", mailbox.identity(), members)
