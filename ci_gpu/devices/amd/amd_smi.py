"""`amd-smi`: `static` once, for what joins a row to a card, and `metric` at each tick."""

import re
from typing import Any

from ci_gpu.devices.amd.discovery import hip_uuid
from ci_gpu.devices.amd.rocm_tool import RocmTool
from ci_gpu.devices.amd.topology import is_split_mode
from ci_gpu.devices.common import quantities
from ci_gpu.devices.common.documents import dig, objects, read_json
from ci_gpu.devices.common.rows import Row, UnknownLayout, device_number
from ci_gpu.devices.common.tool_source import Form
from ci_gpu.devices.source import SourceError
from ci_gpu.model.devices import Device
from ci_gpu.model.metrics import Reading


def _gpus(text: str) -> list[dict[str, Any]]:
    document = read_json(text)
    return objects(document.get("gpu_data") if isinstance(document, dict) else document)


def _amount(value: Any) -> str:
    """Version 6.0 gives bare numbers, and later ones a value with its unit."""
    return f"{value.get('value')} {value.get('unit', '')}" if isinstance(value, dict) else str(value)


def _first(section: Any, *keys: str) -> str | None:
    amounts = (_amount(dig(section, key)) for key in keys)
    return next((amount for amount in amounts if amount[:1].isdigit()), None)


def mean_load(engines: Any) -> float | None:
    """A partition's load is the mean of its compute dies'. Slots for dies that it lacks hold N/A."""
    loads = [quantities.percent(_amount(engine)) for engine in engines] if isinstance(engines, list) else []
    known = [load for load in loads if load is not None and 0 <= load <= 100]
    return sum(known) / len(known) if known else None


def parse_metric(text: str) -> list[Row]:
    gpus = _gpus(text)
    rows = []
    if not any("usage" in gpu or "mem_usage" in gpu for gpu in gpus):  # a later partition may have neither
        raise UnknownLayout("no known key for load or memory")
    for gpu in gpus:
        memory = gpu.get("mem_usage")
        by_partition = dig(gpu, "usage", "gfx_busy_inst")
        reading = Reading(
            "",
            quantities.percent(_first(gpu.get("usage"), "gfx_activity", "gfx_usage")),
            quantities.size_bytes(_first(memory, "used_vram")),
            quantities.size_bytes(_first(memory, "total_vram")),
            quantities.celsius(_first(gpu.get("temperature"), "edge", "hotspot")),
            quantities.watts(
                _first(gpu.get("power"), "socket_power", "current_power", "average_socket_power")
            ),
            gtt_used_bytes=quantities.size_bytes(_first(memory, "used_gtt")),
            gtt_total_bytes=quantities.size_bytes(_first(memory, "total_gtt")),
        )
        loads = tuple(mean_load(dig(by_partition, f"xcp_{partition}")) for partition in range(8))
        rows.append(Row(device_number(gpu.get("gpu")), reading=reading, partition_loads=loads))
    return rows


def parse_static(text: str) -> list[Row]:
    return [_static_row(gpu) for gpu in _gpus(text)]


def _static_row(gpu: dict[str, Any]) -> Row:
    modes = (dig(gpu, "partition", key) for key in ("compute_partition", "accelerator_partition"))
    inventory = quantities.inventory_of(
        pci_address=quantities.pci_address(dig(gpu, "bus", "bdf")),
        driver_version=driver_version(dig(gpu, "driver", "version")),
        gfx_target=quantities.words(dig(gpu, "asic", "target_graphics_version")),
        cores=quantities.whole(dig(gpu, "asic", "num_compute_units")),
        numa_node=quantities.whole(dig(gpu, "numa", "node")),
        power_limit_w=quantities.power_limit_w(
            quantities.watts(_first(gpu.get("limit"), "socket_power", "max_power"))
        ),
        partition=any(map(is_split_mode, modes)) or None,
    )
    name = quantities.words(dig(gpu, "asic", "market_name"))
    serial = dig(gpu, "asic", "asic_serial")
    return Row(device_number(gpu.get("gpu")), name, uuid=hip_uuid(serial), inventory=inventory)


def driver_version(text: object) -> str | None:
    """The kernel's own driver gives the whole of /proc/version, with the name of whoever built it."""
    match = re.search(r"[0-9]+\.[0-9][\w.+-]*", str(text))
    return match[0] if match else None


_STATIC = Form(("static", "--json"), parse_static)


class AmdSmi(RocmTool):
    vendor = "amd"
    tool = "amd-smi"
    forms = (Form(("metric", "--usage", "--mem-usage", "--power", "--temperature", "--json"), parse_metric),)
    other_commands = (_STATIC.arguments,)

    def describe(self, rows: list[Row]) -> list[Device]:
        try:
            static = {row.number: row for row in self.parse(_STATIC, self.run(_STATIC.arguments))}
        except SourceError as error:
            self.host.warn(f"the GPUs' names and addresses are unknown: {error}")
            static = {}
        devices = super().describe([static.get(row.number, row) for row in rows])
        self._first_partitions = {
            row.inventory["pci_address"]: number
            for number, row in sorted(static.items(), reverse=True)
            if "pci_address" in row.inventory
        }
        return devices

    def partition_load(self, device: Device) -> float | None:
        """The row of a card's first partition has the loads of them all."""
        gpu = self.discovery.gpus[device.uuid]
        first = self.rows.get(self._first_partitions.get(gpu.address, -1))
        return dict(enumerate(first.partition_loads)).get(gpu.partition or 0) if first else None
