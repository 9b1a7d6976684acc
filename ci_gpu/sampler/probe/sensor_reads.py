"""Reads the metrics that cost a call each, such as temperature and power."""

from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence

from ci_gpu.devices.source import MetricValues, Sensor, Source
from ci_gpu.model.devices import Device


class SensorReads:
    """Reads the devices' sensors, and adds the values to a tick's metrics, which are keyed by UUID."""

    def __init__(self, source: Source) -> None:
        self.sensed: set[str] = set()  # The devices whose sensors have all been read in this tick.
        self._source = source
        self._now_ns = source.host.clock.now_ns
        self._working_on = source.host.working_on
        self._sensors_by_uuid: dict[str, Sequence[Sensor]] = {}
        self._quickest_by_uuid: dict[str, Sequence[Sensor]] = {}  # the fewest functions that read them all
        self._turns: deque[tuple[str, Sensor]] = deque()  # in turn order

    def use(self, devices: Sequence[Device], new_devices: Sequence[Device]) -> None:
        """Switches to reading `devices`. `new_devices` are those that have not been read before."""
        for device in new_devices:
            sensors = self._source.sensors(device)
            all_sensors = self._source.all_sensors(device)
            self._sensors_by_uuid[device.uuid] = sensors
            self._quickest_by_uuid[device.uuid] = (all_sensors,) if all_sensors else sensors
        self._turns = deque()
        for device in devices:
            self._turns.extend((device.uuid, sensor) for sensor in self._sensors_by_uuid[device.uuid])

    def read_in_turn(self, metrics: Mapping[str, MetricValues]) -> Iterator[bool]:
        """Reads each sensor once, yielding True after each. The next call resumes where this call stopped."""
        turns = self._turns
        asked_counts = Counter[str]()
        self.sensed.update(uuid for uuid in metrics if not self._sensors_by_uuid[uuid])
        for _ in range(len(turns)):
            uuid, sensor = turns[0]
            turns.rotate(-1)
            if uuid not in metrics or metrics[uuid]["status"] == "lost":
                continue
            self._working_on(uuid)
            sensor(metrics[uuid])
            asked_counts[uuid] += 1
            if asked_counts[uuid] == len(self._sensors_by_uuid[uuid]):
                self.sensed.add(uuid)
            yield True

    def read_all(self, metrics: Mapping[str, MetricValues], until_ns: int) -> None:
        """Reads all sensors directly. On a quick driver, taking turns would cost more than the calls."""
        for uuid, values in metrics.items():
            if values["status"] != "lost" and self._now_ns() < until_ns:
                self._working_on(uuid)
                for sensor in self._quickest_by_uuid[uuid]:
                    sensor(values)
                self.sensed.add(uuid)
