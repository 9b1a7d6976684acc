"""Reads a process's threads from /proc, and chooses the one that a signal will not disturb.

Two things could harm a job. A signal cuts some system calls short, which Python retries and C code may not.
And `faulthandler` may crash if it reads the frames of a thread that is running Python code.
"""

import os
import re
import time
from functools import cache
from typing import Literal, NamedTuple

from ci_gpu.sidecar.hangs.callers import is_called_by_python
from ci_gpu.system import procfs

Activity = Literal["running", "lock", "restarted", "interruptible", "untouchable"]
"""What a signal does to a thread.

- `running`: the thread is in no system call that waits.
- `lock`: the thread waits on a futex, whose callers must expect to be woken for nothing.
- `restarted`: the kernel restarts the call after AT_ONCE. Python's own handlers forbid that, and cause EINTR.
- `interruptible`: the call, such as `poll`, fails with EINTR.
- `untouchable`: the call would end early, or the signal would stay pending, perhaps until after an exec.
"""

_CUT_SHORT = ("restarted", "interruptible")  # by BETWEEN_BYTECODES
# These patterns match the kernel function in which a thread sleeps.
_RESTARTED = re.compile(r"pipe_(read|wait)|do_wait|lock_inode_wait|fcntl_setlk")
_ENDED_BY_A_SIGNAL = re.compile(r"pause|sigsuspend|sigtimedwait")
_ABSOLUTE_TIME = b"0x1"  # the flag TIMER_ABSTIME, as /proc shows it
_MAX_THREADS = 2048
# On a busy core, the kernel names a thread's wait only some milliseconds after the thread has gone to sleep.
_WAIT_READS = 40
_WAIT_READ_PAUSE_S = 0.004
# Positions in a thread's stat file, counted from the first field after the name.
_USER_TICKS = 11
_SYSTEM_TICKS = 12


class Thread(NamedTuple):
    """One thread, at one moment."""

    tid: int
    state: str  # such as "R" or "S"
    waits_on: str | None  # the kernel function in which the thread sleeps
    activity: Activity
    cpu_ticks: int = 0
    may_interrupt: bool = False  # EINTR does no harm, as the call is Python's own


def read_thread(pid: int, tid: int) -> Thread | None:
    """Returns None if the thread is gone."""
    _, found, tail = procfs.read_page(f"/proc/{pid}/task/{tid}/stat").rpartition(b") ")
    if not found:
        return None
    fields = tail.split()
    state = fields[0].decode()
    waits_on = None if state == "R" else _wait_of(pid, tid)
    cpu_ticks = int(fields[_USER_TICKS]) + int(fields[_SYSTEM_TICKS])
    return Thread(tid, state, waits_on, _activity(pid, tid, state, waits_on or ""), cpu_ticks)


def read_threads(pid: int) -> list[Thread]:
    """Returns a process's threads, the main one first. The list is empty if the main thread is gone."""
    try:
        tids = sorted(map(int, os.listdir(f"/proc/{pid}/task")), key=lambda tid: (tid != pid, tid))
    except OSError:
        return []
    for _ in range(_WAIT_READS):
        main = read_thread(pid, pid)
        if main is None or main.state != "S" or main.waits_on or not _are_waits_named():
            break
        time.sleep(_WAIT_READ_PAUSE_S)
    threads = [thread for tid in tids[:_MAX_THREADS] if (thread := read_thread(pid, tid))]
    if not threads or threads[0].tid != pid:
        return []
    is_stuck = any(thread.state == "D" for thread in threads)  # Reading its memory map could hang too.
    if threads[0].activity in _CUT_SHORT and not is_stuck:
        threads[0] = threads[0]._replace(may_interrupt=is_called_by_python(pid, pid))
    return threads


def is_unchanged(pid: int, thread: Thread) -> bool:
    """Whether a signal is still as harmless to a thread as when the thread was read."""
    now = read_thread(pid, thread.tid)
    if now is None or now.activity == "untouchable":
        return False
    return now.activity == "lock" or (now.state, now.waits_on) == (thread.state, thread.waits_on)


def may_run_python(threads: list[Thread], *, is_active: bool, is_device_loaded: bool) -> bool:
    """Whether Python code may run at any moment, so that AT_ONCE is unsafe. `is_active`: it used the CPU."""
    if is_active or any(thread.activity == "running" for thread in threads):
        return True
    return is_device_loaded and threads[0].activity == "lock"


def thread_to_ask(threads: list[Thread]) -> Thread | None:
    """The thread that can take BETWEEN_BYTECODES without harm, if there is one.

    If that is not the main thread, the main thread answers once its wait has ended by itself.
    """
    main, *others = threads
    if main.activity in ("running", "lock") or (main.activity in _CUT_SHORT and main.may_interrupt):
        return main
    return _first_by_activity(others, ("lock", "running"))


def parked_thread(threads: list[Thread]) -> Thread | None:
    """The thread whose wait AT_ONCE disturbs least. None if any thread runs, or none may be disturbed."""
    if any(thread.activity == "running" for thread in threads):
        return None
    unharmed = [thread for thread in threads if thread.activity != "interruptible" or thread.may_interrupt]
    return _first_by_activity(unharmed, ("restarted", "lock", "interruptible"))


def _first_by_activity(threads: list[Thread], activities: tuple[Activity, ...]) -> Thread | None:
    for activity in activities:
        for thread in reversed(threads):  # a library's helper threads are newer than the job's own
            if thread.activity == activity:
                return thread
    return None


def _wait_of(pid: int, tid: int) -> str | None:
    name = procfs.read_page(f"/proc/{pid}/task/{tid}/wchan").decode(errors="replace").strip()
    return None if name in ("", "0") else name


@cache
def _are_waits_named() -> bool:
    """Whether this kernel says what a thread waits for. Some older ones do not, and nor does gVisor.

    The sidecar has threads that sleep all the time, so their waits show it.
    """
    return any(_wait_of(os.getpid(), int(tid)) for tid in os.listdir("/proc/self/task"))


def _activity(pid: int, tid: int, state: str, waits_on: str) -> Activity:
    if state == "R":
        return "running"
    if state != "S" or _ENDED_BY_A_SIGNAL.search(waits_on):
        return "untouchable"
    if not waits_on and _are_waits_named():
        return "untouchable"  # for now
    if "futex" in waits_on:
        return "lock"
    if _RESTARTED.search(waits_on):
        return "restarted"
    if "nanosleep" in waits_on and _is_sleep_of_c_code(pid, tid):
        return "untouchable"
    return "interruptible"


def _is_sleep_of_c_code(pid: int, tid: int) -> bool:
    """Whether a thread is known to sleep for a duration, as in C's `sleep`. Python sleeps until a time.

    The call's arguments can be read only where ptrace would be allowed.
    """
    arguments = procfs.read_page(f"/proc/{pid}/task/{tid}/syscall").split()[1:]
    return len(arguments) > 1 and arguments[1] != _ABSOLUTE_TIME
