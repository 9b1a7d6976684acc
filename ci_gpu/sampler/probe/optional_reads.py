"""Sensors, health and inventory, in steps of about one call, which give way when time is short."""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence

from ci_gpu.devices.common.quantities import is_past_limit
from ci_gpu.devices.source import MetricValues, Sensor, Source
from ci_gpu.model.devices import Device, Health, Inventory
from ci_gpu.model.records import Fault
from ci_gpu.model.units import NS_PER_S
from ci_gpu.sampler.protocol import Inventories, Message

_COSTLY_HEALTH_EVERY_NS = 30 * NS_PER_S


class OptionalReads:
    """Each kind goes round all devices, so that the gravest of every device comes before the rest of any."""

    def __init__(self, source: Source, devices: Sequence[Device], send: Callable[[Message], None]) -> None:
        self.devices: Sequence[Device] = ()
        self.inventories = {device.uuid: Inventory(**device.inventory) for device in devices}
        self.sensed: set[str] = set()  # the devices whose sensors have all been asked in this tick
        self._source = source
        self._send = send
        self._now_ns = source.host.clock.now_ns
        self._working_on = source.host.working_on
        self._sensors_by_uuid: dict[str, Sequence[Sensor]] = {}
        self._sensors: deque[tuple[str, Sensor]] = deque()  # the one whose turn it is comes first
        self._unsubscribed: list[Device] = []
        self._inventory_steps: dict[str, Iterator[Inventory]] = {}
        self._inventory_begun: set[str] = set()
        self._has_new_inventory = False
        self._health_steps: deque[tuple[str, Iterator[Health]]] = deque()
        self._next_health_ns = 0
        self._told: dict[str, list[object]] = {}  # by UUID: the latest of each field of Health
        self._is_healths_turn = False

    def use(self, devices: Sequence[Device]) -> None:
        for device in devices:
            if device.uuid not in self._sensors_by_uuid:
                self._sensors_by_uuid[device.uuid] = self._source.sensors(device)
                self._inventory_steps[device.uuid] = self._source.inventory(device)
                self._unsubscribed.append(device)
        self.devices = devices
        self._sensors = deque((d.uuid, sensor) for d in devices for sensor in self._sensors_by_uuid[d.uuid])
        self.begin_health(0)

    @property
    def has_steps(self) -> bool:
        return bool(self._health_steps or self._inventory_steps or self._unsubscribed)

    @property
    def has_health_steps(self) -> bool:
        return bool(self._health_steps)

    @property
    def has_subscribed(self) -> bool:
        return not self._unsubscribed

    def step(self) -> None:
        if self._unsubscribed:  # an event from before that is never delivered
            device = self._unsubscribed.pop(0)
            self._working_on(device.uuid)
            self._source.subscribe(device)
            return
        self._is_healths_turn = not self._is_healths_turn
        if self._health_steps and (self._is_healths_turn or not self._inventory_steps):
            self.step_health()
        elif self._inventory_steps:
            self._step_inventory(next(iter(self._inventory_steps)))

    def begin_health(self, not_before_ns: int) -> None:
        self._next_health_ns = self._now_ns() + round(self._source.health_interval_s * NS_PER_S)
        self._health_steps = deque((d.uuid, self._source.read_health(d, not_before_ns)) for d in self.devices)

    def step_health(self) -> None:
        uuid, steps = self._health_steps.popleft()
        self._working_on(uuid)
        if (health := next(steps, None)) is not None:
            self._health_steps.append((uuid, steps))
            self._tell_if_changed(health)
        else:
            self._note_whether_it_reports_faults(uuid)

    def note_source(self, uuid: str, metric: str, source: str) -> None:
        known = self.inventories[uuid].get("metric_sources", {})
        if known.get(metric) != source:
            self._add_inventory(uuid, {"metric_sources": known | {metric: source}})

    def read_events(self) -> Iterator[None]:
        """Yields after each, so that it can be sent before the next call. Begins health if that is due."""
        self._working_on("")
        now_ns = self._now_ns()
        for news in self._source.read_events(self.devices):
            if isinstance(news, Fault):
                self._send(news)
            else:
                self._tell_if_changed(news)
            self.begin_health(now_ns)  # a job seldom outlives a fault by long
            yield
        if now_ns >= self._next_health_ns and not self._health_steps:
            self.begin_health(now_ns - _COSTLY_HEALTH_EVERY_NS)

    def read_sensors(self, metrics: Mapping[str, MetricValues]) -> Iterator[bool]:
        """Adds to `metrics`, by UUID, and yields after each sensor. The next tick goes on where it stops."""
        sensors = self._sensors
        asked = Counter[str]()
        self.sensed.update(uuid for uuid in metrics if not self._sensors_by_uuid[uuid])
        for _ in range(len(sensors)):
            uuid, sensor = sensors[0]
            sensors.rotate(-1)
            if uuid in metrics and metrics[uuid]["status"] != "lost":
                self._working_on(uuid)
                sensor(metrics[uuid])
                asked[uuid] += 1
                if asked[uuid] == len(self._sensors_by_uuid[uuid]):
                    self.sensed.add(uuid)
                yield True

    def read_all_sensors(self, metrics: Mapping[str, MetricValues], until_ns: int) -> None:
        """For a driver so quick that taking turns would cost more than its calls."""
        for uuid, values in metrics.items():
            if values["status"] != "lost" and self._now_ns() < until_ns:
                self._working_on(uuid)
                for sensor in self._sensors_by_uuid[uuid]:
                    sensor(values)
                self.sensed.add(uuid)

    def is_believable(self, uuid: str, power_w: float) -> bool:
        if uuid not in self._inventory_begun:
            self._step_inventory(uuid)
        inventory = self.inventories[uuid]
        return power_w <= inventory.get("power_limit_w", 0) or not is_past_limit(power_w, inventory)

    def take_inventories(self) -> Mapping[str, Inventory]:
        self._has_new_inventory = False
        return self.inventories

    def send_settled_inventories(self) -> None:
        """Not while pieces are still coming, since each sending is a record."""
        if not self._inventory_steps:
            self.send_inventories()

    def send_inventories(self) -> None:
        if self._has_new_inventory:
            self._send(Inventories(self.take_inventories()))

    def _note_whether_it_reports_faults(self, uuid: str) -> None:
        """After a whole round of health, which comes after `subscribe`."""
        if not self.inventories[uuid].get("reports_faults"):
            has_health = any(value is not None for value in self._told.get(uuid, [])[1:])
            has_events = any(self._source.has_events(d) for d in self.devices if d.uuid == uuid)
            does = has_events or (has_health and not self._source.faults_need_events)
            if does != self.inventories[uuid].get("reports_faults"):
                self._add_inventory(uuid, {"reports_faults": does})

    def _add_inventory(self, uuid: str, part: Inventory) -> None:
        self.inventories[uuid] |= part
        self._has_new_inventory = True

    def _step_inventory(self, uuid: str) -> None:
        self._inventory_begun.add(uuid)
        steps = self._inventory_steps.pop(uuid)
        if any(device.uuid == uuid for device in self.devices):
            self._working_on(uuid)
            if (part := next(steps, None)) is not None:
                self._inventory_steps[uuid] = steps
                self._add_inventory(uuid, part)

    def _tell_if_changed(self, health: Health) -> None:
        told = self._told.setdefault(health.uuid, [health.uuid, *[None] * len(health)])
        is_news = False
        for place, value in enumerate(health):
            if value is not None and value != told[place]:
                told[place] = value
                is_news = True
        if is_news:
            self._send(health)
