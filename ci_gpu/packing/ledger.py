"""The two files through which a job's processes share the devices: the bookings, and locks.

The locks are POSIX locks on single bytes. The kernel frees them however a process ends, they work across PID
namespaces, and a forked child does not inherit them. They also go on working once their file is removed.
"""

from __future__ import annotations

import fcntl
import os
from binascii import crc32
from contextlib import contextmanager, suppress
from typing import Iterator

from ..inprocess.constants import OFF_WORDS, TEST_PROCESS_VARIABLE
from ..inprocess.real import calls, load, now_ns, read_bytes, store
from . import FOLDER
from .bookings import Bookings, LedgerMember

LEDGER = "ledger"
LOCKS = "locks"
_TURN_BYTE = 0  # shared by the tests that have a booking, or held by one that runs without
_FIRST_SLOT_BYTE = 1  # each member holds one from here on, while it lives
_FIRST_NAME_BYTE = 1 << 32  # and one from here on, by which its descendants can find it
_RANK_COUNT_VARIABLES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
_PARENT_FIELD = 1  # of /proc/PID/stat, counted from after the process's name
_START_TIME_FIELD = 19


class Ledger:
    """One process's access to the file of bookings, and to the locks."""

    def __init__(self, folder: str, identity: str) -> None:
        """Opens the locks, and takes the one by which descendants know this process. Raises OSError."""
        self.slot = ""  # the byte whose lock shows that this member lives, and its key in the bookings
        self._path = f"{folder}/{LEDGER}"
        self._locks = os.open(f"{folder}/{LOCKS}", os.O_RDWR | os.O_NOFOLLOW)
        _try_lock(self._locks, _name_byte(identity), fcntl.LOCK_EX)

    @contextmanager
    def changing(self) -> Iterator[Bookings]:
        """Lends the living members' bookings to one process at a time, and stores its changes.

        Raises if the file is lost or damaged.
        """
        descriptor = calls.open(self._path, os.O_RDWR | os.O_NOFOLLOW)
        try:
            calls.lockf(descriptor, fcntl.LOCK_EX)
            stored = load(descriptor)
            members = {slot: LedgerMember(**fields) for slot, fields in stored.pop("members", {}).items()}
            bookings = Bookings(members, **stored)
            self._remove_ended(bookings)
            if not self.slot:
                self.slot = self._take_free_slot()
            yield bookings
            # The file is never cut, so a process that is killed here leaves the old bookings or the new.
            store(descriptor, bookings)
        finally:
            calls.close(descriptor)

    def take_turn(self, *, is_shared: bool) -> bool:
        """Tries to take the lock that every running test holds. A test without a booking cannot share it."""
        return _try_lock(self._locks, _TURN_BYTE, fcntl.LOCK_SH if is_shared else fcntl.LOCK_EX)

    def end_turn(self) -> None:
        """Gives back the lock that `take_turn` has taken."""
        self._unlock(_TURN_BYTE)

    def _remove_ended(self, bookings: Bookings) -> None:
        """Removes the members whose processes have exited, which shows in their slots being free."""
        for slot, member in list(bookings.members.items()):
            if slot != self.slot and self._take_slot(int(slot)):
                self._unlock(int(slot))
                del bookings.members[slot]
                if any(member.has_used):
                    bookings.freed_ns = now_ns()

    def _take_free_slot(self) -> str:
        byte = _FIRST_SLOT_BYTE
        while not self._take_slot(byte):
            byte += 1
        return str(byte)

    def _take_slot(self, byte: int) -> bool:
        return _try_lock(self._locks, byte, fcntl.LOCK_EX)

    def _unlock(self, byte: int) -> None:
        with suppress(OSError):
            calls.lockf(self._locks, fcntl.LOCK_UN, 1, byte)


def folder_to_join(inbox: str) -> str | None:
    """Returns packing's folder, or None unless the job packs its tests and this process is to take part."""
    folder = os.path.join(inbox, FOLDER)
    if not os.path.exists(os.path.join(folder, LEDGER)):
        return None
    if os.environ.get("CI_GPU_PACK", "").strip().lower() in OFF_WORDS:
        return None
    # Ranks run each test together, so one that waited for another would wait for ever.
    if _is_one_of_several_ranks():
        return None
    # So would a process that a test has started, whatever variables the test gave it.
    if os.environ.get(TEST_PROCESS_VARIABLE) or _descends_from_a_member(folder):
        return None
    return folder


def _is_one_of_several_ranks() -> bool:
    texts = [os.environ.get(name, "1") for name in _RANK_COUNT_VARIABLES]
    return any(int(text) > 1 for text in texts if text.isdecimal())


def _descends_from_a_member(folder: str) -> bool:
    """Whether any ancestor of this process holds the lock that is named after it."""
    with suppress(OSError), open(f"{folder}/{LOCKS}", "rb") as locks:
        pid = os.getppid()
        while pid:
            fields = read_bytes(f"/proc/{pid}/stat").rpartition(b") ")[2].split()
            identity = f"{pid}:{int(fields[_START_TIME_FIELD])}"
            if not _try_lock(locks.fileno(), _name_byte(identity), fcntl.LOCK_SH):
                return True
            pid = int(fields[_PARENT_FIELD])
    return False


def _name_byte(identity: str) -> int:
    """The byte that the process with this identity locks while it is a member."""
    return _FIRST_NAME_BYTE + crc32(identity.encode())


def _try_lock(descriptor: int, byte: int, kind: int) -> bool:
    try:
        calls.lockf(descriptor, kind | fcntl.LOCK_NB, 1, byte)
    except (BlockingIOError, PermissionError):
        return False
    return True
