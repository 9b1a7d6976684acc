"""A reader for each kind of device. Those for MIG are in `mig`."""

from abc import ABC, abstractmethod

import pynvml

from ci_gpu.devices.nvidia.nvml.handle import Handle
from ci_gpu.devices.nvidia.nvml.pacer import Pacer
from ci_gpu.devices.nvidia.nvml.processes import NvmlProcessLists
from ci_gpu.devices.nvidia.nvml.queries import MEMORY, UTILIZATION, FastQuery
from ci_gpu.devices.source import NO_VALUES, DevicesChanged, MetricValues
from ci_gpu.model.devices import Device, Process
from ci_gpu.model.metrics import Status


class DeviceReader(ABC):
    """Reads one device's utilization and memory."""

    def __init__(self, device: Device, card: Handle | None) -> None:
        self.device = device
        self.card = card  # the whole GPU, also for a slice
        self.gpu_instance: int | None = None
        self._process_lists: NvmlProcessLists | None = None
        self.needs_reset = False  # True if the latest read failed because the GPU needs a reset
        self._no_values = NO_VALUES | {"uuid": device.uuid}

    @abstractmethod
    def read(self) -> MetricValues:
        """Reads the device for a tick. Raises DevicesChanged if it has become another kind of device."""

    def used_bytes(self) -> int | None:
        """Reads only the device's used memory. Returns None if that is unknown."""
        return None

    def processes(self, used_bytes: int | None) -> list[Process] | None:
        """Lists the processes on the device. Returns None if they are unknown."""
        return self._process_lists.read(used_bytes) if self._process_lists else None

    def close(self) -> None:  # noqa: B027 - most hold nothing
        """Frees whatever the reader has allocated in the library."""


class GpuReader(DeviceReader):
    """Reads a whole GPU."""

    card: Handle

    def __init__(self, device: Device, card: Handle, driver_version: str | None) -> None:
        super().__init__(device, card)
        self._process_lists = NvmlProcessLists(card, driver_version)
        self._utilization = FastQuery(card, UTILIZATION)
        self._memory = FastQuery(card, MEMORY)

    def read(self) -> MetricValues:
        """Reads utilization and memory, in two calls."""
        card = self.card
        values = self._no_values.copy()
        rates = self._utilization.ask()
        self.needs_reset = card.error == pynvml.NVML_ERROR_RESET_REQUIRED
        if not rates:
            values["status"] = card.status
            if card.status == "lost":  # stop here, as each further call could take seconds
                return values
            if is_mig_on(card):
                raise DevicesChanged
        elif rates[0] <= 100:
            values["utilization"] = rates[0]
        if not add_memory(self._memory, values):
            values["status"] = card.status or values["status"]
        return values

    def used_bytes(self) -> int | None:
        """Reads the GPU's used memory, in one call."""
        return read_used_bytes(self._memory)


class UnidentifiedReader(DeviceReader):
    """A placeholder reader for a GPU that could not be opened. It watches for the GPU to recover.

    If `opener` is None, the GPU was set aside and is never accessed.
    """

    def __init__(self, device: Device, opener: Handle | None, retry: Pacer) -> None:
        super().__init__(device, None)
        self._opener = opener
        self._retry = retry
        self.needs_reset = opener is not None and opener.error == pynvml.NVML_ERROR_RESET_REQUIRED
        self._status: Status = "error"

    def read(self) -> MetricValues:
        """Returns only a status, and periodically retries opening the GPU."""
        if self._opener and self._retry.take_turn():
            handle = self._opener
            if (pointer := handle.ask("nvmlDeviceGetHandleByIndex")) is not None:
                handle = Handle(handle.session, pointer)
                if handle.ask("nvmlDeviceGetUUID"):
                    raise DevicesChanged
            self._status = handle.status or "error"
            self.needs_reset = handle.error == pynvml.NVML_ERROR_RESET_REQUIRED
        return self._no_values | {"status": self._status}


def is_mig_on(card: Handle) -> bool:
    """Whether the GPU is known to be in MIG mode at present."""
    modes = card.ask("nvmlDeviceGetMigMode")
    if not modes:
        return False
    current_mode, _pending_mode = modes
    return bool(current_mode == pynvml.NVML_DEVICE_MIG_ENABLE)


def add_memory(query: FastQuery, values: MetricValues) -> bool:
    """Adds the answer of a memory query to `values`. Returns False if it fails or is implausible."""
    memory = query.ask()
    if not memory:
        return False
    total_bytes, free_bytes, used_bytes = memory
    if total_bytes == 0 or used_bytes > total_bytes:
        return False
    values["memory_total_bytes"] = total_bytes
    values["memory_free_bytes"] = free_bytes
    values["memory_used_bytes"] = used_bytes
    return True


def read_used_bytes(query: FastQuery) -> int | None:
    """Runs a memory query, and returns the used memory if that is known."""
    values: MetricValues = {}
    add_memory(query, values)
    return values.get("memory_used_bytes")
