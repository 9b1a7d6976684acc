"""The `jetson-nvml` and `jetson-sysfs` sources."""

from collections.abc import Iterator, Sequence

from ci_gpu.devices.nvidia import identity
from ci_gpu.devices.nvidia.jetson.board import JetsonBoard
from ci_gpu.devices.nvidia.nvml.source import NvmlSource
from ci_gpu.devices.source import Absent, Sensor, Source
from ci_gpu.model.devices import Device, Inventory, Process
from ci_gpu.model.metrics import Reading


class JetsonSysfs(Source):
    """Reads a Jetson's GPU from sysfs alone, and never loads NVML."""

    reads_memory_alone = True

    def discover(self) -> list[Device]:
        """Lists the board's one GPU."""
        self._board = JetsonBoard(self.host)
        name = self._board.name or "NVIDIA Jetson"
        return [identity.gpu("jetson-sysfs", 0, self._board.uuid, name, split=False, bus_id=None)]

    def read(self, devices: Sequence[Device]) -> list[Reading]:
        """Reads the load and the used memory. There is no total, as the memory is the system's."""
        return [
            Reading(device.uuid, self._board.load_percent(), self._board.used_bytes()) for device in devices
        ]

    def read_memory(self, device: Device) -> int | None:
        """Reads the used bytes from /proc/meminfo."""
        return self._board.used_bytes()

    def sensors(self, device: Device) -> Sequence[Sensor]:
        """Returns the sensors for temperature, power and clock."""
        return self._board.sensors()

    def inventory(self, device: Device) -> Iterator[Inventory]:
        """Yields the board's fixed facts."""
        yield self._board.inventory()


class JetsonNvml(NvmlSource):
    """Reads a Jetson's GPU from sysfs, and takes its UUID and inventory from NVML.

    NVML reports figures only on Jetson Thor, where sysfs does not report utilization.
    """

    def discover(self) -> list[Device]:
        """Lists the board's one GPU, and raises Absent if NVML adds nothing to sysfs."""
        board = JetsonBoard(self.host)
        self._board = board
        found = super().discover()
        if len(found) != 1 or not identity.is_whole(found[0]):
            raise Absent("NVML does not list the Jetson's GPU as one whole device")
        if board.gives_load and not identity.has_drivers_uuid(found[0]):
            raise Absent("NVML knows nothing of the Jetson's GPU, not even its UUID")
        name = board.name or found[0].name
        aliases = (*found[0].aliases, board.uuid)
        return [found[0]._replace(name=name, source="jetson-nvml", aliases=aliases)]

    def read(self, devices: Sequence[Device]) -> list[Reading]:
        """Reads the load from sysfs, or else from NVML. The used memory always comes from the kernel."""
        board = self._board
        if board.gives_load:
            return [Reading(device.uuid, board.load_percent(), board.used_bytes()) for device in devices]
        # Ignore NVML's memory figures, which describe system RAM.
        return [
            Reading(reading.uuid, reading.utilization, board.used_bytes(), status=reading.status)
            for reading in super().read(devices)
        ]

    # NVML's fast paths would bypass this class's `read` and `sensors`.
    value_reader = Source.value_reader
    all_sensors = Source.all_sensors

    def read_memory(self, device: Device) -> int | None:
        """Reads the used bytes from /proc/meminfo."""
        return self._board.used_bytes()

    def read_processes(self, device: Device, used_bytes: int | None) -> list[Process] | None:
        """Lists the processes on Thor, the only board on which NVML knows them."""
        return None if self._board.gives_load else super().read_processes(device, used_bytes)

    def sensors(self, device: Device) -> Sequence[Sensor]:
        """Returns the sensors. On Thor NVML's come first, so that the board's values override them."""
        nvml_sensors = () if self._board.gives_load else super().sensors(device)
        return *nvml_sensors, *self._board.sensors()

    def inventory(self, device: Device) -> Iterator[Inventory]:
        """Yields NVML's inventory, with its gaps filled from the board's inventory."""
        for part in super().inventory(device):
            yield self._board.inventory() | part
