"""The `mtml` source."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ci_gpu.devices.common import quantities
from ci_gpu.devices.common.library_source import LibrarySource
from ci_gpu.devices.common.rows import DeviceRow
from ci_gpu.devices.source import Absent, MetricValues, SourceError
from ci_gpu.model.devices import Device, Inventory

_DRIVER_NOT_LOADED = 1
# The arguments that choose an ECC counter.
_UNCORRECTED = 1
_SINCE_BOOT = 0
_IN_DRAM = 1


class _MtmlHandles(NamedTuple):
    """The library's handles for one device and its parts."""

    device: object
    gpu: object
    memory: object


class Mtml(LibrarySource[_MtmlHandles]):
    """Reads Moore Threads GPUs through libmtml and the vendor's binding, `mthreads-ml-py`."""

    vendor = "mthreads"
    name = "mtml"
    unsupported_codes = (4, 667)
    statuses = {5: "denied", 669: "lost"}
    _mtml: Any = None  # the binding, while the library is open

    def error_code(self, error: Exception) -> int | None:
        """Returns the code in one of the binding's exceptions."""
        return getattr(error, "value", None)

    def discover(self) -> list[Device]:
        """Imports the binding, starts the library, and opens each GPU."""
        try:
            import pymtml

            pymtml.mtmlLibraryInit()
            self._mtml = pymtml
            count = pymtml.mtmlLibraryCountDevice()
        except (ImportError, AttributeError):  # the PyPI project named pymtml is something else
            raise Absent("mthreads-ml-py is not installed") from None
        except Exception as error:
            if isinstance(error, OSError) or self.error_code(error) == _DRIVER_NOT_LOADED:
                raise Absent("libmtml or its driver is not installed") from None
            raise SourceError(f"libmtml failed to start with {self.error_code(error)}") from None
        self._totals_bytes: dict[int, int] = {}  # cached total memory, by id(handle)
        return self.register(count, self._open_device)

    def _open_device(self, index: int) -> tuple[DeviceRow, _MtmlHandles]:
        mtml = self._mtml
        device = mtml.mtmlLibraryInitDeviceByIndex(index)
        address = self.optional(lambda: mtml.mtmlDeviceGetPciInfo(device).sbdf)
        paths = (
            self.optional(get, device) for get in (mtml.mtmlDeviceGetGpuPath, mtml.mtmlDeviceGetRenderPath)
        )
        row = DeviceRow(
            index,
            self.optional(mtml.mtmlDeviceGetName, device),
            uuid=self.optional(mtml.mtmlDeviceGetUUID, device),
            inventory=quantities.inventory_of(pci_address=quantities.pci_address(address)),
            nodes=tuple(filter(None, paths)),
            mask_value=str(index),
        )
        return row, _MtmlHandles(device, mtml.mtmlDeviceInitGpu(device), mtml.mtmlDeviceInitMemory(device))

    def inventory(self, device: Device) -> Iterator[Inventory]:
        """Yields the card's sysfs inventory, the driver's version, the cores, the brand and the fan."""
        mtml = self._mtml
        handle = self.handles[device.uuid].device
        yield from super().inventory(device)
        version = self.optional(lambda: mtml.mtmlSystemGetDriverVersion(mtml.mtmlLibraryInitSystem()))
        yield quantities.inventory_of(driver_version=version)
        yield quantities.inventory_of(cores=self.optional(mtml.mtmlDeviceCountGpuCores, handle))
        is_mtt = self.optional(mtml.mtmlDeviceGetBrand, handle) == mtml.MTML_BRAND_MTT
        yield quantities.inventory_of(brand="MTT" if is_mtt else None)
        fan_percent = quantities.fan_percent(self.optional(mtml.mtmlDeviceGetFanSpeed, handle, 0))
        yield quantities.inventory_of(fan_percent=fan_percent)

    def load(self, handle: _MtmlHandles) -> MetricValues:
        """Asks for the GPU's utilization."""
        return {"utilization": self._mtml.mtmlGpuGetUtilization(handle.gpu)}

    def memory(self, handle: _MtmlHandles) -> MetricValues:
        """Asks for the used bytes, and the first time for the total too."""
        used_bytes = self._mtml.mtmlMemoryGetUsed(handle.memory)
        if id(handle) not in self._totals_bytes:
            self.host.on_call()
            self._totals_bytes[id(handle)] = self._mtml.mtmlMemoryGetTotal(handle.memory)
        return {"memory_used_bytes": used_bytes, "memory_total_bytes": self._totals_bytes[id(handle)]}

    def sensor_calls(self) -> Sequence[Callable[[_MtmlHandles], MetricValues]]:
        """Returns the calls for temperature, power and clock."""
        return self._temperature, self._power, self._clock

    def _temperature(self, handle: _MtmlHandles) -> MetricValues:
        return {"temperature_c": self._mtml.mtmlGpuGetTemperature(handle.gpu)}

    def _power(self, handle: _MtmlHandles) -> MetricValues:
        return {"power_w": self._mtml.mtmlDeviceGetPowerUsage(handle.device) / 1000}

    def _clock(self, handle: _MtmlHandles) -> MetricValues:
        return {"clock_mhz": self._mtml.mtmlGpuGetClock(handle.gpu)}

    def health(self, handle: _MtmlHandles) -> tuple[int | None, str | None]:
        """Asks for the count of uncorrected ECC errors since the host was started."""
        count = self._mtml.mtmlMemoryGetEccErrorCounter(handle.memory, _UNCORRECTED, _SINCE_BOOT, _IN_DRAM)
        return count, None

    def close(self) -> None:
        """Shuts the library down, if it was started."""
        if self._mtml:
            self.optional(self._mtml.mtmlLibraryShutDown)
            self._mtml = None
