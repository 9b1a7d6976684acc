"""Fills in what the source in use lacks from its vendor's later sources, metric by metric."""

from collections.abc import Callable, Collection, Mapping, Sequence

from ci_gpu.devices.common.tools import short_waits_s
from ci_gpu.devices.source import MetricValues, Source
from ci_gpu.devices.stand_by import Answer, StandBy
from ci_gpu.model.devices import Device
from ci_gpu.settings import timeouts

_MAIN = ("utilization", "memory_used_bytes")
_ALL = (*_MAIN, "temperature_c", "power_w", "clock_mhz")
_NOT_WORTH_A_TOOL = "clock_mhz"
# Sources count memory differently, so all of its figures come from one.
_WITH_USED_MEMORY = ("memory_total_bytes", "memory_free_bytes", "gtt_used_bytes", "gtt_total_bytes")

Missing = dict[str, list[str]]  # metrics, by UUID


class FillIn:
    """A figure of the source in use is never replaced. A tool that lacks a metric too is not asked again."""

    def __init__(
        self,
        source: Source,
        devices: Sequence[Device],
        stand_bys: Sequence[StandBy],
        note_source: Callable[[str, str, str], None],
        is_believable_power: Callable[[str, float], bool],
    ) -> None:
        """`note_source` is given the UUID, the metric and the source of each figure that is filled in."""
        self._source = source
        self._stand_bys = stand_bys
        self._note_source = note_source
        self._is_believable_power = is_believable_power
        self._devices = {device.uuid: device for device in devices}
        self._gives: dict[tuple[str, str, str], bool] = {}  # by source, UUID and metric

    def complete(
        self, metrics: Mapping[str, MetricValues], sensed: Collection[str], wait_s: float | None = None
    ) -> None:
        """`sensed` has the devices whose sensors have all been asked. Only a look waits for a tool."""
        is_awaited = False
        for stand_by in self._stand_bys:
            missing = {} if is_awaited else self._missing(stand_by, metrics, sensed)
            if not missing:
                stand_by.forget()
            elif (answer := self._ask(stand_by, missing, wait_s)) is None:
                is_awaited = True
            else:
                for uuid in missing.keys() & answer.keys():
                    self._take(stand_by.name, missing[uuid], answer[uuid], metrics[uuid])

    def _missing(
        self, stand_by: StandBy, metrics: Mapping[str, MetricValues], sensed: Collection[str]
    ) -> Missing:
        missing = {}
        for uuid, values in metrics.items():
            names = [name for name in (_ALL if uuid in sensed else _MAIN) if values[name] is None]
            if stand_by.is_costly:
                names = [
                    n for n in names if self._gives.get((stand_by.name, uuid, n), n != _NOT_WORTH_A_TOOL)
                ]
            if names and values["status"] != "lost" and not self._source.is_asleep(self._devices[uuid]):
                missing[uuid] = names
        return missing

    def _ask(self, stand_by: StandBy, missing: Missing, wait_s: float | None) -> Answer | None:
        self._source.host.working_on("")
        if wait_s is None:
            return stand_by.read(missing, 0)
        if any(name in _MAIN for names in missing.values() for name in names):
            wait_s = timeouts.FILL_IN_S
        answers = (stand_by.read(missing, each_s) for each_s in short_waits_s(self._source.host, wait_s))
        return next(filter(None, answers), None)

    def _take(self, source: str, names: Sequence[str], found: MetricValues, values: MetricValues) -> None:
        uuid = values["uuid"]
        for name in names:
            figure = found.get(name)
            if figure is None or (name == "power_w" and not self._is_believable_power(uuid, figure)):
                self._gives.setdefault((source, uuid, name), False)
                continue
            self._gives[source, uuid, name] = True
            values[name] = figure
            self._note_source(uuid, name, source)
            if name == "memory_used_bytes":
                values.update({other: found[other] for other in _WITH_USED_MEMORY})
                _widen_times(values, found, self._source.host.clock.now_ns())
        if values["status"] in ("error", "denied") and all(values[name] is not None for name in _MAIN):
            values["status"] = None


def _widen_times(values: MetricValues, found: MetricValues, now_ns: int) -> None:
    """A tool read it before the tick, and a test must not be given memory from before its start."""
    if found["read_start_ns"] is not None:
        values["read_start_ns"] = min(
            found["read_start_ns"], values["read_start_ns"] or found["read_start_ns"]
        )
        values["read_end_ns"] = max(found["read_end_ns"], values["read_end_ns"] or now_ns)
