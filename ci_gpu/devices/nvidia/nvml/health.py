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
    uuid = device.uuid

    def ecc_errors(kind: int) -> int | None:
        count: int | None = card.ask("nvmlDeviceGetTotalEccErrors", kind, pynvml.NVML_VOLATILE_ECC)
        return count

    if is_whole(device):  # under MIG the counts are the neighbours' too
        yield Health(uuid, uncorrected_errors=ecc_errors(pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED))
    if card.error == pynvml.NVML_ERROR_GPU_IS_LOST:
        yield Health(uuid, is_lost=True)
        return
    if with_recovery_action:
        yield Health(uuid, recovery_action=read_recovery_action(card))
    if is_whole(device):
        rows = card.ask("nvmlDeviceGetRemappedRows")
        yield Health(uuid, remap_pending=rows and bool(rows[2]), remap_failed=rows and bool(rows[3]))
        yield Health(uuid, corrected_errors=ecc_errors(pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED))


def read_recovery_action(card: Handle) -> RecoveryAction | None:
    """The driver's own verdict on the card."""
    values = card.ask("nvmlDeviceGetFieldValues", [_RECOVERY_ACTION_FIELD])
    if pynvml.NVML_ERROR_RESET_REQUIRED in (card.error, values and values[0].nvmlReturn):
        return "reset"
    if not values or values[0].nvmlReturn:  # an entry that failed is left at 0, which means "none"
        return None
    return _RECOVERY_ACTIONS.get(values[0].value.uiVal, "other")
