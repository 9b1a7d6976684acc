"""Puts a sample together from the main reads, the sensors, the peaks and the stand-by sources."""

from collections.abc import Sequence

from ci_gpu.devices.common.stand_by import StandBy
from ci_gpu.devices.source import MetricValues, Source
from ci_gpu.model.devices import Device
from ci_gpu.model.metrics import Reading
from ci_gpu.model.records import Sample
from ci_gpu.sampler.probe.fill_in import FillIn
from ci_gpu.sampler.probe.optional_reads import OptionalReads
from ci_gpu.sampler.probe.peaks import Peaks

SampleMetrics = dict[str, MetricValues]  # by UUID


class SampleBuilder:
    """Opens a sample's readings for the sensors to add to, and then checks and completes them."""

    def __init__(
        self,
        source: Source,
        devices: Sequence[Device],
        stand_bys: Sequence[StandBy],
        optional: OptionalReads,
        peaks: Peaks,
    ) -> None:
        self._sensors = optional.sensors
        self._inventory = optional.inventory
        self._peaks = peaks
        self._fill_in = FillIn(
            source,
            devices,
            stand_bys,
            self._inventory.note_metric_source,
            self._inventory.is_believable_power,
        )
        self._energy_j: dict[str, float] = {}  # by UUID: its counter's latest value
        self._reused_metrics: SampleMetrics = {device.uuid: {} for device in devices}  # reused at each tick

    def metrics_of(self, sample: Sample) -> SampleMetrics:
        """Copies a sample's readings into dictionaries, to which sensors and other sources can add."""
        metrics = {}
        for reading in sample.readings:
            values = self._reused_metrics[reading.uuid]
            values.update(zip(Reading._fields, reading))  # noqa: B905 - `strict` makes it slower
            metrics[reading.uuid] = values
        self._peaks.add_to(metrics)
        return metrics

    def completed(self, sample: Sample, metrics: SampleMetrics, wait_s: float | None = None) -> Sample:
        """Builds the final sample from `metrics`, dropping implausible values and filling in missing ones."""
        for uuid, values in metrics.items():
            power_w = values["power_w"]
            if power_w is not None and not self._inventory.is_believable_power(uuid, power_w):
                values["power_w"] = None
        self._fill_in.complete(metrics, self._sensors.sensed, wait_s)
        self._sensors.sensed.clear()
        readings = []
        for uuid, values in metrics.items():
            energy_j = values["energy_j"]
            if energy_j is not None:
                if energy_j == self._energy_j.get(uuid) and _is_under_load(values):
                    values["energy_j"] = None  # A counter that does not advance under load is invalid.
                self._energy_j[uuid] = energy_j
            readings.append(tuple.__new__(Reading, values.values()))  # far faster than Reading(**values)
        return Sample(sample.time_ns, tuple(readings), sample.duration_ns)


def _is_under_load(values: MetricValues) -> bool:
    return bool(values["power_w"] or values["utilization"])
