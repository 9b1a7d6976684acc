"""The `xpu-smi` source, which runs `discovery` once and then a long-running `dump`."""

import contextlib
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

from ci_gpu.devices.common import quantities
from ci_gpu.devices.common.complaints import is_refused_flag
from ci_gpu.devices.common.documents import JsonObject, dig, objects, read_json
from ci_gpu.devices.common.pci_device import pci_folder, render_nodes
from ci_gpu.devices.common.rows import DeviceRow, UnknownLayout, as_devices, device_number
from ci_gpu.devices.common.sysfs import numbered, read_int
from ci_gpu.devices.common.tool_source import ToolForm, ToolSource
from ci_gpu.devices.common.tools import LineStream, ToolCall, short_waits_s, tick_wait_s
from ci_gpu.devices.host import Host
from ci_gpu.devices.intel.dump import METRICS, CardAndTile, RunningDump
from ci_gpu.devices.intel.tiles import MASK, with_tiles
from ci_gpu.devices.source import Absent, SourceError
from ci_gpu.model.devices import Device, Inventory
from ci_gpu.model.metrics import Reading
from ci_gpu.settings import timeouts

_DumpKind = Literal["cards", "tiles"]

_MAX_LINES_PER_TICK = 30  # per device; more lines would fill the pipe and go stale
_MAX_INTERVAL_IN_V2_S = 20


def _details_of(number: int) -> tuple[str, ...]:
    """Returns the arguments that ask for one card's details."""
    return "discovery", "-d", str(number), "-j"


def parse_discovery(text: str) -> list[DeviceRow]:
    """Reads the output of `xpu-smi discovery -j`."""
    listed = objects(dig(read_json(text), "device_list"))
    if not listed:
        raise Absent("xpu-smi lists no device")
    return [_with_details(DeviceRow(device_number(device.get("device_id"))), device) for device in listed]


def _with_details(row: DeviceRow, device: JsonObject) -> DeviceRow:
    """Returns the row with the details from the tool's JSON added."""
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
    """Reads a card's power limits from the driver's hwmon files, as the tool's dump has none."""
    numbers = numbered(f"{folder}/hwmon", "hwmon") if folder else []

    def limit_w(name: str) -> float | None:
        limits_uw = (read_int(f"{folder}/hwmon/hwmon{number}/{name}") for number in numbers)
        highest_uw = max((limit for limit in limits_uw if limit is not None), default=None)
        return quantities.power_limit_w(highest_uw, units_per_watt=1e6)

    return quantities.inventory_of(
        power_limit_w=limit_w("power1_max"), default_power_limit_w=limit_w("power1_rated_max")
    )


def _card_and_tile(device: Device) -> CardAndTile:
    return device.index, device.inventory.get("chip_index")


def _comma_list(numbers: Iterable[int]) -> str:
    return ",".join(map(str, sorted(set(numbers))))


def _dump_kind(device: Device) -> _DumpKind:
    return "tiles" if device.parent_uuid else "cards"


class XpuSmi(ToolSource):
    """The `xpu-smi` source. It runs one dump for cards, and another for tiles if a mask may name them."""

    vendor = "intel"
    tool = "xpu-smi"
    forms = (ToolForm(("discovery", "-j"), parse_discovery),)
    other_commands = (
        ("dump", "-d", "-1", "-t", "0,1", "-m", METRICS, "-n", "2"),
        ("dump", "-d", "-1", "-m", METRICS, "-n", "2"),
        *map(_details_of, range(8)),
        ("dump", "--metrics", METRICS, "--number", "2"),
    )
    hidden_variables = (MASK,)  # the tool uses Level Zero, so the mask would otherwise be applied twice

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._dumps: dict[_DumpKind, RunningDump] = {}
        self._has_read = False

    def discover(self) -> list[Device]:
        """Lists the cards and their tiles, and starts the dumps."""
        _, rows = self.first_working_form()
        details = self._details(rows)
        rows = [
            _with_details(row, detail) if detail else row for row, detail in zip(rows, details, strict=True)
        ]
        self._total_bytes = {row.number: row.reading.memory_total_bytes for row in rows}
        devices = []
        for card, detail in zip(as_devices(rows, self.vendor, self.tool), details, strict=True):
            tile_count = quantities.whole(detail.get("number_of_tiles"))
            devices += with_tiles(card._replace(aliases=render_nodes(self.host, card)), tile_count, self.host)
        self._start_dumps([device for device in devices if device.parent_uuid])
        return devices

    def _details(self, rows: Sequence[DeviceRow]) -> list[JsonObject]:
        """Queries each card's details, the only place that gives its memory size.

        Each run is slow, so the runs are made in parallel. A card whose query fails gets an empty dict.
        """
        deadline = time.monotonic() + timeouts.TOOL_S
        details: list[JsonObject] = []
        with contextlib.ExitStack() as stack:
            commands = [self.command(_details_of(row.number)) for row in rows]
            calls = [
                stack.enter_context(contextlib.closing(ToolCall(command, self.environ)))
                for command in commands
            ]
            for row, call in zip(rows, calls, strict=True):
                output = call.wait(deadline - time.monotonic())
                try:
                    detail = read_json(output.stdout if output else "")
                except UnknownLayout:
                    detail = {}
                details.append(detail if quantities.whole(dig(detail, "device_id")) == row.number else {})
        return details

    def _start_dumps(self, tiles: Sequence[Device]) -> None:
        """Starts the dumps. They are too slow to start within a tick, so they start during discovery."""
        period_s = 1 if self.host.only_looks else max(1, int(self.host.interval_s / _MAX_LINES_PER_TICK))
        v1_flags = ("-m", METRICS, "-i", str(period_s))
        self._start_dump("cards", period_s, "-d", _comma_list(self._total_bytes), *v1_flags)
        if tiles:
            card_numbers = _comma_list(tile.index for tile in tiles)
            tile_numbers = _comma_list(tile.inventory["chip_index"] for tile in tiles)
            self._start_dump("tiles", period_s, "-d", card_numbers, "-t", tile_numbers, *v1_flags)
            try:
                self._dumps["tiles"].await_first_line()
            except SourceError as error:
                self._dumps.pop("tiles").close()
                self._why_no_tiles = str(error)
        try:
            self._await_cards(period_s)
        except UnknownLayout as error:
            raise self.unknown_layout(str(error)) from None
        if self.host.only_looks:  # a snapshot reads only once, so wait for the utilization
            for dump in self._dumps.values():
                dump.await_load()

    def _await_cards(self, period_s: int) -> None:
        """Waits for the card dump's first line, restarting with version 2 flags if the flags are rejected.

        Version 2 dumps one card or all of them, and no tiles.
        """
        try:
            self._dumps["cards"].await_first_line()
        except SourceError as error:
            if not is_refused_flag(str(error)):
                raise
            self._dumps.pop("cards").close()
            period_s = min(period_s, _MAX_INTERVAL_IN_V2_S)
            choice = ("-d", _comma_list(self._total_bytes)) if len(self._total_bytes) == 1 else ()
            self._start_dump("cards", period_s, *choice, "--metrics", METRICS, "--interval", str(period_s))
            self._dumps["cards"].await_first_line()

    def _start_dump(self, kind: _DumpKind, period_s: int, *arguments: str) -> None:
        stream = LineStream(self.command(("dump", *arguments)), self.environ)
        self._dumps[kind] = RunningDump(stream, self.host.clock, of_tiles=kind == "tiles", period_s=period_s)

    def inventory(self, device: Device) -> Iterator[Inventory]:
        """Yields the usual facts with a card's power limits, and warns of a tile that has no figures."""
        if device.parent_uuid and "tiles" not in self._dumps:
            self.host.warn(f"{MASK} names tiles, whose own figures are unknown: {self._why_no_tiles}")
        limits = Inventory() if device.parent_uuid else _power_limits(pci_folder(self.host, device))
        return (limits | part for part in super().inventory(device))

    def read(self, devices: Sequence[Device]) -> list[Reading]:
        """Reads the devices from the dumps' newest lines. The first call stops any unneeded dump."""
        if not self._has_read:
            self._has_read = True
            for unneeded in self._dumps.keys() - set(map(_dump_kind, devices)):
                self._dumps.pop(unneeded).close()
        waits_s = short_waits_s(self.host, tick_wait_s(self.host))
        latest: dict[CardAndTile, Reading] = {}
        for kind, dump in self._dumps.items():
            keys = [_card_and_tile(device) for device in devices if _dump_kind(device) == kind]
            latest |= dump.take(keys, waits_s)
        readings = []
        for device in devices:
            if line := latest.get(_card_and_tile(device)):
                readings.append(self._reading_of(device, line))
            # Without a dump the device will never have figures. Return an empty reading, so that this is not
            # a gap.
            elif _dump_kind(device) not in self._dumps:
                readings.append(self._reading_of(device, Reading(uuid="")))
        return readings

    def _reading_of(self, device: Device, line: Reading) -> Reading:
        """Adds the total memory to a card's reading, or removes the card-wide sensors from a tile's."""
        if device.parent_uuid:
            return quantities.plausible(line._replace(uuid=device.uuid, temperature_c=None, power_w=None))
        return quantities.plausible(
            line._replace(uuid=device.uuid, memory_total_bytes=self._total_bytes[device.index])
        )

    def close(self) -> None:
        """Stops the dumps."""
        while self._dumps:
            self._dumps.popitem()[1].close()
