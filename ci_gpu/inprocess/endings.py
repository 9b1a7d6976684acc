"""Learns that the process is about to end, which exception ends it, and which of its children crash.

It leaves `sys.excepthook` alone. Jobs replace that function, and some libraries warn if it is replaced.
Python stores an uncaught exception in `sys.last_value` before it calls the function, so the exception is read
from there at the next thing that the process does: wait for its threads, run `atexit`, or call `os._exit`.
"""

import _signal  # type: ignore[import-not-found]  # `signal` would import `enum`
import atexit
import os
import sys

from .imports import ImportWatcher, call_safely

TYPE_CHECKING = False  # Importing `typing` would take longer than the whole start-up hook.
if TYPE_CHECKING:
    from typing import Any, Callable

# The signals by which a program dies of its own fault. Any other signal is sent from outside.
CRASH_SIGNALS = (_signal.SIGSEGV, _signal.SIGABRT, _signal.SIGBUS, _signal.SIGFPE, _signal.SIGILL)


def watch_crashes_of_children(on_crash: "Callable[[int, int], None]") -> None:
    """Calls `on_crash` with a child's pid and signal, when this process learns that the child has crashed.

    A process that crashes can report nothing, and need not be Python. `subprocess`, `multiprocessing` and
    `asyncio` all decode a child's status with one function, which Python 3.8 lacks. Unlike `os.waitpid`, that
    function never blocks, so its wrapper shows in no traceback and no stack.
    """
    decode = os.waitstatus_to_exitcode

    def report(number: int, caller: "Any") -> None:
        # Each of the three modules has the pid in a variable of this name, at most one call further up.
        pid = caller.f_locals.get("pid") or caller.f_back.f_locals["pid"]
        on_crash(pid, number)

    def waitstatus_to_exitcode(status: int) -> int:
        exit_code = decode(status)
        if -exit_code in CRASH_SIGNALS:
            call_safely(report, -exit_code, sys._getframe(1))
        return exit_code

    waitstatus_to_exitcode.__module__ = "os"
    waitstatus_to_exitcode.__qualname__ = "waitstatus_to_exitcode"
    os.waitstatus_to_exitcode = waitstatus_to_exitcode


class EndWatcher:
    """Watches each way in which a Python process can end by itself."""

    def __init__(self, on_error: "Callable[[BaseException], None]", on_exit: "Callable[[], None]") -> None:
        """`on_exit` is called last."""
        self._on_error = on_error
        self._on_exit = on_exit
        self._has_reported_error = False

    def install(self, imports: ImportWatcher) -> None:
        """Starts to watch."""
        atexit.register(self._before_exit)
        self._wrap_immediate_exit()
        imports.after_import("threading", self._wrap_wait_for_threads)

    def _before_exit(self) -> None:
        call_safely(self._report_uncaught_error)
        call_safely(self._on_exit)

    def _report_uncaught_error(self) -> None:
        traceback = getattr(sys, "last_traceback", None)
        is_interactive = hasattr(sys, "ps1")
        if traceback is None or is_interactive or self._has_reported_error:
            return
        # pytest and consoles store errors there too, but theirs have not reached the outermost frame.
        frame = traceback.tb_frame
        if frame.f_back is None and frame.f_globals.get("__name__") in ("__main__", "runpy"):
            self._has_reported_error = True
            self._on_error(sys.last_value)  # type: ignore[arg-type]

    def _wrap_immediate_exit(self) -> None:
        exit_now = os._exit

        def _exit(status: int) -> None:
            try:
                self._before_exit()
            finally:
                exit_now(status)

        # A job may pickle the function, which works by name.
        _exit.__module__ = "os"
        _exit.__qualname__ = "_exit"
        os._exit = _exit  # type: ignore[assignment]

    def _wrap_wait_for_threads(self, threading: "Any") -> None:
        """Reports the error before the wait, since a thread may never end."""
        wait_for_threads = threading._shutdown

        def _shutdown() -> None:
            call_safely(self._report_uncaught_error)
            wait_for_threads()

        threading._shutdown = _shutdown
