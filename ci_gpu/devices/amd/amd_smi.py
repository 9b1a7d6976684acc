"""The `amd-smi` source. It runs `static` once to identify the cards, and `metric` at each tick."""

import re

from ci_gpu.devices.amd.discovery import hip_uuid
from ci_gpu.devices.amd.rocm_tool import RocmTool
from ci_gpu.devices.amd.topology import is_split_mode
from ci_gpu.devices.common import quantities
from ci_gpu.devices.common.documents import JsonObject, dig, objects, read_json
from ci_gpu.devices.common.rows import DeviceRow, UnknownLayout, device_number
from ci_gpu.devices.common.tool_source import ToolForm
from ci_gpu.devices.source import SourceError
from ci_gpu.model.devices import Device
from ci_gpu.model.metrics import Reading

_MAX_PARTITIONS = 8


def _gpus(text: str) -> list[JsonObject]:
    """Returns the list of GPUs, which later releases wrap in an object."""
    document = read_json(text)
    return objects(document.get("gpu_data") if isinstance(document, dict) else document)


def _amount(value: object) -> str:
    """Returns a figure as text. Version 6.0 gives bare numbers, and later ones a value with its unit."""
    return f"{value.get('value')} {value.get('unit', '')}" if isinstance(value, dict) else str(value)


def _first_numeric(section: object, *keys: str) -> str | None:
    """Returns the first numeric value among these keys. The key names vary by release and by card."""
    amounts = (_amount(dig(section, key)) for key in keys)
    return next((amount for amount in amounts if amount[:1].isdigit()), None)


def mean_load(engines: object) -> float | None:
    """Returns a partition's load as the mean over its compute dies. Unused die slots hold N/A."""
    if not isinstance(engines, list):
        return None
    loads = [quantities.valid_percent(quantities.percent(_amount(engine))) for engine in engines]
    known = [load for load in loads if load is not None]
    return sum(known) / len(known) if known else None


def parse_metric(text: str) -> list[DeviceRow]:
    """Reads the output of `amd-smi metric --json`."""
    gpus = _gpus(text)
    if not any("usage" in gpu or "mem_usage" in gpu for gpu in gpus):  # a later partition may have neither
        raise UnknownLayout("no known key for load or memory")
    return [_metric_row(gpu) for gpu in gpus]


def _metric_row(gpu: JsonObject) -> DeviceRow:
    memory = gpu.get("mem_usage")
    power = _first_numeric(gpu.get("power"), "socket_power", "current_power", "average_socket_power")
    reading = Reading(
        uuid="",
        utilization=quantities.percent(_first_numeric(gpu.get("usage"), "gfx_activity", "gfx_usage")),
        memory_used_bytes=quantities.size_bytes(_first_numeric(memory, "used_vram")),
        memory_total_bytes=quantities.size_bytes(_first_numeric(memory, "total_vram")),
        temperature_c=quantities.celsius(_first_numeric(gpu.get("temperature"), "edge", "hotspot")),
        power_w=quantities.watts(power),
        gtt_used_bytes=quantities.size_bytes(_first_numeric(memory, "used_gtt")),
        gtt_total_bytes=quantities.size_bytes(_first_numeric(memory, "total_gtt")),
    )
    by_partition = dig(gpu, "usage", "gfx_busy_inst")
    loads = tuple(mean_load(dig(by_partition, f"xcp_{partition}")) for partition in range(_MAX_PARTITIONS))
    return DeviceRow(device_number(gpu.get("gpu")), reading=reading, partition_loads=loads)


def parse_static(text: str) -> list[DeviceRow]:
    """Reads the output of `amd-smi static --json`."""
    return [_static_row(gpu) for gpu in _gpus(text)]


def _static_row(gpu: JsonObject) -> DeviceRow:
    modes = (dig(gpu, "partition", key) for key in ("compute_partition", "accelerator_partition"))
    inventory = quantities.inventory_of(
        pci_address=quantities.pci_address(dig(gpu, "bus", "bdf")),
        driver_version=driver_version(dig(gpu, "driver", "version")),
        gfx_target=quantities.words(dig(gpu, "asic", "target_graphics_version")),
        cores=quantities.whole(dig(gpu, "asic", "num_compute_units")),
        numa_node=quantities.whole(dig(gpu, "numa", "node")),
        power_limit_w=quantities.power_limit_w(
            quantities.watts(_first_numeric(gpu.get("limit"), "socket_power", "max_power"))
        ),
        partition=quantities.true_or_unknown(any(map(is_split_mode, modes))),
    )
    name = quantities.words(dig(gpu, "asic", "market_name"))
    serial = dig(gpu, "asic", "asic_serial")
    return DeviceRow(device_number(gpu.get("gpu")), name, uuid=hip_uuid(serial), inventory=inventory)


def driver_version(text: object) -> str | None:
    """Extracts the version number from the driver's version string.

    The in-kernel driver reports all of /proc/version, which includes the name of whoever built the kernel.
    """
    match = re.search(r"[0-9]+\.[0-9][\w.+-]*", str(text))
    return match[0] if match else None


_STATIC = ToolForm(("static", "--json"), parse_static)


class AmdSmi(RocmTool):
    """Reads AMD GPUs through the `amd-smi` tool."""

    vendor = "amd"
    tool = "amd-smi"
    forms = (
        ToolForm(("metric", "--usage", "--mem-usage", "--power", "--temperature", "--json"), parse_metric),
    )
    other_commands = (_STATIC.arguments,)

    def describe(self, rows: list[DeviceRow]) -> list[Device]:
        """Lists the devices, with the names and addresses that `amd-smi static` gives."""
        try:
            static = {row.number: row for row in self.parse(_STATIC, self.run(_STATIC.arguments))}
        except SourceError as error:
            self.host.warn(f"the GPUs' names and addresses are unknown: {error}")
            static = {}
        devices = super().describe([static.get(row.number, row) for row in rows])
        self._first_partitions: dict[str, int] = {}  # the number of each card's first row, by PCI address
        for number, row in sorted(static.items()):
            if address := row.inventory.get("pci_address"):
                self._first_partitions.setdefault(address, number)
        return devices

    def partition_load(self, device: Device) -> float | None:
        """Returns a partition's load. The tool reports all loads in the row of the card's first partition."""
        gpu = self.discovery.gpus[device.uuid]
        first_number = self._first_partitions.get(gpu.address)
        if first_number not in self.rows:
            return None
        loads = self.rows[first_number].partition_loads
        return loads[gpu.partition_number] if gpu.partition_number < len(loads) else None
