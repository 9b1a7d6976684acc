"""Reserves devices for `pick`, with one lock file per device in a directory that all users share.

Any user can write to that directory, so symbolic links are never followed and the files are never written to.
A /tmp cleaner may delete a lock file, so each hold also binds an abstract Unix socket name, which does not
live in the file system.
"""

import contextlib
import errno
import fcntl
import os
import re
import select
import signal
import socket
import stat
from binascii import crc32
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from ci_gpu.gates.pick import memory_id
from ci_gpu.model.devices import Device
from ci_gpu.model.errors import UserError
from ci_gpu.recording.locks import try_lock, wait_until
from ci_gpu.settings import timeouts
from ci_gpu.sidecar.watched import WatchedProcess

DEFAULT_LOCK_DIR = "/tmp/ci-gpu-locks"  # not under TMPDIR, which differs from job to job
_HELD_VARIABLE = "CI_GPU_HELD"  # lists the locks held by the enclosing `pick` commands
_KEEPER_POLL_S = 0.1
_READ_SAFELY = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK


class _DeviceLock(NamedTuple):
    """The hold on one device: a locked file and a bound abstract socket."""

    stem: str  # the file's name without `.lock`
    descriptor: int
    named_socket: socket.socket


class Holds:
    """The devices that one `pick` holds. Use it as a context manager, which releases all holds on exit."""

    def __init__(self, directory: str, environ: Mapping[str, str]) -> None:
        self._directory = directory
        self._enclosing_stems = environ.get(_HELD_VARIABLE, "").split()
        self._locks: dict[str, _DeviceLock] = {}  # by `memory_id`
        self._keeper_pid: int | None = None

    @contextlib.contextmanager
    def taking_turn(self, devices: Iterable[Device]) -> Iterator[set[str]]:
        """Holds every free device, and yields the UUIDs of the devices that other picks hold.

        Call `keep_only` inside the block to release the devices that are not needed. Other picks wait until
        the block ends, so that two picks cannot each take a part of the set that one of them needs.
        """
        folder = self._open_directory()
        try:
            if not wait_until(lambda: try_lock(folder, fcntl.LOCK_EX), timeouts.PICK_TURN_S):
                raise UserError(
                    f"another process has kept {self._directory} locked for {timeouts.PICK_TURN_S} s"
                )
            yield {device.uuid for device in devices if not self._take(folder, memory_id(device))}
        finally:
            os.close(folder)

    def keep_only(self, devices: Iterable[Device]) -> None:
        """Releases the holds on all devices except `devices`."""
        for name in self._locks.keys() - set(map(memory_id, devices)):
            lock = self._locks.pop(name)
            lock.named_socket.close()
            # Unlock explicitly. After only a close, the file would stay locked by any process that inherited
            # the descriptor, such as a daemon that the command started.
            fcntl.flock(lock.descriptor, fcntl.LOCK_UN)
            os.close(lock.descriptor)

    def share_with_children(self) -> dict[str, str]:
        """Lets the command inherit the locks, so that its devices stay held even if ci-gpu is killed.

        Returns an environment variable for the command. It tells a nested `pick` that these holds belong to
        an enclosing pick, and are not a conflict.
        """
        for lock in self._locks.values():
            os.set_inheritable(lock.descriptor, True)
        own_stems = [lock.stem for lock in self._locks.values()]
        return {_HELD_VARIABLE: " ".join(self._enclosing_stems + own_stems)}

    def keep_for(self, pid: int) -> None:
        """Forks a keeper process, which outlives this process and releases the holds when `pid` exits.

        Inherited descriptors alone would release the holds at the wrong time: the command may close them
        early, or pass them on to a daemon.
        """
        command = WatchedProcess.find(pid)
        with contextlib.suppress(OSError):
            self._keeper_pid = os.fork()
        if self._keeper_pid == 0:
            try:
                os.setsid()
                for _ in _poll_until_exit(command):
                    self._recreate_deleted_files()
                self.keep_only(())
            finally:
                os._exit(0)

    def __enter__(self) -> "Holds":
        return self

    def __exit__(self, *_: object) -> None:
        self.keep_only(())
        if self._keeper_pid:
            with contextlib.suppress(OSError):  # if this is pid 1, the keeper may have been reaped already
                os.kill(self._keeper_pid, signal.SIGKILL)
                os.waitpid(self._keeper_pid, 0)

    def _open_directory(self) -> int:
        """Opens the lock directory. If it is missing, creates it world-writable and sticky, like /tmp."""
        try:
            with _umask(0o022):
                os.makedirs(os.path.dirname(self._directory), exist_ok=True)
            with _umask(0), contextlib.suppress(FileExistsError):
                os.mkdir(self._directory, 0o1777)
            return os.open(self._directory, _READ_SAFELY | os.O_DIRECTORY)
        except OSError as error:
            raise self._unusable(self._directory, error.strerror) from None

    def _take(self, folder: int, name: str) -> bool:
        """Tries to hold the device whose `memory_id` is `name`. Returns whether this pick holds it."""
        if name in self._locks:
            return True
        stem = re.sub(r"[^A-Za-z0-9:-]", "_", name)[-200:]  # short enough for a file name
        while (lock := self._try_lock(folder, stem)) is None:
            if stem not in self._enclosing_stems:
                return False
            # An enclosing pick holds the device. Nested picks divide its devices through a further lock.
            stem += ".in"
        self._locks[name] = lock
        return True

    def _try_lock(self, folder: int, stem: str) -> _DeviceLock | None:
        descriptor = self._open_lock(folder, f"{stem}.lock")
        named_socket = self._bind_socket(stem) if try_lock(descriptor, fcntl.LOCK_EX) else None
        if named_socket is None:
            os.close(descriptor)
            return None
        return _DeviceLock(stem, descriptor, named_socket)

    def _bind_socket(self, stem: str) -> socket.socket | None:
        """Binds a socket to a lock's abstract name. Returns None if the name is in use.

        The socket only reserves the name, and never listens.
        """
        named_socket = socket.socket(socket.AF_UNIX)
        path = os.fsencode(os.path.join(os.path.realpath(self._directory), stem))
        try:
            # A socket name is limited to 108 bytes, so use the path's checksum and the end of the path.
            named_socket.bind(b"\0ci-gpu-%08x-%s" % (crc32(path), path[-80:]))
        except OSError as error:
            if error.errno == errno.EADDRINUSE:  # after any other error, rely on the file lock alone
                named_socket.close()
                return None
        return named_socket

    def _recreate_deleted_files(self) -> None:
        """Recreates and locks any lock file that a /tmp cleaner has deleted.

        Picks in other network namespaces need the files, because they share the directory but not the
        abstract socket names.
        """
        for name, lock in self._locks.items():
            path = os.path.join(self._directory, f"{lock.stem}.lock")
            is_in_place = os.fstat(lock.descriptor).st_nlink > 0 and os.path.exists(path)
            if not is_in_place:
                with contextlib.suppress(OSError, UserError):
                    self._locks[name] = self._with_new_file(lock)

    def _with_new_file(self, lock: _DeviceLock) -> _DeviceLock:
        folder = self._open_directory()
        try:
            descriptor = self._open_lock(folder, f"{lock.stem}.lock")
        finally:
            os.close(folder)
        if not try_lock(descriptor, fcntl.LOCK_EX):  # another pick was quicker
            os.close(descriptor)
            return lock
        os.close(lock.descriptor)
        return lock._replace(descriptor=descriptor)

    def _open_lock(self, folder: int, file_name: str) -> int:
        """Opens a lock file, creating it if it does not exist."""
        path = os.path.join(self._directory, file_name)
        try:
            try:  # open without O_CREAT first, which a sticky directory refuses for another user's file
                lock = os.open(file_name, _READ_SAFELY, dir_fd=folder)
            except FileNotFoundError:
                with _umask(0):
                    lock = os.open(file_name, _READ_SAFELY | os.O_CREAT | os.O_EXCL, 0o644, dir_fd=folder)
        except OSError as error:
            raise self._unusable(path, error.strerror) from None
        if not stat.S_ISREG(os.fstat(lock).st_mode):
            os.close(lock)
            raise self._unusable(path, "it is not a plain file")
        return lock

    @staticmethod
    def _unusable(path: str, cause: str | None) -> UserError:
        cause = "it is a symbolic link" if os.path.islink(path) else cause
        return UserError(f"cannot hold devices with {path}: {cause}; mend that, or set CI_GPU_LOCK_DIR")


@contextlib.contextmanager
def _umask(umask: int) -> Iterator[None]:
    """Sets the umask for a block. Calling chmod after creating a file would briefly lock other users out."""
    usual = os.umask(umask)
    try:
        yield
    finally:
        os.umask(usual)


def _poll_until_exit(process: WatchedProcess) -> Iterator[None]:
    """Yields every `_KEEPER_POLL_S` until the process exits."""
    descriptor = process.open_descriptor()
    readable_at_end = [] if descriptor is None else [descriptor]
    while not process.has_ended():
        ready, _, _ = select.select(readable_at_end, [], [], _KEEPER_POLL_S)
        if ready:
            return
        yield
