"""`xpu-smi`: `discovery` once, then a long-running `dump`."""

import contextlib
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ci_gpu.devices.common import quantities
from ci_gpu.devices.common.complaints import is_refused_flag
from ci_gpu.devices.common.documents import dig, objects, read_json
from ci_gpu.devices.common.rows import Row, UnknownLayout, as_devices, device_number
from ci_gpu.devices.common.sysfs import numbered, pci_folder, read_int, render_nodes
from ci_gpu.devices.common.tool_source import Form, ToolSource
from ci_gpu.devices.common.tools import Call, LineStream, short_waits_s, tick_wait_s
from ci_gpu.devices.host import Host
from ci_gpu.devices.intel.dump import METRICS, Dump, Place
from ci_gpu.devices.intel.tiles import MASK, with_tiles
from ci_gpu.devices.source import Absent, SourceError
from ci_gpu.model.devices import Device, Inventory
from ci_gpu.model.metrics import Reading
from ci_gpu.settings import timeouts

_MAX_LINES_PER_TICK = 30  # for each device; more would fill the pipe and go stale there
_MAX_INTERVAL_IN_V2_S = 20


def _details_of(number: int) -> tuple[str, ...]:
    return "discovery", "-d", str(number), "-j"


def parse_discovery(text: str) -> list[Row]:
    listed = objects(dig(read_json(text), "device_list"))
    if not listed:
        raise Absent("xpu-smi lists no device")
    return [_detailed(Row(device_number(device.get("device_id"))), device) for device in listed]


def _detailed(row: Row, device: dict[str, Any]) -> Row:
    inventory = quantities.inventory_of(
        pci_address=quantities.pci_address(device.get("pci_bdf_address")),
        driver_version=quantities.words(device.get("driver_version")),
        cores=quantities.whole(device.get("number_of_eus")),
        sriov_function={"virtual": True, "physical": False}.get(str(device.get("device_function_type"))),
    )
    return row._replace(
        name=row.name or quantities.words(device.get("device_name")),
        reading=Reading("", memory_total_bytes=quantities.whole(device.get("memory_physical_size_byte"))),
        uuid=row.uuid or quantities.words(device.get("uuid")),
        inventory=row.inventory | inventory,
    )


def _power_limits(folder: str | None) -> Inventory:
    """From the driver's hwmon, where 0 is no limit. The tool's dump has none."""
    numbers = numbered(f"{folder}/hwmon", "hwmon") if folder else []

    def limit_w(name: str) -> float | None:
        limits_uw = (read_int(f"{folder}/hwmon/hwmon{number}/{name}") or 0 for number in numbers)
        return quantities.power_limit_w(max(limits_uw, default=0) / 1e6)

    return quantities.inventory_of(
        power_limit_w=limit_w("power1_max"), default_power_limit_w=limit_w("power1_rated_max")
    )


def _place(device: Device) -> Place:
    return device.index, device.inventory.get("chip_index")


def _listed(numbers: Iterable[int]) -> str:
    return ",".join(map(str, sorted(set(numbers))))


class XpuSmi(ToolSource):
    vendor = "intel"
    tool = "xpu-smi"
    forms = (Form(("discovery", "-j"), parse_discovery),)
    other_commands = (
        ("dump", "-d", "-1", "-t", "0,1", "-m", METRICS, "-n", "2"),
        ("dump", "-d", "-1", "-m", METRICS, "-n", "2"),
        *map(_details_of, range(8)),
        ("dump", "--metrics", METRICS, "--number", "2"),
    )
    hidden_variables = (MASK,)  # the tool runs on Level Zero, so the mask could be applied twice

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._dumps: dict[bool, Dump] = {}  # by whether it is the dump of tiles
        self._has_read = False

    def discover(self) -> list[Device]:
        rows = self.first_answer()[1]
        details = self._details(rows)
        rows = [_detailed(row, detail) if detail else row for row, detail in zip(rows, details, strict=True)]
        self._totals = {row.number: row.reading.memory_total_bytes for row in rows}
        devices = []
        for card, detail in zip(as_devices(rows, self.vendor, self.tool), details, strict=True):
            tile_count = quantities.whole(detail.get("number_of_tiles"))
            devices += with_tiles(card._replace(aliases=render_nodes(self.host, card)), tile_count, self.host)
        self._start_dumps([device for device in devices if device.parent_uuid])
        return devices

    def _details(self, rows: Sequence[Row]) -> list[dict[str, Any]]:
        """Only this form has the size of the memory. Each run is slow, so they go side by side."""
        deadline = time.monotonic() + timeouts.TOOL_S
        details: list[dict[str, Any]] = []
        with contextlib.ExitStack() as stack:
            commands = [self.command(_details_of(row.number)) for row in rows]
            calls = [stack.enter_context(contextlib.closing(Call(c, self.environ))) for c in commands]
            for row, call in zip(rows, calls, strict=True):
                output = call.wait(deadline - time.monotonic())
                try:
                    detail = read_json(output.stdout if output else "")
                except UnknownLayout:
                    detail = {}
                details.append(detail if quantities.whole(dig(detail, "device_id")) == row.number else {})
        return details

    def _start_dumps(self, tiles: Sequence[Device]) -> None:
        """A dump takes too long to start within a tick, so both start before the job's devices are known."""
        every_s = 1 if self.host.only_looks else max(1, int(self.host.interval_s / _MAX_LINES_PER_TICK))
        old_flags = ("-m", METRICS, "-i", str(every_s))
        self._start_dump(False, every_s, "-d", _listed(self._totals), *old_flags)
        if tiles:
            cards = (t.index for t in tiles)
            numbers = (t.inventory["chip_index"] for t in tiles)
            self._start_dump(True, every_s, "-d", _listed(cards), "-t", _listed(numbers), *old_flags)
            try:
                self._dumps[True].await_first_line()
            except SourceError as error:
                self._dumps.pop(True).close()
                self._why_no_tiles = str(error)
        try:
            self._await_cards(every_s)
        except UnknownLayout as error:
            raise self.unknown_layout(str(error)) from None
        if self.host.only_looks:  # there may be no second look
            for dump in self._dumps.values():
                dump.await_load()

    def _await_cards(self, every_s: int) -> None:
        """2.0 refuses the flags of version 1. It dumps one card or all of them, and no tiles."""
        try:
            self._dumps[False].await_first_line()
        except SourceError as error:
            if not is_refused_flag(str(error)):
                raise
            self._dumps.pop(False).close()
            every_s = min(every_s, _MAX_INTERVAL_IN_V2_S)
            choice = ("-d", _listed(self._totals)) if len(self._totals) == 1 else ()
            self._start_dump(False, every_s, *choice, "--metrics", METRICS, "--interval", str(every_s))
            self._dumps[False].await_first_line()

    def _start_dump(self, of_tiles: bool, every_s: int, *arguments: str) -> None:
        stream = LineStream(self.command(("dump", *arguments)), self.environ)
        self._dumps[of_tiles] = Dump(stream, self.host.clock, of_tiles, every_s)

    def inventory(self, device: Device) -> Iterator[Inventory]:
        if device.parent_uuid and True not in self._dumps:
            self.host.warn(f"{MASK} names tiles, whose own figures are unknown: {self._why_no_tiles}")
        limits = Inventory() if device.parent_uuid else _power_limits(pci_folder(self.host, device))
        return (limits | part for part in super().inventory(device))

    def read(self, devices: Sequence[Device]) -> list[Reading]:
        if not self._has_read:
            self._has_read = True
            for unneeded in self._dumps.keys() - {bool(device.parent_uuid) for device in devices}:
                self._dumps.pop(unneeded).close()
        waits_s = short_waits_s(self.host, tick_wait_s(self.host))
        latest: dict[Place, Reading] = {}
        for of_tiles, dump in self._dumps.items():
            latest |= dump.take([_place(d) for d in devices if bool(d.parent_uuid) == of_tiles], waits_s)
        return [
            self._reading_of(device, latest.get(_place(device), Reading("")))
            for device in devices
            if _place(device) in latest or bool(device.parent_uuid) not in self._dumps
        ]

    def _reading_of(self, device: Device, line: Reading) -> Reading:
        if device.parent_uuid:
            return quantities.plausible(line._replace(uuid=device.uuid, temperature_c=None, power_w=None))
        return quantities.plausible(
            line._replace(uuid=device.uuid, memory_total_bytes=self._totals[device.index])
        )

    def close(self) -> None:
        while self._dumps:
            self._dumps.popitem()[1].close()
