"""The base class for AMD's and Hygon's tools, and the parser for `rocm-smi`, which both vendors ship."""

import json
import re
from collections.abc import Iterator
from functools import partial

from ci_gpu.devices.amd.discovery import Discovery, hip_uuid
from ci_gpu.devices.common import quantities
from ci_gpu.devices.common.polled_source import PolledSource
from ci_gpu.devices.common.rows import DeviceRow, UnknownLayout
from ci_gpu.devices.common.tool_source import ToolForm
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

# Hygon's JSON can lack commas and repeat keys, so it is scanned with regular expressions instead of being
# parsed.
_CARD = re.compile(r'"card([0-9]{1,4})"\s*:\s*\{([^{}]*)\}')
# Matches a key and its quoted or bare value. A value counts as damaged unless another key or the end follows
# it.
_PAIR = re.compile(r'"([^"\n]*)"\s*:\s*(?:"([^"\n]*)"|([0-9.]+))(?=\s*(?:$|,?\s*"[^"\n,]*"\s*:))')
_END_OF_DOCUMENT = re.compile(r"\}\s*\}")
_HYGON = re.compile(r'"[DH]CU use|Haiguang|Hygon|C-3000', re.IGNORECASE)


def parse_json(text: str, vendor: str) -> list[DeviceRow]:
    """Reads the output of `rocm-smi --json`. Raises Absent if it shows the other vendor's GPUs."""
    cards = _CARD.findall(text)
    if not cards or not _END_OF_DOCUMENT.search(text):
        raise UnknownLayout("no whole JSON with cards")
    listed_vendor = "hygon" if _HYGON.search(text) else "amd"
    if listed_vendor != vendor:
        raise Absent(f"the tool lists another vendor's GPUs, not {vendor}'s")
    return [_row(int(number), _pairs(body)) for number, body in cards]


def _pairs(body: str) -> dict[str, str]:
    """Scans one card's object for its keys and values. The keys come back in lower case."""
    pairs = {}
    for key, quoted, bare in _PAIR.findall(body):
        pairs[key.strip().lower()] = _unescaped(quoted) if quoted else bare
    return pairs


def _unescaped(quoted: str) -> str:
    try:
        return str(json.loads(f'"{quoted}"'))
    except ValueError:
        return quoted


def _row(number: int, card: dict[str, str]) -> DeviceRow:
    def first_numeric(*keys: str) -> str | None:
        """Returns the first numeric value among these keys. The key names vary by release and by card."""
        for key in keys:
            value = card.get(key, "")
            if value.strip()[:1].isdigit():
                return value
        return None

    def memory_bytes(title: str) -> int | None:
        unit = "b" if f"{title} (b)" in card else "mib"
        return quantities.size_bytes(card.get(f"{title} ({unit})"), unit)

    load_keys = ("gpu use (%)", "dcu use (%)", "hcu use (%)")
    if not any(key in load_keys or key.startswith("vram total") for key in card):
        raise UnknownLayout("no known key for load or memory")
    reading = Reading(
        uuid="",
        utilization=quantities.percent(first_numeric(*load_keys)),
        memory_used_bytes=memory_bytes("vram total used memory"),
        memory_total_bytes=memory_bytes("vram total memory"),
        temperature_c=quantities.celsius(
            first_numeric("temperature (sensor edge) (c)", "temperature (sensor junction) (c)")
        ),
        power_w=quantities.watts(
            first_numeric("average graphics package power (w)", "current socket graphics package power (w)")
        ),
    )
    name = quantities.words(card.get("card series")) or quantities.words(card.get("device name"))
    inventory = quantities.inventory_of(
        pci_address=quantities.pci_address(card.get("pci bus")),
        gfx_target=quantities.words(card.get("gfx version")),
    )
    return DeviceRow(number, name, reading, hip_uuid(card.get("unique id")), inventory)


def json_forms(vendor: str) -> tuple[ToolForm, ...]:
    """Returns two JSON forms: with --showbus, and without it, because Hygon's fork may reject that flag."""
    parse = partial(parse_json, vendor=vendor)
    return ToolForm((*SHOW_METRICS, "--showbus", "--json"), parse), ToolForm((*SHOW_METRICS, "--json"), parse)


class RocmTool(PolledSource):
    """A source that runs one of AMD's or Hygon's tools.

    These tools list every card on the host, whatever the masks say, and their device indexes can differ from
    the indexes that the masks use. So each row is matched to a GPU in sysfs to identify it.
    """

    health_interval_s = 10.0  # health is read from sysfs, not from the tool's output
    fills_in = True  # the tool can supply metrics that the library or sysfs source lacks

    def discover(self) -> list[Device]:
        """Reads the topology in sysfs, and then runs the tool."""
        # Check for the tool first, because discovery opens device nodes, which can wake the cards.
        self.require_tool()
        self.discovery = Discovery(self.host, self.vendor)
        return super().discover()

    def describe(self, rows: list[DeviceRow]) -> list[Device]:
        """Returns the devices among the rows that this process can open."""
        return self.discovery.identify(rows, self.tool)

    def inventory(self, device: Device) -> Iterator[Inventory]:
        """Yields the tool's inventory of the device, merged with the inventory from sysfs."""
        yield self.discovery.inventory(device)

    def reading_of(self, device: Device, row: DeviceRow) -> Reading:
        """Returns the reading of a card, an APU or a partition."""
        if device.parent_uuid:
            return self.discovery.read_partition(device, self.partition_load(device))
        return self.discovery.with_gtt(device, super().reading_of(device, row))

    def is_asleep(self, device: Device) -> bool:
        """Whether runtime power management has suspended the card."""
        return self.discovery.is_asleep(device)

    def partition_load(self, device: Device) -> float | None:
        """Returns a partition's own load, if the tool gives one."""
        return None

    def read_processes(self, device: Device, used_bytes: int | None) -> list[Process] | None:
        """Lists the processes from KFD's files."""
        return self.discovery.processes(device)

    def read_health(self, device: Device, not_before_ns: int) -> Iterator[Health]:
        """Yields the count of uncorrectable memory errors in sysfs."""
        return self.discovery.health(device)


class RocmSmi(RocmTool):
    """The `rocm-smi` source for AMD GPUs."""

    vendor = "amd"
    tool = "rocm-smi"
    forms = json_forms("amd")
