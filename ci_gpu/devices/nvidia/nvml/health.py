"""A card's ECC counts, row remaps and recovery action."""

from collections.abc import Iterator

import pynvml

from ci_gpu.devices.nvidia.identity import is_whole
from ci_gpu.devices.nvidia.nvml.handle import Handle
from ci_gpu.model.devices import Device, Health, RecoveryAction

_RECOVERY_ACTION_FIELD = 230  # from driver 565
_RECOVERY_ACTIONS: dict[int, RecoveryAction] = {
    0: "none",
    1: "reset",
    2: "reboot",
    4: "drain_and_reset",
    6: "reset",  # of the bus
    7: "reboot",  # of the system
}


def read_health(device: Device, card: Handle, *, with_recovery_action: bool) -> Iterator[Health]:
    """Yields a device's health one call at a time, the most serious checks first."""
    uuid = device.uuid

    def ecc_errors(kind: int) -> int | None:
        count: int | None = card.ask("nvmlDeviceGetTotalEccErrors", kind, pynvml.NVML_VOLATILE_ECC)
        return count

    if is_whole(device):  # under MIG, the counts include other jobs' slices
        yield Health(uuid, uncorrected_errors=ecc_errors(pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED))
    if card.error == pynvml.NVML_ERROR_GPU_IS_LOST:
        yield Health(uuid, is_lost=True)
        return
    if with_recovery_action:
        yield Health(uuid, recovery_action=read_recovery_action(card))
    if is_whole(device):
        yield _read_row_remaps(uuid, card)
        yield Health(uuid, corrected_errors=ecc_errors(pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED))


def _read_row_remaps(uuid: str, card: Handle) -> Health:
    answer = card.ask("nvmlDeviceGetRemappedRows")
    if answer is None:
        return Health(uuid)
    _corrected, _uncorrected, is_pending, has_failed = answer
    return Health(uuid, remap_pending=bool(is_pending), remap_failed=bool(has_failed))


def read_recovery_action(card: Handle) -> RecoveryAction | None:
    """Reads the recovery action that the driver recommends, such as a reset. Returns None if unknown."""
    values = card.ask("nvmlDeviceGetFieldValues", [_RECOVERY_ACTION_FIELD])
    error = values[0].nvmlReturn if values else card.error
    if error == pynvml.NVML_ERROR_RESET_REQUIRED:
        return "reset"
    if error or not values:  # a failed field keeps the value 0, which would be misread as "none"
        return None
    return _RECOVERY_ACTIONS.get(values[0].value.uiVal, "other")
