"""The two files through which a job's processes share the devices: the ledger of bookings, and a lock file.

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
from ..inprocess.mailbox import now_ns, read_bytes
from ..inprocess.real import calls, load, store
from . import FOLDER
from .bookings import Bookings, LedgerMember

LEDGER = "ledger"
LOCKS = "locks"
# Every running test locks this byte: shared if it has a booking, and exclusively if it has none.
_TURN_BYTE = 0
_FIRST_SLOT_BYTE = 1  # Each member locks one byte from here on, its slot, for as long as the process lives.
# Each member also locks a byte at this offset plus a hash of its identity, so that a descendant process can
# find out that its ancestor is a member.
_FIRST_IDENTITY_BYTE = 1 << 32
_RANK_COUNT_VARIABLES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
_PARENT_FIELD = 1  # Indexes of fields in /proc/PID/stat, counted from after the process's name.
_START_TIME_FIELD = 19


class Ledger:
    """One process's access to the file of bookings, and to the locks."""

    def __init__(self, folder: str, identity: str) -> None:
        """Opens the lock file and locks this process's identity byte. Raises OSError if that fails."""
        # The offset of the byte that this process locks to show that it is alive. It is also the process's
        # key in `Bookings.members`.
        self.slot = ""
        self._path = f"{folder}/{LEDGER}"
        self._locks = os.open(f"{folder}/{LOCKS}", os.O_RDWR | os.O_NOFOLLOW)
        start_ticks = identity.partition(":")[2]  # in Bazel's sandbox, the identity's pid is made up
        _try_lock(self._locks, _identity_byte(f"{os.getpid()}:{start_ticks}"), fcntl.LOCK_EX)

    @contextmanager
    def changing(self) -> Iterator[Bookings]:
        """Locks the ledger, yields the bookings of the living members, and then stores any changes.

        Raises if the file is missing or damaged.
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
            # The file is overwritten in one write and never truncated, so a process that is killed here
            # leaves either the old bookings or the new bookings.
            store(descriptor, bookings)
        finally:
            calls.close(descriptor)

    def take_turn(self, *, is_shared: bool) -> bool:
        """Tries to take the lock that every running test holds, and returns whether that succeeded.

        A test without a booking must take the lock exclusively, and so runs alone.
        """
        return _try_lock(self._locks, _TURN_BYTE, fcntl.LOCK_SH if is_shared else fcntl.LOCK_EX)

    def end_turn(self) -> None:
        """Releases the lock that `take_turn` acquired."""
        self._unlock(_TURN_BYTE)

    def _remove_ended(self, bookings: Bookings) -> None:
        """Removes the members whose processes have exited. The slot of such a member is unlocked."""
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
    """Returns packing's folder, or None if the job does not pack or this process must not take part."""
    folder = os.path.join(inbox, FOLDER)
    if not os.path.exists(os.path.join(folder, LEDGER)):
        return None
    if os.environ.get("CI_GPU_PACK", "").strip().lower() in OFF_WORDS:
        return None
    # The ranks of a distributed run execute each test together, so making one rank wait would deadlock.
    if _is_one_of_several_ranks():
        return None
    # A process that a test has started would wait for that same test, and deadlock too. Check the ancestors
    # as well as the variable, since the test may have cleared the environment.
    if os.environ.get(TEST_PROCESS_VARIABLE) or _descends_from_a_member(folder):
        return None
    return folder


def _is_one_of_several_ranks() -> bool:
    texts = [os.environ.get(name, "1") for name in _RANK_COUNT_VARIABLES]
    return any(int(text) > 1 for text in texts if text.isdecimal())


def _descends_from_a_member(folder: str) -> bool:
    """Whether any ancestor of this process is a member, which holds a lock on its identity byte."""
    with suppress(OSError), open(f"{folder}/{LOCKS}", "rb") as locks:
        pid = os.getppid()
        while pid:
            fields = read_bytes(f"/proc/{pid}/stat").rpartition(b") ")[2].split()
            identity = f"{pid}:{int(fields[_START_TIME_FIELD])}"
            if not _try_lock(locks.fileno(), _identity_byte(identity), fcntl.LOCK_SH):
                return True
            pid = int(fields[_PARENT_FIELD])
    return False


def _identity_byte(identity: str) -> int:
    """The byte that the process with this identity locks while it is a member."""
    return _FIRST_IDENTITY_BYTE + crc32(identity.encode())


def _try_lock(descriptor: int, byte: int, kind: int) -> bool:
    try:
        calls.lockf(descriptor, kind | fcntl.LOCK_NB, 1, byte)
    except (BlockingIOError, PermissionError):
        return False
    return True
