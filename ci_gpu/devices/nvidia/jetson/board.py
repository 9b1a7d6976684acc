"""What sysfs says of a Jetson's GPU. System RAM and rails that feed more than the GPU are left out."""

import math
import re
from collections.abc import Iterator, Sequence

from ci_gpu.devices.common import quantities, sysfs
from ci_gpu.devices.common.tegra import RELEASE_FILE, find_tegra_gpu
from ci_gpu.devices.host import Host
from ci_gpu.devices.source import Absent, MetricValues, Sensor
from ci_gpu.model.devices import Inventory

_ZONE_TYPES = ("gpu-therm", "gpu-thermal")
_GPU_RAILS = ("POM_5V_GPU", "VDD_SYS_GPU", "GPU", "VDD_GPU")  # not VDD_CPU_GPU_CV or VDD_GPU_SOC
_CHANNELS = range(4)  # an INA3221 has three, from 0 or from 1; channel 7 is their sum
_MAX_RAIL_W = 500


class Board:
    """Raises Absent on any other host."""

    def __init__(self, host: Host) -> None:
        gpu = find_tegra_gpu(host.sysroot)
        if gpu is None:
            raise Absent("this is no Jetson, or sysfs does not show its GPU")
        self._host = host
        self._gpu = gpu
        self.gives_load = gpu.load_file is not None
        # Docker hides the device tree.
        self.name = self._device_tree("model")
        self.uuid = f"jetson-{self._device_tree('serial-number') or 0}"

    def _device_tree(self, name: str) -> str | None:
        return quantities.words(
            (sysfs.read_text(self._host.path(f"proc/device-tree/{name}")) or "").strip("\0")
        )

    def inventory(self) -> Inventory:
        text = sysfs.read_text(self._host.path(RELEASE_FILE)) or ""
        release = re.search(r"R([0-9]+) \(release\), REVISION: ([0-9.]+)", text)
        version = release and f"L4T {release[1]}.{release[2]}"
        return quantities.inventory_of(driver_version=version, unified_memory=True)

    def load_percent(self) -> float | None:
        per_mille = sysfs.read_int(self._gpu.load_file) if self._gpu.load_file else None
        return per_mille / 10 if per_mille is not None and 0 <= per_mille <= 1000 else None

    def used_bytes(self) -> int | None:
        """What the GPU's allocator has taken of the system's RAM. Not every kernel tells."""
        size = sysfs.read_pairs(self._host.path("proc/meminfo"), ":").get("NvMapMemUsed")
        return quantities.held_bytes(quantities.size_bytes(size, bare_unit="kib"))

    def sensors(self) -> Sequence[Sensor]:
        self._zone_file, self._rail_files = self._find_zone(), next(self._find_rails(), ())
        return self._read_temperature, self._read_power, self._read_clock

    def _find_zone(self) -> str | None:
        """By type alone, since a read of another zone's temperature can hang."""
        root = self._host.path("sys/class/thermal")
        zones = (f"{root}/thermal_zone{number}" for number in sysfs.numbered(root, "thermal_zone"))
        return next(
            (f"{z}/temp" for z in zones if (sysfs.read_text(f"{z}/type") or "").lower() in _ZONE_TYPES), None
        )

    def _find_rails(self) -> Iterator[tuple[str, ...]]:
        """The file with the milliwatts, or those with the millivolts and the milliamperes."""
        root = self._host.path("sys/bus/i2c/devices")
        for chip in (f"{root}/{name}" for name in sysfs.names_in(root)):
            for hwmon in (f"{chip}/hwmon/hwmon{n}" for n in sysfs.numbered(f"{chip}/hwmon", "hwmon")):
                own = (n for n in _CHANNELS if sysfs.read_text(f"{hwmon}/in{n}_label") in _GPU_RAILS)
                yield from ((f"{hwmon}/in{n}_input", f"{hwmon}/curr{n}_input") for n in own)
            for iio in (f"{chip}/iio:device{n}" for n in sysfs.numbered(chip, "iio:device")):  # JetPack 4
                own = (n for n in _CHANNELS if sysfs.read_text(f"{iio}/rail_name_{n}") in _GPU_RAILS)
                yield from ((f"{iio}/in_power{n}_input",) for n in own)

    def _read_temperature(self, metrics: MetricValues) -> None:
        """While the GPU is off, its zone fails or gives -256 C. So it is tried at every tick."""
        if self._zone_file and (millidegrees := sysfs.read_int(self._zone_file)) is not None:
            sensed = quantities.plausible_sensors({"temperature_c": millidegrees / 1000})
            metrics["temperature_c"] = sensed.get("temperature_c")  # also in place of NVML's

    def _read_power(self, metrics: MetricValues) -> None:
        """Unlike a card, a rail does draw 0 W while the GPU is off."""
        factors = [value / 1000 for path in self._rail_files if (value := sysfs.read_int(path)) is not None]
        if factors and len(factors) == len(self._rail_files) and 0 <= math.prod(factors) < _MAX_RAIL_W:
            metrics["power_w"] = round(math.prod(factors), 3)

    def _read_clock(self, metrics: MetricValues) -> None:
        if self._gpu.devfreq_folder and (hertz := sysfs.read_int(f"{self._gpu.devfreq_folder}/cur_freq")):
            metrics |= quantities.plausible_sensors({"clock_mhz": round(hertz / 1e6)})
