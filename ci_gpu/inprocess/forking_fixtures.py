"""Records when shared fixtures started processes.

With these times, the memory of a fixture's server is charged only to the tests that request the fixture.
"""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Collection

from .mailbox import now_ns, read_bytes

_NS_PER_TICK = 10**9 // os.sysconf("SC_CLK_TCK")


class ForkingFixtures:
    """The times at which shared fixtures started processes. No method raises.

    Times are clock ticks since boot, the unit in which the kernel gives a process's start.
    """

    def __init__(self) -> None:
        self.set_ups: dict[str, tuple[int, int]] = {}  # by fixture: the start and end of its latest set-up

    def moment(self) -> tuple[int, bytes]:
        """Returns the current time, and the most recent pid that the kernel has assigned."""
        with suppress(Exception):
            return now_ns() // _NS_PER_TICK, read_bytes("/proc/loadavg").split()[-1]
        return 0, b""

    def add(self, name: str, before: tuple[int, bytes]) -> None:
        """Records a fixture that has just been set up, if any process was started during the set-up.

        `before` is the result of `moment` from just before the set-up.
        """
        start_ticks, pid_before = before
        end_ticks, pid_after = self.moment()
        # gVisor always reports pid 0, so assume there that a process was started.
        if pid_after != pid_before or pid_after == b"0":
            self.set_ups[name] = (start_ticks, end_ticks)

    def ticks_of(self, names: Collection[str]) -> list[list[int]]:
        """Returns the start and end of the set-up of each named fixture that started a process."""
        return [list(self.set_ups[name]) for name in names if name in self.set_ups]
