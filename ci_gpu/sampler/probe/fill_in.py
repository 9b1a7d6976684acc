"""Fills in metrics that the current source lacks, from the vendor's fallback ("stand-by") sources."""

from collections.abc import Callable, Collection, Mapping, Sequence

from ci_gpu.devices.common.stand_by import MetricsByDevice, StandBy
from ci_gpu.devices.common.tools import short_waits_s
from ci_gpu.devices.source import MetricValues, Source
from ci_gpu.model.devices import Device
from ci_gpu.settings import timeouts

_MAIN_METRICS = ("utilization", "memory_used_bytes")
_ALL_METRICS = (*_MAIN_METRICS, "temperature_c", "power_w", "clock_mhz")
_NOT_WORTH_A_TOOL = "clock_mhz"  # A costly tool is not run for this metric alone.
# Sources count memory differently, so these values must come from the same source as the used memory.
_WITH_USED_MEMORY = ("memory_total_bytes", "memory_free_bytes", "gtt_used_bytes", "gtt_total_bytes")

_MissingMetrics = dict[str, list[str]]  # by UUID


class FillIn:
    """Asks the stand-by sources, in order, for each metric that a reading lacks.

    A value from the current source is never replaced. If a tool also lacks a metric, it is not asked for that
    metric again.
    """

    def __init__(
        self,
        source: Source,
        devices: Sequence[Device],
        stand_bys: Sequence[StandBy],
        note_source: Callable[[str, str, str], None],
        is_believable_power: Callable[[str, float], bool],
    ) -> None:
        """`note_source` is called with the UUID, metric and source of each value that is filled in."""
        self._source = source
        self._stand_bys = stand_bys
        self._note_source = note_source
        self._is_believable_power = is_believable_power
        self._devices = {device.uuid: device for device in devices}
        self._has_metric: dict[tuple[str, str, str], bool] = {}  # keyed by (stand-by, UUID, metric)

    def complete(
        self, metrics: Mapping[str, MetricValues], sensed: Collection[str], wait_s: float | None = None
    ) -> None:
        """Adds missing values to `metrics`, which is keyed by UUID.

        `sensed` lists the devices whose sensors have all been read. The other devices get only the main
        metrics. A tick passes no `wait_s`, and never waits for a tool. A snapshot waits up to `wait_s`, or up
        to `timeouts.FILL_IN_S` if a main metric is missing.
        """
        awaits_earlier_stand_by = False
        for stand_by in self._stand_bys:
            missing = {} if awaits_earlier_stand_by else self._missing(stand_by, metrics, sensed)
            if not missing:
                stand_by.forget()
                continue
            answer = self._ask(stand_by, missing, wait_s)
            if answer is None:
                awaits_earlier_stand_by = True
                continue
            for uuid in missing.keys() & answer.keys():
                self._copy_figures(stand_by.name, missing[uuid], answer[uuid], metrics[uuid])

    def _missing(
        self, stand_by: StandBy, metrics: Mapping[str, MetricValues], sensed: Collection[str]
    ) -> _MissingMetrics:
        """Returns the metrics for which this stand-by should be asked."""
        missing = {}
        for uuid, values in metrics.items():
            wanted = _ALL_METRICS if uuid in sensed else _MAIN_METRICS
            names = [name for name in wanted if values[name] is None]
            if stand_by.is_costly:
                names = [name for name in names if self._is_worth_a_run(stand_by.name, uuid, name)]
            if names and self._may_be_asked(values):
                missing[uuid] = names
        return missing

    def _is_worth_a_run(self, tool: str, uuid: str, metric: str) -> bool:
        return self._has_metric.get((tool, uuid, metric), metric != _NOT_WORTH_A_TOOL)

    def _may_be_asked(self, values: MetricValues) -> bool:
        """Whether a device may be queried. A lost device has no data, and a sleeping one must not wake."""
        return values["status"] != "lost" and not self._source.is_asleep(self._devices[values["uuid"]])

    def _ask(
        self, stand_by: StandBy, missing: _MissingMetrics, wait_s: float | None
    ) -> MetricsByDevice | None:
        """Returns a stand-by's answer, or None if it has none yet."""
        self._source.host.working_on("")
        if wait_s is None:
            return stand_by.read(missing, 0)
        if any(name in _MAIN_METRICS for names in missing.values() for name in names):
            wait_s = timeouts.FILL_IN_S
        for short_wait_s in short_waits_s(self._source.host, wait_s):
            if answer := stand_by.read(missing, short_wait_s):
                return answer
        return None

    def _copy_figures(
        self, stand_by: str, names: Sequence[str], found: MetricValues, values: MetricValues
    ) -> None:
        """Copies the named metrics of one device from what a stand-by has `found` into its `values`."""
        uuid = values["uuid"]
        for name in names:
            figure = found.get(name)
            if not self._is_usable(uuid, name, figure):
                self._has_metric.setdefault((stand_by, uuid, name), False)
                continue
            self._has_metric[stand_by, uuid, name] = True
            values[name] = figure
            self._note_source(uuid, name, stand_by)
            if name == "memory_used_bytes":
                values.update({other: found[other] for other in _WITH_USED_MEMORY})
                _widen_read_times(values, found, self._source.host.clock.now_ns())
        has_main_metrics = all(values[name] is not None for name in _MAIN_METRICS)
        if has_main_metrics and values["status"] in ("error", "denied"):
            values["status"] = None

    def _is_usable(self, uuid: str, metric: str, figure: float | None) -> bool:
        if figure is None:
            return False
        if metric == "power_w":
            return self._is_believable_power(uuid, figure)
        return True


def _widen_read_times(values: MetricValues, found: MetricValues, now_ns: int) -> None:
    """Widens a reading's time range to cover the tool's run.

    This keeps a test from being charged with memory that was read before the test started.
    """
    if found["read_start_ns"] is None:
        return
    own_start_ns = values["read_start_ns"]
    own_end_ns = values["read_end_ns"]
    if own_start_ns is None:
        own_start_ns = found["read_start_ns"]
    if own_end_ns is None:
        own_end_ns = now_ns
    values["read_start_ns"] = min(found["read_start_ns"], own_start_ns)
    values["read_end_ns"] = max(found["read_end_ns"], own_end_ns)
