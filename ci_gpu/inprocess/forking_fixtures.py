"""Notes when shared fixtures started processes, so that a server counts only for tests that ask for it."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Collection

from .real import now_ns, read_bytes

_NS_PER_TICK = 10**9 // os.sysconf("SC_CLK_TCK")


class ForkingFixtures:
    """The times at which shared fixtures started processes. No method raises.

    Times are clock ticks since boot, the unit in which the kernel gives a process's start.
    """

    def __init__(self) -> None:
        self.ticks: dict[str, tuple[int, int]] = {}  # by name: when it was last set up

    def moment(self) -> tuple[int, bytes]:
        """The time, and the latest pid that the kernel has handed out."""
        with suppress(Exception):
            return now_ns() // _NS_PER_TICK, read_bytes("/proc/loadavg").split()[-1]
        return 0, b""

    def add(self, name: str, before: tuple[int, bytes]) -> None:
        """Notes a fixture that has just been set up, if a process was started since the moment `before`."""
        after = self.moment()
        if after[1] != before[1] or after[1] == b"0":  # gVisor does not tell
            self.ticks[name] = (before[0], after[0])

    def ticks_of(self, names: Collection[str]) -> list[list[int]]:
        """Returns the start and the end of each of these fixtures' set-ups, if it started a process."""
        return [list(self.ticks[name]) for name in names if name in self.ticks]
