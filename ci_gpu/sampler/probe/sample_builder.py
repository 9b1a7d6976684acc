"""Makes a sample's readings from the values that were read, and from the stand-by sources."""

from collections.abc import Sequence

from ci_gpu.devices.common.stand_by import StandBy
from ci_gpu.devices.source import MetricValues, Source
from ci_gpu.model.devices import Device
from ci_gpu.sampler.probe.fill_in import FillIn
from ci_gpu.sampler.probe.main_reads import SampleMetrics
from ci_gpu.sampler.probe.optional_reads import OptionalReads
from ci_gpu.sampler.protocol import ReadingRow


class SampleBuilder:
    """Checks and completes a tick's values, and turns them into readings."""

    def __init__(
        self,
        source: Source,
        devices: Sequence[Device],
        stand_bys: Sequence[StandBy],
        optional: OptionalReads,
    ) -> None:
        self._sensors = optional.sensors
        self._inventory = optional.inventory
        self._has_stand_bys = bool(stand_bys)
        self._fill_in = FillIn(
            source,
            devices,
            stand_bys,
            self._inventory.note_metric_source,
            self._inventory.is_believable_power,
        )
        self._energy_j: dict[str, float] = {}  # by UUID: its counter's latest value

    def rows(self, metrics: SampleMetrics, wait_s: float | None = None) -> list[ReadingRow]:
        """Builds the readings from `metrics`, dropping implausible values and filling in missing ones."""
        inventories = self._inventory.by_uuid
        for uuid, values in metrics.items():
            power_w = values["power_w"]
            if power_w is None or 0 < power_w <= inventories[uuid].get("power_limit_w", 0):
                continue  # the usual case, which saves a call
            if not self._inventory.is_believable_power(uuid, power_w):
                values["power_w"] = None
        if self._has_stand_bys:
            self._fill_in.complete(metrics, self._sensors.sensed, wait_s)
        self._sensors.sensed.clear()
        rows = []
        for uuid, values in metrics.items():
            energy_j = values["energy_j"]
            if energy_j is not None:
                if energy_j == self._energy_j.get(uuid) and _is_under_load(values):
                    values["energy_j"] = None  # A counter that does not advance under load is invalid.
                self._energy_j[uuid] = energy_j
            rows.append(tuple(values.values()))
        return rows


def _is_under_load(values: MetricValues) -> bool:
    return bool(values["power_w"] or values["utilization"])
