"""Learns that the process is about to end, which exception ends it, and which of its children fail.

It leaves `sys.excepthook` alone. Jobs replace that function, and some libraries warn if it is replaced.
Python stores an uncaught exception in `sys.last_value` before it calls the function, so the exception is read
from there at the next thing that the process does: wait for its threads, run `atexit`, or call `os._exit`.

An abort in C++ goes unseen in its own process, and so does an excepthook that ends the process from C, as
`MPI_Abort` does.
"""

import _signal  # type: ignore[import-not-found]  # `signal` would import `enum`
import atexit
import os
import sys

from .imports import ImportWatcher, call_safely

TYPE_CHECKING = False  # Importing `typing` would take longer than the whole start-up hook.
if TYPE_CHECKING:
    from types import FrameType, ModuleType
    from typing import Callable

# The signals by which a program dies of its own fault. Any other signal is sent from outside.
CRASH_SIGNALS = (_signal.SIGSEGV, _signal.SIGABRT, _signal.SIGBUS, _signal.SIGFPE, _signal.SIGILL)


def watch_children(on_end: "Callable[[int, FrameType], None]") -> None:
    """Calls `on_end` with each child's exit code, and the frame that learns of it.

    A process that crashes can report nothing, and need not be Python. `subprocess`, `multiprocessing` and
    `asyncio` all decode a child's status with one function, which Python 3.8 lacks. Unlike `os.waitpid`, that
    function never blocks, so its wrapper shows in no traceback and no stack.
    """
    decode = os.waitstatus_to_exitcode

    def waitstatus_to_exitcode(status: int) -> int:
        exit_code = decode(status)
        call_safely(on_end, exit_code, sys._getframe(1))
        return exit_code

    _replace_in_os(waitstatus_to_exitcode)


def watch_end(
    imports: ImportWatcher, on_traceback: "Callable[[], None]", on_exit: "Callable[[], None]"
) -> None:
    """Watches each way in which a Python process can end by itself. `on_exit` is called last.

    `on_traceback` is called if an exception has reached the outermost frame, and possibly twice.
    """
    exit_now = os._exit

    def check_for_error() -> None:
        traceback = vars(sys).get("last_traceback")
        # pytest and consoles store errors there too, but theirs have not reached the outermost frame.
        if traceback is not None and traceback.tb_frame.f_back is None:
            on_traceback()

    def before_exit() -> None:
        call_safely(check_for_error)
        call_safely(on_exit)

    def _exit(status: int) -> None:
        try:
            before_exit()
        finally:
            exit_now(status)

    def wrap_wait_for_threads(threading: "ModuleType") -> None:
        wait_for_threads = threading._shutdown

        def _shutdown() -> None:
            call_safely(check_for_error)  # before the wait, since a thread may never end
            wait_for_threads()

        vars(threading)["_shutdown"] = _shutdown

    atexit.register(before_exit)
    _replace_in_os(_exit)
    imports.after_import("threading", wrap_wait_for_threads)


def _replace_in_os(function: "Callable[[int], object]") -> None:
    # A job may pickle the function, which works by name.
    function.__module__ = "os"
    function.__qualname__ = function.__name__
    setattr(os, function.__name__, function)
