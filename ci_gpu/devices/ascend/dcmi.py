"""libdcmi. Its first API names a chip by card and chip id; v2, the only one on the 950, by one id."""

from collections.abc import Callable, Iterator, Sequence
from ctypes import byref, c_int, c_uint
from typing import Any

from ci_gpu.devices.ascend import structs
from ci_gpu.devices.ascend.errors import with_likely_cause
from ci_gpu.devices.ascend.npu_smi import is_virtual
from ci_gpu.devices.common import quantities
from ci_gpu.devices.common.library_source import Unsupported
from ci_gpu.devices.common.native import CallError, NativeSource
from ci_gpu.devices.common.rows import Row
from ci_gpu.devices.source import MetricValues, SourceError
from ci_gpu.model.devices import Device, Inventory, Process
from ci_gpu.model.metrics import Reading
from ci_gpu.model.units import MIB

Chip = tuple[int, ...]  # the arguments that name it

_MAX_IDS = 64
_MAX_PROCESSES = 1024  # the call takes no length, and releases differ in their limit
_AI_CORE_LOAD = 2
_OVERALL_LOAD = 13
_AI_CORE_CLOCK = 7
_COMPUTE_DIE, _DIE_OF_A_950 = 1, 2  # a 950 refuses the first
_ROCE_PORT = (1, 0)
_ALARMS = {0: "", 1: "warning", 2: "alarm", 3: "critical"}
_RENAMED_IN_V2 = {"die_v2": "die_id", "pcie_info_v2": "pcie_info", "resource_info": "proc_mem_info"}


class Dcmi(NativeSource[Chip]):
    vendor = "ascend"
    name = "dcmi"
    unsupported_codes = (-8255, -8013)
    statuses = {-8002: "denied"}
    _is_v2 = False

    def discover(self) -> list[Device]:
        self.open_library()
        self._without_hbm: set[Chip] = set()
        try:
            self._start()
        except CallError as error:
            raise SourceError(with_likely_cause(str(error))) from None
        chips = list(self._chips())
        return self.register(len(chips), lambda at: (self._describe(chips[at], at), chips[at]))

    def _start(self) -> None:
        try:
            self.library.call("dcmi_init")
        except SourceError as error:
            if not self.is_unsupported(error):
                raise
            self.library.call("dcmiv2_init")
            self._is_v2 = True

    def _chips(self) -> Iterator[Chip]:
        count = c_int()
        ids = (c_int * _MAX_IDS)()
        if self._is_v2:
            self.library.call("dcmiv2_get_device_list", ids, byref(count), _MAX_IDS)
            yield from ((device,) for device in ids[: count.value])
            return
        self.library.call("dcmi_get_card_list", byref(count), ids, _MAX_IDS)
        for card in ids[: count.value]:
            # A card that does not answer is kept with the chip that every card has, and gets a status.
            chips = self.optional(self._count_chips, card)
            yield from ((card, chip) for chip in range(1 if chips is None else chips))

    def _count_chips(self, card: int) -> int:
        chips = c_int()
        controller = c_int()
        cpu = c_int()
        self.library.call("dcmi_get_device_id_in_card", card, byref(chips), byref(controller), byref(cpu))
        return chips.value

    def _function(self, what: str) -> str:
        return (
            f"dcmiv2_get_device_{_RENAMED_IN_V2.get(what, what)}"
            if self._is_v2
            else f"dcmi_get_device_{what}"
        )

    def _get(self, kind: Any, what: str, chip: Chip, *arguments: int) -> Any:
        return self.library.get(kind, self._function(what), *chip, *arguments)

    def _logical_id(self, chip: Chip) -> int:
        if self._is_v2:
            return chip[0]
        logical = c_int()
        self.library.call("dcmi_get_device_logic_id", byref(logical), *chip)  # here the answer comes first
        return logical.value

    def _describe(self, chip: Chip, position: int) -> Row:
        logical = self.optional(self._logical_id, chip)
        logical = position if logical is None else logical
        to_physical = (
            "dcmiv2_get_chip_phy_id_by_dev_id" if self._is_v2 else "dcmi_get_device_phyid_from_logicid"
        )
        physical = self.optional(self.library.get, c_uint, to_physical, logical)
        number = logical if physical is None else physical.value
        info = self.optional(self._get, structs.ChipInfo, "chip_info", chip) or structs.ChipInfo()
        name = info.name.decode(errors="replace")
        kinds = (_COMPUTE_DIE, _DIE_OF_A_950) if self._is_v2 else (_COMPUTE_DIE,)
        dies = (self.optional(self._get, c_uint * 5, "die_v2", chip, kind) for kind in kinds)
        die = next((words for words in dies if words and any(words)), ())
        pcie = self.optional(self._get, structs.Pcie, "pcie_info_v2", chip)
        inventory = quantities.inventory_of(
            card_index=chip[0],
            chip_index=0 if self._is_v2 else chip[1],
            cores=info.cores or None,
            pci_address="{:04x}:{:02x}:{:02x}.{:x}".format(*pcie.address) if pcie else None,
            vgpu=is_virtual(name) or None,
        )
        return Row(
            number,
            name,
            uuid="NPU-" + "-".join(f"{word:08x}" for word in die) if any(die) else None,
            inventory=inventory,
            nodes=(f"/dev/davinci{number}",),
            mask_value=str(logical),
        )

    def inventory(self, device: Device) -> Iterator[Inventory]:
        yield from super().inventory(device)
        version = "dcmiv2_get_driver_version" if self._is_v2 else "dcmi_get_driver_version"
        yield quantities.inventory_of(driver_version=self.optional(self.library.get_text, version))
        chip = self.handles[device.uuid]
        for port in self._network_devices(chip) if self._is_v2 else [_ROCE_PORT]:
            prefix = "dcmiv2_get_netdev" if self._is_v2 else "dcmi_get_device"
            address = structs.Address()
            netmask = structs.Address()
            gateway = structs.Address()
            self.optional(self.library.call, f"{prefix}_ip", *chip, *port, byref(address), byref(netmask))
            if address.text():
                yield quantities.inventory_of(roce_address=address.text(), roce_netmask=netmask.text())
                self.optional(self.library.call, f"{prefix}_gateway", *chip, *port, byref(gateway))
                yield quantities.inventory_of(roce_gateway=gateway.text())
                return

    def _network_devices(self, chip: Chip) -> list[tuple[object, int]]:
        """The name of each, and its length: v2 has no numbered ports."""
        listed = self.optional(self._get, structs.NetworkDevices, "netdev_list_info", chip)
        return [(name.value, len(name.value)) for name in listed.names[: listed.count]] if listed else []

    def read_device(self, device: Device) -> Reading:
        reading = super().read_device(device)
        # A virtual NPU has no load of its own.
        return reading._replace(utilization=None) if device.inventory.get("vgpu") else reading

    def read_sensor(
        self, device: Device, call: Callable[[Chip], MetricValues], metrics: MetricValues
    ) -> None:
        if not (device.inventory.get("vgpu") and call == self._power):  # which is the whole chip's
            super().read_sensor(device, call, metrics)

    def load(self, handle: Chip) -> MetricValues:
        """The figure that npu-smi shows for the chip."""
        kind = _OVERALL_LOAD if self._is_v2 else _AI_CORE_LOAD
        return {"utilization": self._get(c_uint, "utilization_rate", handle, kind).value}

    def memory(self, handle: Chip) -> MetricValues:
        if handle not in self._without_hbm:
            try:
                hbm = self._get(structs.Hbm, "hbm_info", handle)
                if hbm.total_mib:
                    return {
                        "memory_used_bytes": hbm.used_mib * MIB,
                        "memory_total_bytes": hbm.total_mib * MIB,
                    }
            except SourceError as error:
                if not self.is_unsupported(error):
                    raise
            self._without_hbm.add(handle)
        if self._is_v2:
            raise Unsupported
        ddr = self._get(structs.Ddr, "memory_info_v3", handle)
        used_mib = ddr.total_mib - ddr.available_mib
        return {"memory_used_bytes": used_mib * MIB, "memory_total_bytes": ddr.total_mib * MIB}

    def sensor_calls(self) -> Sequence[Callable[[Chip], MetricValues]]:
        return self._temperature, self._power, self._clock

    def _temperature(self, chip: Chip) -> MetricValues:
        degrees = self._get(c_int, "temperature", chip).value
        return {} if degrees == -1 else {"temperature_c": degrees}  # all bits set, seen as a signed number

    def _power(self, chip: Chip) -> MetricValues:
        """A 310P has only its card's power, which is the chip's own if the card has no other."""
        try:
            tenths = self._get(c_int, "power_info", chip)
        except SourceError as error:
            alone = not self._is_v2 and chip[1] == 0 and (chip[0], 1) not in self.handles.values()
            if not (alone and self.is_unsupported(error)):
                raise
            tenths = self.library.get(c_int, "dcmi_mcu_get_power_info", chip[0])
        return {"power_w": tenths.value / 10}

    def _clock(self, chip: Chip) -> MetricValues:
        return {"clock_mhz": self._get(c_uint, "frequency", chip, _AI_CORE_CLOCK).value}

    def processes(self, handle: Chip) -> list[Process]:
        count = c_int()
        entries = (structs.ProcessMemory * _MAX_PROCESSES)()
        self.library.call(self._function("resource_info"), *handle, entries, byref(count))
        return [Process(entry.pid, entry.used_bytes) for entry in entries[: count.value]]

    def health(self, handle: Chip) -> tuple[int | None, str | None]:
        return None, _ALARMS.get(self._get(c_uint, "health", handle).value)
