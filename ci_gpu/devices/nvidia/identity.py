"""Makes, and tells apart, the four kinds of NVIDIA device: whole, split by MIG, slice, and unidentified."""

from ci_gpu.devices.common import quantities, sysfs
from ci_gpu.devices.host import Host
from ci_gpu.model.devices import Device, Inventory

VENDOR = "nvidia"
MASK = "CUDA_VISIBLE_DEVICES"
_UNNAMED = "NVIDIA GPU"
_UNIDENTIFIED = "nvidia-unidentified-"


def gpu(
    source: str,
    index: int,
    uuid: str | None,
    name: str | None,
    *,
    split: bool,
    bus_id: str | None,
    minor: int | None = None,
) -> Device:
    """Makes the device for a GPU. `split` says that MIG is on, and `minor` is the N of /dev/nvidiaN."""
    address = quantities.pci_address(bus_id)
    if not uuid:
        uuid = f"{VENDOR}-{address}" if address else f"{VENDOR}-{index}"
    inventory = quantities.inventory_of(pci_address=address, partition=False)
    aliases = () if minor is None else (f"/dev/nvidia{minor}",)
    device = Device(uuid, index, name or _UNNAMED, VENDOR, source, aliases=aliases, inventory=inventory)
    if split:
        return device  # CUDA can be given its slices only
    # A Jetson's UUID lacks the prefix that CUDA expects.
    return device._replace(mask_variable=MASK, mask_value=uuid if uuid.startswith("GPU-") else str(index))


def mig_slice(
    parent: Device, number: int, uuid: str, name: str | None, instance: tuple[int, int] | None = None
) -> Device:
    """Makes the device for a MIG slice. `instance` has the ids of its GPU instance and compute instance."""
    aliases = [f"{parent.index}:{number}"]
    if instance:
        aliases.append(f"MIG-{parent.uuid}/{instance[0]}/{instance[1]}")  # its name before driver 470
    return Device(
        uuid,
        number,
        name or f"{parent.name} MIG",
        VENDOR,
        parent.source,
        parent_uuid=parent.uuid,
        memory_pool=f"{parent.uuid}/{instance[0]}" if instance else None,
        aliases=tuple(aliases),
        mask_variable=MASK,
        mask_value=uuid,
        inventory=parent.inventory | {"partition": True, "parent": parent.uuid},
    )


def unidentified(source: str, index: int) -> Device:
    """Makes the device for a GPU that cannot be opened.

    It is listed so that the others keep their numbers.
    """
    return Device(f"{_UNIDENTIFIED}{index}", index, _UNNAMED, VENDOR, source)


def is_unidentified(device: Device) -> bool:
    """Whether the device is a GPU that could not be opened."""
    return device.uuid.startswith(_UNIDENTIFIED)


def has_drivers_uuid(device: Device) -> bool:
    """Whether the UUID came from the driver, and was not made up here."""
    return not device.uuid.startswith(f"{VENDOR}-")


def is_split(device: Device) -> bool:
    """Whether the device is a GPU with MIG turned on."""
    return device.mask_value is None and not is_unidentified(device)


def is_whole(device: Device) -> bool:
    """Whether the device is an ordinary GPU: open, not split, and not a slice."""
    return device.mask_value is not None and device.parent_uuid is None


def card_placement(device: Device, host: Host) -> Inventory:
    """Returns the device's inventory, with what sysfs says of its card's place on the host."""
    return sysfs.pci_inventory(sysfs.pci_folder(host, device)) | device.inventory
