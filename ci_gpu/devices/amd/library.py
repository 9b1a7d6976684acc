"""libamd_smi, through its Python binding `amdsmi`."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ci_gpu.devices.amd.amd_smi import driver_version, mean_load
from ci_gpu.devices.amd.binding import import_binding
from ci_gpu.devices.amd.discovery import Discovery, hip_uuid
from ci_gpu.devices.amd.inventory import rocm_folder
from ci_gpu.devices.amd.topology import is_split_mode
from ci_gpu.devices.common import quantities
from ci_gpu.devices.common.library_source import LibrarySource, Unsupported
from ci_gpu.devices.common.rows import Row
from ci_gpu.devices.source import Absent, MetricValues, SourceError
from ci_gpu.model.devices import Device, Health, Inventory, Process
from ci_gpu.model.metrics import Reading
from ci_gpu.model.units import KIB, NS_PER_S

_NO_DRIVER_CODES = (34, 51)
_BUSY = 30
_POWER_KEYS = ("socket_power", "current_socket_power", "average_socket_power")


class Amdsmi(LibrarySource[Any]):
    vendor = "amd"
    name = "amdsmi"
    unsupported_codes = (2, 3)
    statuses = {10: "denied", _BUSY: None}
    _smi: Any = None

    def error_code(self, error: Exception) -> int | None:
        return getattr(error, "err_code", None)

    def discover(self) -> list[Device]:
        smi = import_binding(rocm_folder(self.host))
        self._discovery = Discovery(self.host, self.vendor)
        self._link_counts: dict[int, tuple[int, int]] = {}
        try:
            smi.amdsmi_init()
            self._smi = smi
            handles = smi.amdsmi_get_processor_handles()
        except Exception as error:
            if self.error_code(error) in _NO_DRIVER_CODES:
                raise Absent("the amdgpu driver is not loaded") from None
            raise SourceError(f"amdsmi failed to start: {' '.join(str(error).split())}") from None
        rows = [self._describe(index, handles[index]) for index in self.host.each_index(len(handles))]
        devices = self._discovery.identify(rows, self.name, needs_all=True)  # else sysfs does better
        self.handles = {device.uuid: handles[device.index] for device in devices}
        self._apus = {id(handles[d.index]) for d in devices if d.inventory.get("unified_memory")}
        self._first_partitions = {
            row.inventory.get("pci_address"): handles[row.number] for row in reversed(rows)
        }
        return devices

    def _optional(self, what: str, handle: Any) -> Any:
        """Each release of the binding has calls that the one before lacks."""
        return self.optional(lambda: getattr(self._smi, f"amdsmi_get_gpu_{what}")(handle))

    def _describe(self, index: int, handle: Any) -> Row:
        asic = self._optional("asic_info", handle) or {}
        inventory = quantities.inventory_of(
            pci_address=quantities.pci_address(self._optional("device_bdf", handle)),
            partition=is_split_mode(self._optional("compute_partition", handle)) or None,
            gfx_target=quantities.words(asic.get("target_graphics_version")),
        )
        return Row(
            index,
            quantities.words(asic.get("market_name")),
            uuid=hip_uuid(asic.get("asic_serial")),
            inventory=inventory,
        )

    def inventory(self, device: Device) -> Iterator[Inventory]:
        handle = self.handles[device.uuid]
        from_sysfs = self._discovery.inventory(device)
        yield from_sysfs
        asic = self._optional("asic_info", handle) or {}
        yield quantities.inventory_of(cores=quantities.whole(asic.get("num_compute_units"))) | from_sysfs
        driver = self._optional("driver_info", handle) or {}
        yield (
            quantities.inventory_of(driver_version=driver_version(driver.get("driver_version"))) | from_sysfs
        )

    def read_device(self, device: Device) -> Reading:
        if device.parent_uuid:
            return self._discovery.read_partition(device, self._partition_load(device))
        if self.is_asleep(device):
            # The other calls read `gpu_metrics`, which can wake the card and then shows a false load.
            return self.read_only_memory(device)
        return self._discovery.with_gtt(device, super().read_device(device))

    def read_sensor(self, device: Device, call: Callable[[Any], MetricValues], metrics: MetricValues) -> None:
        if not device.parent_uuid and not self.is_asleep(device):  # a partition's sensors are its card's
            super().read_sensor(device, call, metrics)

    def is_asleep(self, device: Device) -> bool:
        return self._discovery.is_asleep(device)

    def _partition_load(self, device: Device) -> float | None:
        """Only a card's first partition answers, with the loads of them all."""
        gpu = self._discovery.gpus[device.uuid]

        def partition_load(_: Any) -> float | None:
            metrics = self._smi.amdsmi_get_gpu_metrics_info(self._first_partitions[gpu.address])
            return mean_load(metrics["xcp_stats.gfx_busy_inst"][gpu.partition])

        return self.ask(device, partition_load)[0]

    def read_only_memory(self, device: Device) -> Reading:
        if device.parent_uuid:
            return self._discovery.read_partition(device)
        return self._discovery.with_gtt(device, super().read_only_memory(device))

    def load(self, handle: Any) -> MetricValues:
        activity = self._smi.amdsmi_get_gpu_activity(handle)
        controller = quantities.percent(activity.get("umc_activity"))
        return {
            "utilization": quantities.percent(activity["gfx_activity"]),
            "dram_activity": controller if controller is not None and 0 <= controller <= 100 else None,
        }

    def memory(self, handle: Any) -> MetricValues:
        usage = self._smi.amdsmi_get_gpu_vram_usage(handle)
        return {
            "memory_used_bytes": quantities.size_bytes(usage["vram_used"]),
            "memory_total_bytes": quantities.size_bytes(usage["vram_total"]),
        }

    def sensor_calls(self) -> Sequence[Callable[[Any], MetricValues]]:
        """Of two that give the same figure, the later wins."""
        return self._hotspot, self._edge, self._power, self._clock, self._energy, self._pcie, self._links

    def _temperature(self, handle: Any, sensor: Any) -> MetricValues:
        degrees = self._smi.amdsmi_get_temp_metric(handle, sensor, self._smi.AmdSmiTemperatureMetric.CURRENT)
        return {"temperature_c": quantities.celsius(degrees)}

    def _hotspot(self, handle: Any) -> MetricValues:
        return self._temperature(handle, self._smi.AmdSmiTemperatureType.HOTSPOT)

    def _edge(self, handle: Any) -> MetricValues:
        return self._temperature(handle, self._smi.AmdSmiTemperatureType.EDGE)

    def _power(self, handle: Any) -> MetricValues:
        power = self._smi.amdsmi_get_power_info(handle)
        draws = (quantities.power_limit_w(quantities.watts(power.get(key))) for key in _POWER_KEYS)
        return {"power_w": next(filter(None, draws), None)}

    def _clock(self, handle: Any) -> MetricValues:
        clock = self._smi.amdsmi_get_clock_info(handle, self._smi.AmdSmiClkType.GFX)
        return {"clock_mhz": quantities.megahertz(clock.get("clk", clock.get("cur_clk")))}

    def _energy(self, handle: Any) -> MetricValues:
        energy = self._smi.amdsmi_get_energy_count(handle)
        ticks = energy.get("energy_accumulator", energy.get("power"))
        return {"energy_j": ticks * energy["counter_resolution"] / 1e6 if ticks < 2**64 - 1 else None}

    def _pcie(self, handle: Any) -> MetricValues:
        megabits = quantities.whole(self._smi.amdsmi_get_pcie_info(handle)["pcie_metric"]["pcie_bandwidth"])
        return {"pcie_bytes_per_s": None if megabits is None else megabits * 125_000}

    def _links(self, handle: Any) -> MetricValues:
        """From the kilobytes that each xGMI link has carried so far."""
        table = self._smi.amdsmi_get_gpu_metrics_info(handle)
        now_ns = self.host.clock.now_ns()
        ways = (table["xgmi_read_data_acc"], table["xgmi_write_data_acc"])
        counts = [count for way in ways if isinstance(way, list) for count in way if isinstance(count, int)]
        if not counts:
            raise Unsupported
        earlier_ns, earlier_kib = self._link_counts.get(id(handle), (0, 0))
        self._link_counts[id(handle)] = (now_ns, total_kib := sum(counts))
        seconds = (now_ns - earlier_ns) / NS_PER_S
        is_sound = seconds <= 2 * self.host.interval_s + 1 and total_kib >= earlier_kib
        return {"link_bytes_per_s": round((total_kib - earlier_kib) * KIB / seconds) if is_sound else None}

    def read_processes(self, device: Device, used_bytes: int | None) -> list[Process] | None:
        """KFD's files say the same as the library, which walks all of /proc to find out."""
        found = self._discovery.processes(device)
        if found is None and not device.parent_uuid:
            return super().read_processes(device, used_bytes)
        return found

    def processes(self, handle: Any) -> list[Process]:
        pools = ("vram_mem", "gtt_mem") if id(handle) in self._apus else ("vram_mem",)
        found = []
        for entry in self._smi.amdsmi_get_gpu_process_list(handle):
            sizes = [quantities.whole(entry["memory_usage"].get(pool)) for pool in pools]
            found.append(Process(entry["pid"], None if None in sizes else sum(filter(None, sizes))))
        return found

    def read_health(self, device: Device, not_before_ns: int) -> Iterator[Health]:
        if not self.is_asleep(device):
            yield from super().read_health(device, not_before_ns)
            # Never by turns with the library, whose count covers more: the difference would look like errors.
            if self.lacks(device, self.health):
                yield from self._discovery.health(device)

    def health(self, handle: Any) -> tuple[int | None, str | None]:
        return quantities.whole(self._smi.amdsmi_get_gpu_total_ecc_count(handle)["uncorrectable_count"]), None

    def close(self) -> None:
        if self._smi:
            self.optional(self._smi.amdsmi_shut_down)
            self._smi = None
