"""The `jetson-nvml` and `jetson-sysfs` sources."""

from collections.abc import Iterator, Sequence

from ci_gpu.devices.nvidia import identity
from ci_gpu.devices.nvidia.jetson.board import Board
from ci_gpu.devices.nvidia.nvml.source import NvmlSource
from ci_gpu.devices.source import Absent, Sensor, Source
from ci_gpu.model.devices import Device, Inventory, Process
from ci_gpu.model.metrics import Reading


class JetsonSysfs(Source):
    """It never loads NVML."""

    reads_memory_alone = True

    def discover(self) -> list[Device]:
        board = self._board = Board(self.host)
        name = board.name or "NVIDIA Jetson"
        return [identity.gpu("jetson-sysfs", 0, board.uuid, name, split=False, bus_id=None)]

    def read(self, devices: Sequence[Device]) -> list[Reading]:
        return [Reading(d.uuid, self._board.load_percent(), self._board.used_bytes()) for d in devices]

    def read_memory(self, device: Device) -> int | None:
        return self._board.used_bytes()

    def sensors(self, device: Device) -> Sequence[Sensor]:
        return self._board.sensors()

    def inventory(self, device: Device) -> Iterator[Inventory]:
        yield self._board.inventory()


class JetsonNvml(NvmlSource):
    """Sysfs, with NVML's UUID and inventory. NVML has figures only on Thor, where sysfs has no load."""

    def discover(self) -> list[Device]:
        board = self._board = Board(self.host)
        found = super().discover()
        if len(found) != 1 or not identity.is_whole(found[0]):
            raise Absent("NVML does not list the Jetson's GPU as one whole device")
        if board.gives_load and not identity.has_drivers_uuid(found[0]):
            raise Absent("NVML knows nothing of the Jetson's GPU, not even its UUID")
        name = board.name or found[0].name
        aliases = (*found[0].aliases, board.uuid)
        return [found[0]._replace(name=name, source="jetson-nvml", aliases=aliases)]

    def read(self, devices: Sequence[Device]) -> list[Reading]:
        board = self._board
        if board.gives_load:
            return [Reading(device.uuid, board.load_percent(), board.used_bytes()) for device in devices]
        # Any memory that NVML gives is the system's.
        return [
            Reading(r.uuid, r.utilization, board.used_bytes(), status=r.status) for r in super().read(devices)
        ]

    def read_memory(self, device: Device) -> int | None:
        return self._board.used_bytes()

    def read_processes(self, device: Device, used_bytes: int | None) -> list[Process] | None:
        return None if self._board.gives_load else super().read_processes(device, used_bytes)

    def sensors(self, device: Device) -> Sequence[Sensor]:
        """Where both have a figure, that of sysfs is read last and stands."""
        return *(() if self._board.gives_load else super().sensors(device)), *self._board.sensors()

    def inventory(self, device: Device) -> Iterator[Inventory]:
        for part in super().inventory(device):
            yield self._board.inventory() | part
