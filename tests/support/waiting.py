"""Waits for a condition. The tests' own jobs import this too, so it loads nothing heavy."""

import time

TIMEOUT_S = 60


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
        time.sleep(min(0.02 + 20 * cost_s, 0.2))
