"""Takes the stacks of one process that has the start-up hook."""

import time

from ci_gpu.inprocess.stack_dump import AT_ONCE, BETWEEN_BYTECODES, END_OF_ANSWER
from ci_gpu.model.stacks import Stack
from ci_gpu.sidecar.hangs.channel import Channel
from ci_gpu.sidecar.hangs.dump_text import parse_threads
from ci_gpu.sidecar.hangs.threads import Thread, may_ask_main_thread, parked_thread, read_thread, read_threads
from ci_gpu.system import procfs

Threads = tuple[Stack, ...]
"""The stacks of a process's threads at one moment, the main thread's first."""

_POLL_S = 0.001
_ANSWER_S = 0.5  # a main thread that has run for this long without answering is in a call into C
_GIVE_UP_S = 3
# A thread that has run for this many clock ticks without writing has returned from its handler.
_FINISHED_TICKS = 2


class StackReader:
    """Asks one process for its stacks. It may wait for seconds, so it never runs on the sampling thread."""

    def __init__(self, process: procfs.Stat) -> None:
        self.has_returned = False  # a long call into C has come back, which is progress
        self._channel = Channel(process)
        self._pid = process.pid
        self._asked_s: float | None = None  # when the main thread got the signal that it has not answered yet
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
    def answered_bytes(self) -> int:
        """How much the process has written in answer to signals."""
        return self._channel.taken_bytes + len(self._channel.peek())

    @property
    def main_thread_bytes(self) -> int:
        """The part of `answered_bytes` that the main thread has written."""
        return self.answered_bytes - self._other_threads_bytes

    def ask(self, *, is_active: bool, is_device_loaded: bool) -> None:
        """Sends the main thread its signal, if the process may be running Python code.

        Ask all processes before reading any, so that they all use the same time to answer.
        """
        if self._asked_s is not None:
            return
        self._channel.take()  # drops an answer that came too late
        threads = read_threads(self._pid)
        if not threads:
            return
        may_ask = may_ask_main_thread(threads, is_active=is_active, is_device_loaded=is_device_loaded)
        if may_ask and self._channel.signal(self._pid, BETWEEN_BYTECODES):
            self._asked_s = time.monotonic()

    def read_answer(self, *, follows_up: bool) -> list[Threads]:
        """Returns the stacks with which the main thread answers: at one moment, at two, or at none.

        The main thread answers just after a call into C, so a loop that spends its time in one call always
        seems to be there. With `follows_up`, a second signal catches the code that comes after that call.
        """
        if self._asked_s is None or not self._await_answer():
            return []
        self._note_answer()
        first = self._channel.take()
        if follows_up:
            self.ask(is_active=True, is_device_loaded=False)
        if self._asked_s is not None and self._await_answer():
            self._note_answer()
            return _parsed(first) + _parsed(self._channel.take())
        return _parsed(first)

    def dump_at_once(self) -> list[Threads]:
        """Returns the stacks of a process that has given no answer, or none if that would not be safe."""
        if self._asked_s is None:
            parked = parked_thread(read_threads(self._pid))
            return self._dump_through(parked) if parked else []
        return self._dump_during_call() if self._is_asked_in_vain else []

    def _note_answer(self) -> None:
        self.has_returned |= self._is_in_busy_call
        self._asked_s = None
        self._is_asked_in_vain = False
        self._is_in_busy_call = False
        self._latest = ()

    def _await_answer(self) -> bool:
        """Waits for the main thread's answer, and notes whether the thread has proved to be in C code."""
        assert self._asked_s is not None
        first = read_thread(self._pid, self._pid)
        give_up_s = time.monotonic() + _GIVE_UP_S
        while END_OF_ANSWER not in self._channel.peek():
            if self._is_asked_in_vain:
                return False
            main = read_thread(self._pid, self._pid)
            if first is None or main is None or time.monotonic() > give_up_s:
                return False
            if time.monotonic() > self._asked_s + _ANSWER_S and _has_had_its_turn(first, main):
                self._is_asked_in_vain = not self._channel.peek()
                self._latest = ()
                self._is_in_busy_call = self._is_asked_in_vain and main.state == "R"
            time.sleep(_POLL_S)
        return True

    def _dump_during_call(self) -> list[Threads]:
        """Takes the stacks while the main thread is known to be in C code, where its frames cannot change."""
        threads = read_threads(self._pid)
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
        earlier_bytes = self.answered_bytes
        dumps = self._signal_and_read(thread)
        if thread.tid != self._pid:
            self._other_threads_bytes += self.answered_bytes - earlier_bytes
        return dumps

    def _signal_and_read(self, thread: Thread) -> list[Threads]:
        if not self._channel.signal(thread.tid, AT_ONCE):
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
            text = self._channel.peek()
            if text != earlier_text:
                at_last_write = now
            elif text and _has_had_its_turn(at_last_write, now):
                if END_OF_ANSWER in text:  # the main thread has answered meanwhile, and the dumps are mixed
                    self._note_answer()
                    break
                dumps = _parsed(self._channel.take())
                self._latest = dumps[0] if dumps else ()
                return dumps
        return []


def _has_had_its_turn(earlier: Thread, now: Thread) -> bool:
    """Whether a thread has gone to sleep or has run for a while, and is not just waiting for a core."""
    return now.state != "R" or now.cpu_ticks - earlier.cpu_ticks >= _FINISHED_TICKS


def _parsed(text: bytes) -> list[Threads]:
    threads = parse_threads(text.decode(errors="replace"))
    return [threads] if threads else []
