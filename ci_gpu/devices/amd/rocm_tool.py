"""What AMD's and Hygon's tools share, and `rocm-smi`, which both of them ship."""

import json
import re
from collections.abc import Iterator
from functools import partial

from ci_gpu.devices.amd.discovery import Discovery, hip_uuid
from ci_gpu.devices.common import quantities
from ci_gpu.devices.common.polled_source import PolledSource
from ci_gpu.devices.common.rows import Row, UnknownLayout
from ci_gpu.devices.common.tool_source import Form
from ci_gpu.devices.source import Absent
from ci_gpu.model.devices import Device, Health, Inventory, Process
from ci_gpu.model.metrics import Reading

SHOW_METRICS = (
    "--showuse",
    "--showmeminfo",
    "vram",
    "--showtemp",
    "--showpower",
    "--showproductname",
    "--showuniqueid",
)

# Hygon's JSON can lack commas and repeat keys, so it is scanned for pairs.
_CARD = re.compile(r'"card([0-9]{1,4})"\s*:\s*\{([^{}]*)\}')
_PAIR = re.compile(r'"([^"\n]*)"\s*:\s*(?:"([^"\n]*)"|([0-9.]+))(?=\s*(?:$|,?\s*"[^"\n,]*"\s*:))')
_WHOLE = re.compile(r"\}\s*\}")
_HYGON = re.compile(r'"[DH]CU use|Haiguang|Hygon|C-3000', re.IGNORECASE)


def parse_json(text: str, vendor: str) -> list[Row]:
    cards = _CARD.findall(text)
    if not cards or not _WHOLE.search(text):
        raise UnknownLayout("no whole JSON with cards")
    if bool(_HYGON.search(text)) != (vendor == "hygon"):
        raise Absent(f"the tool lists another vendor's GPUs, not {vendor}'s")
    return [
        _row(
            int(number),
            {key.strip().lower(): _unescaped(quoted) or bare for key, quoted, bare in _PAIR.findall(body)},
        )
        for number, body in cards
    ]


def _unescaped(quoted: str) -> str:
    try:
        return str(json.loads(f'"{quoted}"'))
    except ValueError:
        return quoted


def _row(number: int, card: dict[str, str]) -> Row:
    def first(*keys: str) -> str | None:
        return next((card[key] for key in keys if card.get(key, "").strip()[:1].isdigit()), None)

    def memory_bytes(title: str) -> int | None:
        unit = "b" if f"{title} (b)" in card else "mib"
        return quantities.size_bytes(card.get(f"{title} ({unit})"), unit)

    loads = ("gpu use (%)", "dcu use (%)", "hcu use (%)")
    if not any(key in loads or key.startswith("vram total") for key in card):
        raise UnknownLayout("no known key for load or memory")
    reading = Reading(
        "",
        quantities.percent(first(*loads)),
        memory_bytes("vram total used memory"),
        memory_bytes("vram total memory"),
        quantities.celsius(first("temperature (sensor edge) (c)", "temperature (sensor junction) (c)")),
        quantities.watts(
            first("average graphics package power (w)", "current socket graphics package power (w)")
        ),
    )
    name = quantities.words(card.get("card series")) or quantities.words(card.get("device name"))
    inventory = quantities.inventory_of(
        pci_address=quantities.pci_address(card.get("pci bus")),
        gfx_target=quantities.words(card.get("gfx version")),
    )
    return Row(number, name, reading, hip_uuid(card.get("unique id")), inventory)


def json_forms(vendor: str) -> tuple[Form, ...]:
    """Hygon's fork may refuse --showbus, and only its output tells whose tool it is."""
    parse = partial(parse_json, vendor=vendor)
    return tuple(Form((*SHOW_METRICS, *more, "--json"), parse) for more in (("--showbus",), ()))


class RocmTool(PolledSource):
    """These tools ignore the masks, count in their own order, and list cards that are not the job's."""

    health_interval_s = 10.0
    fills_in = True

    def discover(self) -> list[Device]:
        self.command(())  # if the tool is missing, no card need be woken
        self.discovery = Discovery(self.host, self.vendor)
        return super().discover()

    def describe(self, rows: list[Row]) -> list[Device]:
        return self.discovery.identify(rows, self.tool)

    def inventory(self, device: Device) -> Iterator[Inventory]:
        yield self.discovery.inventory(device)

    def reading_of(self, device: Device, row: Row) -> Reading:
        if device.parent_uuid:
            return self.discovery.read_partition(device, self.partition_load(device))
        return self.discovery.with_gtt(device, super().reading_of(device, row))

    def is_asleep(self, device: Device) -> bool:
        return self.discovery.is_asleep(device)

    def partition_load(self, device: Device) -> float | None:
        return None

    def read_processes(self, device: Device, used_bytes: int | None) -> list[Process] | None:
        return self.discovery.processes(device)

    def read_health(self, device: Device, not_before_ns: int) -> Iterator[Health]:
        return self.discovery.health(device)


class RocmSmi(RocmTool):
    vendor = "amd"
    tool = "rocm-smi"
    forms = json_forms("amd")
