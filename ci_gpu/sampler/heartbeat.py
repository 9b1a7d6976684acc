"""A page of memory that a probe and its sidecar share, so that neither has to wake the other."""

import mmap
import os
from time import clock_gettime_ns

from ci_gpu.system.clock import STEADY

# The page starts with four 64-bit integers, at these indexes. The key follows them, at _KEY_OFFSET bytes.
_BEAT_NS = 0
_RECORDED_TICKS = 1
_OVERLAPPING_TESTS = 2
_IS_ENDING = 3
_KEY_OFFSET = 32
_PAGE_BYTES = 1024
_MAX_KEY_BYTES = _PAGE_BYTES - _KEY_OFFSET - 1


class Heartbeat:
    """One end of the shared page.

    The probe writes when it last made progress, and a key that says what it is working on. The sidecar
    writes how many ticks it has recorded, how many tests have overlapped, and whether the run is ending.
    """

    def __init__(self, descriptor: int) -> None:
        self.source = ""  # At the probe's end, the name of the source in use.
        # By device: its key's place in the page, and the key's bytes. That saves encoding it at each call.
        self._keys: dict[str, tuple[slice, bytes]] = {}
        self._page = mmap.mmap(descriptor, _PAGE_BYTES)
        self._numbers = memoryview(self._page).cast("q")

    @staticmethod
    def create() -> int:
        """Makes a new page, and returns the descriptor from which each end opens it."""
        descriptor = os.memfd_create("ci-gpu-heartbeat")
        os.ftruncate(descriptor, _PAGE_BYTES)
        return descriptor

    def close(self) -> None:
        """Unmaps this end of the page."""
        self._numbers.release()
        self._page.close()

    def beat(self) -> None:
        """Notes that the probe is alive now, which restarts its deadline."""
        self._numbers[_BEAT_NS] = clock_gettime_ns(STEADY)  # `steady_ns` would add a call to each driver call

    def expect_beat_in(self, duration_ns: int) -> None:
        """Notes that the probe is going to sleep for this long, working on nothing."""
        self._page[_KEY_OFFSET] = 0
        self._numbers[_BEAT_NS] = clock_gettime_ns(STEADY) + duration_ns

    @property
    def beat_steady_ns(self) -> int:
        """When the probe's latest call began, or when its sleep ends. Its deadline is measured from this."""
        return self._numbers[_BEAT_NS]

    def use_source(self, name: str) -> None:
        """Notes which source the probe calls from now on."""
        self.source = name
        self._keys = {}
        self.working_on("")

    def working_on(self, device_key: str) -> None:
        """Names the device to blame if the probe hangs or dies now, and beats. "" blames the whole source."""
        if device_key not in self._keys:
            key = f"{self.source}\t{device_key}".encode()[:_MAX_KEY_BYTES] + b"\0"
            self._keys[device_key] = (slice(_KEY_OFFSET, _KEY_OFFSET + len(key)), key)
        place, key = self._keys[device_key]
        self._page[place] = key
        self._numbers[_BEAT_NS] = clock_gettime_ns(STEADY)

    @property
    def key(self) -> str:
        """What the probe is working on, as `<source><tab><device>`. It is empty while the probe sleeps."""
        key, _, _ = self._page[_KEY_OFFSET:].partition(b"\0")
        return key.decode(errors="replace")

    @property
    def recorded_ticks(self) -> int:
        """How many of this probe's ticks are in the recording."""
        return self._numbers[_RECORDED_TICKS]

    def count_recorded_tick(self) -> None:
        """Notes that one more tick is in the recording, which lets the probe take the next."""
        self._numbers[_RECORDED_TICKS] += 1

    @property
    def overlapping_tests(self) -> int:
        """How many tests have started or ended while another was running."""
        return self._numbers[_OVERLAPPING_TESTS]

    def count_overlapping_test(self) -> None:
        """Notes that a test has started or ended while another was running."""
        self._numbers[_OVERLAPPING_TESTS] += 1

    def is_ending(self) -> bool:
        """Whether the run is ending, so that the probe should cut its tick short."""
        return bool(self._numbers[_IS_ENDING])

    def announce_end(self) -> None:
        """Tells the probe that the run is ending, even while it is too busy to read a command."""
        self._numbers[_IS_ENDING] = 1
