"""Waits for a condition. The tests' own jobs import this too, so it loads nothing heavy."""

import os
import time

# Only a failing test waits this long. A slow machine takes over a minute to start PyTorch eight times.
TIMEOUT_S = 180


def wait_for(condition, what="a condition", timeout_s=TIMEOUT_S):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + timeout_s
    while True:
        cpu_before_s = time.thread_time()
        if value := condition():
            return value
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        # A costly condition is asked less often, so that waiting leaves the CPU to other tests.
        cost_s = time.thread_time() - cpu_before_s
        time.sleep(min(0.04 + 20 * cost_s, 0.2))


def wait_until_asleep(pid):
    """Waits until no thread of the process has work left, such as imports in the background."""

    def is_asleep(thread_id):
        try:
            with open(f"/proc/{pid}/task/{thread_id}/stat") as stat:
                return stat.read().rpartition(") ")[2].startswith("S")
        except (FileNotFoundError, ProcessLookupError):  # the thread has ended
            return True

    # Twice, because one thread may wake another while they are being looked at.
    wait_for(lambda: all(map(is_asleep, 2 * os.listdir(f"/proc/{pid}/task"))), "the process to rest")
