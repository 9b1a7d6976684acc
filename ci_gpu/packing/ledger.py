"""The two files through which a job's processes share the devices: the bookings, and locks.

The locks are POSIX locks on single bytes. The kernel frees them however a process ends, they work across PID
namespaces, and a forked child does not inherit them. They also go on working once their file is removed.
"""

from __future__ import annotations

import fcntl
import os
from binascii import crc32
from contextlib import contextmanager, suppress
from itertools import count
from typing import Iterator

from ..inprocess.constants import OFF_WORDS, TEST_PROCESS_VARIABLE
from ..inprocess.real import calls, load, now_ns, read_bytes, store
from . import FOLDER
from .bookings import Bookings, Member

LEDGER = "ledger"
LOCKS = "locks"
_TURN_BYTE = 0  # shared by the tests that have a booking, or held by one that runs without
_FIRST_SLOT_BYTE = 1  # each member holds one from here on, while it lives
_FIRST_NAME_BYTE = 1 << 32  # and one from here on, by which its descendants can find it
_RANK_COUNT_VARIABLES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


class Ledger:
    """One process's access to the bookings."""

    def __init__(self, folder: str, identity: str) -> None:
        """Raises OSError."""
        self.slot = ""
        self._path = f"{folder}/{LEDGER}"
        self._locks = os.open(f"{folder}/{LOCKS}", os.O_RDWR | os.O_NOFOLLOW)
        _try_lock(self._locks, _name_byte(identity), fcntl.LOCK_EX)

    @contextmanager
    def changing(self) -> Iterator[Bookings]:
        """Gives the bookings of the living members to one process at a time. Raises if they are damaged."""
        descriptor = calls.open(self._path, os.O_RDWR | os.O_NOFOLLOW)
        try:
            calls.lockf(descriptor, fcntl.LOCK_EX)
            stored = load(descriptor)
            members = {slot: Member(**fields) for slot, fields in stored.pop("members", {}).items()}
            bookings = Bookings(members, **stored)
            self._remove_ended(bookings)
            if not self.slot:
                self.slot = str(next(filter(self._take_slot, count(_FIRST_SLOT_BYTE))))
            yield bookings
            # The file is never cut, so a process that is killed here leaves the old bookings or the new.
            store(descriptor, bookings)
        finally:
            calls.close(descriptor)

    def take_turn(self, *, is_shared: bool) -> bool:
        """Tries to take the lock that every running test holds."""
        return _try_lock(self._locks, _TURN_BYTE, fcntl.LOCK_SH if is_shared else fcntl.LOCK_EX)

    def end_turn(self) -> None:
        """Gives that lock back."""
        self._unlock(_TURN_BYTE)

    def _remove_ended(self, bookings: Bookings) -> None:
        for slot, member in list(bookings.members.items()):
            if slot != self.slot and self._take_slot(int(slot)):
                self._unlock(int(slot))
                del bookings.members[slot]
                if any(member.has_used):
                    bookings.freed_ns = now_ns()

    def _take_slot(self, byte: int) -> bool:
        return _try_lock(self._locks, byte, fcntl.LOCK_EX)

    def _unlock(self, byte: int) -> None:
        with suppress(OSError):
            calls.lockf(self._locks, fcntl.LOCK_UN, 1, byte)


def folder_to_join(inbox: str) -> str | None:
    """Packing's folder, if the job packs its tests and this process is to take part."""
    folder = os.path.join(inbox, FOLDER)
    if not os.path.exists(os.path.join(folder, LEDGER)):
        return None
    if os.environ.get("CI_GPU_PACK", "").strip().lower() in OFF_WORDS:
        return None
    # Ranks run each test together, so one that waited for another would wait for ever.
    rank_counts = (os.environ.get(name, "1") for name in _RANK_COUNT_VARIABLES)
    if any(text.isdecimal() and int(text) > 1 for text in rank_counts):
        return None
    # So would a process that a test has started, whatever variables the test gave it.
    if os.environ.get(TEST_PROCESS_VARIABLE) or _descends_from_a_member(folder):
        return None
    return folder


def _descends_from_a_member(folder: str) -> bool:
    with suppress(OSError), open(f"{folder}/{LOCKS}", "rb") as locks:
        pid = os.getppid()
        while pid:
            fields = read_bytes(f"/proc/{pid}/stat").rpartition(b") ")[2].split()
            identity = f"{pid}:{int(fields[19])}"
            if not _try_lock(locks.fileno(), _name_byte(identity), fcntl.LOCK_SH):
                return True
            pid = int(fields[1])
    return False


def _name_byte(identity: str) -> int:
    return _FIRST_NAME_BYTE + crc32(identity.encode())


def _try_lock(descriptor: int, byte: int, kind: int) -> bool:
    try:
        calls.lockf(descriptor, kind | fcntl.LOCK_NB, 1, byte)
    except (BlockingIOError, PermissionError):
        return False
    return True
