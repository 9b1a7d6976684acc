"""Simulated devices for the demo and for trying ci-gpu out. They are used only when requested by name."""

import math
import time
from collections.abc import Sequence

from ci_gpu.devices.host import Host
from ci_gpu.devices.source import Selection, Source
from ci_gpu.model.devices import Device
from ci_gpu.model.metrics import Reading
from ci_gpu.model.units import GIB, MIB

_TOTAL_BYTES = 80 * GIB
_RESERVED_BYTES = 512 * MIB
_TICKS_PER_CYCLE = 60


def _load(cycle: float, index: int) -> tuple[int, float]:
    """Returns the utilization and the used GiB at a point, from 0 to 1, in a simulated job's cycle.

    The job sets up, loads a model, trains, and then evaluates on its first GPU.
    """
    ripple = math.sin(cycle * 47 + index * 2)
    if cycle < 0.15:
        return 0, 0
    if cycle < 0.3:
        return round(12 + 8 * ripple), 14 * (cycle - 0.15) / 0.15
    if cycle < 0.75:
        return round(88 + 10 * ripple - 9 * index), 22 + 14 * (cycle - 0.3) - 3 * index
    return (round(42 + 14 * ripple), 16) if index == 0 else (0, 14)


class Simulated(Source):
    """The `simulated` source: two GPUs that repeat a training job every 60 ticks."""

    reads_memory_alone = True

    def discover(self) -> list[Device]:
        """Lists the two GPUs, and starts the job's cycle."""
        self._start_s = time.monotonic()
        devices = []
        for index in range(2):
            uuid = f"SIM-{index:08}"
            device = Device(uuid, index, "Simulated GPU 80GB", vendor="simulated", source="simulated")
            devices.append(device._replace(mask_variable="CI_GPU_DEVICES", mask_value=uuid))
        return devices

    def read(self, devices: Sequence[Device]) -> list[Reading]:
        """Generates every figure for the current point in the cycle."""
        cycle = (time.monotonic() - self._start_s) / self.host.interval_s / _TICKS_PER_CYCLE % 1
        readings = []
        for device in devices:
            utilization, used_gib = _load(cycle, device.index)
            used_bytes = round(used_gib * 1024) * MIB
            readings.append(
                Reading(
                    device.uuid,
                    utilization=utilization,
                    memory_used_bytes=used_bytes,
                    memory_total_bytes=_TOTAL_BYTES,
                    memory_free_bytes=_TOTAL_BYTES - _RESERVED_BYTES - used_bytes,
                    temperature_c=33 + utilization // 3,
                    power_w=70.0 + 5 * utilization,
                )
            )
        return readings

    def read_memory(self, device: Device) -> int | None:
        """Generates the used bytes for the current point in the cycle."""
        return self.read([device])[0].memory_used_bytes


def select(devices: Sequence[Device], host: Host) -> Selection:
    """Selects every device, as no mask applies to them."""
    return Selection(tuple(devices), "simulation")


SOURCES = {"simulated": Simulated}
