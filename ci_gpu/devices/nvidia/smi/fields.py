"""The fields to query from nvidia-smi, grouped by how often they are queried."""

from ci_gpu.devices.nvidia.smi.formats import MAIN_FIELDS

_POWER_LIMITS = ("power.limit", "enforced.power.limit", "power.default_limit")

IDENTITY = ("pci.bus_id", "mig.mode.current", "driver_version", "memory.total", *_POWER_LIMITS)
INVENTORY = ("compute_cap", "compute_mode", "fan.speed", "display_active")
OF_WHOLE_CARD = (*_POWER_LIMITS, "fan.speed", "display_active")
SENSORS = (
    "temperature.gpu",
    "power.draw",
    "clocks.current.sm",
    "clocks_throttle_reasons.active",  # renamed in driver 530, but this name works before and after
)
EACH_TICK = (*MAIN_FIELDS, "memory.total", "memory.free", *SENSORS, "mig.mode.current")
AT_START = tuple(dict.fromkeys((*EACH_TICK, *IDENTITY)))
REMAPS = ("remapped_rows.pending", "remapped_rows.failure")
HEALTH = (
    "ecc.errors.uncorrected.volatile.total",
    "ecc.errors.corrected.volatile.total",
    "gpu_recovery_action",
    *REMAPS,
)
QUERIES = (AT_START, EACH_TICK, INVENTORY, HEALTH)
