"""Reads what does not change during a job, such as a device's driver version and power limit."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from ci_gpu.devices.common.quantities import is_past_limit
from ci_gpu.devices.source import Source
from ci_gpu.model.devices import Device, Inventory
from ci_gpu.sampler.protocol import Inventories, Message


class InventoryReads:
    """Gathers each device's inventory piece by piece, with the devices taking turns."""

    def __init__(self, source: Source, devices: Sequence[Device], send: Callable[[Message], None]) -> None:
        self.by_uuid = {device.uuid: Inventory(**device.inventory) for device in devices}
        self.steps: dict[str, Iterator[Inventory]] = {}  # The remaining reads by UUID, in turn order.
        self._source = source
        self._send = send
        self._uuids_in_use: set[str] = set()
        self._begun_uuids: set[str] = set()
        self.has_unsent = False

    def use(self, devices: Sequence[Device], new_devices: Sequence[Device]) -> None:
        """Switches to reading `devices`. `new_devices` are those that have not been read before."""
        self._uuids_in_use = {device.uuid for device in devices}
        for device in new_devices:
            self.steps[device.uuid] = self._source.inventory(device)

    def step(self) -> None:
        """Reads the next piece of inventory of the device whose turn it is."""
        self._step_device(next(iter(self.steps)))

    def add(self, uuid: str, part: Inventory) -> None:
        """Adds to a device's inventory."""
        self.by_uuid[uuid] |= part
        self.has_unsent = True

    def note_metric_source(self, uuid: str, metric: str, source: str) -> None:
        """Notes that one of a device's metrics comes from a stand-by source."""
        known = self.by_uuid[uuid].get("metric_sources", {})
        if known.get(metric) != source:
            self.add(uuid, {"metric_sources": known | {metric: source}})

    def is_believable_power(self, uuid: str, power_w: float) -> bool:
        """Whether a power reading is plausible, given the device's power limit."""
        if uuid not in self._begun_uuids:  # Read the first piece now, since it contains the limit.
            self._step_device(uuid)
        return not is_past_limit(power_w, self.by_uuid[uuid])

    def take(self) -> Mapping[str, Inventory]:
        """Returns the inventories by UUID, for the caller to send."""
        self.has_unsent = False
        return self.by_uuid

    def send_if_changed(self) -> None:
        """Sends the inventories if they have changed since they were last sent."""
        if self.has_unsent:
            self._send(Inventories(self.take()))

    def send_if_complete(self) -> None:
        """Sends changed inventories once all pieces are read, because each message becomes a record."""
        if not self.steps:
            self.send_if_changed()

    def _step_device(self, uuid: str) -> None:
        self._begun_uuids.add(uuid)
        steps = self.steps.pop(uuid)
        if uuid not in self._uuids_in_use:
            return
        self._source.host.working_on(uuid)
        part = next(steps, None)
        if part is not None:
            self.steps[uuid] = steps
            self.add(uuid, part)
