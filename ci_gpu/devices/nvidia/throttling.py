"""Which of the driver's reasons for a lower clock mean that work was slowed."""

from ci_gpu.model.devices import Inventory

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
    """Clocks that a user or a display has set are no slow-down."""
    if not bits:
        return None if bits is None else ()
    if bits & _IDLE or utilization == 0:
        bits &= ~(_POWER_CAP | _SOFTWARE_THERMAL)  # resting cards report these too
    # Heavy work meets the default limit on a healthy card, but its clock then stays far above idle.
    is_lowered = 0 < limits.get("power_limit_w", 0) < limits.get("default_power_limit_w", 0)
    if not is_lowered and not (clock_mhz is not None and clock_mhz <= _NEAR_IDLE_MHZ):
        bits &= ~_POWER_CAP
    reasons: tuple[str, ...] = ()
    if bits & (_POWER_CAP | _POWER_BRAKE):
        reasons += ("power",)
    if bits & (_SOFTWARE_THERMAL | _HARDWARE_THERMAL):
        reasons += ("thermal",)
    if bits & _SLOWDOWN and not bits & (_HARDWARE_THERMAL | _POWER_BRAKE):  # each of those also sets it
        reasons += ("hardware",)
    return reasons


def has_power_cap(bits: int | None) -> bool:
    return bool((bits or 0) & _POWER_CAP)
