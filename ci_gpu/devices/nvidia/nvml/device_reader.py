"""A reader for each kind of device. Those for MIG are in `mig`."""

from abc import ABC, abstractmethod

import pynvml

from ci_gpu.devices.nvidia.nvml.handle import Every, Handle
from ci_gpu.devices.nvidia.nvml.processes import ProcessLists
from ci_gpu.devices.nvidia.nvml.queries import MEMORY, UTILIZATION, Query
from ci_gpu.devices.source import DevicesChanged
from ci_gpu.model.devices import Device
from ci_gpu.model.metrics import Reading, Status


class DeviceReader(ABC):
    """Reads one device's utilization and memory."""

    def __init__(self, device: Device, card: Handle | None) -> None:
        self.device = device
        self.card = card  # the whole GPU, also for a slice
        self.gpu_instance: int | None = None
        self.process_lists: ProcessLists | None = None
        self.needs_reset = False  # the latest read was refused for that reason

    @abstractmethod
    def read(self) -> Reading: ...

    def memory(self) -> tuple[int, ...]:
        """As `read_memory` gives it."""
        return ()

    def close(self) -> None:  # noqa: B027 - most hold nothing
        pass


class GpuReader(DeviceReader):
    """For a whole GPU."""

    card: Handle

    def __init__(self, device: Device, card: Handle, driver_version: str | None) -> None:
        super().__init__(device, card)
        self.process_lists = ProcessLists(card, driver_version)
        self._utilization, self._memory = Query(card, UTILIZATION), Query(card, MEMORY)

    def read(self) -> Reading:
        card = self.card
        uuid = self.device.uuid
        rates = self._utilization.ask()
        self.needs_reset = card.error == pynvml.NVML_ERROR_RESET_REQUIRED
        status = None if rates else card.status
        if status == "lost":  # each further call could take seconds
            return Reading(uuid, status="lost")
        if not rates and is_mig_on(card):
            raise DevicesChanged
        utilization = rates[0] if rates and rates[0] <= 100 else None
        if memory := read_memory(self._memory):
            return Reading(uuid, utilization, memory[2], memory[0], None, None, memory[1], status=status)
        return Reading(uuid, utilization, status=card.status or status)

    def memory(self) -> tuple[int, ...]:
        return read_memory(self._memory)


class UnidentifiedReader(DeviceReader):
    """Watches for the GPU to come back. With no `opener` it was set aside, and is not touched."""

    def __init__(self, device: Device, opener: Handle | None, retry: Every) -> None:
        super().__init__(device, None)
        self._opener = opener
        self._retry = retry
        self.needs_reset = opener is not None and opener.error == pynvml.NVML_ERROR_RESET_REQUIRED
        self._status: Status = "error"

    def read(self) -> Reading:
        if self._opener and self._retry.is_due():
            handle = self._opener
            if (pointer := handle.ask("nvmlDeviceGetHandleByIndex")) is not None:
                handle = Handle(handle.session, pointer)
                if handle.ask("nvmlDeviceGetUUID"):
                    raise DevicesChanged
            self._status = handle.status or "error"
            self.needs_reset = handle.error == pynvml.NVML_ERROR_RESET_REQUIRED
        return Reading(self.device.uuid, status=self._status)


def is_mig_on(card: Handle) -> bool:
    modes = card.ask("nvmlDeviceGetMigMode")
    return bool(modes and modes[0] == pynvml.NVML_DEVICE_MIG_ENABLE)


def read_memory(query: Query) -> tuple[int, ...]:
    """The total, free and used bytes, or nothing."""
    memory = query.ask()
    return memory if memory and memory[2] <= memory[0] != 0 else ()
