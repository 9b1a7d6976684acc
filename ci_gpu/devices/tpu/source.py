"""The `tpu-runtime` source.

Utilization is the runtime's duty cycle: the share of the last 5 s in which a program ran.
"""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from ci_gpu.devices.common import pci_device, quantities
from ci_gpu.devices.host import Host
from ci_gpu.devices.source import Absent, Deferred, Source
from ci_gpu.devices.tpu.chips import TpuChip, find_chips
from ci_gpu.devices.tpu.holders import HolderScan, find_holders, listening_sockets
from ci_gpu.devices.tpu.placement import RuntimeMetrics, merged, readings_by_chip
from ci_gpu.model.devices import Device, Inventory, Process
from ci_gpu.model.metrics import Reading

if TYPE_CHECKING:
    from ci_gpu.devices.tpu.service import MetricsClient

_PORTS_VARIABLE = "TPU_RUNTIME_METRICS_PORTS"
_DEFAULT_PORT = 8431
_MAX_PORTS = 16


def parse_ports(text: str) -> list[int] | None:
    """Parses a comma-separated list of ports, or returns None if it is invalid. Empty means the default."""
    ports = []
    for entry in filter(str.strip, text.split(",")):
        port = quantities.whole(entry)
        if port is None or not 0 < port < 1 << 16:
            return None
        if port not in ports:
            ports.append(port)
    if not ports:
        return [_DEFAULT_PORT]
    return ports if len(ports) <= _MAX_PORTS else None


class TpuRuntime(Source):
    """Reads TPUs by asking the metrics service of the workload's own runtime.

    While no workload is running, every figure is unknown. That is not an error, and each tick tries again.
    """

    reads_all_at_once = True

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._ports_text = host.job_variable(_PORTS_VARIABLE) or ""
        self._client: MetricsClient | None = None
        self._holders: HolderScan | None = None  # cached for the current tick
        # By port: the listening sockets, and the chips that the listening process has open.
        self._servers: dict[int, tuple[set[str], list[TpuChip]]] = {}
        self._warned: set[str] = set()

    def discover(self) -> list[Device]:
        """Lists the chips on the PCI bus, limited to this container's chips if it has any."""
        self._chips = find_chips(self.host.sysroot)
        if not self._chips:
            raise Absent("no PCI device is a TPU")
        self._client = self._open_client()
        # A container sees every chip in /sys, but has device nodes only for its own chips. A sidecar
        # container has no nodes at all, so it lists every chip.
        own = [
            chip for chip in self._chips if any(os.path.exists(self.host.path(node)) for node in chip.nodes)
        ]
        return [self._device(chip) for chip in own or self._chips]

    def _open_client(self) -> "MetricsClient | None":
        """Makes the client for the job's ports, or warns and returns None if that cannot be done."""
        ports = parse_ports(self._ports_text)
        if ports is None:
            self._warn(f"{_PORTS_VARIABLE} is not a list of up to {_MAX_PORTS} ports, such as 8431,8432")
            return None
        try:
            from ci_gpu.devices.tpu.service import MetricsClient
        except ImportError as error:
            self._warn(f"grpcio and protobuf cannot be loaded ({error})")
            return None
        return MetricsClient(ports)

    def _device(self, chip: TpuChip) -> Device:
        inventory = Inventory(pci_address=chip.address, architecture=chip.model.name)
        name = f"TPU {chip.model.name}"
        index = self._chips.index(chip)
        return Device(chip.uuid, index, name, "tpu", "tpu-runtime", aliases=chip.nodes, inventory=inventory)

    def inventory(self, device: Device) -> Iterator[Inventory]:
        """Yields the chip's NUMA node, CPU affinity and SR-IOV state from sysfs."""
        yield pci_device.pci_inventory(pci_device.pci_folder(self.host, device))

    def read(self, devices: Sequence[Device]) -> list[Reading]:
        """Queries the runtimes. A chip that no runtime reports on gets a reading without figures."""
        self._holders = None
        readings = {}
        start_ns = self.host.clock.now_ns()
        answers = self._ask()
        end_ns = self.host.clock.now_ns()
        if answers:
            with contextlib.suppress(Deferred):
                readings = self._match_to_chips(answers, devices)
        found = (readings.get(device.uuid, Reading(device.uuid)) for device in devices)
        return [reading._replace(read_start_ns=start_ns, read_end_ns=end_ns) for reading in found]

    def _ask(self) -> dict[int, RuntimeMetrics]:
        """Returns each answering runtime's metrics by its port, and warns of calls that failed."""
        if self._client is None:
            return {}
        self.host.on_call()
        answers = self._client.ask()
        self.host.on_call()
        for port, code in self._client.problems.items():
            self._warn(f"a call to the runtime's port {port} ended with {code}")
        return answers

    def _match_to_chips(
        self, answers: dict[int, RuntimeMetrics], devices: Sequence[Device]
    ) -> dict[str, Reading]:
        """Works out which chips the answers are about, and returns their readings by UUID.

        An answer that covers only some chips may come from another job, so it is used only if there is
        evidence of which chips it covers.
        """
        whole = merged(answers.values())
        if readings := readings_by_chip(whole, self._chips):
            return readings
        served = {port: self._chips_behind(port) for port in answers}
        for port, chips in served.items():
            matched = readings_by_chip(answers[port], chips)
            readings |= matched
            if chips and not matched:  # the process may still have been opening chips, so rescan next time
                del self._servers[port]
        if not any(served.values()) and self._job_chose_ports():
            uuids = {device.uuid for device in devices}
            readings = readings_by_chip(whole, [chip for chip in self._chips if chip.uuid in uuids])
        if not readings:
            self._warn("the runtime answers for only some chips, and nothing shows which")
        return readings

    def _job_chose_ports(self) -> bool:
        """Whether the job named the ports itself, and is not in a container that is watched from outside."""
        return bool(self._ports_text.strip()) and not self.host.container

    def _chips_behind(self, port: int) -> list[TpuChip]:
        """Returns the chips that the process which listens on this port has open."""
        sockets = listening_sockets(port)
        if port not in self._servers or self._servers[port][0] != sockets:
            listeners = [holder for holder in self._find_holders().found if holder.sockets & sockets]
            nodes = {node for holder in listeners for node in holder.nodes}
            self._servers[port] = sockets, [chip for chip in self._chips if nodes.intersection(chip.nodes)]
        return self._servers[port][1]

    def _find_holders(self) -> HolderScan:
        """Finds the processes that hold the chips.

        The scan reads every file descriptor of every process, so it is charged to the lock budget and runs at
        most once per tick.
        """
        if self._holders is None:
            if not self.host.lock_budget.allows("processes"):
                raise Deferred
            nodes = {
                os.path.realpath(self.host.path(node)): node for chip in self._chips for node in chip.nodes
            }
            self._holders = self.host.lock_budget.spend(
                "processes", 1, find_holders, nodes, self.host.on_call
            )
        return self._holders

    def read_processes(self, device: Device, used_bytes: int | None) -> list[Process] | None:
        """Lists the processes that have the chip's node open. Their memory is unknown."""
        holders = self._find_holders()
        owners = [
            Process(holder.pid) for holder in holders.found if holder.nodes.intersection(device.aliases)
        ]
        return owners if owners or holders.is_complete else None

    def pids_are_local(self) -> bool:
        """Always True, as the pids come from this process's own /proc."""
        return True

    def _warn(self, cause: str) -> None:
        if cause not in self._warned:
            self._warned.add(cause)
            self.host.warn(f"TPU figures are unknown: {cause}")

    def close(self) -> None:
        """Closes the connections to the runtimes."""
        if self._client:
            self._client.close()
