"""Which tests the live memory of an allocator is left over from."""

from typing import NamedTuple

from ci_gpu.model.records import Counters
from ci_gpu.settings.thresholds import MEMORY_NOISE_BYTES

_MAX_PARTS = 256


class Part(NamedTuple):
    """Memory that a test ended with."""

    size_bytes: int
    test: str
    is_leak: bool  # False: a failed test's locals, which pytest keeps, or the remains of a shared fixture


class KeptMemory:
    """The counters do not say whose memory was freed: it is the part of that size, or else the latest."""

    def __init__(self) -> None:
        self.parts: list[Part] = []
        self._live_bytes = 0

    def add_test(self, test: str, counters: Counters, *, has_passed: bool) -> None:
        self.fall_to(counters.start_bytes)
        self._live_bytes = counters.end_bytes
        own_bytes = counters.end_bytes - counters.start_bytes - counters.set_up_bytes
        change_bytes = own_bytes + counters.torn_down_bytes
        if change_bytes < -MEMORY_NOISE_BYTES:
            self._free(-change_bytes)
        elif change_bytes > MEMORY_NOISE_BYTES:
            leak_bytes = max(0, own_bytes) if has_passed else 0
            parts = (Part(leak_bytes, test, True), Part(change_bytes - leak_bytes, test, False))
            self.parts += [part for part in parts if part.size_bytes > MEMORY_NOISE_BYTES]
            if len(self.parts) > _MAX_PARTS:
                self.parts.remove(min(self.parts))

    def fall_to(self, live_bytes: int) -> None:
        """For a reading outside any test, after which no leak is blamed for what may have been freed."""
        if self._live_bytes - live_bytes > MEMORY_NOISE_BYTES:
            self._free(self._live_bytes - live_bytes, leaks_first=True)
        self._live_bytes = live_bytes

    def _free(self, size_bytes: int, *, leaks_first: bool = False) -> None:
        def turn(place: int) -> tuple[bool, bool, int]:
            part = self.parts[place]
            return (
                abs(part.size_bytes - size_bytes) <= MEMORY_NOISE_BYTES,
                leaks_first and part.is_leak,
                place,
            )

        for place in sorted(range(len(self.parts)), key=turn, reverse=True):
            part = self.parts[place]
            self.parts[place] = part._replace(size_bytes=max(0, part.size_bytes - size_bytes))
            size_bytes = max(0, size_bytes - part.size_bytes)
        self.parts = [part for part in self.parts if part.size_bytes > MEMORY_NOISE_BYTES]
