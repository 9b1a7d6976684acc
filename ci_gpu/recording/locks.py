"""File locks that show whether a process is alive. Unlike pids, they handle zombies and PID namespaces."""

import fcntl
import os
import time
from collections.abc import Callable

SAMPLER_LOCK = "sampler.lock"  # held by the directory's live sampler
PAUSE_LOCK = "pause.lock"  # held by each `ci-gpu pause`
DRIVER_LOCK = "driver.lock"  # held until the sampler's probes have released the driver


def wait_until(condition: Callable[[], object], timeout_s: float) -> bool:
    """Polls a condition until it is true or the time is up. Returns whether it came true."""
    deadline = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.005)
    return True


def take_lock(path: str, *, shared: bool = False, timeout_s: float = 0.1) -> int | None:
    """Returns a descriptor that holds a lock until it is closed, or None if another process has the lock.

    It retries briefly by default, because `is_locked` takes the lock for a moment to test it.
    """
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    taken = False
    try:
        mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
        taken = wait_until(lambda: try_lock(descriptor, mode), timeout_s)
    finally:
        if not taken:
            os.close(descriptor)
    return descriptor if taken else None


def is_locked(path: str, *, shared_counts: bool = False) -> bool:
    """Whether a process holds an exclusive lock on a file, or with `shared_counts` any lock."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return False
    try:
        return not try_lock(descriptor, fcntl.LOCK_EX if shared_counts else fcntl.LOCK_SH)
    except OSError:  # a filesystem without locks
        return False
    finally:
        os.close(descriptor)


def try_lock(descriptor: int, mode: int) -> bool:
    """Takes a lock without waiting, and returns whether it got it. `mode` is LOCK_SH or LOCK_EX."""
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
