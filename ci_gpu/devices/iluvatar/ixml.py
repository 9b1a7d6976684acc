"""The `ixml` source."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from ctypes import c_uint, c_ulonglong, c_void_p

from ci_gpu.devices.common import quantities
from ci_gpu.devices.common.native import CallError, NativeSource
from ci_gpu.devices.common.rows import DeviceRow
from ci_gpu.devices.source import Absent, MetricValues
from ci_gpu.model.devices import Device, Inventory, Process

_DRIVER_NOT_LOADED = 9
_CORE_SENSOR = 0
_SM_CLOCK = 1
_MAX_PROCESSES = 256
_COMPUTE_MODES = {0: "Default", 1: "Exclusive_Thread", 2: "Prohibited", 3: "Exclusive_Process"}


class _NvmlMemory(ctypes.Structure):
    _fields_ = (("total", c_ulonglong), ("free", c_ulonglong), ("used", c_ulonglong))


class _NvmlPciInfo(ctypes.Structure):
    _fields_ = (("bus_id", ctypes.c_char * 16), ("rest", ctypes.c_char * 240))


class _NvmlProcessInfo(ctypes.Structure):
    _fields_ = (("pid", c_uint), ("used_bytes", c_ulonglong))


class Ixml(NativeSource[c_void_p]):
    """Reads Iluvatar GPUs through libixml, which has NVML's functions and its oldest structs."""

    vendor = "iluvatar"
    name = "ixml"
    unsupported_codes = (3, 13)
    statuses = {4: "denied", 15: "lost"}

    def discover(self) -> list[Device]:
        """Loads and starts the library, and opens each GPU."""
        self.open_library()
        try:
            self.library.call("nvmlInit_v2")
        except CallError as error:
            if error.code == _DRIVER_NOT_LOADED:
                raise Absent("the Iluvatar driver is not loaded") from None
            raise
        self.shut_down = "nvmlShutdown"
        count = self.library.get(c_uint, "nvmlDeviceGetCount_v2").value
        return self.register(count, self._open_device)

    def _open_device(self, index: int) -> tuple[DeviceRow, c_void_p]:
        handle = self.library.get(c_void_p, "nvmlDeviceGetHandleByIndex_v2", index)
        minor = self.optional(self._number, "MinorNumber", handle)
        pci = self.optional(self.library.get, _NvmlPciInfo, "nvmlDeviceGetPciInfo_v3", handle)
        address = quantities.pci_address(pci.bus_id.decode(errors="replace")) if pci else None
        row = DeviceRow(
            index,
            self.optional(self.library.get_text, "nvmlDeviceGetName", handle),
            uuid=self.optional(self.library.get_text, "nvmlDeviceGetUUID", handle),
            inventory=quantities.inventory_of(pci_address=address),
            nodes=() if minor is None else (f"/dev/iluvatar{minor}",),
            mask_value=str(index),
        )
        return row, handle

    def _number(self, what: str, *arguments: object) -> int:
        """Calls `nvmlDeviceGet<what>`, whose answer is one unsigned number."""
        return self.library.get(c_uint, f"nvmlDeviceGet{what}", *arguments).value

    def inventory(self, device: Device) -> Iterator[Inventory]:
        """Yields the power limit, the sysfs inventory, the driver's version, the fan and the compute mode."""

        def number(what: str) -> int | None:
            return self.optional(self._number, what, self.handles[device.uuid])

        limit_w = quantities.power_limit_w(number("PowerManagementLimit"), units_per_watt=1000)
        yield quantities.inventory_of(power_limit_w=limit_w)
        yield from super().inventory(device)
        version = self.optional(self.library.get_text, "nvmlSystemGetDriverVersion")
        yield quantities.inventory_of(driver_version=version)
        yield quantities.inventory_of(fan_percent=quantities.fan_percent(number("FanSpeed")))
        mode = number("ComputeMode")
        yield quantities.inventory_of(compute_mode=None if mode is None else _COMPUTE_MODES.get(mode))

    def load(self, handle: c_void_p) -> MetricValues:
        """Asks for the utilization of the cores."""
        core, _memory = self.library.get(c_uint * 2, "nvmlDeviceGetUtilizationRates", handle)
        return {"utilization": core}

    def memory(self, handle: c_void_p) -> MetricValues:
        """Asks for the used, total and free bytes."""
        memory = self.library.get(_NvmlMemory, "nvmlDeviceGetMemoryInfo", handle)
        return {
            "memory_used_bytes": memory.used,
            "memory_total_bytes": memory.total,
            "memory_free_bytes": memory.free,
        }

    def sensor_calls(self) -> Sequence[Callable[[c_void_p], MetricValues]]:
        """Returns the calls for temperature, power and clock."""
        return self._temperature, self._power, self._clock

    def _temperature(self, handle: c_void_p) -> MetricValues:
        return {"temperature_c": self._number("Temperature", handle, _CORE_SENSOR)}

    def _power(self, handle: c_void_p) -> MetricValues:
        return {"power_w": self._number("PowerUsage", handle) / 1000}

    def _clock(self, handle: c_void_p) -> MetricValues:
        return {"clock_mhz": self._number("ClockInfo", handle, _SM_CLOCK)}

    def processes(self, handle: c_void_p) -> list[Process]:
        """Asks for the compute processes, with their memory."""
        # Allocate twice the declared capacity, in case a release has adopted NVML's larger struct.
        count = c_uint(_MAX_PROCESSES)
        entries = (_NvmlProcessInfo * (2 * _MAX_PROCESSES))()
        self.library.call("nvmlDeviceGetComputeRunningProcesses", handle, ctypes.byref(count), entries)
        return [Process(entry.pid, entry.used_bytes) for entry in entries[: count.value]]
