"""A thread that can be left behind, since the process ends whatever the network does."""

import threading
import time
from collections.abc import Callable, Iterable

from ci_gpu.model.errors import UserError, Warn


def start_worker(work: Callable[[], None], warn: Warn) -> threading.Thread:
    def guarded() -> None:
        try:
            work()
        except UserError as error:
            warn(f"the export has stopped: {error}")
        except Exception as error:  # no traceback and no message, either of which could show a header
            warn(f"the export has stopped: {type(error).__name__}")

    thread = threading.Thread(target=guarded, name="ci-gpu-export", daemon=True)
    thread.start()
    return thread


def join_by(threads: Iterable[threading.Thread], deadline: float) -> None:
    """`deadline` is on the monotonic clock, and may be infinite."""
    for thread in threads:
        thread.join(min(max(0, deadline - time.monotonic()), threading.TIMEOUT_MAX))
