"""What the sampler publishes for packing: the devices as last read, and what is expected of each test."""

from __future__ import annotations

import json
import os
from typing import Mapping, NamedTuple, Sequence

from ..inprocess.constants import CONTEXT_BYTES as CONTEXT_BYTES
from ..inprocess.constants import HEADROOM_SHARE
from ..inprocess.real import calls, now_ns, read_bytes, read_json

READINGS = "readings"
HISTORY = "history"
SPREADS_ITSELF = "spreads-itself"  # an empty file: the suite chooses a GPU for each xdist worker
_LEAST_HEADROOM_BYTES = 256 << 20
_HISTORY_WAIT_NS = 60 * 10**9
_POLL_S = 0.02


class DeviceState(NamedTuple):
    """One of the job's devices, as last read."""

    uuid: str
    mask_entries: Sequence[str]  # what a mask may call it; a rotated mask has the first
    capacity_bytes: int = 0  # 0 if its memory cannot be read
    used_bytes: int = 0
    read_ns: int = 0
    holders: Mapping[str, int] | None = None  # bytes by `procfs.identity`, of a process with its descendants
    is_exclusive: bool = False  # its compute mode allows only one process a context


class Readings(NamedTuple):
    """The job's devices. Past `expires_ns`, the sampler is dead or paused."""

    expires_ns: int = 0
    devices: Sequence[DeviceState] = ()
    mask_variable: str = ""
    mask: str | None = None  # the job's own value of it
    can_rotate: bool = False


class Expected(NamedTuple):
    """What is expected of one test."""

    needs_bytes: Sequence[int] | None = None  # by its process's numbers for the devices; None if unknown
    duration_s: float = 1.0
    wants_no_others: bool = False  # by its marker

    @property
    def runs_alone(self) -> bool:
        """Whether no other test may run beside it."""
        return self.wants_no_others or self.needs_bytes is None


def with_headroom(need_bytes: int) -> int:
    """What is booked for a test that needs so much of a device."""
    if not need_bytes:
        return 0
    return need_bytes + max(int(need_bytes * HEADROOM_SHARE), _LEAST_HEADROOM_BYTES)


def read_readings(folder: str) -> Readings:
    """The newest readings. They have no devices if they cannot be read."""
    try:
        readings = Readings(*read_json(f"{folder}/{READINGS}", []))
        return readings._replace(devices=[DeviceState(*row) for row in readings.devices])
    except TypeError:
        return Readings()


def await_history(folder: str) -> None:
    """Waits until the sampler has found the devices, and published the history of their kind."""
    deadline_ns = now_ns() + _HISTORY_WAIT_NS
    while not os.path.exists(f"{folder}/{HISTORY}"):
        if now_ns() > min(deadline_ns, read_readings(folder).expires_ns):
            return
        calls.sleep(_POLL_S)


def spreads_itself(folder: str) -> bool:
    """Whether the history shows that the suite chooses a GPU for each xdist worker."""
    return os.path.exists(f"{folder}/{SPREADS_ITSELF}")


def encode_history(history: Mapping[str, Expected]) -> bytes:
    """A JSON object with a line for each test, so that one test can be found without parsing the rest."""
    lines = [f"{_line_start(key)}{json.dumps(expected)}" for key, expected in history.items()]
    return ("{" + ",".join(lines) + "\n}").encode()


def read_history(folder: str) -> dict[str, Expected]:
    """What is expected of each test, by its `stable_key`."""
    return {key: Expected(*row) for key, row in read_json(f"{folder}/{HISTORY}", {}).items()}


def look_up(folder: str, key: str) -> Expected:
    """What is expected of the one test that has this `stable_key`."""
    try:
        history = read_bytes(f"{folder}/{HISTORY}")
        line_start = _line_start(key).encode()
        start = history.index(line_start) + len(line_start)
        row = history[start : history.index(b"\n", start)]
        return Expected(*json.loads(row.rstrip(b",")))
    except (OSError, ValueError):
        return Expected()


def _line_start(key: str) -> str:
    return f"\n{json.dumps(key)}:"
