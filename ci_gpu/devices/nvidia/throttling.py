"""Decides which of the driver's clock throttle reasons mean that work was really slowed."""

from ci_gpu.model.devices import Inventory

# The bits of the driver's reasons.
_IDLE = 1
_POWER_CAP = 4
_SLOWDOWN = 8
_SOFTWARE_THERMAL = 0x20
_HARDWARE_THERMAL = 0x40
_POWER_BRAKE = 0x80
_NEAR_IDLE_MHZ = 400


def throttle_reasons(
    bits: int | None, utilization: float | None, clock_mhz: int | None, limits: Inventory
) -> tuple[str, ...] | None:
    """Turns the driver's bits into the reasons why work was slowed: "power", "thermal" and "hardware".

    Clock limits set by a user or for a display do not count. Returns None if the bits are unknown.
    """
    if bits is None:
        return None
    if bits == 0:
        return ()
    if bits & _IDLE or utilization == 0:
        bits &= ~(_POWER_CAP | _SOFTWARE_THERMAL)  # idle cards also set these bits
    if not _cap_is_abnormal(clock_mhz, limits):
        bits &= ~_POWER_CAP
    reasons: tuple[str, ...] = ()
    if bits & (_POWER_CAP | _POWER_BRAKE):
        reasons += ("power",)
    if bits & (_SOFTWARE_THERMAL | _HARDWARE_THERMAL):
        reasons += ("thermal",)
    # Hardware thermal and power brake slowdowns also set _SLOWDOWN, so report "hardware" only without them.
    if bits & _SLOWDOWN and not bits & (_HARDWARE_THERMAL | _POWER_BRAKE):
        reasons += ("hardware",)
    return reasons


def _cap_is_abnormal(clock_mhz: int | None, limits: Inventory) -> bool:
    """Whether the power limit was lowered, or holds the clock near idle.

    Heavy work reaches the default limit even on a healthy card, but the clock then stays far above idle.
    """
    if 0 < limits.get("power_limit_w", 0) < limits.get("default_power_limit_w", 0):
        return True
    return clock_mhz is not None and clock_mhz <= _NEAR_IDLE_MHZ


def has_power_cap(bits: int) -> bool:
    """Whether the driver's bits say that the card is held at its power limit."""
    return bool(bits & _POWER_CAP)
