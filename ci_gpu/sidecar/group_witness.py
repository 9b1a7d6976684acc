"""Distinguishes a signal sent to this process's whole group from a signal sent to this process alone.

The kernel does not report the difference. A helper process, the witness, therefore waits in the same group,
and is asked whether it received the signal too.
"""

import contextlib
import os
import select
import signal
import sys

from ci_gpu.settings import timeouts

WITNESS_FLAGS = "-ISBc"
# The witness inherits blocked signals, so each signal stays pending until it is queried. It reads signal
# numbers from stdin, answers "y" or "n", and exits when stdin closes. It uses `_signal`, because
# `signal` imports `enum`, which would double the cost of its start.
_PROGRAM = """
import os, _signal
os.closerange(3, 2**31 - 1)
while asked := os.read(0, 1):
    os.write(1, b"y" if _signal.sigtimedwait(asked, 0.05) else b"n")
"""


class GroupWitness:
    """A small process in the same process group, which can be asked whether it has received a signal.

    Its command line does not mention ci-gpu, so that `pkill -f ci-gpu` is not mistaken for a group signal.
    """

    def __init__(self) -> None:
        questions, self._questions = os.pipe()
        self._answers, answers = os.pipe()
        self.pid: int | None = None
        with contextlib.suppress(OSError):
            python = os.path.realpath(sys.executable)
            self.pid = os.posix_spawn(
                python,
                [python, WITNESS_FLAGS, _PROGRAM],
                {name: value for name, value in os.environ.items() if name == "LD_LIBRARY_PATH"},
                file_actions=[
                    (os.POSIX_SPAWN_DUP2, questions, 0),
                    (os.POSIX_SPAWN_DUP2, answers, 1),
                    (os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0),
                ],
            )
        os.close(questions)
        os.close(answers)

    def has_received(self, number: int) -> bool:
        """Whether the witness has received this signal too. It is False if the witness does not answer."""
        poller = select.poll()
        poller.register(self._answers, select.POLLIN)
        with contextlib.suppress(OSError):
            while poller.poll(0) and os.read(self._answers, 1):  # Discard late answers to earlier queries.
                pass
            os.write(self._questions, bytes([number]))
            if poller.poll(timeouts.GROUP_WITNESS_S * 1000):
                return os.read(self._answers, 1) == b"y"
        return False

    def close(self) -> None:
        """Ends the witness."""
        os.close(self._questions)
        os.close(self._answers)
        if self.pid:
            with contextlib.suppress(OSError):
                os.kill(self.pid, signal.SIGKILL)
                os.waitpid(self.pid, 0)
