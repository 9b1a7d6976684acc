"""What a vendor's module gives to the probe.

The module has `SOURCES: dict[str, Callable[[Host], Source]]`, keyed as in `vendors.VENDORS`, and
`select(devices, host) -> Selection`, which applies the vendor's masks.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

from ci_gpu.devices.host import Host
from ci_gpu.model.devices import Device, Health, Inventory, Process
from ci_gpu.model.metrics import Reading
from ci_gpu.model.records import Fault

MetricValues = dict[str, Any]  # by the name of a Reading's field
Sensor = Callable[[MetricValues], None]
"""Reads more of a device, in about one call, and adds that to the device's reading of this tick."""


class Absent(Exception):
    """This source has no library, tool, driver or device here. That is final."""


class SourceError(Exception):
    """The source is here and failed as a whole. It is opened again after a pause."""


class DevicesChanged(Exception):
    """The handles are stale, as after MIG was rebuilt. The source is closed and opened again at once."""


class Deferred(Exception):
    """The lock budget has no room for a list of processes now. It is asked for again."""


class Selection(NamedTuple):
    """The devices that the masks leave to the job."""

    devices: tuple[Device, ...]
    narrowed_by: str | None = None  # the mask's name, or "container" where that hides the host's others


class Source(ABC):
    """One way of reading one vendor's devices. It runs in a probe, so it may hang, crash or print.

    Utilization and memory come first. All else is asked for a call at a time, as time allows.
    """

    reads_all_at_once: ClassVar[bool] = False  # as a tool does; else `read` is given one device at a time
    reads_memory_alone: ClassVar[bool] = False  # whether it has `read_memory`
    fills_in: ClassVar[bool] = False  # whether it may have metrics that its vendor's earlier sources lack
    opens_twice: ClassVar[bool] = False  # whether another thread may open and close a second one beside it
    faults_need_events: ClassVar[bool] = False  # whether its vendor tells of some faults only in events
    health_interval_s = 10.0
    is_slow = False  # for one that reads all at once: a device is left out because its answer takes long

    def __init__(self, host: Host) -> None:
        self.host = host

    @abstractmethod
    def discover(self) -> list[Device]:
        """Opens the source and lists every device that this process may use, before any mask.

        A device that is split is listed along with its parts, which name it in `parent_uuid`.
        """

    @abstractmethod
    def read(self, devices: Sequence[Device]) -> list[Reading]:
        """Utilization, memory and what comes with them for nothing.

        A device that answers with errors gets a status, and a silent one is left out. A reading that may be
        from before this call says when it was read.
        """

    def sensors(self, device: Device) -> Sequence[Sensor]:
        """The other metrics. Asked once."""
        return ()

    def inventory(self, device: Device) -> Iterator[Inventory]:
        """What `discover` left out, piece by piece. The first has the power limit, if there is one."""
        return iter(())

    def read_memory(self, device: Device) -> int | None:
        """Used bytes, between ticks."""
        return None

    def is_asleep(self, device: Device) -> bool:
        """If so, no other source is asked for the metrics that are missing, since that could wake it."""
        return False

    def read_processes(self, device: Device, used_bytes: int | None) -> list[Process] | None:
        """The processes that use the device, or None if they are unknown. May raise Deferred."""
        return None

    def pids_are_local(self) -> bool:
        """False if `read_processes` gives the host's pids even inside a PID namespace."""
        return False

    def subscribe(self, device: Device) -> None:  # noqa: B027 - most drivers have no events
        """Makes `read_events` tell of this device from now on."""

    def has_events(self, device: Device) -> bool:
        """Whether `subscribe` has worked."""
        return False

    def read_events(self, devices: Sequence[Device]) -> Iterator[Fault | Health]:
        """What the driver has announced since the last call. Asked at each tick."""
        return iter(())

    def read_health(self, device: Device, not_before_ns: int) -> Iterator[Health]:
        """Piece by piece, the gravest first. A costly one that was read since that time may be left out."""
        return iter(())

    def close(self) -> None:  # noqa: B027 - most sources hold nothing
        """Lets go of the driver. Also called after a failed `discover`."""
