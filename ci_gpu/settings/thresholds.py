"""Every threshold that a finding rests on. docs/findings.md explains them."""

from typing import Protocol

from ci_gpu.inprocess import constants
from ci_gpu.model.devices import Inventory, Process
from ci_gpu.model.units import GIB, KIB, MIB, NS_PER_S

# What a device shows as used with no process on it.
IDLE_USE_BYTES = 256 * MIB
IDLE_USE_BYTES_BY_VENDOR = {"amd": 512 * MIB, "gaudi": GIB, "metax": GIB, "mthreads": GIB, "ascend": 4 * GIB}
IDLE_USE_BYTES_WITH_DISPLAY = 2 * GIB

MIN_KNOWN_SHARE = 0.8  # below it, coverage is low, and nothing is concluded from what was not seen
START_UP_NS = NS_PER_S  # a first sample within this time of the start has missed nothing
ENERGY_CAUGHT_UP_SHARE = 0.5  # of what the power says was drawn while the counter stood still

EXACT_WITHIN_BYTES = 128 * MIB  # a need is exact when its bounds are this close
MOST_CONTEXT_BYTES = constants.CONTEXT_BYTES
MOST_USUAL_OUTSIDE_BYTES = 2 * GIB  # the context, kernels and handles; more is some test's own doing

HEADROOM_SHARE = constants.HEADROOM_SHARE
SMALLER_SHARE = 0.9  # a size is smaller up to this share of the device's total
MAX_XDIST_WORKERS = 64
ONE_PROCESS_VENDORS = ("tpu", "neuron")  # their devices are always exclusive
JAX_LIMIT_SHARE = 0.75  # of a device: JAX takes no more, even when it does not preallocate

RESERVATION_STEP_SHARE = 0.35  # of the total, in one tick
RESERVATION_SHARES = ((0.74, 0.78), (0.88, 1.0))  # JAX; vLLM and TensorFlow
RESERVATION_DRIFT_SHARE = 0.05  # of the total, after the step

MEMORY_NOISE_BYTES = 32 * MIB  # used memory moves by this much with no process
NEAR_OOM_FREE_SHARE = 0.05
LEFT_BEHIND_BYTES = GIB  # more than the CUDA context that a process's first test makes
MOST_CACHED_MODELS = 4  # one amount that is kept more often than this is a leak...
LEAST_LEAKS = 3  # ...and so is one that is kept this often, if most tests keep it
SAME_AMOUNT_SHARE = 0.02
LEFT_BEHIND_READS_APART_NS = NS_PER_S // 2  # further apart, memory that moved cannot be put down to a test
FOREIGN_PROCESS_BYTES = 32 * MIB  # a display server keeps a few MiB on every card

MOSTLY_IDLE_SHARE = 0.6  # of the known time
MOSTLY_IDLE_AFTER_NS = 60 * NS_PER_S
THROTTLED_SHARE = 0.1  # of the time that was not idle

DEFAULT_STALL_AFTER_NS = 300 * NS_PER_S
STALL_POWER_DRIFT_SHARE = 0.05  # a device that shows load is spinning only if its power is this flat...
STALL_POWER_LIMIT_SHARE = 0.5  # ...and below this share of its limit
STALL_WORK_FOR_NS = 3 * NS_PER_S  # the host must work for this long, so that a watchdog's blip hides no hang
# With performance counters, a device that shows load is only waiting if all of these are lower.
WAITING_BELOW = {
    "sm_activity": 30,  # NCCL's kernels take up to 32 SMs
    "tensor_activity": 0.5,
    "dram_activity": 0.5,
    "pcie_bytes_per_s": 200 * MIB,  # a kernel that waits polls the host's memory
    "link_bytes_per_s": 50 * MIB,
}
STALL_SM_DRIFT = 1  # in points of SM activity

# For the causes of idleness. Between quiet and busy, the evidence is mixed.
CPU_QUIET_CORES = 0.08
CPU_BUSY_CORES = 0.25
CPU_FULL_CORES = 0.7
DISK_QUIET_BYTES_PER_S = 256 * KIB
DISK_BUSY_BYTES_PER_S = MIB
NETWORK_QUIET_BYTES_PER_S = 16 * KIB
NETWORK_BUSY_BYTES_PER_S = 48 * KIB
DISK_QUIET_WAIT_PERCENT = 10
DISK_BUSY_WAIT_PERCENT = 50
# For each core in use: up to the first it is the CPU's by-product, and from the second it explains the CPU.
DISK_BYTES_PER_CORE_S = (30 * MIB, 100 * MIB)
NETWORK_BYTES_PER_CORE_S = (MIB, 10 * MIB)

AT_QUOTA_SHARE = 0.8
THROTTLED_PERIODS_PERCENT = 50
FED_UTILIZATION = 80  # a device this busy is not held back by the host
STARVED_UTILIZATION = 50
LOADERS_BUSY_PERCENT = 70
BOTTLENECK_SHARE = 0.1  # of the job's time...
QUOTA_BOTTLENECK_NS, LOADER_BOTTLENECK_NS = 5 * NS_PER_S, 9 * NS_PER_S  # ...and at least this
HOST_NEAR_OOM_FREE_SHARE = 0.1  # the host's memory is read only once a tick

# For the verdict.
EVENT_DELAY_NS, HEALTH_DELAY_NS = NS_PER_S, 12 * NS_PER_S  # how much later than its harm a fault is noticed
OOM_KILL_WITHIN_NS = 10 * NS_PER_S  # of the end of the test or job that it is blamed for
MOST_DYING_NS = 15 * NS_PER_S  # from the end of a stall to that of the test or job


class DeviceKind(Protocol):
    """What a `Device` and a `DeviceReport` both say of the hardware."""

    @property
    def vendor(self) -> str: ...

    @property
    def inventory(self) -> Inventory: ...


def is_neighbour(process: Process) -> bool:
    """Whether it is known not to be the job's, and holds enough to matter or an unknown amount."""
    is_small = 0 < (process.memory_bytes or 0) < FOREIGN_PROCESS_BYTES
    return process.owner == "foreign" and not is_small


def idle_use_bytes(device: DeviceKind) -> int:
    usual = IDLE_USE_BYTES_BY_VENDOR.get(device.vendor, IDLE_USE_BYTES)
    return max(usual, IDLE_USE_BYTES_WITH_DISPLAY) if device.inventory.get("display_active") else usual


def is_exclusive(device: DeviceKind) -> bool:
    """Whether the device takes only one process at a time."""
    compute_mode = device.inventory.get("compute_mode", "")
    return compute_mode.lower().startswith("exclusive") or device.vendor in ONE_PROCESS_VENDORS
