"""The thresholds that several modules share. A threshold that only one module uses is defined there."""

from typing import Protocol

from ci_gpu.inprocess import constants
from ci_gpu.model.devices import Inventory, Process
from ci_gpu.model.units import GIB, MIB, NS_PER_S

# The most memory that a device reports as used when no process is on it.
IDLE_USE_BYTES = 256 * MIB
IDLE_USE_BYTES_BY_VENDOR = {"amd": 512 * MIB, "gaudi": GIB, "metax": GIB, "mthreads": GIB, "ascend": 4 * GIB}
IDLE_USE_BYTES_WITH_DISPLAY = 2 * GIB

MEMORY_NOISE_BYTES = 32 * MIB  # used memory fluctuates by this much even with no process
# A foreign process with less memory than this is ignored. A display server, for example, keeps a few MiB on
# every card.
FOREIGN_PROCESS_BYTES = 32 * MIB

# The fraction of the time for which a figure must be known. Below it, coverage counts as low, and nothing is
# concluded from the absence of activity.
MIN_KNOWN_SHARE = 0.8
START_UP_NS = NS_PER_S  # a first sample within this time of the start does not count as late
DEFAULT_STALL_AFTER_NS = 300 * NS_PER_S

# The host is nearly out of memory with this share free. That is more than for a device, since reads once per
# tick can miss the host's peak.
HOST_NEAR_OOM_FREE_SHARE = 0.1
JOBS_MEMORY_SHARE = 0.5  # the job is blamed for low memory only if it holds this share of the used memory

EXACT_WITHIN_BYTES = 128 * MIB  # a need counts as exact if its lower and upper bounds are this close
# The assumed upper limit of a process's memory outside its allocator, until that memory has been measured.
MOST_CONTEXT_BYTES = constants.CONTEXT_BYTES
# The most memory that the CUDA context, kernels and library handles normally take outside the allocator. Any
# more is attributed to a test.
MOST_USUAL_OUTSIDE_BYTES = 2 * GIB
# After a framework has preallocated memory, usage varies by at most this fraction of the device's memory.
RESERVATION_DRIFT_SHARE = 0.05

HEADROOM_SHARE = constants.HEADROOM_SHARE  # the safety margin added to a size that must fit on a device
MAX_XDIST_WORKERS = 64
ONE_PROCESS_VENDORS = ("tpu", "neuron")  # these vendors' devices accept only one process at a time


class DeviceKind(Protocol):
    """The hardware attributes that `Device` and `DeviceReport` have in common."""

    @property
    def vendor(self) -> str:
        """The device's vendor, such as "nvidia"."""

    @property
    def inventory(self) -> Inventory:
        """The facts about the device that do not change during a job."""


def is_neighbour(process: Process) -> bool:
    """Whether a process is known to be foreign, and holds a significant or unknown amount of memory."""
    if process.owner != "foreign":
        return False
    if not process.memory_bytes:  # a driver that cannot measure this reports None or 0
        return True
    return process.memory_bytes >= FOREIGN_PROCESS_BYTES


def idle_use_bytes(device: DeviceKind) -> int:
    """The most memory that the device shows as used with no process on it."""
    usual_bytes = IDLE_USE_BYTES_BY_VENDOR.get(device.vendor, IDLE_USE_BYTES)
    if device.inventory.get("display_active"):
        return max(usual_bytes, IDLE_USE_BYTES_WITH_DISPLAY)
    return usual_bytes


def is_exclusive(device: DeviceKind) -> bool:
    """Whether the device accepts only one process at a time."""
    if device.vendor in ONE_PROCESS_VENDORS:
        return True
    return device.inventory.get("compute_mode", "").lower().startswith("exclusive")
