"""The `nvidia-smi` source."""

import time
from collections.abc import Iterator, Sequence
from functools import partial

from ci_gpu.devices.host import Host
from ci_gpu.devices.nvidia import identity
from ci_gpu.devices.nvidia.driver_versions import lists_local_pids
from ci_gpu.devices.nvidia.smi import fields, formats
from ci_gpu.devices.nvidia.smi.feed import FieldRefused, SmiFeed, TimedRow
from ci_gpu.devices.nvidia.smi.processes import SmiProcessLists
from ci_gpu.devices.nvidia.smi.query import BackgroundQuery
from ci_gpu.devices.nvidia.smi.tool import NvidiaSmi
from ci_gpu.devices.source import DevicesChanged, MetricValues, Sensor, Source, SourceError
from ci_gpu.model.devices import Device, Health, Inventory, Process
from ci_gpu.model.metrics import Reading
from ci_gpu.model.units import NS_PER_S

_SOURCE = "nvidia-smi"
_MAX_PAUSE_S = 1.0
_PAUSE_WHEN_SLOW_S = 0.05
_SLOW_ROUND_S = 0.5
_SENSORS = ("temperature_c", "power_w", "clock_mhz", "throttle_reasons")


class SmiSource(Source):
    """Samples through one looping nvidia-smi.

    The tool can take seconds to start, so only `nvidia-smi -L` runs before the first loop, which queries
    every GPU for all startup fields. A leaner loop then takes over, with only the job's GPUs and the per-tick
    fields. On a slow driver the leaner loop queries only utilization and memory, and the sensors are read by
    separate runs.
    """

    reads_all_at_once = True
    faults_need_events = True  # nvidia-smi has no events, so this source misses every XID
    _feed: SmiFeed | None = None
    _leaner: SmiFeed | None = None  # the leaner loop while it starts up, before it replaces `_feed`
    _leaner_indices: Sequence[int] = ()  # the GPUs of the last leaner loop that was tried

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self.health_interval_s = min(max(10 * host.interval_s, 1), 10)
        self._inventory = BackgroundQuery("gpu", ("index", *fields.INVENTORY), host.clock)
        self._sensors = BackgroundQuery("gpu", ("index", *fields.SENSORS), host.clock)
        self._health = BackgroundQuery("gpu", ("index", *fields.HEALTH), host.clock)
        self._remaps = BackgroundQuery("remapped-rows", ("gpu_uuid", *fields.REMAPS), host.clock)
        self._process_lists = SmiProcessLists(host)
        self._latest: dict[int, formats.Cells] = {}  # each GPU's newest row, by index
        self._sensors_given_ns: dict[str, int] = {}  # the start time of the last sensor run used, by UUID

    def discover(self) -> list[Device]:
        """Lists the GPUs and slices, starts the first loop, and judges whether the driver is slow."""
        self._tool = NvidiaSmi(self.host)
        self._tool_for_all_gpus = self._tool
        began_s = time.monotonic()
        listed = self._tool.list_gpus()
        listing_s = time.monotonic() - began_s
        self._first_rows, first_round_s = self._start_first_feed([gpu.number for gpu in listed if gpu.name])
        # Estimate the time per field. Both runs open the driver, but only the second queries fields, so the
        # difference is the query time.
        field_s = (first_round_s - listing_s) / len(fields.AT_START)
        self.is_slow = field_s * len(fields.EACH_TICK) > max(_SLOW_ROUND_S, self.host.interval_s / 2)
        devices = [device for gpu in listed for device in self._describe(gpu)]
        self._cards = {device.uuid: device for device in devices if not device.parent_uuid}
        return devices

    def _start_first_feed(self, indices: Sequence[int]) -> tuple[dict[str, formats.Cells], float]:
        """Returns each GPU's first row by its index, and how long the tool took to print them."""
        known_fields = ["index", *fields.AT_START]
        while True:
            began_s = time.monotonic()
            self._feed = SmiFeed(self._tool, known_fields, indices, self._pause_s(), self.host)
            try:
                rows = self._feed.await_first_round(self._tool.start_left_s)
            except FieldRefused as refusal:
                self._feed.close()
                known_fields.remove(refusal.field)
            else:
                return {str(index): cells for index, cells in rows.items()}, time.monotonic() - began_s

    def read(self, devices: Sequence[Device]) -> list[Reading]:
        """Reads the devices from the loop's newest rows. A device with no new row is left out."""
        self._process_lists = SmiProcessLists(self.host)
        wanted = {self._card(device).index for device in devices if not identity.is_unidentified(device)}
        rows = self._feed_for(wanted).take(wanted)
        self._latest |= {index: row.cells for index, row in rows.items()}
        readings = []
        for device in devices:
            if identity.is_unidentified(device):
                readings.append(Reading(device.uuid, status="error"))
            elif row := rows.get(self._card(device).index):
                readings.append(self._reading(device, row))
        return readings

    def sensors(self, device: Device) -> Sequence[Sensor]:
        """Returns a sensor only on a slow driver. Otherwise the loop's rows have every metric."""
        return [partial(self._read_sensors, device)] if self.is_slow and identity.is_whole(device) else ()

    def _read_sensors(self, device: Device, metrics: MetricValues) -> None:
        """Advances the background sensor query, and adds each result once, at the first tick after it."""
        given_ns = self._sensors_given_ns.get(device.uuid, -1)
        query = self._sensors
        oldest_ns = self.host.clock.now_ns() - round(self.health_interval_s * NS_PER_S)
        next(query.waits(self._tool, oldest_ns), None)
        if query.start_ns in (-1, given_ns):
            return
        self._sensors_given_ns[device.uuid] = query.start_ns
        cells = {**query.rows.get(str(device.index), {}), "utilization.gpu": str(metrics["utilization"])}
        sensed = formats.to_reading(device.uuid, cells, self._limits(device))
        metrics |= {name: getattr(sensed, name) for name in _SENSORS}

    def inventory(self, device: Device) -> Iterator[Inventory]:
        """Yields the facts from the first loop's row, and then the facts from a separate query.

        While that query runs, empty inventories are yielded so that the ticks can continue.
        """

        def inventory_in(rows: dict[str, formats.Cells]) -> Inventory:
            cells = rows.get(str(self._card(device).index), {})
            left_out = () if identity.is_whole(device) else fields.OF_WHOLE_CARD
            return formats.to_inventory(
                {field: cell for field, cell in cells.items() if field not in left_out}
            )

        yield identity.card_placement(device, self.host) | inventory_in(self._first_rows)
        yield from (Inventory() for _ in self._inventory.waits(self._tool, 0))
        yield inventory_in(self._inventory.rows)

    def read_processes(self, device: Device, used_bytes: int | None) -> list[Process] | None:
        """Lists the processes on a whole GPU."""
        if not identity.is_whole(device):
            return None  # the tool lists all slices' processes under their parent
        assert self._feed is not None
        return self._process_lists.read(device.uuid, self._tool, len(self._feed.indices))

    def read_health(self, device: Device, not_before_ns: int) -> Iterator[Health]:
        """Yields ECC counts, row remaps and the recovery action, and empty parts while their query runs."""
        card = self._card(device)
        if formats.needs_reset(self._latest.get(card.index, {})):
            yield Health(device.uuid, recovery_action="reset")
            return
        if identity.is_unidentified(device):
            return
        oldest_ns = self.host.clock.now_ns() - round(self.health_interval_s / 2 * NS_PER_S)
        since_ns = max(not_before_ns, oldest_ns)
        yield from (Health(device.uuid) for _ in self._health.waits(self._tool, since_ns))
        health = formats.to_health(device.uuid, self._health.rows.get(str(card.index), {}))
        if not identity.is_whole(device):  # under MIG, the counts include other jobs' slices
            yield Health(device.uuid, recovery_action=health.recovery_action)
            return
        yield health
        if fields.REMAPS[0] not in self._health.fields:  # older releases need a separate query for remaps
            yield from (Health(device.uuid) for _ in self._remaps.waits(self._tool, since_ns))
            yield formats.to_health(device.uuid, self._remaps.rows.get(device.uuid, {}))

    def pids_are_local(self) -> bool:
        """Whether the driver is new enough to support PID namespaces."""
        return any(lists_local_pids(row.get("driver_version")) for row in self._first_rows.values())

    def close(self) -> None:
        """Stops the loops and any queries in progress."""
        for feed in filter(None, (self._feed, self._leaner)):
            feed.close()
        for query in (self._inventory, self._sensors, self._health, self._remaps):
            query.close()

    def _pause_s(self) -> float:
        """Returns how long a loop pauses between rounds."""
        if not self.is_slow:
            return min(self.host.interval_s / 2, _MAX_PAUSE_S)
        if self.host.interval_s > _MAX_PAUSE_S * 2:
            return _MAX_PAUSE_S
        return _PAUSE_WHEN_SLOW_S

    def _tick_fields(self) -> Sequence[str]:
        if not self.is_slow:
            return fields.EACH_TICK
        if self.host.only_looks:
            return (*formats.MAIN_FIELDS, "memory.free")
        return formats.MAIN_FIELDS

    def _feed_for(self, wanted: set[int]) -> SmiFeed:
        """Returns the loop to read these GPUs from.

        It switches to a loop without other jobs' GPUs as soon as possible, because any hung GPU in a loop
        blocks all of that loop's rows.
        """
        assert self._feed is not None
        newest = self._feed if self._leaner is None else self._leaner
        if not wanted.issubset(newest.indices):
            raise DevicesChanged  # a GPU that was set aside is wanted again
        if self._leaner:
            self._hand_over(self._feed, self._leaner)
        elif wanted and wanted != set(self._leaner_indices):
            self._start_leaner_feed(self._feed, sorted(wanted))
        return self._feed

    def _start_leaner_feed(self, present: SmiFeed, indices: Sequence[int]) -> None:
        self._leaner_indices = indices
        if len(indices) < len(present.indices):
            self._tool = self._tool.narrowed_to(indices)
        known_fields = [field for field in ("index", *self._tick_fields()) if field in present.fields]
        self._leaner = SmiFeed(self._tool, known_fields, indices, self._pause_s(), self.host)

    def _hand_over(self, present: SmiFeed, leaner: SmiFeed) -> None:
        """Switches to the leaner loop once it has printed its rows, or discards it if it has failed."""
        try:
            if leaner.has_row_for_every_gpu():
                present.close()
                self._feed = leaner
                self._leaner = None
        except SourceError:  # keep the current loop; this tool may not accept a list of GPUs
            leaner.close()
            self._leaner = None
            self._tool = self._tool_for_all_gpus

    def _card(self, device: Device) -> Device:
        """Returns the device itself, or for a slice its GPU."""
        return self._cards[device.parent_uuid or device.uuid]

    def _limits(self, device: Device) -> Inventory:
        return formats.to_inventory(self._first_rows.get(str(device.index), {}))

    def _describe(self, gpu: formats.ListedGpu) -> Iterator[Device]:
        """Yields the device for a listed GPU, and those for its slices."""
        if gpu.name is None:
            yield identity.unidentified(_SOURCE, gpu.number)
            return
        cells = self._first_rows.get(str(gpu.number), {})
        split = bool(gpu.slices) or cells.get("mig.mode.current") == "Enabled"
        card = identity.gpu(
            _SOURCE, gpu.number, gpu.uuid, gpu.name, split=split, bus_id=cells.get("pci.bus_id")
        )
        yield card
        for part in gpu.slices:
            assert part.uuid is not None
            yield identity.mig_slice(card, part.number, part.uuid, f"{gpu.name} MIG {part.name}")

    def _reading(self, device: Device, row: TimedRow) -> Reading:
        """Makes a device's reading from its card's row. Under MIG it has only a status."""
        first_row = self._first_rows.get(str(device.index), {})
        cells = {"memory.total": first_row.get("memory.total", ""), **row.cells}
        is_whole = identity.is_whole(device)
        if cells.get("mig.mode.current") == ("Enabled" if is_whole else "Disabled"):
            raise DevicesChanged
        reading = formats.to_reading(device.uuid, cells, self._limits(device))
        if is_whole:
            return reading._replace(read_start_ns=row.start_ns, read_end_ns=row.end_ns)
        if reading.status == "lost":
            return Reading(device.uuid, status="lost")
        if device.parent_uuid:
            return Reading(device.uuid, status="unavailable_mig_memory")  # the tool has no row for a slice
        return Reading(device.uuid, status="unsupported_mig")
