"""What the sampler publishes for packing: the devices as last read, and each test's history."""

from __future__ import annotations

import os
from typing import Any, NamedTuple, Sequence

from ..inprocess.real import calls, now_ns, read_json

FOLDER = "pack"  # in the inbox
READINGS, HISTORY, LEDGER, MEMBERS = "readings", "history", "ledger", "members"
MIB = 1 << 20
CONTEXT_BYTES = 1024 * MIB  # taken for a context's size
_HEADROOM_SHARE, _LEAST_HEADROOM_BYTES = 0.1, 256 * MIB
_HISTORY_WAIT_S = 60


class DeviceState(NamedTuple):
    """One of the job's devices."""

    uuid: str
    mask_entries: Sequence[str]  # what a mask may call it; a rotated mask has the first
    capacity_bytes: int = 0  # 0 if its memory cannot be read
    used_bytes: int = 0
    read_ns: int = 0
    holders: Any = None  # bytes by `procfs.identity`, of each process with its descendants


class Readings(NamedTuple):
    """The newest. Past `expires_ns`, the sampler is dead or paused."""

    expires_ns: int = 0
    devices: Sequence[DeviceState] = ()
    mask_variable: str = ""
    mask: str | None = None  # the job's own value of it
    can_rotate: bool = False


class Expected(NamedTuple):
    """Of one test. Without `needs_bytes`, which is by the devices' numbers in its process, it runs alone."""

    needs_bytes: Sequence[int] | None = None
    duration_s: float = 1.0


def folder_of(inbox: str) -> str | None:
    """None unless the job's sampler was started to pack, and this process is to take part."""
    folder, environ = os.path.join(inbox, FOLDER), os.environ
    is_off = environ.get("CI_GPU_PACK", "").strip().lower() in ("0", "false", "no", "off", "n")
    is_within_a_booking = bool(environ.get("CI_GPU_TEST_PROCESS"))
    # Ranks run each test together, so one that waited for another would wait for ever.
    sizes = (environ.get(name, "1") for name in ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"))
    is_rank = any(size.isdecimal() and int(size) > 1 for size in sizes)
    is_on = os.path.exists(os.path.join(folder, LEDGER))
    return folder if is_on and not (is_off or is_within_a_booking or is_rank) else None


def read_readings(folder: str) -> Readings:
    readings = Readings(*read_json(f"{folder}/{READINGS}", []))
    return readings._replace(devices=[DeviceState(*row) for row in readings.devices])


def await_history(folder: str) -> None:
    """The sampler picks the history by the kind of device, so it has to find the devices first."""
    deadline_ns = now_ns() + _HISTORY_WAIT_S * 10**9
    while not os.path.exists(os.path.join(folder, HISTORY)):
        if now_ns() > min(deadline_ns, read_readings(folder).expires_ns):
            return
        calls.sleep(0.02)


def read_history(folder: str) -> dict[str, Any]:
    """The fields of an `Expected`, by test."""
    await_history(folder)
    return dict(read_json(os.path.join(folder, HISTORY), {}))


def with_headroom(need_bytes: int) -> int:
    return need_bytes and need_bytes + max(int(need_bytes * _HEADROOM_SHARE), _LEAST_HEADROOM_BYTES)
