"""Runs the job's own command as if ci-gpu were not there."""

import contextlib
import errno
import os
import re
import resource
import signal
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

from ci_gpu.sidecar.group_witness import GroupWitness
from ci_gpu.system import procfs
from ci_gpu.system.messages import say

_ENDING_SIGNALS = {signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT}
_FORWARDED_SIGNALS = {*_ENDING_SIGNALS, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM}


class JobCommand:
    """Runs a command, forwards signals to it, and lets this process exit the way the command did.

    Creating it blocks the forwarded signals, so they stay pending rather than terminate this process.
    """

    def __init__(self) -> None:
        self._caught: set[int] = set()
        self.died_of: int | None = None  # the signal that ended the command
        self._pid: int | None = None  # while it runs
        self._status: int | None = None  # once it has ended
        self.was_started = False
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, the exit status is lost
        self._original_signal_mask = signal.pthread_sigmask(
            signal.SIG_BLOCK, {*_FORWARDED_SIGNALS, signal.SIGCHLD}
        )

    def was_told_to_end(self) -> bool:
        """Whether this process has received a termination signal."""
        return bool((self._caught | signal.sigpending()) & _ENDING_SIGNALS)

    def run(
        self,
        argv: Sequence[str],
        environ: Mapping[str, str],
        on_start: Callable[[int], None] | None = None,
        on_cancel: Callable[[], None] | None = None,
    ) -> int:
        """Runs the command, and returns its status as a shell gives it.

        That is 128+N after signal N, and 127 or 126 if it cannot start.
        """
        pid = os.fork()  # posix_spawn would leave two of glibc's own signals ignored
        if pid == 0:
            self.become(argv, environ)
        self._pid = pid
        self.was_started = True
        with contextlib.closing(GroupWitness()) as witness:
            if on_start:
                on_start(pid)
            return self._wait(pid, witness, on_cancel)

    def finish(self, argv: Sequence[str], environ: Mapping[str, str]) -> int:
        """Returns the command's status after an internal error.

        If the command has not started yet, this process is replaced with it.
        """
        if self._pid is not None:
            return self._wait(self._pid, None, None)
        if self._status is None:
            self.become(argv, environ)
        return self._status

    def _wait(self, pid: int, witness: GroupWitness | None, on_cancel: Callable[[], None] | None) -> int:
        """Passes signals on to the command until it ends, and returns its status."""
        # Signals come first. On a crowded host, the command can answer one and exit before this process runs.
        while signal.sigpending() & _FORWARDED_SIGNALS or (code := _reap(pid, witness)) is None:
            number = signal.sigwaitinfo({*_FORWARDED_SIGNALS, signal.SIGCHLD}).si_signo
            if number != signal.SIGCHLD:
                self._caught.add(number)
                _forward_signal(number, pid, witness)
                if on_cancel and number in _ENDING_SIGNALS:
                    on_cancel()
        self._pid = None
        if code < 0:
            self.died_of = -code
            self._status = 128 + self.died_of
        else:
            self._status = code
        return self._status

    def follow_interrupt(self) -> None:
        """Terminates this process with SIGINT if an interrupt killed the command, or came after it exited.

        Exiting with status 130 is not enough, because a calling shell would continue its script.
        """
        was_interrupted = self.died_of == signal.SIGINT and signal.SIGINT in self._caught
        if was_interrupted or signal.SIGINT in signal.sigpending():
            _die_of(signal.SIGINT)

    def follow_ending(self) -> None:
        """Terminates this process with any termination signal that arrived before the command started."""
        for number in signal.sigpending() & _ENDING_SIGNALS:
            _die_of(number)

    def follow_death(self) -> None:
        """Terminates this process with the signal that killed the command, if any.

        A test runner relies on the signal to distinguish a crash from a failure.
        """
        if self.died_of:
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            _die_of(self.died_of)

    def become(self, argv: Sequence[str], environ: Mapping[str, str]) -> NoReturn:
        """Replaces this process with the command."""
        status = 127
        try:
            environ = _as_inherited(environ)
            for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these for itself
                signal.signal(number, signal.SIG_DFL)
            if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, self._original_signal_mask)
            os.execvpe(argv[0], [*argv], environ)
        except (OSError, ValueError) as error:
            code = getattr(error, "errno", errno.ENOENT)
            if code == errno.ENOEXEC:  # a script without #!
                os.execve("/bin/sh", ["sh", "-c", 'exec "$@"', "sh", *argv], environ)
            say(f"cannot run {_without_arguments(argv[0])}: {os.strerror(code)}")
            status = 127 if code == errno.ENOENT else 126
        finally:
            os._exit(status)


def _die_of(number: int) -> None:
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
    signal.raise_signal(number)


def program_name(argv: Sequence[str], environ: Mapping[str, str]) -> str:
    """Returns the name of a command's program.

    It never has an argument in it, even if a whole command line was given as one word.
    """
    path = argv[0]
    candidates = [path, *(os.path.join(folder, path) for folder in os.get_exec_path(environ))]
    if not any(map(os.path.isfile, candidates)):
        path = _leading_path(path)
    return os.path.basename(path)


def _leading_path(word: str) -> str:
    """Returns the start of a word, up to the first character that is unusual in a path."""
    return re.split(r"[^\w./+-]", word, maxsplit=1)[0]


def _without_arguments(word: str) -> str:
    path = _leading_path(word)
    return word if path == word else f"{path} ..."


def _forward_signal(number: int, pid: int, witness: GroupWitness | None) -> None:
    """Forwards a signal unless the command has received it already.

    Many programs treat a second signal as "abort".
    """
    with contextlib.suppress(OSError):
        was_sent_to_group = witness is not None and witness.has_received(number)
        if was_sent_to_group and os.getpgid(pid) == os.getpgrp():
            # Drops a second copy, as from `timeout`, which signals its child and then the group.
            signal.sigtimedwait({number}, 0)
        else:
            os.kill(pid, number)


def _reap(pid: int, witness: GroupWitness | None) -> int | None:
    """Returns the command's exit code, or None while it runs. As pid 1, it also reaps adopted orphans."""
    awaited_pid = -1 if os.getpid() == 1 else pid
    while True:
        ended_pid, status = os.waitpid(awaited_pid, os.WNOHANG)
        if ended_pid == 0:
            return None
        if ended_pid == pid:
            return os.waitstatus_to_exitcode(status)
        if witness and ended_pid == witness.pid:
            witness.pid = None


def _as_inherited(environ: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables without the LC_CTYPE that Python sets for itself in the C locale."""
    inherited = procfs.read("self", "environ")
    restored = dict(environ)
    if inherited is not None:
        restored.pop("LC_CTYPE", None)
        for entry in inherited.split(b"\0"):
            if entry.startswith(b"LC_CTYPE="):
                restored["LC_CTYPE"] = os.fsdecode(entry.partition(b"=")[2])
    return restored
