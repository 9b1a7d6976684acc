"""Catches the signals that stop the sidecar, and guarantees that it exits within 2.5 s of a signal."""

import math
import os
import signal
import threading
import time
from collections.abc import Callable

from ci_gpu.settings import timeouts

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class StopSignals:
    """Records the first stop signal, and forces the process to exit if it is still running shortly after.

    A watchdog thread forces the exit, because the main thread may be stuck on an unresponsive disk.
    """

    def __init__(self, last_resort_status: Callable[[], int] = lambda: 0) -> None:
        self.received = False
        self._received_s = math.inf
        self.descriptor, self._notify = os.pipe()  # readable once a signal has come
        caught, catcher = os.pipe()
        os.set_blocking(catcher, False)
        signal.set_wakeup_fd(catcher, warn_on_full_buffer=False)
        for number in STOP_SIGNALS:
            signal.signal(number, self._on_signal)
        threading.Thread(target=self._watchdog, args=(caught, last_resort_status), daemon=True).start()

    def left_s(self, after_signal_s: float) -> float:
        """Returns the time left until `after_signal_s` after the signal, or infinity if none has come."""
        return self._received_s + after_signal_s - time.monotonic()

    def leave_to_other_threads(self) -> None:
        """Blocks the stop signals in this thread.

        Call it only after starting the threads that run commands, or they would inherit the signal mask.
        """
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)

    def _on_signal(self, *_: object) -> None:
        self._received_s = min(self._received_s, time.monotonic())
        self.received = True

    def _watchdog(self, caught: int, status: Callable[[], int]) -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        os.read(caught, 1)
        self._on_signal()
        os.write(self._notify, b".")
        time.sleep(timeouts.WATCHDOG_S)
        os._exit(status())
