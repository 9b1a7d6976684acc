"""The interface between a vendor's code and the probe that runs it.

A vendor's module has two names. `SOURCES` maps each name in its entry of `vendors.VENDORS` to a callable that
makes a `Source` from a `Host`. `select(devices, host)` applies the vendor's masks, and returns a `Selection`.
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
    """Raised when a source has no library, tool, driver or device on this host. It is not tried again."""


class SourceError(Exception):
    """Raised when a source is installed but has failed as a whole. It is opened again after a pause."""


class DevicesChanged(Exception):
    """Raised when a source's list of devices is stale, as after MIG was rebuilt.

    The source is closed and opened again at once.
    """


class Deferred(Exception):
    """Raised when a list of processes cannot be had yet, as when the lock budget is spent.

    It is asked for again later.
    """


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
        """Reads utilization, memory and any other metric that comes with them at no cost.

        A device that answers with errors gets a status, and a silent one is left out. A reading that may be
        older than this call says when it was read.
        """

    def sensors(self, device: Device) -> Sequence[Sensor]:
        """Returns the functions that read the device's other metrics. It is called once for each device."""
        return ()

    def inventory(self, device: Device) -> Iterator[Inventory]:
        """Yields the fixed facts about a device that `discover` left out, about one driver call at a time.

        The first part has the power limit, if there is one.
        """
        return iter(())

    def read_memory(self, device: Device) -> int | None:
        """Reads only the used bytes. It is called between ticks, to catch short peaks."""
        return None

    def is_asleep(self, device: Device) -> bool:
        """Whether the device is powered down. No other source is then asked, as that could wake it."""
        return False

    def read_processes(self, device: Device, used_bytes: int | None) -> list[Process] | None:
        """Lists the processes that use the device, or returns None if they are unknown.

        May raise Deferred.
        """
        return None

    def pids_are_local(self) -> bool:
        """Whether `read_processes` gives the pids of this PID namespace, and not always the host's."""
        return False

    def subscribe(self, device: Device) -> None:  # noqa: B027 - most drivers have no events
        """Makes `read_events` tell of this device from now on."""

    def has_events(self, device: Device) -> bool:
        """Whether `subscribe` has worked."""
        return False

    def read_events(self, devices: Sequence[Device]) -> Iterator[Fault | Health]:
        """Yields what the driver has announced since the last call. It is called at each tick."""
        return iter(())

    def read_health(self, device: Device, not_before_ns: int) -> Iterator[Health]:
        """Yields the device's health, about one driver call at a time and the gravest part first.

        A costly part that has been read since `not_before_ns` may be left out.
        """
        return iter(())

    def close(self) -> None:  # noqa: B027 - most sources hold nothing
        """Lets go of the driver. Also called after a failed `discover`."""
