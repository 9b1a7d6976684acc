"""What the sampler publishes for packing: the devices as last read, and what is expected of each test."""

from __future__ import annotations

import json
import os
from typing import Mapping, NamedTuple, Sequence

from ..inprocess.constants import CONTEXT_BYTES as CONTEXT_BYTES
from ..inprocess.constants import HEADROOM_SHARE
from ..inprocess.mailbox import now_ns, read_bytes
from ..inprocess.real import calls, read_json

# The names of the files in packing's folder.
READINGS = "readings"
HISTORY = "history"
SPREADS_ITSELF = "spreads-itself"  # an empty file, present if the suite itself chooses each worker's GPU

_MIN_HEADROOM_BYTES = 256 << 20
_HISTORY_WAIT_NS = 60 * 10**9
_POLL_S = 0.02


class PublishedDevice(NamedTuple):
    """One of the job's devices, as last read."""

    uuid: str
    mask_entries: Sequence[str]  # the names that a mask may use for the device; ci-gpu writes the first
    capacity_bytes: int = 0  # 0 if its memory cannot be read
    used_bytes: int = 0
    read_ns: int = 0
    # The memory of each process together with its descendants, keyed by `procfs.identity`. None if unknown.
    holders: Mapping[str, int] | None = None
    is_exclusive: bool = False  # whether the device's compute mode allows only one process to have a context

    def listed_bytes(self, identity: str) -> int:
        """The memory that the driver lists for a process and its descendants, or 0 if it is not listed."""
        if self.holders is None:
            return 0
        return self.holders.get(identity, 0)


class Readings(NamedTuple):
    """The latest readings of the job's devices, and the facts that are needed to build a mask for them."""

    expires_ns: int = 0  # if no newer readings have come by then, the sampler is dead or paused
    devices: Sequence[PublishedDevice] = ()
    mask_variable: str = ""  # such as CUDA_VISIBLE_DEVICES
    mask: str | None = None  # the value of that variable in the job's environment
    can_rotate: bool = False  # whether a process may be given the devices in another order


class ExpectedUsage(NamedTuple):
    """The memory and the time that one test is expected to take."""

    # The need on each device, indexed by ordinal. None if unknown, and empty if the test needs no device.
    needs_bytes: Sequence[int] | None = None
    duration_s: float = 1.0
    is_marked_alone: bool = False

    @property
    def runs_alone(self) -> bool:
        """Whether the test must run with no other test in parallel."""
        return self.is_marked_alone or self.needs_bytes is None

    @property
    def largest_need_bytes(self) -> int | None:
        """The test's largest need on any one device, or None if no need is known."""
        return max(self.needs_bytes) if self.needs_bytes else None


def with_headroom(need_bytes: int) -> int:
    """Returns the size to book for a need: the need plus a safety margin."""
    if not need_bytes:
        return 0
    return need_bytes + max(int(need_bytes * HEADROOM_SHARE), _MIN_HEADROOM_BYTES)


def read_readings(folder: str) -> Readings:
    """Reads the newest readings. If the file cannot be read, the result has no devices."""
    try:
        readings = Readings(*read_json(f"{folder}/{READINGS}", []))
        return readings._replace(devices=[PublishedDevice(*row) for row in readings.devices])
    except TypeError:
        return Readings()


def await_history(folder: str) -> None:
    """Waits until the sampler has found the devices and published the tests' history for that hardware.

    It gives up after a minute, or as soon as the sampler seems to be dead.
    """
    deadline_ns = now_ns() + _HISTORY_WAIT_NS
    while not os.path.exists(f"{folder}/{HISTORY}"):
        if now_ns() > min(deadline_ns, read_readings(folder).expires_ns):
            return
        calls.sleep(_POLL_S)


def spreads_itself(folder: str) -> bool:
    """Whether the history shows that the suite chooses a GPU for each xdist worker."""
    return os.path.exists(f"{folder}/{SPREADS_ITSELF}")


def encode_history(history: Mapping[str, ExpectedUsage]) -> bytes:
    """Encodes the history as JSON with a line for each test, so that `look_up` need not parse it all."""
    lines = [f"{_line_start(key)}{json.dumps(expected)}" for key, expected in history.items()]
    return ("{" + ",".join(lines) + "\n}").encode()


def read_history(folder: str) -> dict[str, ExpectedUsage]:
    """Reads the expected usage of all tests, keyed by `stable_key`."""
    return {key: ExpectedUsage(*row) for key, row in read_json(f"{folder}/{HISTORY}", {}).items()}


def look_up(folder: str, key: str) -> ExpectedUsage:
    """Reads the expected usage of the one test with this `stable_key`."""
    try:
        history = read_bytes(f"{folder}/{HISTORY}")
        line_start = _line_start(key).encode()
        start = history.index(line_start) + len(line_start)
        row = history[start : history.index(b"\n", start)]
        return ExpectedUsage(*json.loads(row.rstrip(b",")))
    except (OSError, ValueError):
        return ExpectedUsage()


def _line_start(key: str) -> str:
    return f"\n{json.dumps(key)}:"
