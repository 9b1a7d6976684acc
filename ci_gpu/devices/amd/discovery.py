"""Finds the AMD or Hygon GPUs that this process may use.

Every AMD and Hygon source gets its device ids, order and partitions from this module.
"""

import os
from collections import Counter
from collections.abc import Iterator, Sequence

from ci_gpu.devices.amd.apu import has_no_carve_out, is_apu, with_both_pools
from ci_gpu.devices.amd.inventory import read_inventory
from ci_gpu.devices.amd.topology import Gpu, read_topology, unique_id
from ci_gpu.devices.common import quantities, sysfs
from ci_gpu.devices.common.rows import DeviceRow, as_devices
from ci_gpu.devices.host import Host
from ci_gpu.devices.source import Absent, SourceError
from ci_gpu.model.devices import Device, Health, Inventory, Process
from ci_gpu.model.metrics import Reading

PCI_VENDORS = {"amd": 0x1002, "hygon": 0x1D94}
_ASLEEP_STATES = ("suspending", "suspended", "resuming")


def hip_uuid(serial: object) -> str | None:
    """Converts a card's serial number to the id used in ROCm's masks, restoring any leading zeros."""
    number = unique_id(serial)
    return None if number is None else f"GPU-{number:016x}"


class Discovery:
    """Matches a source's rows to the GPUs in sysfs, and reads what only sysfs has."""

    def __init__(self, host: Host, vendor: str) -> None:
        self._host = host
        self._vendor = vendor
        self.topology = read_topology(host, PCI_VENDORS[vendor])
        # Opening a node can wake its card, so access is checked only once. When a container is watched from
        # outside, the check is skipped, because the container's grants decide instead.
        self.usable = [gpu for gpu in self.topology.gpus if host.container or self._can_open(gpu)]
        self.gpus: dict[str, Gpu] = {}  # by the UUID of the device
        self._without_carve_out: set[str] = set()  # the UUIDs of the APUs that have only GTT
        if self.usable:
            return
        if self.topology.gpus or self.topology.denied:
            raise Absent(f"no {vendor} GPU has a node in /dev/dri that this process can open")
        other_vendors = [pci_id for name, pci_id in PCI_VENDORS.items() if name != vendor]
        if any(read_topology(host, pci_id).gpus for pci_id in other_vendors):
            raise Absent(f"the GPUs behind /dev/kfd are not {vendor}'s")

    def _can_open(self, gpu: Gpu) -> bool:
        return sysfs.can_open(self._host.path(f"dev/dri/renderD{gpu.render_minor}"))

    def identify(self, rows: Sequence[DeviceRow], source: str, needs_all: bool = False) -> list[Device]:
        """Returns the usable devices among a tool's or a library's rows, in KFD order.

        Rows are matched by address or serial number, since each source numbers the GPUs in its own way. A
        usable GPU that has no row causes a warning, or an error if `needs_all` is set or a mask is in use.
        """
        listed = _as_listed(rows)
        is_masked = any(self._host.mask(f"{name}_VISIBLE_DEVICES") for name in ("ROCR", "HIP", "CUDA"))
        if not self.usable:  # sysfs is not mounted, so trust the source's list
            if is_masked and len(rows) > 1:
                self._host.warn(f"sysfs has no KFD topology, so the masks are counted in {source}'s order")
            return self.add_all(listed, source)
        if not all(gpu.address or gpu.unique_id for _, gpu in listed):
            if not self._can_trust_row_order(len(rows), is_masked):
                raise SourceError(f"{source} gives no PCI addresses, so the job's GPUs can't be told apart")
            return self.add_all(listed, source)
        joined = []
        for usable_gpu in self.usable:
            joined += [(row, usable_gpu) for row, listed_gpu in listed if _is_same(listed_gpu, usable_gpu)]
        if not joined:
            raise SourceError(f"{source} lists none of the GPUs that this process can open")
        if len(joined) < sum(bool(gpu.node_folder) for gpu in self.usable):
            problem = f"{source} misses a GPU that this process can open"
            if is_masked or needs_all:  # with a GPU missing, a mask's indexes would be off
                raise SourceError(problem)
            self._host.warn(problem)
        return self.add_all(joined, source)

    def _can_trust_row_order(self, row_count: int, is_masked: bool) -> bool:
        """Whether rows without addresses can safely be used in the order in which the tool lists them."""
        if row_count != len(self.usable):
            return False
        if any(gpu.partition is not None for gpu in self.usable):
            return False
        if not is_masked:
            return True
        # Tools list GPUs by address, while mask indexes follow KFD order, so the two orders must agree.
        addresses = [gpu.address for gpu in self.usable]
        return addresses == sorted(addresses)

    def add_all(self, pairs: Sequence[tuple[DeviceRow, Gpu]], source: str) -> list[Device]:
        """Converts each (row, GPU) pair to a device, and records the device's GPU in `gpus`."""
        rows = [self._completed(row, gpu) for row, gpu in pairs]
        devices = []
        for device, (_, gpu) in zip(as_devices(rows, self._vendor, source), pairs, strict=True):
            self.gpus[device.uuid] = gpu
            if device.inventory.get("unified_memory") and has_no_carve_out(gpu, device.name):
                self._without_carve_out.add(device.uuid)
            parent = device.inventory.get("parent")
            devices.append(device._replace(parent_uuid=parent, memory_pool=parent))
        return devices

    def _completed(self, row: DeviceRow, gpu: Gpu) -> DeviceRow:
        """Returns the row with the id, device nodes and inventory of its GPU filled in."""
        uuid = self._card_uuid(row, gpu)
        is_unified = self._vendor == "amd" and is_apu(gpu, row.name, row.inventory.get("gfx_target"))
        facts = quantities.inventory_of(unified_memory=quantities.true_or_unknown(is_unified))
        if gpu.address:
            facts["pci_address"] = gpu.address
        if gpu.partition is not None:
            facts["partition"] = True
            facts["parent"] = uuid
            uuid = f"{uuid}-p{gpu.partition}"
        own_nodes = () if gpu.render_minor is None else (f"/dev/dri/renderD{gpu.render_minor}",)
        return row._replace(uuid=uuid, inventory=row.inventory | facts, nodes=(*own_nodes, "/dev/dri"))

    def _card_uuid(self, row: DeviceRow, gpu: Gpu) -> str:
        if gpu.unique_id and (uuid := hip_uuid(f"{gpu.unique_id:x}")):
            return uuid
        if row.uuid:
            return row.uuid
        return f"{self._vendor}-{gpu.address or row.number}"

    def inventory(self, device: Device) -> Inventory:
        """Returns the source's inventory of a device, merged with the inventory from sysfs."""
        from_sysfs = read_inventory(self.gpus[device.uuid], self._host)
        # Prefer the gfx target from sysfs, because some tool releases misspell it, such as gfx9010 for
        # gfx90a.
        target = quantities.inventory_of(gfx_target=from_sysfs.get("gfx_target"))
        return from_sysfs | device.inventory | target

    def with_gtt(self, device: Device, reading: Reading) -> Reading:
        """Adds GTT to an APU's memory figures, since GTT holds most of an APU's memory in use.

        For a discrete card, the GTT figures are removed instead.
        """
        if device.uuid in self._without_carve_out:
            # This APU has no VRAM. What a source reports as VRAM is either zero or GTT again, so ignore it.
            reading = reading._replace(memory_used_bytes=0, memory_total_bytes=0)
        if device.inventory.get("unified_memory"):
            return with_both_pools(reading, self.gpus[device.uuid], self._host)
        if reading.gtt_used_bytes is None and reading.gtt_total_bytes is None:
            return reading
        return reading._replace(gtt_used_bytes=None, gtt_total_bytes=None)

    def is_asleep(self, device: Device) -> bool:
        """Whether runtime power management has suspended the card."""
        folder = self.gpus[device.uuid].folder
        return folder is not None and sysfs.read_text(f"{folder}/power/runtime_status") in _ASLEEP_STATES

    def read_partition(self, device: Device, load: float | None = None) -> Reading:
        """Returns a partition's reading. Its used memory is the sum of its processes' memory.

        The driver's sensors and memory counters cover the whole card, so they are not used.
        """
        node_folder = self.gpus[device.uuid].node_folder
        processes = self.processes(device)
        used_bytes = None
        if processes is not None:
            used_bytes = quantities.sum_if_all_known(process.memory_bytes for process in processes)
        bank = sysfs.read_pairs(f"{node_folder}/mem_banks/0/properties", " ") if node_folder else {}
        total_bytes = quantities.whole(bank.get("size_in_bytes"))
        reading = quantities.plausible(Reading(device.uuid, load, used_bytes, total_bytes))
        return reading._replace(memory_free_bytes=None)  # other partitions may share the memory pool

    def processes(self, device: Device) -> list[Process] | None:
        """Lists the processes that hold the device's VRAM, or None if KFD's files are unreadable."""
        node_folder = self.gpus[device.uuid].node_folder
        folder = self._host.path("sys/class/kfd/kfd/proc")
        gpu_id = sysfs.read_int(f"{node_folder}/gpu_id") if node_folder else None
        if not gpu_id or not os.access(folder, os.R_OK):
            return None
        found = []
        for pid in sysfs.numbered(folder):
            try:
                if size := int(sysfs.read_bytes(f"{folder}/{pid}/vram_{gpu_id}")):
                    found.append(Process(pid, size))
            except FileNotFoundError:  # the process has not opened this GPU, or has just exited
                continue
            except (OSError, ValueError):
                return None
        return found

    def health(self, device: Device) -> Iterator[Health]:
        """Yields a whole card's count of uncorrectable memory errors."""
        gpu = self.gpus[device.uuid]
        if gpu.folder and gpu.partition is None:
            count = sysfs.read_pairs(f"{gpu.folder}/ras/umc_err_count", ":").get("ue")
            yield Health(device.uuid, uncorrected_errors=quantities.whole(count))


def _as_listed(rows: Sequence[DeviceRow]) -> list[tuple[DeviceRow, Gpu]]:
    """Pairs each row with a `Gpu` built from the rows alone, without reading sysfs.

    Tools list a partition under its card's address, sometimes with the partition number as the PCI function.
    """
    rows_by_card = Counter(map(_card_key, rows))
    seen_by_card = Counter[tuple[str, str]]()
    listed = []
    for row in rows:
        address = row.inventory.get("pci_address", "")
        card = _card_key(row)
        slot, serial = card
        gpu = Gpu(address, unique_id=unique_id(serial))
        shares_card = any(card) and rows_by_card[card] > 1
        if shares_card or row.inventory.get("partition"):
            function = int(address[-1]) if address else 0
            gpu = gpu._replace(
                address=f"{slot}0" if address else "",
                partition=function if function > 0 else seen_by_card[card],
            )
        seen_by_card[card] += 1
        listed.append((row, gpu))
    return listed


def _card_key(row: DeviceRow) -> tuple[str, str]:
    """Returns a key shared by a card's partitions: the address without its function, and the serial."""
    serial = row.uuid.removeprefix("GPU-") if row.uuid else ""
    return row.inventory.get("pci_address", "")[:-1], serial


def _is_same(listed: Gpu, usable: Gpu) -> bool:
    if listed.address:
        return _function_address(listed) == _function_address(usable)
    return (listed.unique_id, listed.partition_number) == (usable.unique_id, usable.partition_number)


def _function_address(gpu: Gpu) -> str:
    """Returns the GPU's PCI address, with a partition's number as the function."""
    return f"{gpu.address[:-1]}{gpu.partition}" if gpu.partition else gpu.address
