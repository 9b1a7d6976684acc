"""MIG: a GPU's slices, and the readers for them and for their parent."""

import ctypes
import re
from collections.abc import Iterator
from typing import NamedTuple

import pynvml

from ci_gpu.devices.nvidia import identity
from ci_gpu.devices.nvidia.nvml.device_reader import DeviceReader, add_memory, is_mig_on, read_used_bytes
from ci_gpu.devices.nvidia.nvml.gpm import Gpm
from ci_gpu.devices.nvidia.nvml.handle import Handle
from ci_gpu.devices.nvidia.nvml.pacer import Pacer
from ci_gpu.devices.nvidia.nvml.processes import NvmlProcessLists
from ci_gpu.devices.nvidia.nvml.queries import GPU_INSTANCE, MEMORY, UUID, FastQuery
from ci_gpu.devices.source import DevicesChanged, MetricValues
from ci_gpu.model.devices import Device, Process

_STALE = (pynvml.NVML_ERROR_INVALID_ARGUMENT, pynvml.NVML_ERROR_NOT_FOUND)


class MigSlice(NamedTuple):
    """One MIG slice of a GPU, with its handle."""

    device: Device
    handle: Handle
    gpu_instance: int | None


class MigLayout:
    """The slices that this process can see on one GPU."""

    def __init__(self, parent: Device, card: Handle, recheck: Pacer) -> None:
        self._card = card
        self._recheck = recheck
        self.slices = [_describe(parent, *found) for found in self._list()]
        recheck.take_turn()  # the listing above counts as the first check

    def check(self) -> None:
        """Raises DevicesChanged if MIG was turned off or a slice was added.

        A removed slice is detected by its own reader.
        """
        if not self._recheck.take_turn():
            return
        if not is_mig_on(self._card) and self._card.error == pynvml.NVML_SUCCESS:
            raise DevicesChanged
        known = {part.device.uuid for part in self.slices}
        if any(uuid not in known for _, uuid, _ in self._list()):
            raise DevicesChanged

    def is_whole_instance(self, part: MigSlice) -> bool:
        """Whether a slice occupies its entire GPU instance.

        A slice that occupies only part of a GPU instance has a name like `1c.3g.40gb`.
        """
        sharers = [other for other in self.slices if other.gpu_instance == part.gpu_instance]
        return len(sharers) == 1 and not re.search(r"\dc\.\dg", part.device.name)

    def _list(self) -> Iterator[tuple[int, str, Handle]]:
        """Yields the number, the UUID and the handle of each slice."""
        slot_count = self._card.ask("nvmlDeviceGetMaxMigDeviceCount")
        if slot_count is None:
            return
        for number in range(slot_count):
            pointer = pynvml.c_nvmlDevice_t()
            # The binding would raise an exception for each empty slot.
            if not self._card.call("nvmlDeviceGetMigDeviceHandleByIndex", number, ctypes.byref(pointer)):
                continue  # the numbers can have gaps
            handle = Handle(self._card.session, pointer)
            if uuid := handle.ask("nvmlDeviceGetUUID"):
                yield number, uuid, handle


def _describe(parent: Device, number: int, uuid: str, handle: Handle) -> MigSlice:
    gpu_instance = handle.ask("nvmlDeviceGetGpuInstanceId")
    compute_instance = handle.ask("nvmlDeviceGetComputeInstanceId")
    ids = (gpu_instance, compute_instance)
    name = handle.ask("nvmlDeviceGetName")
    device = identity.mig_slice(parent, number, uuid, name, None if None in ids else ids)
    return MigSlice(device, handle, gpu_instance)


class SplitGpuReader(DeviceReader):
    """Reads a split GPU on which the job's slice is unknown."""

    card: Handle

    def __init__(self, device: Device, card: Handle, layout: MigLayout) -> None:
        super().__init__(device, card)
        self._layout = layout

    def read(self) -> MetricValues:
        """Returns only a status, as the GPU's figures would include other jobs' slices."""
        self._layout.check()
        self.card.ask("nvmlDeviceGetMigMode")  # any call reveals whether the GPU is lost
        return self._no_values | {"status": "lost" if self.card.status == "lost" else "unsupported_mig"}


class SliceReader(DeviceReader):
    """Reads a MIG slice."""

    def __init__(
        self,
        part: MigSlice,
        card: Handle,
        layout: MigLayout,
        driver_version: str | None,
        longest_window_s: float,
    ) -> None:
        super().__init__(part.device, card)
        self.gpu_instance = part.gpu_instance
        self._handle = part.handle
        self._layout = layout
        self._process_lists = NvmlProcessLists(part.handle, driver_version)
        self._memory = FastQuery(part.handle, MEMORY)
        self._uuid = FastQuery(part.handle, UUID)
        self._uuid_bytes = part.device.uuid.encode() + b"\0"
        self._instance = FastQuery(part.handle, GPU_INSTANCE)
        self._counters: Gpm | None = None
        # The counters cover the whole GPU instance, so skip them if another slice shares the instance.
        if part.gpu_instance is not None and layout.is_whole_instance(part):
            self._counters = Gpm(card, part.gpu_instance, longest_window_s)

    def read(self) -> MetricValues:
        """Reads the slice's memory, and its utilization where the performance counters give that."""
        self._layout.check()
        values = self._no_values.copy()
        has_memory = add_memory(self._memory, values)
        self.needs_reset = self._handle.error == pynvml.NVML_ERROR_RESET_REQUIRED
        if not has_memory and self._handle.status == "lost":
            return self._no_values | {"status": "lost"}
        counted = self._counters.read() if self._counters else {}
        if not self._is_still_ours() or not has_memory:
            return self._no_values | counted | {"status": "unavailable_mig_memory"}
        values |= counted
        is_warming_up = self._counters is not None and self._counters.is_warming_up
        if "utilization" not in counted and not is_warming_up:
            values["status"] = "mig_memory_only"
        return values

    def used_bytes(self) -> int | None:
        """Reads the slice's used memory, if the handle still refers to this slice."""
        used_bytes = read_used_bytes(self._memory)
        return used_bytes if self._is_still_ours() else None

    def processes(self, used_bytes: int | None) -> list[Process] | None:
        """Lists the slice's processes, if the handle still refers to this slice."""
        processes = super().processes(used_bytes)
        return processes if self._is_still_ours() else None

    def close(self) -> None:
        """Frees the samples of the performance counters."""
        if self._counters:
            self._counters.close()

    def _is_still_ours(self) -> bool:
        """Whether the handle is confirmed to still refer to this slice.

        After MIG is reconfigured, a handle is stale or refers to another slice. Both cases raise
        DevicesChanged. Ask after reading, since MIG may be reconfigured between any two calls.
        """
        if not self._uuid.ask():
            if self._handle.error in _STALE:
                raise DevicesChanged
            return False
        if not self._uuid.answer.startswith(self._uuid_bytes):
            raise DevicesChanged
        instance = self._instance.ask()
        if instance and instance[0] != self.gpu_instance:
            raise DevicesChanged
        return True
