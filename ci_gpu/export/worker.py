"""Starts and joins the export's threads. They are daemons, so a hung network never blocks the exit."""

import threading
import time
from collections.abc import Callable, Iterable

from ci_gpu.model.errors import UserError, Warn


def start_worker(work: Callable[[], None], warn: Warn) -> threading.Thread:
    """Runs `work` in a daemon thread. An error ends the thread with a warning."""

    def guarded() -> None:
        try:
            work()
        except UserError as error:
            warn(f"the export has stopped: {error}")
        except Exception as error:  # report only the type, since a traceback or message could reveal a header
            warn(f"the export has stopped: {type(error).__name__}")

    thread = threading.Thread(target=guarded, name="ci-gpu-export", daemon=True)
    thread.start()
    return thread


def join_by(threads: Iterable[threading.Thread], deadline: float) -> None:
    """Waits for the threads until a deadline on the monotonic clock, which may be infinite."""
    for thread in threads:
        left_s = max(0, deadline - time.monotonic())
        thread.join(min(left_s, threading.TIMEOUT_MAX))
