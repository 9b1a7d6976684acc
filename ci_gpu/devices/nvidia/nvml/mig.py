"""MIG: a GPU's slices, and the readers for them and for their parent."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import pynvml

from ci_gpu.devices.nvidia import identity
from ci_gpu.devices.nvidia.nvml.device_reader import DeviceReader, is_mig_on, read_memory
from ci_gpu.devices.nvidia.nvml.gpm import Gpm
from ci_gpu.devices.nvidia.nvml.handle import Every, Handle
from ci_gpu.devices.nvidia.nvml.processes import ProcessLists
from ci_gpu.devices.nvidia.nvml.queries import MEMORY, Query
from ci_gpu.devices.source import DevicesChanged
from ci_gpu.model.devices import Device
from ci_gpu.model.metrics import Reading, Status

_STALE = (pynvml.NVML_ERROR_INVALID_ARGUMENT, pynvml.NVML_ERROR_NOT_FOUND)


class Slice(NamedTuple):
    device: Device
    handle: Handle
    gpu_instance: int | None


class Layout:
    """The slices that this process can see on one GPU."""

    def __init__(self, parent: Device, card: Handle, recheck: Every) -> None:
        self._card = card
        self._recheck = recheck
        self.slices = [_describe(parent, *found) for found in self._list()]
        recheck.is_due()

    def check(self) -> None:
        """Notices new slices. Each slice's own reader notices its end."""
        if self._recheck.is_due():
            known = {part.device.uuid for part in self.slices}
            is_off = not is_mig_on(self._card) and self._card.error == pynvml.NVML_SUCCESS
            if is_off or any(uuid not in known for _, uuid, _ in self._list()):
                raise DevicesChanged

    def is_whole_instance(self, part: Slice) -> bool:
        """A compute instance that has only part of its GPU instance is named like `1c.3g.40gb`."""
        sharers = [other for other in self.slices if other.gpu_instance == part.gpu_instance]
        return len(sharers) == 1 and not re.search(r"\dc\.\dg", part.device.name)

    def _list(self) -> Iterator[tuple[int, str, Handle]]:
        for number in range(self._card.ask("nvmlDeviceGetMaxMigDeviceCount") or 0):
            # Numbers can have gaps.
            if (pointer := self._card.ask("nvmlDeviceGetMigDeviceHandleByIndex", number)) is not None:
                handle = Handle(self._card.session, pointer)
                if uuid := handle.ask("nvmlDeviceGetUUID"):
                    yield number, uuid, handle


def _describe(parent: Device, number: int, uuid: str, handle: Handle) -> Slice:
    ids = (handle.ask("nvmlDeviceGetGpuInstanceId"), handle.ask("nvmlDeviceGetComputeInstanceId"))
    name = handle.ask("nvmlDeviceGetName")
    return Slice(identity.mig_slice(parent, number, uuid, name, None if None in ids else ids), handle, ids[0])


class SplitGpuReader(DeviceReader):
    """Stands in for a slice that is unknown. The parent's figures would be its neighbours' too."""

    card: Handle

    def __init__(self, device: Device, card: Handle, layout: Layout) -> None:
        super().__init__(device, card)
        self._layout = layout

    def read(self) -> Reading:
        self._layout.check()
        self.card.ask("nvmlDeviceGetMigMode")
        return Reading(self.device.uuid, status="lost" if self.card.status == "lost" else "unsupported_mig")


class SliceReader(DeviceReader):
    """For a MIG slice."""

    def __init__(
        self, part: Slice, card: Handle, layout: Layout, driver_version: str | None, longest_window_s: float
    ) -> None:
        super().__init__(part.device, card)
        self.gpu_instance = part.gpu_instance
        self._handle = part.handle
        self._layout = layout
        self.process_lists = ProcessLists(part.handle, driver_version)
        self._meter, self._memory = None, Query(part.handle, MEMORY)
        # The counters belong to the GPU instance, so on a shared one they would show a sibling's load.
        if part.gpu_instance is not None and layout.is_whole_instance(part):
            self._meter = Gpm(card, part.gpu_instance, longest_window_s)

    def read(self) -> Reading:
        self._layout.check()
        memory = self.memory()
        self.needs_reset = self._handle.error == pynvml.NVML_ERROR_RESET_REQUIRED
        if self._handle.status == "lost":
            return Reading(self.device.uuid, status="lost")
        counted = self._meter.read() if self._meter else {}
        if not memory:
            return Reading(self.device.uuid, status="unavailable_mig_memory", **counted)
        has_utilization = "utilization" in counted or (self._meter and self._meter.is_warming_up)
        status: Status | None = None if has_utilization else "mig_memory_only"
        counted.update(
            zip(("memory_total_bytes", "memory_free_bytes", "memory_used_bytes"), memory, strict=True)
        )
        return Reading(self.device.uuid, status=status, **counted)

    def memory(self) -> tuple[int, ...]:
        return read_memory(self._memory) if self._is_still_ours() else ()

    def close(self) -> None:
        if self._meter:
            self._meter.close()

    def _is_still_ours(self) -> bool:
        """After a rebuild, a handle is either stale or another slice's."""
        uuid = self._handle.ask("nvmlDeviceGetUUID")
        if uuid is None and self._handle.error not in _STALE:
            return False
        if uuid != self.device.uuid:
            raise DevicesChanged
        if self._handle.ask("nvmlDeviceGetGpuInstanceId") not in (self.gpu_instance, None):
            raise DevicesChanged
        return True
