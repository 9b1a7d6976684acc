"""Saves the files that sources read on AMD, TPU, Jetson and Neuron hosts."""

import glob
import os
import re

from ci_gpu.devices.capture.scrub import Scrubber
from ci_gpu.devices.common import sysfs
from ci_gpu.devices.common.tegra import RELEASE_FILE, find_tegra_gpu
from ci_gpu.devices.vendors import NEURON_DEVICES, TPU_PCI_IDS

SavedFiles = dict[str, str | dict[str, str | None]]  # by path: the file's text, or {"problem": why}

_SERIAL_FILES = ("/unique_id", "/serial_number", "/serial-number")
_DECIMAL_SERIAL = re.compile(r"^((?:unique|hive)_id )(\d+)", re.MULTILINE)  # in a KFD node's properties

# The constants below are glob patterns under the sysroot. A string may hold several, separated by spaces.
_AMD_CARD = "sys/class/drm/card*/device"
_KFD_NODE = "sys/class/kfd/kfd/topology/nodes/*"
_AMD_CARD_FILES = (
    "vendor uevent revision unique_id product_name numa_node local_cpulist current_compute_partition "
    "gpu_busy_percent mem_busy_percent mem_info_vram_* mem_info_gtt_* ras/umc_err_count drm/renderD*/dev "
    "pcie_replay_count power/runtime_status"
)
_AMD_SENSOR_FILES = "temp*_input temp*_label power1_* freq1_input pwm1 pwm1_max in1_label fan1_input"
_AMD_FILES = (
    *(f"{_AMD_CARD}/{name}" for name in _AMD_CARD_FILES.split()),
    *(f"{_AMD_CARD}/hwmon/hwmon*/{name}" for name in _AMD_SENSOR_FILES.split()),
    *(f"{_KFD_NODE}/{name}" for name in ("properties", "gpu_id", "mem_banks/0/properties")),
    "sys/class/drm/renderD*/device/uevent",
    "sys/module/amdgpu/version",
    "proc/meminfo",
)
_EXCLUSIVE_NODES = ("dev/neuron[0-9]*", "dev/accel[0-9]*", "dev/vfio/[0-9]*")
_TPU = "vendor device subsystem_device numa_node accel/accel*/dev"
_NEURON = (
    "info/architecture/device_name info/serial_number stats/hardware/*ecc* stats/hardware/health_status/* "
    "neuron_core*/stats/memory_usage/device_mem/total"
)
_JETSON = (
    f"{RELEASE_FILE} sys/devices/soc0/family proc/device-tree/model proc/device-tree/serial-number "
    "proc/meminfo sys/devices/gpu.0/load sys/devices/platform/gpu.0/load sys/class/devfreq/*/device/load "
    "sys/class/devfreq/*/cur_freq sys/class/thermal/thermal_zone*/type"
)
_RAILS = "hwmon/*/in?_label hwmon/*/in?_input hwmon/*/curr?_input iio:*/rail_name_? iio:*/in_power?_input"


def save_files(sysroot: str, scrubber: Scrubber, files: SavedFiles) -> None:
    """Adds the files to `files` one by one, so that if a read hangs, the earlier files are still saved."""
    for node in _matching("dev/dri/renderD*", sysroot):
        files[node] = "" if sysfs.can_open(os.path.join(sysroot, node)) else {"problem": "cannot be opened"}
    for pattern in _EXCLUSIVE_NODES:
        for node in _matching(pattern, sysroot):
            files[node] = ""  # save only the name, as opening the node would take a chip from the job
    for pattern in _file_patterns(sysroot):
        for name in _matching(pattern, sysroot):
            try:
                text = sysfs.read_bytes(os.path.join(sysroot, name)).decode(errors="replace")
            except OSError as error:
                files[name] = {"problem": error.strerror}
            else:
                files[name] = _without_serials(name, text, scrubber)


def _without_serials(name: str, text: str, scrubber: Scrubber) -> str:
    if name.endswith(_SERIAL_FILES):
        label = "unique_id: "  # the scrubber recognizes a serial number by its label
        return scrubber.text(label + text).removeprefix(label)
    return _DECIMAL_SERIAL.sub(lambda match: f"{match[1]}{scrubber.number(int(match[2]))}", text)


def _file_patterns(sysroot: str) -> list[str]:
    patterns = list(_AMD_FILES)
    for folder, _ in sysfs.pci_functions(sysroot, *TPU_PCI_IDS):
        patterns += [f"{os.path.relpath(folder, sysroot)}/{name}" for name in _TPU.split()]
    patterns += [f"{NEURON_DEVICES}/neuron*/{name}" for name in _NEURON.split()]
    patterns.append("sys/module/neuron/version")
    if find_tegra_gpu(sysroot):
        patterns += _jetson_patterns(sysroot)
    return patterns


def _jetson_patterns(sysroot: str) -> list[str]:
    patterns = _JETSON.split()
    patterns += [f"sys/bus/i2c/devices/*/{name}" for name in _RAILS.split()]
    for zone in _matching("sys/class/thermal/thermal_zone*", sysroot):
        zone_type = sysfs.read_text_or_empty(os.path.join(sysroot, zone, "type"))
        if "gpu" in zone_type.lower():  # reading another zone's temperature can hang
            patterns.append(f"{zone}/temp")
    return patterns


def _matching(pattern: str, sysroot: str) -> list[str]:
    return sorted(glob.glob(pattern, root_dir=sysroot))
