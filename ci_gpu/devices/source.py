"""The interface between a vendor's code and the probe that runs it.

Each vendor's module exports two names. `SOURCES` maps each source name that `vendors.VENDORS` lists for the
vendor to a callable that makes a `Source` from a `Host`. `select(devices, host)` applies the vendor's masks
and returns a `Selection`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

from ci_gpu.devices.host import Host
from ci_gpu.model.devices import Device, Health, Inventory, Process
from ci_gpu.model.metrics import Reading
from ci_gpu.model.records import Fault

MetricValues = dict[str, Any]  # keyed by `Reading` field name
NO_VALUES: MetricValues = dict.fromkeys(Reading._fields)  # to be copied, which keeps the fields' order
Sensor = Callable[[MetricValues], None]
"""A function that reads extra metrics, in about one driver call, into a device's values for this tick."""


class Absent(Exception):
    """Raised when a source has no library, tool, driver or device on this host. It is not tried again."""


class SourceError(Exception):
    """Raised when a source is installed but has failed as a whole. It is opened again after a pause."""


class DevicesChanged(Exception):
    """Raised when a source's list of devices is stale, for example after MIG was reconfigured.

    The source is closed and opened again at once.
    """


class Deferred(Exception):
    """Raised when a process list is not available yet, for example because the lock budget is spent.

    The probe asks again later.
    """


class Selection(NamedTuple):
    """The devices that the job may use once the masks have been applied."""

    devices: tuple[Device, ...]
    # What restricted the list: the mask's name, or "container" if a container hides some of the host's
    # devices.
    narrowed_by: str | None = None


class Source(ABC):
    """One way of reading one vendor's devices. It runs in a probe, so it may hang, crash or print.

    Utilization and memory are read first. Everything else is read one call at a time, as time allows.
    """

    # True if one read covers every device, as a tool's run does. Otherwise `read` gets one device at a time.
    reads_all_at_once: ClassVar[bool] = False
    # True if the source implements `read_memory`.
    reads_memory_alone: ClassVar[bool] = False
    # True if the source can act as a stand-by, supplying metrics that the vendor's preferred source lacks.
    fills_in: ClassVar[bool] = False
    # True if another thread may open and close a second instance while this one is in use.
    opens_twice: ClassVar[bool] = False
    # True if the vendor reports some faults only through events.
    faults_need_events: ClassVar[bool] = False
    # The time between health reads.
    health_interval_s = 10.0
    # Set by a source that reads all devices at once, when devices miss ticks because the source answers
    # slowly.
    is_slow = False

    def __init__(self, host: Host) -> None:
        self.host = host

    @abstractmethod
    def discover(self) -> list[Device]:
        """Opens the source and lists every device that this process may use, before any mask.

        A partitioned device is listed along with its partitions, whose `parent_uuid` refers to the device.
        """

    @abstractmethod
    def read(self, devices: Sequence[Device]) -> list[Reading]:
        """Reads utilization, memory and any other metric that comes with them at no cost.

        A device that returns errors gets a status, and a device that does not answer is left out. If a
        reading may be older than this call, its `read_start_ns` and `read_end_ns` say when it was taken.
        """

    def value_reader(self, device: Device) -> Callable[[], MetricValues]:
        """Returns a function that does `read` for one device, and gives all of the reading's fields by name.

        It is called once for each device. A source may override it, to save making a `Reading` at each tick.
        """
        return lambda: self.read((device,))[0]._asdict()

    def sensors(self, device: Device) -> Sequence[Sensor]:
        """Returns the functions that read the device's other metrics. It is called once for each device."""
        return ()

    def all_sensors(self, device: Device) -> Sensor | None:
        """Returns one function that does the work of the device's `sensors` faster, if there is one."""
        return None

    def inventory(self, device: Device) -> Iterator[Inventory]:
        """Yields the fixed facts about a device that `discover` left out, about one driver call at a time.

        The first item includes the power limit, if the device has one.
        """
        return iter(())

    def read_memory(self, device: Device) -> int | None:
        """Reads only the used bytes. It is called between ticks, to catch short peaks."""
        return None

    def is_asleep(self, device: Device) -> bool:
        """Whether the device is powered down. If so, stand-bys are not queried, as they could wake it."""
        return False

    def read_processes(self, device: Device, used_bytes: int | None) -> list[Process] | None:
        """Lists the processes that use the device, or returns None if they are unknown.

        May raise Deferred.
        """
        return None

    def pids_are_local(self) -> bool:
        """Whether `read_processes` returns pids from this PID namespace, rather than the host's pids."""
        return False

    def subscribe(self, device: Device) -> None:  # noqa: B027 - most drivers have no events
        """Subscribes to the device's events, so that `read_events` reports them."""

    def has_events(self, device: Device) -> bool:
        """Whether `subscribe` succeeded for this device."""
        return False

    def read_events(self, devices: Sequence[Device]) -> Iterator[Fault | Health]:
        """Yields the events that the driver has reported since the last call. It is called at each tick."""
        return iter(())

    def read_health(self, device: Device, not_before_ns: int) -> Iterator[Health]:
        """Yields the device's health, about one driver call at a time, the most serious checks first.

        An expensive check may be skipped if it has already run since `not_before_ns`.
        """
        return iter(())

    def close(self) -> None:  # noqa: B027 - most sources hold nothing
        """Releases the driver. It is also called after a failed `discover`."""
