"""Takes the stacks of one process that has the start-up hook."""

import time

from ci_gpu.inprocess.stack_dump import AT_ONCE, BETWEEN_BYTECODES, END_OF_ANSWER
from ci_gpu.model.stacks import Stack, WhyNoStack
from ci_gpu.sidecar.hangs.channel import AnswerFile, Channel, HeldFile
from ci_gpu.sidecar.hangs.dump_text import parse_threads
from ci_gpu.sidecar.hangs.threads import (
    Thread,
    may_run_python,
    parked_thread,
    read_thread,
    read_threads,
    thread_to_ask,
)
from ci_gpu.system import procfs

Threads = tuple[Stack, ...]
"""The stacks of a process's threads at one moment, the main thread's first."""

_POLL_S = 0.001
_ANSWER_S = 0.5  # a main thread that has run for this long without answering is in a call into C
_GIVE_UP_S = 3
_ASK_ATTEMPTS = 3  # a thread may begin or end a wait just after it has been chosen
# A thread that has run for this many clock ticks without writing has returned from its handler.
_FINISHED_TICKS = 2


class StackReader:
    """Asks one process for its stacks. It may wait for seconds, so it never runs on the sampling thread."""

    def __init__(self, process: procfs.Stat, inbox: str) -> None:
        self.has_returned = False  # a long call into C has come back, which is progress
        self.is_spared = False  # at the latest look, the main thread's wait was not to be cut short
        self._channel = Channel(process, inbox)
        self._pid = process.pid
        self._asked_s: float | None = None  # when the main thread was asked, until it answers
        self._is_asked_directly = False  # and not through another thread
        self._is_asked_in_vain = False
        self._is_in_busy_call = False
        self._latest: Threads = ()
        self._has_python_in_other_threads = False
        self._other_threads_bytes = 0

    @property
    def is_in_one_call(self) -> bool:
        """Whether the main thread has stayed in one call into C since it was asked."""
        return self._is_asked_in_vain

    @property
    def why_no_stack(self) -> WhyNoStack | None:
        """Why the process has given no stack, if it has given none and the reason is known."""
        if self.is_spared:
            return "wait_not_interrupted"
        return "in_native_code" if self._is_asked_in_vain and not self._channel.held.exists() else None

    @property
    def answered_bytes(self) -> int:
        """How much the process has written in answer to signals."""
        return _written_bytes(self._channel.answer) + _written_bytes(self._channel.held)

    @property
    def main_thread_bytes(self) -> int:
        """The part of `answered_bytes` that the main thread has written."""
        return self.answered_bytes - self._other_threads_bytes

    def ask(self, *, is_active: bool, is_device_loaded: bool, is_gentle: bool = False) -> None:
        """Asks the main thread, if the process may be running Python code or has no other way to answer.

        Ask all processes before reading any, so that they all use the same time to answer. With `is_gentle`,
        an idle process is left alone.
        """
        if self._asked_s is not None and (self._is_asked_directly or self._channel.answer.peek()):
            return
        for _ in range(_ASK_ATTEMPTS):
            threads = read_threads(self._pid)
            if not threads:
                return
            thread = thread_to_ask(threads)
            is_direct = thread == threads[0]
            self.is_spared = not is_direct and threads[0].state == "S"
            if thread is None or (self._asked_s is not None and not is_direct):
                return
            is_busy = may_run_python(threads, is_active=is_active, is_device_loaded=is_device_loaded)
            if not is_busy and (is_gentle or self._channel.held.exists()):
                return
            if self._channel.signal(thread, BETWEEN_BYTECODES):
                self._asked_s = time.monotonic()
                self._is_asked_directly = is_direct
                self._is_asked_in_vain = False
                return

    def read_answer(self, *, follows_up: bool) -> list[Threads]:
        """Returns the stacks with which the main thread answers: at one moment, at two, or at none.

        The main thread answers just after a call into C, so a loop that spends its time in one call always
        seems to be there. With `follows_up`, a second signal catches the code that comes after that call.
        """
        if self._asked_s is None or not self._await_answer():
            return []
        first = self._take_answer()
        if follows_up:
            self.ask(is_active=True, is_device_loaded=False)
        if self._asked_s is not None and self._is_asked_directly and self._await_answer():
            return first + self._take_answer()
        return first

    def dump_at_once(self) -> list[Threads]:
        """Returns the stacks of a process that has given no answer, or none if that would not be safe."""
        if not self._channel.held.exists():
            return []
        threads = read_threads(self._pid)
        if self._asked_s is None:
            parked = parked_thread(threads)
            return self._dump_through(parked) if parked else []
        if self._is_asked_in_vain and not self._channel.answer.peek():
            return self._dump_during_call(threads)
        return []

    def _take_answer(self) -> list[Threads]:
        self.has_returned |= self._is_in_busy_call
        self._asked_s = None
        self._is_asked_in_vain = False
        self._is_in_busy_call = False
        self._latest = ()
        return _parsed(self._channel.answer.take().partition(END_OF_ANSWER)[0])

    def _await_answer(self) -> bool:
        """Waits for the main thread's answer, and notes whether the thread has proved to be in C code."""
        assert self._asked_s is not None
        first = read_thread(self._pid, self._pid)
        give_up_s = time.monotonic() + _GIVE_UP_S
        while END_OF_ANSWER not in self._channel.answer.peek():
            if self._is_asked_in_vain:
                return False
            main = read_thread(self._pid, self._pid)
            if first is None or main is None or time.monotonic() > give_up_s:
                return False
            if time.monotonic() > self._asked_s + _ANSWER_S and _has_had_its_turn(first, main):
                self._is_asked_in_vain = not self._channel.answer.peek()
                self._latest = ()
                self._is_in_busy_call = self._is_asked_in_vain and main.state == "R"
            time.sleep(_POLL_S)
        return True

    def _dump_during_call(self, threads: list[Thread]) -> list[Threads]:
        """Takes the stacks while the main thread is known to be in C code, where its frames cannot change."""
        running = [thread for thread in threads[1:] if thread.activity == "running"]
        if running:
            return self._dump_beside_running(running[0])
        if not threads:
            return []
        if threads[0].activity != "running":
            parked = parked_thread(threads)
            return self._dump_through(parked) if parked else []
        if self._is_in_busy_call and self._latest:
            return [self._latest]  # nothing else runs, so another signal would show nothing new
        return self._dump_through(threads[0])

    def _dump_beside_running(self, thread: Thread) -> list[Threads]:
        """Signals another thread that runs, such as NCCL's, but never again once it is seen to run Python."""
        if self._has_python_in_other_threads:
            return []
        earlier = self._latest
        dumps = self._dump_through(thread)
        if earlier and dumps and dumps[0] != earlier:
            self._has_python_in_other_threads = True
        return dumps

    def _dump_through(self, thread: Thread) -> list[Threads]:
        earlier_bytes = _written_bytes(self._channel.held)
        dumps = self._signal_and_read(thread)
        if thread.tid != self._pid:
            self._other_threads_bytes += _written_bytes(self._channel.held) - earlier_bytes
        return dumps

    def _signal_and_read(self, thread: Thread) -> list[Threads]:
        self._channel.held.take()  # drops an answer that came too late
        if not self._channel.signal(thread, AT_ONCE):
            return []
        give_up_s = time.monotonic() + _GIVE_UP_S
        text = b""
        at_last_write = thread
        while time.monotonic() < give_up_s:
            time.sleep(_POLL_S)
            now = read_thread(self._pid, thread.tid)
            if now is None:
                break
            earlier_text = text
            text = self._channel.held.peek()
            if text != earlier_text:
                at_last_write = now
            elif text and _has_had_its_turn(at_last_write, now):
                dumps = _parsed(self._channel.held.take())
                self._latest = dumps[0] if dumps else ()
                return dumps
        return []


def _has_had_its_turn(earlier: Thread, now: Thread) -> bool:
    """Whether a thread has gone to sleep or has run for a while, and is not just waiting for a core."""
    return now.state != "R" or now.cpu_ticks - earlier.cpu_ticks >= _FINISHED_TICKS


def _written_bytes(file: AnswerFile | HeldFile) -> int:
    return file.taken_bytes + len(file.peek())


def _parsed(text: bytes) -> list[Threads]:
    threads = parse_threads(text.decode(errors="replace"))
    return [threads] if threads else []
