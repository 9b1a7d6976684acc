"""The thresholds that several parts share. One that a single file uses stands in that file."""

from typing import Protocol

from ci_gpu.inprocess import constants
from ci_gpu.model.devices import Inventory, Process
from ci_gpu.model.units import GIB, MIB, NS_PER_S

# What a device shows as used with no process on it.
IDLE_USE_BYTES = 256 * MIB
IDLE_USE_BYTES_BY_VENDOR = {"amd": 512 * MIB, "gaudi": GIB, "metax": GIB, "mthreads": GIB, "ascend": 4 * GIB}
IDLE_USE_BYTES_WITH_DISPLAY = 2 * GIB

MEMORY_NOISE_BYTES = 32 * MIB  # used memory moves by this much with no process
FOREIGN_PROCESS_BYTES = 32 * MIB  # a display server keeps a few MiB on every card, and is no neighbour

MIN_KNOWN_SHARE = 0.8  # below it, coverage is low, and nothing is concluded from what was not seen
START_UP_NS = NS_PER_S  # a first sample within this time of the start has missed nothing
DEFAULT_STALL_AFTER_NS = 300 * NS_PER_S

EXACT_WITHIN_BYTES = 128 * MIB  # a need is exact when its bounds are this close
MOST_CONTEXT_BYTES = constants.CONTEXT_BYTES
MOST_USUAL_OUTSIDE_BYTES = 2 * GIB  # the context, kernels and handles; more is some test's own doing
RESERVATION_DRIFT_SHARE = 0.05  # of a device: after a framework has reserved memory, its use moves no more

HEADROOM_SHARE = constants.HEADROOM_SHARE
MAX_XDIST_WORKERS = 64
ONE_PROCESS_VENDORS = ("tpu", "neuron")  # their devices are always exclusive


class DeviceKind(Protocol):
    """What a `Device` and a `DeviceReport` both say of the hardware."""

    @property
    def vendor(self) -> str:
        """Who made the device, as "nvidia"."""

    @property
    def inventory(self) -> Inventory:
        """The facts about the device that do not change during a job."""


def is_neighbour(process: Process) -> bool:
    """Whether a process is known not to be the job's, and holds enough to matter or an unknown amount."""
    if process.owner != "foreign":
        return False
    if not process.memory_bytes:  # a driver that cannot tell gives None or 0
        return True
    return process.memory_bytes >= FOREIGN_PROCESS_BYTES


def idle_use_bytes(device: DeviceKind) -> int:
    """The most memory that the device shows as used with no process on it."""
    usual_bytes = IDLE_USE_BYTES_BY_VENDOR.get(device.vendor, IDLE_USE_BYTES)
    if device.inventory.get("display_active"):
        return max(usual_bytes, IDLE_USE_BYTES_WITH_DISPLAY)
    return usual_bytes


def is_exclusive(device: DeviceKind) -> bool:
    """Whether the device takes only one process at a time."""
    if device.vendor in ONE_PROCESS_VENDORS:
        return True
    return device.inventory.get("compute_mode", "").lower().startswith("exclusive")
