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

_ENDING = {signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT}
_FORWARDED = {*_ENDING, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM}


class JobCommand:
    """From its creation on, signals wait to be passed to the command and no longer end this process."""

    def __init__(self) -> None:
        self._caught: set[int] = set()
        self.died_of: int | None = None
        self._pid: int | None = None  # while it runs
        self._status: int | None = None  # once it has ended
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, the exit status is lost
        self._jobs_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*_FORWARDED, signal.SIGCHLD})

    def was_told_to_end(self) -> bool:
        return bool((self._caught | signal.sigpending()) & _ENDING)

    def run(
        self,
        argv: Sequence[str],
        environ: Mapping[str, str],
        on_start: Callable[[int], None] | None = None,
        on_cancel: Callable[[], None] | None = None,
    ) -> int:
        """Returns the status as a shell gives it: 128+N after signal N, 127 or 126 if it cannot start."""
        pid = os.fork()  # posix_spawn would leave two of glibc's own signals ignored
        if pid == 0:
            self.become(argv, environ)
        self._pid = pid
        with contextlib.closing(GroupWitness()) as witness:
            if on_start:
                on_start(pid)
            return self._wait(pid, witness, on_cancel)

    @property
    def was_started(self) -> bool:
        """Whether the command runs, or has run."""
        return self._pid is not None or self._status is not None

    def finish(self, argv: Sequence[str], environ: Mapping[str, str]) -> int:
        """After an error of ci-gpu's own: gives the command's status, and runs it first if it has not run."""
        if self._pid is not None:
            return self._wait(self._pid, None, None)
        if self._status is None:
            self.become(argv, environ)
        return self._status

    def _wait(self, pid: int, witness: GroupWitness | None, on_cancel: Callable[[], None] | None) -> int:
        while (code := _reap(pid, witness)) is None:
            number = signal.sigwaitinfo({*_FORWARDED, signal.SIGCHLD}).si_signo
            if number != signal.SIGCHLD:
                self._caught.add(number)
                _pass_on(number, pid, witness)
                if on_cancel and number in _ENDING:
                    on_cancel()
        self._pid = None
        self.died_of = -code if code < 0 else None
        self._status = code if code >= 0 else 128 - code
        return self._status

    def follow_interrupt(self) -> None:
        """Dies of SIGINT if the command did, or if it came later. A shell would go on after a mere 130."""
        if signal.SIGINT in signal.sigpending() or signal.SIGINT in self._caught & {self.died_of}:
            _die_of(signal.SIGINT)

    def follow_ending(self) -> None:
        """Dies of a signal that came before the command was started."""
        for number in signal.sigpending() & _ENDING:
            _die_of(number)

    def follow_death(self) -> None:
        """Dies of whatever signal the command did: a test runner tells a crash from a failure by that."""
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
            signal.pthread_sigmask(signal.SIG_SETMASK, self._jobs_mask)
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
    """Never an argument: a whole command line may have been given as one word."""
    path = argv[0]
    is_file = os.path.isfile(path) or any(
        os.path.isfile(os.path.join(f, path)) for f in os.get_exec_path(environ)
    )
    return os.path.basename(path if is_file else _without_arguments(path).removesuffix(" ..."))


def _without_arguments(word: str) -> str:
    first = re.match(r"[\w./+-]*", word)
    assert first
    return word if first[0] == word else f"{first[0]} ..."


def _pass_on(number: int, pid: int, witness: GroupWitness | None) -> None:
    """Unless the command has it already: a second one means "abort" to many programs."""
    with contextlib.suppress(OSError):
        if witness and witness.has_got(number) and os.getpgid(pid) == os.getpgrp():
            signal.sigtimedwait({number}, 0)  # as from `timeout`, which signals its child and then the group
        else:
            os.kill(pid, number)


def _reap(pid: int, witness: GroupWitness | None) -> int | None:
    """The command's exit code, once it has ended. As pid 1 it also reaps the orphans that come to it."""
    while (ended := os.waitpid(-1 if os.getpid() == 1 else pid, os.WNOHANG))[0]:
        if ended[0] == pid:
            return os.waitstatus_to_exitcode(ended[1])
        if witness and ended[0] == witness.pid:
            witness.pid = None
    return None


def _as_inherited(environ: Mapping[str, str]) -> dict[str, str]:
    """Undoes the LC_CTYPE that Python sets for itself in the C locale."""
    inherited = procfs.read("self", "environ")
    restored = dict(environ)
    if inherited is not None:
        restored.pop("LC_CTYPE", None)
        for entry in inherited.split(b"\0"):
            if entry.startswith(b"LC_CTYPE="):
                restored["LC_CTYPE"] = os.fsdecode(entry.partition(b"=")[2])
    return restored
