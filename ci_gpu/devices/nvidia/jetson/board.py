"""Reads a Jetson's GPU from sysfs. System RAM, and power rails shared with other parts, are left out."""

import re
from collections.abc import Iterator, Sequence

from ci_gpu.devices.common import quantities, sysfs
from ci_gpu.devices.common.tegra import RELEASE_FILE, find_tegra_gpu
from ci_gpu.devices.host import Host
from ci_gpu.devices.source import Absent, MetricValues, Sensor
from ci_gpu.model.devices import Inventory

_ZONE_TYPES = ("gpu-therm", "gpu-thermal")
_GPU_RAILS = ("POM_5V_GPU", "VDD_SYS_GPU", "GPU", "VDD_GPU")  # not VDD_CPU_GPU_CV or VDD_GPU_SOC
_CHANNELS = range(4)  # an INA3221 has three channels, numbered from 0 or 1; channel 7 is their sum
_MAX_RAIL_W = 500


class JetsonBoard:
    """Reads a Jetson's GPU from sysfs. The constructor raises Absent on any other host."""

    def __init__(self, host: Host) -> None:
        gpu = find_tegra_gpu(host.sysroot)
        if gpu is None:
            raise Absent("this is no Jetson, or sysfs does not show its GPU")
        self._host = host
        self._gpu = gpu
        self.gives_load = gpu.load_file is not None
        # The name and the serial number are None under Docker, which hides the device tree.
        self.name = self._device_tree("model")
        serial = self._device_tree("serial-number")
        self.uuid = f"jetson-{serial}" if serial else "jetson-0"

    def _device_tree(self, name: str) -> str | None:
        text = sysfs.read_text_or_empty(self._host.path(f"proc/device-tree/{name}"))
        return quantities.words(text.strip("\0"))

    def inventory(self) -> Inventory:
        """Returns the board's fixed facts, with its release of Linux for Tegra as the driver's version."""
        text = sysfs.read_text_or_empty(self._host.path(RELEASE_FILE))
        release = re.search(r"R([0-9]+) \(release\), REVISION: ([0-9.]+)", text)
        version = f"L4T {release[1]}.{release[2]}" if release else None
        return quantities.inventory_of(driver_version=version, unified_memory=True)

    def load_percent(self) -> float | None:
        """Reads the GPU's utilization."""
        per_mille = sysfs.read_int(self._gpu.load_file) if self._gpu.load_file else None
        return None if per_mille is None else quantities.valid_percent(per_mille / 10)

    def used_bytes(self) -> int | None:
        """Reads how much system RAM the GPU's allocator holds. Not every kernel reports this."""
        size = sysfs.read_pairs(self._host.path("proc/meminfo"), ":").get("NvMapMemUsed")
        return quantities.held_bytes(quantities.size_bytes(size, bare_unit="kib"))

    def sensors(self) -> Sequence[Sensor]:
        """Finds the GPU's thermal zone and power rail, and returns the sensors."""
        self._temperature_file = self._find_temperature_file()
        self._rail_files = next(self._find_rails(), ())
        return self._read_temperature, self._read_power, self._read_clock

    def _find_temperature_file(self) -> str | None:
        """Finds the GPU's thermal zone by type, since reading another zone's temperature can hang."""
        root = self._host.path("sys/class/thermal")
        for number in sysfs.numbered(root, "thermal_zone"):
            zone = f"{root}/thermal_zone{number}"
            if sysfs.read_text_or_empty(f"{zone}/type").lower() in _ZONE_TYPES:
                return f"{zone}/temp"
        return None

    def _find_rails(self) -> Iterator[tuple[str, ...]]:
        """Yields the files of each GPU rail: one with milliwatts, or two with millivolts and milliamperes."""
        root = self._host.path("sys/bus/i2c/devices")
        for name in sysfs.names_in(root):
            chip = f"{root}/{name}"
            for number in sysfs.numbered(f"{chip}/hwmon", "hwmon"):
                hwmon = f"{chip}/hwmon/hwmon{number}"
                for channel in _CHANNELS:
                    if sysfs.read_text(f"{hwmon}/in{channel}_label") in _GPU_RAILS:
                        yield f"{hwmon}/in{channel}_input", f"{hwmon}/curr{channel}_input"
            for number in sysfs.numbered(chip, "iio:device"):  # JetPack 4
                iio = f"{chip}/iio:device{number}"
                for channel in _CHANNELS:
                    if sysfs.read_text(f"{iio}/rail_name_{channel}") in _GPU_RAILS:
                        yield (f"{iio}/in_power{channel}_input",)

    def _read_temperature(self, metrics: MetricValues) -> None:
        """Reads the temperature.

        While the GPU is powered off, the read fails or gives -256 C. Failures are temporary, so every tick
        tries again.
        """
        millidegrees = sysfs.read_int(self._temperature_file) if self._temperature_file else None
        if millidegrees is not None:
            sensed = quantities.plausible_sensors({"temperature_c": millidegrees / 1000})
            metrics["temperature_c"] = sensed.get("temperature_c")  # overwrites NVML's value, even with None

    def _read_power(self, metrics: MetricValues) -> None:
        """Reads the power. 0 W is valid here, as the rail draws nothing while the GPU is off."""
        if not self._rail_files:
            return
        power_w = 1.0
        for path in self._rail_files:
            thousandths = sysfs.read_int(path)
            if thousandths is None:
                return
            power_w *= thousandths / 1000
        if 0 <= power_w < _MAX_RAIL_W:
            metrics["power_w"] = round(power_w, 3)

    def _read_clock(self, metrics: MetricValues) -> None:
        folder = self._gpu.devfreq_folder
        hertz = sysfs.read_int(f"{folder}/cur_freq") if folder else None
        if hertz:
            metrics |= quantities.plausible_sensors({"clock_mhz": round(hertz / 1e6)})
