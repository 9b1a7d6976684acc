"""A page of memory that a probe and its sampler share, so that neither need wake the other to tell."""

import mmap
import os
from time import clock_gettime_ns

from ci_gpu.system.clock import STEADY, steady_ns

_DUE, _RECORDED_TICKS, _OVERLAPPING_TESTS, _ENDING = range(4)
_KEY_OFFSET = 32
_BYTES = 1024
MAX_KEY_BYTES = _BYTES - _KEY_OFFSET - 1


class Heartbeat:
    """When the probe was last seen to work and on what, and what the sampler has to say meanwhile."""

    def __init__(self, descriptor: int) -> None:
        self._page = mmap.mmap(descriptor, _BYTES)
        self._numbers = memoryview(self._page).cast("q")

    @staticmethod
    def create() -> int:
        descriptor = os.memfd_create("ci-gpu-heartbeat")
        os.ftruncate(descriptor, _BYTES)
        return descriptor

    def close(self) -> None:
        self._numbers.release()
        self._page.close()

    def beat(self) -> None:
        self._numbers[_DUE] = clock_gettime_ns(STEADY)

    def expect_beat_in(self, duration_ns: int) -> None:
        self._numbers[_DUE] = steady_ns() + duration_ns

    @property
    def due_steady_ns(self) -> int:
        """When the latest call began, or when the probe's sleep ends. Its deadline counts from here."""
        return self._numbers[_DUE]

    def work_on(self, key: bytes) -> None:
        """The key ends with a NUL."""
        self._page[_KEY_OFFSET : _KEY_OFFSET + len(key)] = key

    @property
    def key(self) -> str:
        return self._page[_KEY_OFFSET:].partition(b"\0")[0].decode(errors="replace")

    @property
    def recorded_ticks(self) -> int:
        return self._numbers[_RECORDED_TICKS]

    def count_recorded_tick(self) -> None:
        self._numbers[_RECORDED_TICKS] += 1

    def overlapping_tests(self) -> int:
        """How many tests have started or ended while another was running."""
        return self._numbers[_OVERLAPPING_TESTS]

    def count_overlapping_test(self) -> None:
        self._numbers[_OVERLAPPING_TESTS] += 1

    def is_ending(self) -> bool:
        return bool(self._numbers[_ENDING])

    def announce_end(self) -> None:
        self._numbers[_ENDING] = 1
