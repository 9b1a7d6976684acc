"""The file in which all of a job's processes keep their bookings."""

from __future__ import annotations

import fcntl
import os
from contextlib import contextmanager
from itertools import count
from typing import Iterator

from ..inprocess.real import calls, load, now_ns, store
from .bookings import Bookings
from .feed import LEDGER, MEMBERS


class Ledger:
    """A member locks one byte of `members`, its slot. The kernel frees it however the process ends.

    Those are POSIX locks, which work across PID namespaces and which a forked child does not inherit.
    """

    def __init__(self, folder: str) -> None:
        self._path = os.path.join(folder, LEDGER)
        self._members = os.open(os.path.join(folder, MEMBERS), os.O_RDWR | os.O_NOFOLLOW)
        self.slot = ""

    @contextmanager
    def changing(self) -> Iterator[Bookings]:
        """One process at a time. Those that have ended are gone from it."""
        descriptor = calls.open(self._path, os.O_RDWR | os.O_NOFOLLOW)
        try:
            calls.lockf(descriptor, fcntl.LOCK_EX)
            bookings = Bookings(load(descriptor))
            for slot in list(bookings.members):
                if slot != self.slot and self._take(int(slot)):
                    calls.lockf(self._members, fcntl.LOCK_UN, 1, int(slot))
                    bookings.remove(slot, now_ns())
            self.slot = self.slot or str(next(filter(self._take, count())))
            yield bookings
            # Never cut, so that a process killed here leaves the old bookings or the new.
            store(descriptor, bookings)
        finally:
            calls.close(descriptor)

    def _take(self, slot: int) -> bool:
        try:
            calls.lockf(self._members, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, slot)
        except (BlockingIOError, PermissionError):
            return False
        return True
