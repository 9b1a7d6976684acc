"""Holds on devices: a file lock for each, in a directory that all of the host's users share.

Any user can put anything there, so no link is followed and nothing is written. A cleaner of /tmp may remove
the file, so a hold also takes a socket's abstract name, which is in no directory.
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
_HELD_VARIABLE = "CI_GPU_HELD"  # the locks of the picks whose command this is
_KEEPER_POLL_S = 0.1
_READ_SAFELY = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK


class _DeviceLock(NamedTuple):
    """The hold on one device: a locked file, and a socket's name."""

    stem: str  # the file's name without `.lock`
    descriptor: int
    named_socket: socket.socket


class Holds:
    """The devices that one `pick` holds. Use it in a `with` block, at the end of which all holds end."""

    def __init__(self, directory: str, environ: Mapping[str, str]) -> None:
        self._directory = directory
        self._enclosing_stems = environ.get(_HELD_VARIABLE, "").split()
        self._locks: dict[str, _DeviceLock] = {}  # by `memory_id`
        self._keeper_pid: int | None = None

    @contextlib.contextmanager
    def taking_turn(self, devices: Iterable[Device]) -> Iterator[set[str]]:
        """Takes every free device, and yields the UUIDs of the rest. Call `keep_only` in the block.

        Other picks wait meanwhile, so that two never split between them what one of them needs.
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
        """Ends the holds on all other devices."""
        for name in self._locks.keys() - set(map(memory_id, devices)):
            lock = self._locks.pop(name)
            lock.named_socket.close()
            # Closing alone would leave it locked for all that have inherited it, such as a command's daemon.
            fcntl.flock(lock.descriptor, fcntl.LOCK_UN)
            os.close(lock.descriptor)

    def share_with_children(self) -> dict[str, str]:
        """Lets the command inherit the locks, so that it holds its devices even if ci-gpu is killed.

        Returns the variable by which a pick inside the command knows that these holds are its own.
        """
        for lock in self._locks.values():
            os.set_inheritable(lock.descriptor, True)
        own_stems = [lock.stem for lock in self._locks.values()]
        return {_HELD_VARIABLE: " ".join(self._enclosing_stems + own_stems)}

    def keep_for(self, pid: int) -> None:
        """Starts a keeper, which outlives this process and ends the holds exactly when `pid` ends.

        What the command inherits is not enough for that: it may close it, or leave it to a daemon.
        """
        command = WatchedProcess.find(pid)
        with contextlib.suppress(OSError):
            self._keeper_pid = os.fork()
        if self._keeper_pid == 0:
            try:
                os.setsid()
                for _ in _until_end(command):
                    self._put_back_files()
                self.keep_only(())
            finally:
                os._exit(0)

    def __enter__(self) -> "Holds":
        return self

    def __exit__(self, *_: object) -> None:
        self.keep_only(())
        if self._keeper_pid:
            with contextlib.suppress(OSError):  # as pid 1, the wait for the command may have reaped it
                os.kill(self._keeper_pid, signal.SIGKILL)
                os.waitpid(self._keeper_pid, 0)

    def _open_directory(self) -> int:
        """Opens the directory of locks. If need be it makes it, writable for all and sticky like /tmp."""
        try:
            with _umask(0o022):
                os.makedirs(os.path.dirname(self._directory), exist_ok=True)
            with _umask(0), contextlib.suppress(FileExistsError):
                os.mkdir(self._directory, 0o1777)
            return os.open(self._directory, _READ_SAFELY | os.O_DIRECTORY)
        except OSError as error:
            raise self._unusable(self._directory, error.strerror) from None

    def _take(self, folder: int, name: str) -> bool:
        """Takes the hold on a device's memory, and returns whether this pick has it."""
        if name in self._locks:
            return True
        stem = re.sub(r"[^A-Za-z0-9:-]", "_", name)[-200:]
        while (lock := self._try_lock(folder, stem)) is None:
            if stem not in self._enclosing_stems:
                return False
            stem += ".in"  # picks inside another's command share out its devices, with locks of their own
        self._locks[name] = lock
        return True

    def _try_lock(self, folder: int, stem: str) -> _DeviceLock | None:
        descriptor = self._open_lock(folder, f"{stem}.lock")
        named_socket = self._take_name(stem) if try_lock(descriptor, fcntl.LOCK_EX) else None
        if named_socket is None:
            os.close(descriptor)
            return None
        return _DeviceLock(stem, descriptor, named_socket)

    def _take_name(self, stem: str) -> socket.socket | None:
        """Binds a socket to a lock's abstract name; None if that is in use. The socket never listens."""
        named_socket = socket.socket(socket.AF_UNIX)
        path = os.fsencode(os.path.join(os.path.realpath(self._directory), stem))
        try:
            named_socket.bind(b"\0ci-gpu-%08x-%s" % (crc32(path), path[-80:]))
        except OSError as error:
            if error.errno == errno.EADDRINUSE:  # after any other error, the file alone must do
                named_socket.close()
                return None
        return named_socket

    def _put_back_files(self) -> None:
        """Makes and locks again the files that a cleaner has removed.

        They are for picks in other network namespaces, which share the directory but not the sockets' names.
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
        """Opens a lock's file, and makes it if there is none."""
        path = os.path.join(self._directory, file_name)
        try:
            try:  # in a sticky directory, O_CREAT is refused on another user's file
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
    """Sets the umask for a block. A chmod afterwards would shut other users out for a moment."""
    usual = os.umask(umask)
    try:
        yield
    finally:
        os.umask(usual)


def _until_end(process: WatchedProcess) -> Iterator[None]:
    """Yields now and then, for as long as the process runs."""
    descriptor = process.open_descriptor()
    readable_at_end = [] if descriptor is None else [descriptor]
    while not process.has_ended():
        ready, _, _ = select.select(readable_at_end, [], [], _KEEPER_POLL_S)
        if ready:
            return
        yield
