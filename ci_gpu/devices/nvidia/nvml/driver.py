"""One NVML session: initializes the library, finds the devices, and shuts the library down."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator

import pynvml

from ci_gpu.devices.host import Host
from ci_gpu.devices.nvidia import identity
from ci_gpu.devices.nvidia.nvml.device_reader import DeviceReader, GpuReader, UnidentifiedReader, is_mig_on
from ci_gpu.devices.nvidia.nvml.events import NvmlEvents
from ci_gpu.devices.nvidia.nvml.gpm import Gpm
from ci_gpu.devices.nvidia.nvml.handle import Handle, NvmlSession
from ci_gpu.devices.nvidia.nvml.health import read_health
from ci_gpu.devices.nvidia.nvml.inventory import read_inventory, read_library_inventory
from ci_gpu.devices.nvidia.nvml.mig import MigLayout, SliceReader, SplitGpuReader
from ci_gpu.devices.nvidia.nvml.pacer import Pacer
from ci_gpu.devices.nvidia.nvml.sample_ring import SampleRing
from ci_gpu.devices.nvidia.nvml.sensors import CardSensors
from ci_gpu.devices.source import Absent, SourceError
from ci_gpu.model.devices import Device, Health, Inventory

_SOURCE = "nvml"
_NO_GPU = (pynvml.NVML_ERROR_DRIVER_NOT_LOADED, pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, 28)  # GPU_NOT_FOUND


class Driver:
    """The open library, with a reader for each device."""

    def __init__(self, path: str, host: Host, now_s: Callable[[], float], slow_period_s: float) -> None:
        try:
            # Load the library by path first. The binding loads it by soname, and so gets this copy wherever
            # it is installed.
            library = ctypes.CDLL(path)
            pynvml.nvmlInit()
        except OSError as error:
            raise Absent(str(error)) from None
        except pynvml.NVMLError as error:
            if error.value in _NO_GPU:
                raise Absent(f"NVML: {error}") from None
            raise SourceError(f"NVML: {error}") from None
        self._session = NvmlSession(library, host, now_s, outputs={})
        self._slow_period_s = slow_period_s
        # A mean over a longer window would include time from a gap.
        self._longest_window_s = 2 * host.interval_s + 1
        self._library = Handle(self._session)
        self._rings: list[SampleRing] = []
        self._gpms: list[Gpm] = []
        self._sensors: dict[str, CardSensors] = {}  # by UUID
        self._recovery_read_ns: dict[str, int] = {}  # when the recovery action was last read, by UUID
        self.readers: dict[str, DeviceReader] = {}
        self.events = NvmlEvents(self._library)
        self._library_inventory = read_library_inventory(self._library)
        self.version = self._library_inventory.get("driver_version")

    def discover(self, host: Host) -> list[Device]:
        """Opens each GPU, makes readers for it and its slices, and lists their devices."""
        count = self._library.ask("nvmlDeviceGetCount")
        if count is None:
            raise SourceError(f"NVML: {pynvml.NVMLError(self._library.error)}")
        opened = {index: list(self._open(index)) for index in host.each_index(count)}
        for index in range(count):
            if index not in opened:  # it was set aside
                opened[index] = [self._unidentified(index, opener=None)]
            for reader in opened[index]:
                self.readers[reader.device.uuid] = reader
        if not self.readers:
            raise Absent("NVML shows no GPU that this process may open")
        return [reader.device for reader in self.readers.values()]

    def sensors(self, device: Device) -> CardSensors | None:
        """Returns the sensors of a whole GPU.

        Other devices get no sensors, because a split GPU's sensors would include other jobs' slices.
        """
        reader = self.readers[device.uuid]
        if not isinstance(reader, GpuReader):
            return None
        if device.uuid not in self._sensors:
            gpm = Gpm(reader.card, None, self._longest_window_s)
            self._gpms.append(gpm)
            self._sensors[device.uuid] = CardSensors(reader.card, SampleRing(reader.card, self._rings), gpm)
        return self._sensors[device.uuid]

    def inventory(self, device: Device) -> Iterator[Inventory]:
        """Yields the parts of a device's inventory, each with the versions of the driver and of CUDA."""
        card = self.readers[device.uuid].card
        parts = read_inventory(device, card) if card else [Inventory()]
        for part in parts:
            yield self._library_inventory | part

    def health(self, device: Device, not_before_ns: int) -> Iterator[Health]:
        """Yields a device's health, and subscribes to its events again if that has lapsed."""
        reader = self.readers[device.uuid]
        if reader.needs_reset:
            yield Health(device.uuid, recovery_action="reset")
        elif reader.card:
            self.events.register(reader.card)
            # Reading the recovery action locks every GPU, so read it only when asked for a fresh value. An
            # event reports any change in between.
            is_due = self._recovery_read_ns.get(device.uuid, -1) < not_before_ns
            if is_due:
                self._recovery_read_ns[device.uuid] = self._session.host.clock.now_ns()
            yield from read_health(device, reader.card, with_recovery_action=is_due)

    def close(self) -> None:
        """Frees what was allocated in the library, and shuts it down."""
        with contextlib.suppress(SourceError):
            for reader in self.readers.values():
                reader.close()
            for gpm in self._gpms:
                gpm.close()
            self.events.close()
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()

    def _open(self, index: int) -> Iterator[DeviceReader]:
        """Yields the readers for one GPU.

        The GPU is opened by index, because a lookup by UUID fails if any GPU is lost.
        """
        opener = Handle(self._session, index)
        pointer = opener.ask("nvmlDeviceGetHandleByIndex")
        if pointer is None:
            if opener.status != "denied":  # a denied GPU belongs to another job, and CUDA skips it too
                yield self._unidentified(index, opener)
            return
        card = Handle(self._session, pointer)
        uuid = card.ask("nvmlDeviceGetUUID")
        if card.status:
            opener.error = card.error
            yield self._unidentified(index, opener)
            return
        split = is_mig_on(card)
        name = card.ask("nvmlDeviceGetName")
        pci = card.ask("nvmlDeviceGetPciInfo")
        minor = card.ask("nvmlDeviceGetMinorNumber")
        bus_id = pci.busId if pci else None
        device = identity.gpu(_SOURCE, index, uuid, name, split=split, bus_id=bus_id, minor=minor)
        if not split:
            yield GpuReader(device, card, self.version)
            return
        layout = MigLayout(device, card, self._slow_pacer())
        yield SplitGpuReader(device, card, layout)
        for part in layout.slices:
            yield SliceReader(part, card, layout, self.version, self._longest_window_s)

    def _unidentified(self, index: int, opener: Handle | None) -> DeviceReader:
        return UnidentifiedReader(identity.unidentified(_SOURCE, index), opener, self._slow_pacer())

    def _slow_pacer(self) -> Pacer:
        return Pacer(self._slow_period_s, self._session.now_s)
