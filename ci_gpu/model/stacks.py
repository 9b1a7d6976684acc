"""Where a job's processes are in their code. A stack is file names, line numbers and function names."""

from collections.abc import Callable
from typing import Literal, NamedTuple


class Frame(NamedTuple):
    """One call in a Python stack."""

    file: str  # relative to the process's working directory, if the file is the job's own and lies below it
    line: int | None
    function: str


Stack = tuple[Frame, ...]
"""One thread's frames, the innermost first."""

WhyNoStack = Literal["wait_not_interrupted", "in_native_code"]
"""Why a process with the start-up hook gave no stack.

- `wait_not_interrupted`: it got no signal, since that could have cut a wait of native code short.
- `in_native_code`: it stayed in one call into C, from which only pytest and users of a GPU framework answer.
"""


class OtherThread(NamedTuple):
    """A thread beside the one that does the job's work."""

    frames: Stack


class StackGroup(NamedTuple):
    """Processes that are at the same place in their code, or that gave no stack and wait in the same way."""

    pids: tuple[int, ...]
    ranks: tuple[int, ...]  # the ranks among the processes
    frames: Stack  # the thread that does the job's work; empty if the processes gave no stack
    other_threads: tuple[OtherThread, ...] = ()  # one for each distinct stack
    # The next three fields are those of the first process's main thread, according to /proc.
    name: str = ""
    state: str = ""  # such as "S" for asleep, "R" for running, or "D" for an uninterruptible wait
    waits_on: str | None = None  # the kernel function in which the thread sleeps
    is_spinning: bool = False  # the processes keep using the CPU
    holds_device: bool = False
    has_failed: bool = False  # their test, or the processes themselves, had already failed
    why_no_stack: WhyNoStack | None = None

    def redacted(self, redact: Callable[[str], str]) -> "StackGroup":
        """Returns a copy in which every name has gone through `redact`."""

        def redact_stack(stack: Stack) -> Stack:
            return tuple(Frame(redact(frame.file), frame.line, redact(frame.function)) for frame in stack)

        return self._replace(
            frames=redact_stack(self.frames),
            other_threads=tuple(OtherThread(redact_stack(thread.frames)) for thread in self.other_threads),
            name=redact(self.name),
        )
