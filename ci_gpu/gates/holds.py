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

from ci_gpu.gates.pick import memory_of
from ci_gpu.model.devices import Device
from ci_gpu.model.errors import UserError
from ci_gpu.recording.locks import try_lock, wait_until
from ci_gpu.settings import timeouts
from ci_gpu.sidecar.watched import WatchedProcess

DEFAULT_LOCK_DIR = "/tmp/ci-gpu-locks"  # not under TMPDIR, which differs from job to job
_HELD_VARIABLE = "CI_GPU_HELD"  # the locks of the picks whose command this is
_KEEPER_POLL_S = 0.1
_READ = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK


class _Lock(NamedTuple):
    """A lock file that this process has open."""

    stem: str
    descriptor: int
    named_socket: socket.socket


class Holds:
    """Use it in a `with` block, at the end of which all holds end."""

    def __init__(self, directory: str, environ: Mapping[str, str]) -> None:
        self._directory = directory
        self._enclosing = environ.get(_HELD_VARIABLE, "").split()
        self._locks: dict[str, _Lock] = {}  # by `memory_of`
        self._keeper: int | None = None

    @contextlib.contextmanager
    def taking_turn(self, devices: Iterable[Device]) -> Iterator[set[str]]:
        """Takes every device that is free, and yields the UUIDs of the rest. Call `keep_only` inside.

        Other picks wait meanwhile, so that two never split between them what one of them needs.
        """
        folder = self._open_directory()
        try:
            if not wait_until(lambda: try_lock(folder, fcntl.LOCK_EX), timeouts.PICK_TURN_S):
                raise UserError(
                    f"another process has kept {self._directory} locked for {timeouts.PICK_TURN_S} s"
                )
            yield {device.uuid for device in devices if not self._take(folder, memory_of(device))}
        finally:
            os.close(folder)

    def keep_only(self, devices: Iterable[Device]) -> None:
        for name in self._locks.keys() - set(map(memory_of, devices)):
            _, lock, named_socket = self._locks.pop(name)
            named_socket.close()
            fcntl.flock(lock, fcntl.LOCK_UN)  # for all that have inherited it, such as a command's daemon
            os.close(lock)

    def share_with_children(self) -> dict[str, str]:
        """The command then holds the devices by itself, even if all of ci-gpu's processes are killed.

        Returns the variable by which a pick inside the command knows that these holds are its own.
        """
        for lock in self._locks.values():
            os.set_inheritable(lock.descriptor, True)
        return {_HELD_VARIABLE: " ".join([*self._enclosing, *(lock.stem for lock in self._locks.values())])}

    def keep_for(self, pid: int) -> None:
        """Starts a keeper, which outlives this process and ends the holds exactly when `pid` ends.

        What the command inherits is not enough for that: it may close it, or leave it to a daemon.
        """
        command = WatchedProcess.find(pid)
        with contextlib.suppress(OSError):
            self._keeper = os.fork()
        if self._keeper == 0:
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
        if self._keeper:
            with contextlib.suppress(OSError):  # as pid 1, the wait for the command may have reaped it
                os.kill(self._keeper, signal.SIGKILL)
                os.waitpid(self._keeper, 0)

    def _open_directory(self) -> int:
        try:
            with _umask(0o022):
                os.makedirs(os.path.dirname(self._directory), exist_ok=True)
            with _umask(0), contextlib.suppress(FileExistsError):
                os.mkdir(self._directory, 0o1777)
            return os.open(self._directory, _READ | os.O_DIRECTORY)
        except OSError as error:
            raise self._unusable(self._directory, error.strerror) from None

    def _take(self, folder: int, name: str) -> bool:
        """Picks inside another's command share out its devices, with locks of their own."""
        stem = re.sub(r"[^A-Za-z0-9:-]", "_", name)[-200:]
        while name not in self._locks:
            descriptor = self._open_lock(folder, f"{stem}.lock")
            if try_lock(descriptor, fcntl.LOCK_EX) and (named_socket := self._take_name(stem)):
                self._locks[name] = _Lock(stem, descriptor, named_socket)
                break
            os.close(descriptor)
            if stem not in self._enclosing:
                return False
            stem += ".in"
        return True

    def _take_name(self, stem: str) -> socket.socket | None:
        """It never listens, so nothing can connect to it."""
        process = socket.socket(socket.AF_UNIX)
        path = os.fsencode(os.path.join(os.path.realpath(self._directory), stem))
        try:
            process.bind(b"\0ci-gpu-%08x-%s" % (crc32(path), path[-80:]))
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                process.close()
                return None
        return process

    def _put_back_files(self) -> None:
        """For picks in other network namespaces, which share the directory and not the names."""
        for name, lock in self._locks.items():
            if os.fstat(lock.descriptor).st_nlink and os.path.exists(
                os.path.join(self._directory, f"{lock.stem}.lock")
            ):
                continue
            with contextlib.suppress(OSError, UserError), contextlib.ExitStack() as stack:
                folder = self._open_directory()
                stack.callback(os.close, folder)
                descriptor = self._open_lock(folder, f"{lock.stem}.lock")
                is_taken = try_lock(descriptor, fcntl.LOCK_EX)
                os.close(lock.descriptor if is_taken else descriptor)
                self._locks[name] = lock._replace(descriptor=descriptor) if is_taken else lock

    def _open_lock(self, folder: int, file_name: str) -> int:
        path = os.path.join(self._directory, file_name)
        try:
            try:  # in a sticky directory, O_CREAT is refused on another user's file
                lock = os.open(file_name, _READ, dir_fd=folder)
            except FileNotFoundError:
                with _umask(0):
                    lock = os.open(file_name, _READ | os.O_CREAT | os.O_EXCL, 0o644, dir_fd=folder)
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
    """A chmod afterwards would leave a moment in which another user is shut out."""
    usual = os.umask(umask)
    try:
        yield
    finally:
        os.umask(usual)


def _until_end(process: WatchedProcess) -> Iterator[None]:
    """Yields now and then, for as long as the process runs."""
    descriptor = process.open_descriptor()
    while not process.has_ended():
        if select.select([] if descriptor is None else [descriptor], [], [], _KEEPER_POLL_S)[0]:
            return
        yield
