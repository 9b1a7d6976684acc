"""Says what a device's process list shows of one process that runs tests."""

from collections.abc import Mapping
from math import inf

from ci_gpu.analysis.devices.occupancy import Occupancy, unexplained_bytes
from ci_gpu.analysis.test_memory.process_roles import processes_on
from ci_gpu.model.devices import Device
from ci_gpu.model.records import Processes
from ci_gpu.settings.thresholds import idle_use_bytes


class ListView:
    """One device's used memory and process list, as one process that runs tests sees them."""

    def __init__(
        self, now: Occupancy, uuid: str, device: Device, process: str | None, test_processes: set[str]
    ) -> None:
        listed = now.lists.get(uuid)
        self.uuid = uuid
        self.listed = listed
        self.device = device
        self.used_bytes = now.used_bytes[uuid]
        self.idle_bytes = idle_use_bytes(device)  # the device's usage with no process on it
        self.fresh_until_ns = fresh_until_ns(listed)
        # What the process and its subprocesses hold, if the list shows that.
        self.own_bytes = None if process is None else now.held_by(process, uuid, device)
        self.unexplained_bytes = unexplained_bytes(listed, test_processes)
        self.shows_subprocess = False
        for holder in processes_on(now.lists, uuid):
            self.shows_subprocess |= process in holder.lineage[1:]


class ListViews:
    """Makes views, and keeps the latest of each device.

    That saves going through every device's list for each test, although most tests change only one.
    """

    def __init__(self, devices: Mapping[str, Device], test_processes: set[str]) -> None:
        """Both arguments are live. Call `forget` whenever `test_processes` has grown."""
        self._devices = devices
        self._test_processes = test_processes
        self._latest: dict[str | None, dict[str, ListView]] = {}  # by process and UUID

    def changed(
        self,
        process: str | None,
        now: Occupancy,
        read: Mapping[str, int],
        earlier: Occupancy,
        earlier_read: Mapping[str, int],
    ) -> list[ListView]:
        """A process's views of those devices of a reading that differ from an earlier reading.

        A reading is a snapshot, and the used bytes of the devices that it covers.
        """
        latest = self._latest.setdefault(process, {})
        views = []
        for uuid, used_bytes in read.items():
            listed = now.lists.get(uuid)
            if used_bytes == earlier_read.get(uuid) and listed is earlier.lists.get(uuid):
                continue
            device = self._devices[uuid]
            view = latest.get(uuid)
            if not (
                view and view.listed is listed and view.used_bytes == used_bytes and view.device is device
            ):
                view = ListView(now, uuid, device, process, self._test_processes)
                latest[uuid] = view
            views.append(view)
        return views

    def forget(self) -> None:
        """Drops the views that were kept."""
        self._latest.clear()


def fresh_until_ns(listed: Processes | None) -> float:
    """The time after which a process list goes stale, if workers then exchange memory.

    Such an exchange leaves the device's total unchanged. A list that is marked outdated is always stale.
    """
    if listed is None:
        return inf
    if listed.outdated:
        return -inf
    # A list without `used_bytes` comes from a sampler or a tool that does not refresh lists after such an
    # exchange, so its age is not held against it.
    if not listed.processes or listed.used_bytes is None:
        return inf
    return listed.time_ns
