"""The AMD or Hygon GPUs that this process may use. Every source takes ids, order and partitions from here."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence

from ci_gpu.devices.amd.apu import has_no_carve_out, is_apu, with_both_pools
from ci_gpu.devices.amd.inventory import read_inventory
from ci_gpu.devices.amd.topology import Gpu, read_topology, unique_id
from ci_gpu.devices.common import quantities, sysfs
from ci_gpu.devices.common.rows import Row, as_devices
from ci_gpu.devices.host import Host
from ci_gpu.devices.source import Absent, SourceError
from ci_gpu.model.devices import Device, Health, Inventory, Process
from ci_gpu.model.metrics import Reading

PCI_VENDORS = {"amd": 0x1002, "hygon": 0x1D94}
_ASLEEP_STATES = ("suspending", "suspended", "resuming")


def hip_uuid(serial: object) -> str | None:
    """The id that ROCm's masks take. Tools drop its leading zeros."""
    number = unique_id(serial)
    return None if number is None else f"GPU-{number:016x}"


def _uuid_of(gpu: Gpu) -> str | None:
    return hip_uuid(f"{gpu.unique_id or 0:x}")


class Discovery:
    """Matches a source's rows to the GPUs in sysfs, and reads what only sysfs has."""

    def __init__(self, host: Host, vendor: str) -> None:
        self._host = host
        self._vendor = vendor
        self.topology = read_topology(host, PCI_VENDORS[vendor])
        # Opening a node can wake its card, so it is done once. From outside a container, its grant decides.
        self.usable = [gpu for gpu in self.topology.gpus if host.container or self._can_open(gpu)]
        self.gpus: dict[str, Gpu] = {}
        self._without_carve_out: set[str] = set()  # by UUID
        if (self.topology.gpus or self.topology.denied) and not self.usable:
            raise Absent(f"no {vendor} GPU has a node in /dev/dri that this process can open")
        others = (pci for name, pci in PCI_VENDORS.items() if name != vendor)
        if not self.usable and any(read_topology(host, pci).gpus for pci in others):
            raise Absent(f"the GPUs behind /dev/kfd are not {vendor}'s")

    def _can_open(self, gpu: Gpu) -> bool:
        return sysfs.can_open(self._host.path(f"dev/dri/renderD{gpu.render_minor}"))

    def identify(self, rows: Sequence[Row], source: str, needs_all: bool = False) -> list[Device]:
        """The usable devices among a tool's or library's rows, in KFD order. Their numbers prove nothing."""
        listed = _as_listed(rows)
        is_masked = any(self._host.mask(f"{name}_VISIBLE_DEVICES") for name in ("ROCR", "HIP", "CUDA"))
        if not self.usable:  # sysfs is not mounted, so the source's word has to do
            if is_masked and len(rows) > 1:
                self._host.warn(f"sysfs has no KFD topology, so the masks are counted in {source}'s order")
            return self.add_all(listed, source)
        if not all(gpu.address or gpu.unique_id for _, gpu in listed):
            addresses = [gpu.address for gpu in self.usable]
            is_split = any(gpu.partition is not None for gpu in self.usable)
            if len(rows) != len(addresses) or is_split or (is_masked and addresses != sorted(addresses)):
                raise SourceError(f"{source} gives no PCI addresses, so the job's GPUs can't be told apart")
            return self.add_all(listed, source)
        joined = [(row, mine) for mine in self.usable for row, gpu in listed if _is_same(gpu, mine)]
        if not joined:
            raise SourceError(f"{source} lists none of the GPUs that this process can open")
        if len(joined) < sum(bool(gpu.node_folder) for gpu in self.usable):
            problem = f"{source} misses a GPU that this process can open"
            if is_masked or needs_all:  # a mask would count the others wrongly
                raise SourceError(problem)
            self._host.warn(problem)
        return self.add_all(joined, source)

    def add_all(self, pairs: Sequence[tuple[Row, Gpu]], source: str) -> list[Device]:
        rows = []
        parents = []
        for row, gpu in pairs:
            card = _uuid_of(gpu) or row.uuid or f"{self._vendor}-{gpu.address or row.number}"
            parent = None if gpu.partition is None else card
            is_unified = self._vendor == "amd" and is_apu(gpu, row.name, row.inventory.get("gfx_target"))
            facts = quantities.inventory_of(
                pci_address=gpu.address or None,
                partition=bool(parent) or None,
                parent=parent,
                unified_memory=is_unified or None,
            )
            nodes = (
                ("/dev/dri",)
                if gpu.render_minor is None
                else (f"/dev/dri/renderD{gpu.render_minor}", "/dev/dri")
            )
            uuid = f"{card}-p{gpu.partition}" if parent else card
            rows.append(row._replace(uuid=uuid, inventory=row.inventory | facts, nodes=nodes))
            parents.append(parent)
        devices = as_devices(rows, self._vendor, source)
        self.gpus = {device.uuid: gpu for device, (_, gpu) in zip(devices, pairs, strict=True)}
        self._without_carve_out = {
            device.uuid
            for device in devices
            if device.inventory.get("unified_memory")
            if has_no_carve_out(self.gpus[device.uuid], device.name)
        }
        return [d._replace(parent_uuid=p, memory_pool=p) for d, p in zip(devices, parents, strict=True)]

    def inventory(self, device: Device) -> Inventory:
        from_sysfs = read_inventory(self.gpus[device.uuid], self._host)
        # Some releases of the tools spell the target wrongly, such as gfx9010 for gfx90a.
        target = quantities.inventory_of(gfx_target=from_sysfs.get("gfx_target"))
        return from_sysfs | device.inventory | target

    def with_gtt(self, device: Device, reading: Reading) -> Reading:
        """GTT counts only on an APU, where it holds most of what is in use."""
        if device.uuid in self._without_carve_out:
            # What a library or tool calls VRAM there is nothing, or GTT under another name.
            reading = reading._replace(memory_used_bytes=0, memory_total_bytes=0)
        if device.inventory.get("unified_memory"):
            return with_both_pools(reading, self.gpus[device.uuid], self._host)
        if reading.gtt_used_bytes is None and reading.gtt_total_bytes is None:
            return reading
        return reading._replace(gtt_used_bytes=None, gtt_total_bytes=None)

    def is_asleep(self, device: Device) -> bool:
        folder = self.gpus[device.uuid].folder
        return folder is not None and sysfs.read_text(f"{folder}/power/runtime_status") in _ASLEEP_STATES

    def read_partition(self, device: Device, load: float | None = None) -> Reading:
        """Sensors and memory counters are the whole card's. KFD alone says what is held on a partition."""
        node_folder = self.gpus[device.uuid].node_folder
        processes = self.processes(device)
        sizes = [process.memory_bytes for process in processes or ()]
        used = None if processes is None or None in sizes else sum(filter(None, sizes))
        bank = sysfs.read_pairs(f"{node_folder}/mem_banks/0/properties", " ") if node_folder else {}
        reading = quantities.plausible(
            Reading(device.uuid, load, used, quantities.whole(bank.get("size_in_bytes")))
        )
        return reading._replace(memory_free_bytes=None)  # its siblings may draw on the same pool

    def processes(self, device: Device) -> list[Process] | None:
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
            except FileNotFoundError:  # it has not opened this GPU, or has just ended
                continue
            except (OSError, ValueError):
                return None
        return found

    def health(self, device: Device) -> Iterator[Health]:
        gpu = self.gpus[device.uuid]
        if gpu.folder and gpu.partition is None:
            count = sysfs.read_pairs(f"{gpu.folder}/ras/umc_err_count", ":").get("ue")
            yield Health(device.uuid, uncorrected_errors=quantities.whole(count))


def _as_listed(rows: Sequence[Row]) -> list[tuple[Row, Gpu]]:
    """Tools give a partition its card's address, or that address with its number as the function."""
    addresses = [row.inventory.get("pci_address", "") for row in rows]
    cards = [(address[:-1], row.uuid) for row, address in zip(rows, addresses, strict=True)]
    sharing = Counter(cards)
    seen = Counter[tuple[str, str | None]]()
    listed = []
    for row, address, card in zip(rows, addresses, cards, strict=True):
        gpu = Gpu(address, unique_id=unique_id((row.uuid or "").removeprefix("GPU-")))
        if row.inventory.get("partition") or (any(card) and sharing[card] > 1):
            gpu = gpu._replace(
                address=address and address[:-1] + "0", partition=int(address[-1:] or 0) or seen[card]
            )
        seen[card] += 1
        listed.append((row, gpu))
    return listed


def _is_same(listed: Gpu, mine: Gpu) -> bool:
    if not listed.address:
        return (listed.unique_id, listed.partition or 0) == (mine.unique_id, mine.partition or 0)
    return _function_address(listed) == _function_address(mine)


def _function_address(gpu: Gpu) -> str:
    return f"{gpu.address[:-1]}{gpu.partition}" if gpu.partition else gpu.address
