"""What the sampling thread and the watcher's thread share."""

import threading
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from ci_gpu.model.records import Alert, Record, Stacks

_MAX_RECORDS = 200_000  # bounds the memory, should the watcher's thread itself get stuck in /proc


class KnownHang(NamedTuple):
    """The job is known to hang, and may be ended."""

    stacks: Stacks


class Exchange:
    """Two queues, and the means to wake or stop the watcher's thread."""

    def __init__(self) -> None:
        self.records: deque[Record] = deque(maxlen=_MAX_RECORDS)  # to the watcher's thread
        self.results: deque[Stacks | Alert | KnownHang] = deque()  # from the watcher's thread
        self.wake = threading.Event()
        self.is_glance_wanted = False
        self.is_closed = False
        self.closers: list[Callable[[], None]] = []

    def close(self) -> None:
        """Ends the watch."""
        self.is_closed = True
        for close in self.closers:
            close()
