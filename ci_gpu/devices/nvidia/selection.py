"""Decides which GPUs and slices belong to the job. A doubtful device is left out, with a warning."""

from collections.abc import Sequence
from itertools import takewhile

from ci_gpu.devices.common.pci_device import host_has_others
from ci_gpu.devices.host import Host
from ci_gpu.devices.nvidia import masks
from ci_gpu.devices.nvidia.identity import MASK, is_split, is_unidentified, is_whole
from ci_gpu.devices.source import Selection
from ci_gpu.model.devices import Device


def select(devices: Sequence[Device], host: Host) -> Selection:
    """Applies the container's grants and CUDA_VISIBLE_DEVICES. A slice's index becomes its CUDA ordinal."""
    chooser = _DeviceChooser(devices, host)
    mask = host.mask(MASK)
    chosen = chooser.without_mask() if mask is None else chooser.with_mask(mask)
    chosen = [device for device in chosen if not _hung_while_opening(device, host)]
    numbered = tuple(
        device._replace(index=position) if device.parent_uuid else device
        for position, device in enumerate(chosen)
    )
    return Selection(numbered, chooser.narrowed_by() if mask is None else MASK)


def _hung_while_opening(device: Device, host: Host) -> bool:
    """Whether the GPU was set aside before its UUID was read, so that it has no id to report under."""
    return is_unidentified(device) and f"#{device.index}" in host.set_aside


class _DeviceChooser:
    """Works out which devices CUDA would show to the job."""

    def __init__(self, devices: Sequence[Device], host: Host) -> None:
        self._devices = devices
        self._host = host
        parent_uuids = {device.parent_uuid for device in devices}
        self._cards = [device for device in devices if not device.parent_uuid]
        # Excludes GPUs with slices.
        self._leaves = [device for device in devices if device.uuid not in parent_uuids]
        self._split = [device for device in devices if is_split(device)]
        self._unidentified = [device for device in devices if is_unidentified(device)]
        # The value of NVIDIA_VISIBLE_DEVICES. When a container is watched from outside, this process's value
        # is not the job's, and the devices have already been narrowed to the container's grants.
        self._request = "" if host.container else host.environ.get(masks.RUNTIME_VARIABLE, "").strip()
        self._granted = [] if host.ignore_masks else self._granted_by_uuid()

    def narrowed_by(self) -> str | None:
        """Returns "container" if this process seems to run in a container that restricts its GPUs."""
        if self._host.container:
            return None  # the caller handles containers that are watched from outside
        if self._granted or masks.runtime_narrowed(self._request, len(self._cards)):
            return "container"
        skips_an_index = any(card.index >= len(self._cards) for card in self._cards)
        if skips_an_index or host_has_others(self._cards, self._host):
            return "container"
        return None

    def without_mask(self) -> list[Device]:
        """Returns the job's devices when CUDA_VISIBLE_DEVICES is unset."""
        if self._granted:
            return self._granted
        if self._host.ignore_masks or not self._needs_cuda_for_slices():
            return self._leaves
        if seen := self._ask_cuda():
            return seen + self._unidentified
        return self._cards

    def with_mask(self, mask: str) -> list[Device]:
        """Returns the job's devices under this value of CUDA_VISIBLE_DEVICES."""
        indices = masks.leading_indices(mask)
        chosen = self._by_index(indices) if indices else self._by_name(masks.leading_names(mask))
        if len({device.uuid for device in chosen}) < len(chosen):
            self._host.warn(f"{MASK} names a device twice, so CUDA shows the job none")
            return []
        return chosen

    def _needs_cuda_for_slices(self) -> bool:
        """Whether CUDA must be asked which slices it picks: a GPU is split, and CUDA is reachable."""
        return bool(self._split) and not self._host.container

    def _granted_by_uuid(self) -> list[Device]:
        """Returns the devices in NVIDIA_VISIBLE_DEVICES, if each entry is the UUID of a GPU or a slice.

        Otherwise returns an empty list. Indexes in that variable refer to the host's numbering, so they are
        useless here. If an entry names a split GPU, only CUDA knows which slice the job gets.
        """
        found = [masks.named(name, self._devices) for name in masks.leading_names(self._request)]
        granted = {device.uuid: device for device in found if device and not is_split(device)}
        return list(granted.values()) if len(granted) == len(masks.entries(self._request)) else []

    def _by_name(self, names: Sequence[str]) -> list[Device]:
        """Returns the devices that a mask of UUIDs names. As in CUDA, an unknown name ends the list."""
        chosen: list[Device] = []
        for name in names:
            if device := masks.named(name, self._devices):
                chosen += self._slices_seen(device) if is_split(device) else [device]
            elif name.upper().startswith("MIG-"):
                return chosen + [parent for parent in self._possible_parents() if parent not in chosen]
            elif not self._unidentified:  # otherwise the name may belong to an unidentified GPU
                break
        return chosen

    def _slices_seen(self, gpu: Device) -> list[Device]:
        """Returns the slices that CUDA picks on a split GPU, or the GPU itself if CUDA does not say."""
        slices = [device for device in self._ask_cuda() if device.parent_uuid == gpu.uuid]
        return slices or [gpu]

    def _possible_parents(self) -> list[Device]:
        """Returns the split GPUs that could hold a slice that the mask names but the driver does not list."""
        if len(self._split) == 1:
            return self._split
        return [gpu for gpu in self._split if gpu in self._leaves]

    def _by_index(self, indices: Sequence[int]) -> list[Device]:
        """Returns the devices that a mask of numbers names, asking CUDA where its order is in doubt."""
        if any(device.parent_uuid for device in self._granted):
            return _pick(indices, self._granted)
        if self._needs_cuda_for_slices():
            return self._ask_cuda() or self._split
        cards = self._leaves
        certain = self._cards_with_certain_numbers()
        if len(certain) == len(cards) and not self._unidentified:
            return _pick(indices, cards)
        if seen := self._ask_cuda():
            return seen
        if set(indices) >= set(range(len(cards))):
            return _pick(indices, cards)  # the mask names every card, so the order does not matter
        if any(len(certain) <= index < len(cards) for index in indices):
            self._host.warn(f"cannot tell which GPUs the numbers in {MASK} mean here; name them by UUID")
        return [card for card in _pick(indices, cards) if card in certain]

    def _cards_with_certain_numbers(self) -> list[Device]:
        """Returns the leading cards whose CUDA index is certain to equal their driver index."""
        cards = self._leaves
        is_in_bus_order = self._host.mask("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" or _are_alike(cards)
        if not is_in_bus_order:
            return []
        if self._unidentified:  # CUDA may or may not count a GPU that cannot be opened
            return cards[: cards.index(self._unidentified[0]) + 1]
        return cards

    def _ask_cuda(self) -> list[Device]:
        if self._host.container:
            return []  # CUDA would report the host's view, not the container's
        from ci_gpu.devices.nvidia.cuda import seen_by_cuda

        return seen_by_cuda(self._devices, self._host)


def _pick(indices: Sequence[int], devices: Sequence[Device]) -> list[Device]:
    """Returns the devices at these indices, stopping at the first that is out of range, as CUDA does."""
    return [devices[index] for index in takewhile(lambda index: index < len(devices), indices)]


def _are_alike(cards: Sequence[Device]) -> bool:
    """Whether all cards are the same model. CUDA sorts by speed, and identical cards by PCI address."""
    return len({card.name for card in cards if is_whole(card)}) <= 1
