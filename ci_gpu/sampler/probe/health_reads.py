"""Reads the devices' health, and the events by which a driver announces faults."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence

from ci_gpu.devices.source import Source
from ci_gpu.model.devices import Device, Health
from ci_gpu.model.records import Fault
from ci_gpu.model.units import NS_PER_S
from ci_gpu.sampler.probe.inventory_reads import InventoryReads
from ci_gpu.sampler.protocol import Message

_COSTLY_HEALTH_EVERY_NS = 30 * NS_PER_S


class HealthReads:
    """Reads health in rounds, and sends what has changed.

    Within a round the devices take turns, so each device's most serious indicator is read first.
    """

    def __init__(self, source: Source, inventory: InventoryReads, send: Callable[[Message], None]) -> None:
        self.steps: deque[tuple[Device, Iterator[Health]]] = deque()  # The remaining reads of this round.
        self.unsubscribed: list[Device] = []  # The devices whose events are not subscribed to yet.
        self._source = source
        self._inventory = inventory
        self._send = send
        self._now_ns = source.host.clock.now_ns
        self._working_on = source.host.working_on
        self._devices: Sequence[Device] = ()
        self._next_round_ns = 0
        self._sent: dict[str, dict[str, object]] = {}  # by UUID: the latest value of each field of Health
        self._current: set[Health] = set()  # the reports that are known to agree with `_sent`

    def use(self, devices: Sequence[Device], new_devices: Sequence[Device]) -> None:
        """Switches to reading `devices`. `new_devices` are those that have not been read before."""
        self._devices = devices
        self.unsubscribed += new_devices
        self.begin_round(not_before_ns=0)

    def subscribe_next(self) -> None:
        """Subscribes to the next device's driver events."""
        device = self.unsubscribed.pop(0)
        self._working_on(device.uuid)
        self._source.subscribe(device)

    def begin_round(self, not_before_ns: int) -> None:
        """Starts a new round. A costly value may be skipped if it has been read since `not_before_ns`."""
        source = self._source
        self._next_round_ns = self._now_ns() + round(source.health_interval_s * NS_PER_S)
        self.steps = deque((device, source.read_health(device, not_before_ns)) for device in self._devices)

    def step(self) -> None:
        """Reads the next health value of the device whose turn it is."""
        device, steps = self.steps.popleft()
        self._working_on(device.uuid)
        health = next(steps, None)
        if health is None:
            self._note_whether_it_reports_faults(device)
        else:
            self.steps.append((device, steps))
            self._send_if_changed(health)

    def read_events(self) -> Iterator[None]:
        """Sends the driver's new events, and begins a round if one is due.

        It yields after each event, so that the caller can flush it before the next call, which may hang.
        """
        self._working_on("")
        now_ns = self._now_ns()
        for event in self._source.read_events(self._devices):
            if isinstance(event, Fault):
                self._send(event)
            else:
                self._send_if_changed(event)
            self.begin_round(now_ns)  # Read health at once, because a job usually ends soon after a fault.
            yield
        if now_ns >= self._next_round_ns and not self.steps:
            self.begin_round(now_ns - _COSTLY_HEALTH_EVERY_NS)

    def _note_whether_it_reports_faults(self, device: Device) -> None:
        """Notes in a device's inventory whether its faults are detectable, once its round is complete."""
        noted = self._inventory.by_uuid[device.uuid].get("reports_faults")
        if noted:
            return
        reports_faults = self._reports_faults(device)
        if reports_faults != noted:
            self._inventory.add(device.uuid, {"reports_faults": reports_faults})

    def _reports_faults(self, device: Device) -> bool:
        if self._source.has_events(device):
            return True
        if self._source.faults_need_events:
            return False
        return bool(self._sent.get(device.uuid))

    def _send_if_changed(self, health: Health) -> None:
        if health in self._current:  # the usual case, which saves comparing each field
            return
        sent = self._sent.setdefault(health.uuid, {})
        stated = {field: value for field, value in health._asdict().items() if value is not None}
        del stated["uuid"]
        if not stated.items() <= sent.items():
            sent.update(stated)
            self._send(health)
            self._current.clear()
        self._current.add(health)
