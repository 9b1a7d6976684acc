"""The `amdsmi` source."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ci_gpu.devices.amd.amd_smi import driver_version, mean_load
from ci_gpu.devices.amd.binding import import_binding
from ci_gpu.devices.amd.discovery import Discovery, hip_uuid
from ci_gpu.devices.amd.inventory import rocm_folder
from ci_gpu.devices.amd.topology import is_split_mode
from ci_gpu.devices.common import quantities
from ci_gpu.devices.common.library_source import LibrarySource, Unsupported
from ci_gpu.devices.common.rows import DeviceRow
from ci_gpu.devices.source import Absent, MetricValues, SourceError
from ci_gpu.model.devices import Device, Health, Inventory, Process
from ci_gpu.model.metrics import Reading
from ci_gpu.model.units import KIB, NS_PER_S

_NO_DRIVER_CODES = (34, 51)
_BUSY = 30
_POWER_KEYS = ("socket_power", "current_socket_power", "average_socket_power")


class AmdsmiLibrary(LibrarySource[object]):
    """Reads AMD GPUs through libamd_smi and its Python binding, `amdsmi`."""

    vendor = "amd"
    name = "amdsmi"
    unsupported_codes = (2, 3)
    statuses = {10: "denied", _BUSY: None}
    _smi: Any = None  # while the library is open

    def error_code(self, error: Exception) -> int | None:
        """Returns the code in one of the binding's exceptions."""
        return getattr(error, "err_code", None)

    def discover(self) -> list[Device]:
        """Starts the library, and lists those of its GPUs that this process may use."""
        smi = import_binding(rocm_folder(self.host))
        self._discovery = Discovery(self.host, self.vendor)
        # The last link counter reading of each device, as (time in ns, total KiB). It is keyed by id(handle),
        # because handles are not hashable.
        self._link_counts: dict[int, tuple[int, int]] = {}  # when they were last read, and their KiB
        try:
            smi.amdsmi_init()
            self._smi = smi
            handles = smi.amdsmi_get_processor_handles()
        except Exception as error:
            if self.error_code(error) in _NO_DRIVER_CODES:
                raise Absent("the amdgpu driver is not loaded") from None
            raise SourceError(f"amdsmi failed to start: {' '.join(str(error).split())}") from None
        rows = [self._describe(index, handles[index]) for index in self.host.each_index(len(handles))]
        # If the library misses a GPU, fail, so that the sysfs source is used instead.
        devices = self._discovery.identify(rows, self.name, needs_all=True)
        self.handles = {device.uuid: handles[device.index] for device in devices}
        self._apus = {
            id(handles[device.index]) for device in devices if device.inventory.get("unified_memory")
        }
        self._first_partitions = {
            row.inventory.get("pci_address"): handles[row.number] for row in reversed(rows)
        }
        return devices

    def _optional(self, what: str, handle: object) -> Any:
        """Calls `amdsmi_get_gpu_<what>`, and returns None if it fails or this release lacks it."""
        return self.optional(lambda: getattr(self._smi, f"amdsmi_get_gpu_{what}")(handle))

    def _optional_fields(self, what: str, handle: object) -> dict[str, object]:
        """Makes an optional call that answers with a dict, which is empty if the call fails."""
        return self._optional(what, handle) or {}

    def _describe(self, index: int, handle: object) -> DeviceRow:
        asic = self._optional_fields("asic_info", handle)
        inventory = quantities.inventory_of(
            pci_address=quantities.pci_address(self._optional("device_bdf", handle)),
            partition=quantities.true_or_unknown(is_split_mode(self._optional("compute_partition", handle))),
            gfx_target=quantities.words(asic.get("target_graphics_version")),
        )
        return DeviceRow(
            index,
            quantities.words(asic.get("market_name")),
            uuid=hip_uuid(asic.get("asic_serial")),
            inventory=inventory,
        )

    def inventory(self, device: Device) -> Iterator[Inventory]:
        """Yields the inventory from sysfs, and then fills its gaps from the library."""
        handle = self.handles[device.uuid]
        from_sysfs = self._discovery.inventory(device)
        yield from_sysfs
        cores = quantities.whole(self._optional_fields("asic_info", handle).get("num_compute_units"))
        yield quantities.inventory_of(cores=cores) | from_sysfs
        version = driver_version(self._optional_fields("driver_info", handle).get("driver_version"))
        yield quantities.inventory_of(driver_version=version) | from_sysfs

    def read_device(self, device: Device) -> Reading:
        """Reads a card or a partition. If the card is asleep, only its memory is read."""
        if device.parent_uuid:
            return self._discovery.read_partition(device, self._partition_load(device))
        if self.is_asleep(device):
            # The other calls read `gpu_metrics`, which can wake the card and then shows a false load.
            return self.read_only_memory(device)
        return self._discovery.with_gtt(device, super().read_device(device))

    def read_sensor(
        self, device: Device, call: Callable[[object], MetricValues], metrics: MetricValues
    ) -> None:
        """Reads a sensor of a whole card that is awake."""
        if not device.parent_uuid and not self.is_asleep(device):  # sensors cover the whole card
            super().read_sensor(device, call, metrics)

    def is_asleep(self, device: Device) -> bool:
        """Whether runtime power management has suspended the card."""
        return self._discovery.is_asleep(device)

    def _partition_load(self, device: Device) -> float | None:
        """Returns a partition's load. The library reports all loads through the card's first partition."""
        gpu = self._discovery.gpus[device.uuid]

        def partition_load(_: object) -> float | None:
            metrics = self._smi.amdsmi_get_gpu_metrics_info(self._first_partitions[gpu.address])
            return mean_load(metrics["xcp_stats.gfx_busy_inst"][gpu.partition])

        return self.ask(device, partition_load)[0]

    def read_only_memory(self, device: Device) -> Reading:
        """Reads the memory of a card, an APU or a partition."""
        if device.parent_uuid:
            return self._discovery.read_partition(device)
        return self._discovery.with_gtt(device, super().read_only_memory(device))

    def load(self, handle: object) -> MetricValues:
        """Asks for the activity of the compute units and of the memory controller."""
        activity = self._smi.amdsmi_get_gpu_activity(handle)
        return {
            "utilization": quantities.percent(activity["gfx_activity"]),
            "dram_activity": quantities.valid_percent(quantities.percent(activity.get("umc_activity"))),
        }

    def memory(self, handle: object) -> MetricValues:
        """Asks for the use of VRAM, which the library gives in MiB."""
        usage = self._smi.amdsmi_get_gpu_vram_usage(handle)
        return {
            "memory_used_bytes": quantities.size_bytes(usage["vram_used"]),
            "memory_total_bytes": quantities.size_bytes(usage["vram_total"]),
        }

    def sensor_calls(self) -> Sequence[Callable[[object], MetricValues]]:
        """Returns the calls for the other figures. If two calls give the same figure, the later one wins."""
        return self._hotspot, self._edge, self._power, self._clock, self._energy, self._pcie, self._links

    def _temperature(self, handle: object, sensor: object) -> MetricValues:
        degrees = self._smi.amdsmi_get_temp_metric(handle, sensor, self._smi.AmdSmiTemperatureMetric.CURRENT)
        return {"temperature_c": quantities.celsius(degrees)}

    def _hotspot(self, handle: object) -> MetricValues:
        return self._temperature(handle, self._smi.AmdSmiTemperatureType.HOTSPOT)

    def _edge(self, handle: object) -> MetricValues:
        return self._temperature(handle, self._smi.AmdSmiTemperatureType.EDGE)

    def _power(self, handle: object) -> MetricValues:
        power = self._smi.amdsmi_get_power_info(handle)
        draws = (quantities.power_limit_w(quantities.watts(power.get(key))) for key in _POWER_KEYS)
        return {"power_w": next(filter(None, draws), None)}

    def _clock(self, handle: object) -> MetricValues:
        clock = self._smi.amdsmi_get_clock_info(handle, self._smi.AmdSmiClkType.GFX)
        return {"clock_mhz": quantities.megahertz(clock.get("clk", clock.get("cur_clk")))}

    def _energy(self, handle: object) -> MetricValues:
        energy = self._smi.amdsmi_get_energy_count(handle)
        ticks = energy.get("energy_accumulator", energy.get("power"))
        return {"energy_j": ticks * energy["counter_resolution"] / 1e6 if ticks < 2**64 - 1 else None}

    def _pcie(self, handle: object) -> MetricValues:
        megabits = quantities.whole(self._smi.amdsmi_get_pcie_info(handle)["pcie_metric"]["pcie_bandwidth"])
        return {"pcie_bytes_per_s": None if megabits is None else megabits * 125_000}

    def _links(self, handle: object) -> MetricValues:
        """Computes the xGMI traffic rate from the links' cumulative KiB counters."""
        table = self._smi.amdsmi_get_gpu_metrics_info(handle)
        now_ns = self.host.clock.now_ns()
        counts_kib = []
        for by_link in (table["xgmi_read_data_acc"], table["xgmi_write_data_acc"]):
            if isinstance(by_link, list):  # a counter that the card lacks is "N/A"
                counts_kib += [count for count in by_link if isinstance(count, int)]
        if not counts_kib:
            raise Unsupported
        total_kib = sum(counts_kib)
        earlier = self._link_counts.get(id(handle))
        self._link_counts[id(handle)] = (now_ns, total_kib)
        if earlier is None:
            return {}
        earlier_ns, earlier_kib = earlier
        seconds = (now_ns - earlier_ns) / NS_PER_S
        spans_a_gap = seconds > 2 * self.host.interval_s + 1
        if spans_a_gap or total_kib < earlier_kib:
            return {}
        return {"link_bytes_per_s": round((total_kib - earlier_kib) * KIB / seconds)}

    def read_processes(self, device: Device, used_bytes: int | None) -> list[Process] | None:
        """Lists the processes from KFD's files if it can, as the library walks all of /proc to find them."""
        found = self._discovery.processes(device)
        if found is None and not device.parent_uuid:
            return super().read_processes(device, used_bytes)
        return found

    def processes(self, handle: object) -> list[Process]:
        """Asks for the processes, each with its VRAM, and on an APU its GTT too."""
        pools = ("vram_mem", "gtt_mem") if id(handle) in self._apus else ("vram_mem",)
        found = []
        for entry in self._smi.amdsmi_get_gpu_process_list(handle):
            sizes = [quantities.whole(entry["memory_usage"].get(pool)) for pool in pools]
            found.append(Process(entry["pid"], quantities.sum_if_all_known(sizes)))
        return found

    def read_health(self, device: Device, not_before_ns: int) -> Iterator[Health]:
        """Yields the library's error count, or the count in sysfs if the library does not support one."""
        if not self.is_asleep(device):
            yield from super().read_health(device, not_before_ns)
            # Never alternate between the two counts. The library's count covers more, so the difference would
            # look like new errors.
            if self.lacks(device, self.health):
                yield from self._discovery.health(device)

    def health(self, handle: object) -> tuple[int | None, str | None]:
        """Asks for the count of uncorrectable ECC errors."""
        return quantities.whole(self._smi.amdsmi_get_gpu_total_ecc_count(handle)["uncorrectable_count"]), None

    def close(self) -> None:
        """Shuts the library down, if it was started."""
        if self._smi:
            self.optional(self._smi.amdsmi_shut_down)
            self._smi = None
