"""The performance counters of Hopper and later cards, for a whole GPU or a slice."""

import ctypes
import math
from struct import Struct
from typing import Any

import pynvml

from ci_gpu.devices.nvidia.nvml.handle import Handle
from ci_gpu.devices.source import MetricValues
from ci_gpu.model.units import MIB

_LEAST_WINDOW_S = 0.105  # the driver wants its two samples over 100 ms apart
_PERCENTS = {
    "utilization": pynvml.NVML_GPM_METRIC_GRAPHICS_UTIL,
    "sm_activity": pynvml.NVML_GPM_METRIC_SM_UTIL,
    "sm_occupancy": pynvml.NVML_GPM_METRIC_SM_OCCUPANCY,
    "tensor_activity": pynvml.NVML_GPM_METRIC_ANY_TENSOR_UTIL,
    "dram_activity": pynvml.NVML_GPM_METRIC_DRAM_BW_UTIL,
}
_TRAFFIC = {  # each way, in MiB/s
    "pcie_bytes_per_s": (pynvml.NVML_GPM_METRIC_PCIE_TX_PER_SEC, pynvml.NVML_GPM_METRIC_PCIE_RX_PER_SEC),
    "link_bytes_per_s": (
        pynvml.NVML_GPM_METRIC_NVLINK_TOTAL_TX_PER_SEC,
        pynvml.NVML_GPM_METRIC_NVLINK_TOTAL_RX_PER_SEC,
    ),
}
_IDS = [*_PERCENTS.values(), *(each for ids in _TRAFFIC.values() for each in ids)]
_MOST_MIB_PER_S = 1 << 24


class Gpm:
    """It finds out by sampling whether the card has the counters: the query for that is unreliable."""

    def __init__(self, card: Handle, gpu_instance: int | None, longest_window_s: float) -> None:
        self._card = card
        self._longest_window_s = longest_window_s
        self._library = Handle(card.session)
        self._get = ("nvmlGpmSampleGet",) if gpu_instance is None else ("nvmlGpmMigSampleGet", gpu_instance)
        self._taken: list[tuple[float, Any]] = []  # oldest first; several when ticks are under a window apart
        self._spare: list[Any] = []
        self._request: Any = None  # kept, as it takes many kilobytes
        self.is_warming_up = False  # it has counters, and no pair of samples to compare

    def read(self) -> MetricValues:
        """Means since the latest sample that is old enough, by the names of a Reading's fields."""
        self.is_warming_up = False
        sample = self._spare.pop() if self._spare else self._library.ask("nvmlGpmSampleAlloc")
        if sample is None:
            return {}
        now_s = self._card.now_s()
        if not self._card.call(*self._get, sample):
            self._spare.append(sample)
            return {}
        self._taken.append((self._card.now_s(), sample))
        while len(self._taken) > 1 and now_s - self._taken[1][0] > _LEAST_WINDOW_S:
            self._spare.append(self._taken.pop(0)[1])
        taken_s, earlier = self._taken[0]
        self.is_warming_up = not _LEAST_WINDOW_S < now_s - taken_s <= self._longest_window_s
        return {} if self.is_warming_up else self._compare(earlier, sample)

    def read_sensor(self, metrics: MetricValues) -> None:
        """A whole GPU's utilization stays the one that nvidia-smi shows."""
        if counted := self.read():
            counted.pop("utilization", None)
            metrics.update(counted)

    def close(self) -> None:
        for sample in (*self._spare, *(sample for _, sample in self._taken)):
            self._library.ask("nvmlGpmSampleFree", sample)

    def _compare(self, earlier: Any, later: Any) -> MetricValues:
        if self._request is None:
            self._prepare()
        self._request.sample1 = earlier
        self._request.sample2 = later
        if not self._library.call("nvmlGpmMetricsGet", self._pointer):
            return {}
        answers = self._unpack(self._request.metrics)
        values = [math.nan if error else value for error, value in zip(answers[::2], answers[1::2])]  # noqa: B905
        # Counters can overshoot a little. A NaN fails each comparison.
        metrics: MetricValues = {
            name: round(value * 100) / 100 if value < 100 else 100
            for name, value in zip(_PERCENTS, values)  # noqa: B905
            if 0 <= value <= 101
        }
        for place, name in enumerate(_TRAFFIC):
            sent, received = values[len(_PERCENTS) + 2 * place :][:2]
            if 0 <= sent < _MOST_MIB_PER_S and 0 <= received < _MOST_MIB_PER_S:
                metrics[name] = round((sent + received) * MIB)
        return metrics

    def _prepare(self) -> None:
        self._request = pynvml.c_nvmlGpmMetricsGet_t(pynvml.NVML_GPM_METRICS_GET_VERSION, len(_IDS))
        self._pointer = ctypes.byref(self._request)
        for place, metric_id in enumerate(_IDS):
            self._request.metrics[place].metricId = metric_id
        # Each metric's return code and value. The binding's fields would cost ten times as much.
        rest = ctypes.sizeof(pynvml.c_nvmlGpmMetric_t) - 16
        self._unpack = Struct(f"4xId{rest}x" * len(_IDS)).unpack_from
