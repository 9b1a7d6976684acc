"""The `dcmi` source."""

from collections.abc import Callable, Iterator, Sequence
from ctypes import byref, c_int, c_uint
from typing import Any

from ci_gpu.devices.ascend import structs
from ci_gpu.devices.ascend.errors import with_likely_cause
from ci_gpu.devices.ascend.npu_smi import is_virtual
from ci_gpu.devices.common import quantities
from ci_gpu.devices.common.library_source import Unsupported
from ci_gpu.devices.common.native import CallError, NativeSource
from ci_gpu.devices.common.rows import DeviceRow
from ci_gpu.devices.source import MetricValues, SourceError
from ci_gpu.model.devices import Device, Inventory, Process
from ci_gpu.model.metrics import Reading
from ci_gpu.model.units import MIB

ChipId = tuple[int, ...]  # the arguments that identify a chip: (card id, chip index), or (device id,) in v2

_MAX_IDS = 64
_MAX_PROCESSES = 1024  # generous, as the call takes no buffer length and the limit varies by release
# The selectors that are passed to libdcmi's queries.
_AI_CORE_LOAD = 2
_OVERALL_LOAD = 13
_AI_CORE_CLOCK = 7
_COMPUTE_DIE = 1
_DIE_OF_A_950 = 2  # the Ascend 950 rejects _COMPUTE_DIE
_ROCE_PORT = (1, 0)
_ALARMS = {0: "", 1: "warning", 2: "alarm", 3: "critical"}
_RENAMED_IN_V2 = {"die_v2": "die_id", "pcie_info_v2": "pcie_info", "resource_info": "proc_mem_info"}


class Dcmi(NativeSource[ChipId]):
    """Reads Ascend NPUs through libdcmi.

    The library has two APIs. The original API is tried first, and then v2, which is the only API on the
    Ascend 950.
    """

    vendor = "ascend"
    name = "dcmi"
    unsupported_codes = (-8255, -8013)
    statuses = {-8002: "denied"}
    _is_v2 = False

    def discover(self) -> list[Device]:
        """Loads and starts the library, and lists every chip of every card."""
        self.open_library()
        self._without_hbm: set[ChipId] = set()
        try:
            self._start()
        except CallError as error:
            raise SourceError(with_likely_cause(str(error))) from None
        chips = list(self._chips())
        return self.register(len(chips), lambda index: (self._describe(chips[index], index), chips[index]))

    def _start(self) -> None:
        """Starts the library through its first API, or through v2 if it lacks that."""
        try:
            self.library.call("dcmi_init")
        except SourceError as error:
            if not self.is_unsupported(error):
                raise
            self.library.call("dcmiv2_init")
            self._is_v2 = True

    def _chips(self) -> Iterator[ChipId]:
        """Yields the id of each chip."""
        count = c_int()
        ids = (c_int * _MAX_IDS)()
        if self._is_v2:
            self.library.call("dcmiv2_get_device_list", ids, byref(count), _MAX_IDS)
            yield from ((device,) for device in ids[: count.value])
            return
        self.library.call("dcmi_get_card_list", byref(count), ids, _MAX_IDS)
        for card in ids[: count.value]:
            # If a card does not answer, assume that it has one chip, so that it is still listed and gets a
            # status.
            chips = self.optional(self._count_chips, card)
            yield from ((card, chip) for chip in range(1 if chips is None else chips))

    def _count_chips(self, card: int) -> int:
        chips = c_int()
        controller = c_int()
        cpu = c_int()
        self.library.call("dcmi_get_device_id_in_card", card, byref(chips), byref(controller), byref(cpu))
        return chips.value

    def _function(self, what: str) -> str:
        """Returns the name of the C function that gets `what`, in the API that is in use."""
        if self._is_v2:
            return f"dcmiv2_get_device_{_RENAMED_IN_V2.get(what, what)}"
        return f"dcmi_get_device_{what}"

    def _get(self, kind: Any, what: str, chip: ChipId, *arguments: int) -> Any:
        """Queries the property `what` of a chip, and returns the result as the ctypes type `kind`."""
        return self.library.get(kind, self._function(what), *chip, *arguments)

    def _logical_id(self, chip: ChipId) -> int:
        if self._is_v2:
            return chip[0]
        logical = c_int()
        # The output pointer is first here.
        self.library.call("dcmi_get_device_logic_id", byref(logical), *chip)
        return logical.value

    def _describe(self, chip: ChipId, position: int) -> DeviceRow:
        """Makes a chip's row.

        The device node and npu-smi use the physical id, while the mask uses the logical id.
        """
        logical_id = self.optional(self._logical_id, chip)
        if logical_id is None:
            logical_id = position
        physical_id = self._physical_id(logical_id)
        info = self.optional(self._get, structs.ChipInfo, "chip_info", chip)
        name = info.name.decode(errors="replace") if info else ""
        uuid = self._die_uuid(chip)
        pcie = self.optional(self._get, structs.Pcie, "pcie_info_v2", chip)
        inventory = quantities.inventory_of(
            card_index=chip[0],
            chip_index=0 if self._is_v2 else chip[1],
            cores=info.cores if info and info.cores > 0 else None,
            pci_address="{:04x}:{:02x}:{:02x}.{:x}".format(*pcie.address) if pcie else None,
            vgpu=quantities.true_or_unknown(is_virtual(name)),
        )
        nodes = (f"/dev/davinci{physical_id}",)
        return DeviceRow(
            physical_id, name, uuid=uuid, inventory=inventory, nodes=nodes, mask_value=str(logical_id)
        )

    def _physical_id(self, logical_id: int) -> int:
        """Returns a chip's physical id, or its logical id if the library does not say."""
        function = "dcmiv2_get_chip_phy_id_by_dev_id" if self._is_v2 else "dcmi_get_device_phyid_from_logicid"
        answer = self.optional(self.library.get, c_uint, function, logical_id)
        return logical_id if answer is None else int(answer.value)

    def _die_uuid(self, chip: ChipId) -> str | None:
        """Makes a UUID of the serial number of the chip's die, if the library gives one."""
        kinds = (_COMPUTE_DIE, _DIE_OF_A_950) if self._is_v2 else (_COMPUTE_DIE,)
        for kind in kinds:
            words = self.optional(self._get, c_uint * 5, "die_v2", chip, kind)
            if words and any(words):
                return "NPU-" + "-".join(f"{word:08x}" for word in words)
        return None

    def inventory(self, device: Device) -> Iterator[Inventory]:
        """Yields the chip's sysfs inventory, the driver's version, and the addresses of its RoCE port."""
        yield from super().inventory(device)
        version = "dcmiv2_get_driver_version" if self._is_v2 else "dcmi_get_driver_version"
        yield quantities.inventory_of(driver_version=self.optional(self.library.get_text, version))
        chip = self.handles[device.uuid]
        ports = self._network_devices(chip) if self._is_v2 else [_ROCE_PORT]
        prefix = "dcmiv2_get_netdev" if self._is_v2 else "dcmi_get_device"
        for port in ports:
            address = structs.Address()
            netmask = structs.Address()
            gateway = structs.Address()
            self.optional(self.library.call, f"{prefix}_ip", *chip, *port, byref(address), byref(netmask))
            if address.text():
                yield quantities.inventory_of(roce_address=address.text(), roce_netmask=netmask.text())
                self.optional(self.library.call, f"{prefix}_gateway", *chip, *port, byref(gateway))
                yield quantities.inventory_of(roce_gateway=gateway.text())
                return

    def _network_devices(self, chip: ChipId) -> list[tuple[object, int]]:
        """Returns each network device's name and name length, which v2 takes in place of a port."""
        listed = self.optional(self._get, structs.NetworkDevices, "netdev_list_info", chip)
        return [(name.value, len(name.value)) for name in listed.names[: listed.count]] if listed else []

    def read_device(self, device: Device) -> Reading:
        """Reads a chip's load and memory."""
        reading = super().read_device(device)
        # A virtual NPU has no load of its own.
        return reading._replace(utilization=None) if device.inventory.get("vgpu") else reading

    def read_sensor(
        self, device: Device, call: Callable[[ChipId], MetricValues], metrics: MetricValues
    ) -> None:
        """Reads a sensor, except for a virtual NPU's power, which would be the whole chip's."""
        if device.inventory.get("vgpu") and call == self._power:
            return
        super().read_sensor(device, call, metrics)

    def load(self, handle: ChipId) -> MetricValues:
        """Asks for the same load that npu-smi shows for the chip."""
        kind = _OVERALL_LOAD if self._is_v2 else _AI_CORE_LOAD
        return {"utilization": self._get(c_uint, "utilization_rate", handle, kind).value}

    def memory(self, handle: ChipId) -> MetricValues:
        """Asks for the chip's HBM, or for its DDR if it has no HBM."""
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

    def sensor_calls(self) -> Sequence[Callable[[ChipId], MetricValues]]:
        """Returns the calls for temperature, power and clock."""
        return self._temperature, self._power, self._clock

    def _temperature(self, chip: ChipId) -> MetricValues:
        degrees = self._get(c_int, "temperature", chip).value
        return {} if degrees == -1 else {"temperature_c": degrees}  # -1 is a sentinel: all bits set

    def _power(self, chip: ChipId) -> MetricValues:
        """Asks for the chip's power.

        A 310P reports power only for the whole card, so that figure is used if the card has a single chip.
        """
        try:
            tenths = self._get(c_int, "power_info", chip)
        except SourceError as error:
            if not (self.is_unsupported(error) and self._is_alone_on_card(chip)):
                raise
            tenths = self.library.get(c_int, "dcmi_mcu_get_power_info", chip[0])
        return {"power_w": tenths.value / 10}

    def _is_alone_on_card(self, chip: ChipId) -> bool:
        if self._is_v2:
            return False  # v2 has no concept of cards
        card, chip_index = chip
        return chip_index == 0 and (card, 1) not in self.handles.values()

    def _clock(self, chip: ChipId) -> MetricValues:
        return {"clock_mhz": self._get(c_uint, "frequency", chip, _AI_CORE_CLOCK).value}

    def processes(self, handle: ChipId) -> list[Process]:
        """Asks for the processes on the chip, with their memory."""
        count = c_int()
        entries = (structs.ProcessMemory * _MAX_PROCESSES)()
        self.library.call(self._function("resource_info"), *handle, entries, byref(count))
        return [Process(entry.pid, entry.used_bytes) for entry in entries[: count.value]]

    def health(self, handle: ChipId) -> tuple[int | None, str | None]:
        """Asks for the chip's level of alarm. The library's error counts are not read."""
        return None, _ALARMS.get(self._get(c_uint, "health", handle).value)
