"""Decides which GPUs and slices are the job's. When in doubt it leaves one out, and says so."""

from collections.abc import Sequence
from itertools import takewhile

from ci_gpu.devices.common.sysfs import host_has_others
from ci_gpu.devices.host import Host
from ci_gpu.devices.nvidia import masks
from ci_gpu.devices.nvidia.identity import MASK, is_split, is_unidentified, is_whole
from ci_gpu.devices.source import Selection
from ci_gpu.model.devices import Device


def select(devices: Sequence[Device], host: Host) -> Selection:
    chooser = _Chooser(devices, host)
    mask = host.mask(MASK)
    chosen = chooser.without_mask() if mask is None else chooser.with_mask(mask)
    # One that hung while it was being opened has no name to be reported under until it is tried again.
    chosen = [d for d in chosen if not (is_unidentified(d) and f"#{d.index}" in host.set_aside)]
    numbered = (d._replace(index=position) if d.parent_uuid else d for position, d in enumerate(chosen))
    return Selection(tuple(numbered), chooser.narrowed_by() if mask is None else MASK)


class _Chooser:
    """Applies the container's grants and then CUDA's mask."""

    def __init__(self, devices: Sequence[Device], host: Host) -> None:
        self._devices = devices
        self._host = host
        with_slices = {device.parent_uuid for device in devices}
        self._leaves = [device for device in devices if device.uuid not in with_slices]
        self._split = [device for device in devices if is_split(device)]
        # Seen from the host, this variable is not the job's, and the list already holds only what it names.
        self._request = "" if host.container else host.environ.get(masks.RUNTIME_VARIABLE, "").strip()
        self._granted = [] if host.ignore_masks else self._granted_by_uuid()

    def narrowed_by(self) -> str | None:
        if self._host.container:
            return None  # the caller knows
        cards = [device for device in self._devices if not device.parent_uuid]
        hides_some = any(card.index >= len(cards) for card in cards) or host_has_others(cards, self._host)
        by_request = bool(self._granted) or masks.runtime_narrowed(self._request, len(cards))
        return "container" if hides_some or by_request else None

    def without_mask(self) -> list[Device]:
        if self._granted:
            return self._granted
        if not self._split or self._host.ignore_masks or self._host.container:
            return self._leaves
        seen = self._ask_cuda()
        if not seen:
            return [device for device in self._devices if not device.parent_uuid]
        return seen + [device for device in self._devices if is_unidentified(device)]

    def with_mask(self, mask: str) -> list[Device]:
        indices = masks.leading_indices(mask)
        chosen = self._by_index(indices) if indices else self._by_name(masks.leading_names(mask))
        if len({device.uuid for device in chosen}) < len(chosen):
            self._host.warn(f"{MASK} names a device twice, so CUDA shows the job none")
            return []
        return chosen

    def _granted_by_uuid(self) -> list[Device]:
        """Numbers in the request are the host's and mean nothing here. A split GPU needs CUDA's word."""
        names = masks.leading_names(self._request)
        found = [masks.named(name, self._devices) for name in names]
        granted = {device.uuid: device for device in found if device and not is_split(device)}
        return list(granted.values()) if len(granted) == len(masks.entries(self._request)) else []

    def _by_name(self, names: Sequence[str]) -> list[Device]:
        chosen: list[Device] = []
        for name in names:
            device = masks.named(name, self._devices)
            if device and is_split(device):  # CUDA picks among its slices
                chosen += [seen for seen in self._ask_cuda() if seen.parent_uuid == device.uuid] or [device]
            elif device:
                chosen.append(device)
            elif name.upper().startswith("MIG-"):
                return chosen + [parent for parent in self._possible_parents() if parent not in chosen]
            elif not any(map(is_unidentified, self._devices)):  # else it may be that one's, and valid
                break
        return chosen

    def _possible_parents(self) -> list[Device]:
        """Where a slice that is not listed may be hidden, or may come back."""
        return self._split if len(self._split) == 1 else [d for d in self._split if d in self._leaves]

    def _by_index(self, indices: Sequence[int]) -> list[Device]:
        if any(device.parent_uuid for device in self._granted):
            return _pick(indices, self._granted)
        if self._split and not self._host.container:
            return self._ask_cuda() or self._split
        cards = self._leaves
        first_unidentified = next((n for n, card in enumerate(cards) if is_unidentified(card)), None)
        in_bus_order = self._host.mask("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" or _are_alike(cards)
        if in_bus_order and first_unidentified is None:
            return _pick(indices, cards)
        if seen := self._ask_cuda():
            return seen
        if set(indices) >= set(range(len(cards))):
            return _pick(indices, cards)  # all of them, in whatever order
        # CUDA may or may not count a GPU that cannot be opened, so only the numbers up to it are certain.
        certain = cards[: first_unidentified + 1] if in_bus_order and first_unidentified is not None else []
        if any(len(certain) <= index < len(cards) for index in indices):
            self._host.warn(f"cannot tell which GPUs the numbers in {MASK} mean here; name them by UUID")
        return [card for card in _pick(indices, cards) if card in certain]

    def _ask_cuda(self) -> list[Device]:
        if self._host.container:
            return []  # it would answer for the host
        from ci_gpu.devices.nvidia.cuda import seen_by_cuda

        return seen_by_cuda(self._devices, self._host)


def _pick(indices: Sequence[int], devices: Sequence[Device]) -> list[Device]:
    return [devices[index] for index in takewhile(lambda index: index < len(devices), indices)]


def _are_alike(cards: Sequence[Device]) -> bool:
    """By default CUDA puts the fastest card first, and goes by the bus only among equals."""
    return len({card.name for card in cards if is_whole(card)}) <= 1
