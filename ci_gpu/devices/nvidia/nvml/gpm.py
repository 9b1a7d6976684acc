"""GPU performance monitoring (GPM): the counters of Hopper and later cards, for a whole GPU or a slice."""

import ctypes
from itertools import chain
from struct import Struct

import pynvml

from ci_gpu.devices.nvidia.nvml.handle import Handle
from ci_gpu.devices.source import MetricValues
from ci_gpu.model.units import MIB

_MIN_WINDOW_S = 0.105  # the driver requires its two samples to be over 100 ms apart
_PERCENTS = {
    "utilization": pynvml.NVML_GPM_METRIC_GRAPHICS_UTIL,
    "sm_activity": pynvml.NVML_GPM_METRIC_SM_UTIL,
    "sm_occupancy": pynvml.NVML_GPM_METRIC_SM_OCCUPANCY,
    "tensor_activity": pynvml.NVML_GPM_METRIC_ANY_TENSOR_UTIL,
    "dram_activity": pynvml.NVML_GPM_METRIC_DRAM_BW_UTIL,
}
_TRAFFIC = {  # the sent and received metrics, in MiB/s
    "pcie_bytes_per_s": (pynvml.NVML_GPM_METRIC_PCIE_TX_PER_SEC, pynvml.NVML_GPM_METRIC_PCIE_RX_PER_SEC),
    "link_bytes_per_s": (
        pynvml.NVML_GPM_METRIC_NVLINK_TOTAL_TX_PER_SEC,
        pynvml.NVML_GPM_METRIC_NVLINK_TOTAL_RX_PER_SEC,
    ),
}
_IDS = [*_PERCENTS.values(), *chain.from_iterable(_TRAFFIC.values())]  # in the order of the request
_MAX_MIB_PER_S = 1 << 24  # larger values are treated as bad readings

# The request is written and read with `struct`, which is ten times faster than the binding's fields.
_SAMPLES = Struct("PP")  # the earlier and the later one
_SAMPLES_OFFSET = pynvml.c_nvmlGpmMetricsGet_t.sample1.offset
_METRICS_OFFSET = pynvml.c_nvmlGpmMetricsGet_t.metrics.offset
# Each metric starts with 16 bytes: its id, return code and value.
_REST_BYTES = ctypes.sizeof(pynvml.c_nvmlGpmMetric_t) - 16
_ERRORS = Struct(f"4xI8x{_REST_BYTES}x" * len(_IDS))
_VALUES = Struct(f"8xd{_REST_BYTES}x" * len(_IDS))


class _Request:
    """A request for all of the metrics, into which the driver writes its answers."""

    def __init__(self) -> None:
        request = pynvml.c_nvmlGpmMetricsGet_t(pynvml.NVML_GPM_METRICS_GET_VERSION, len(_IDS))
        for index, metric_id in enumerate(_IDS):
            request.metrics[index].metricId = metric_id
        self.pointer = ctypes.byref(request)
        self.memory = memoryview(request).cast("B")


class Gpm:
    """Reads the performance counters, by having the driver compare two samples of them.

    Support for the counters is detected by sampling them, because NVML's support query is unreliable.
    """

    def __init__(self, card: Handle, gpu_instance: int | None, longest_window_s: float) -> None:
        self._card = card
        self._longest_window_s = longest_window_s
        self._library = Handle(card.session)
        self._sample_call: tuple[str] | tuple[str, int] = ("nvmlGpmSampleGet",)
        if gpu_instance is not None:
            self._sample_call = ("nvmlGpmMigSampleGet", gpu_instance)
        # (time, sample) pairs, oldest first. Several are kept when ticks are closer together than
        # _MIN_WINDOW_S.
        self._taken: list[tuple[float, ctypes.c_void_p]] = []
        self._spare: list[ctypes.c_void_p] = []  # allocated sample buffers that can be reused
        self._request: _Request | None = None  # reused, as it takes many kilobytes
        self.is_unsupported = False
        self.is_warming_up = False  # True if counters work, but there is no pair of samples to compare

    def read(self) -> MetricValues:
        """Takes a sample, and returns each metric's mean since the newest sample that is old enough."""
        if self.is_unsupported:  # saves six calls a tick on each card before Hopper
            return {}
        self.is_warming_up = False
        sample = self._spare.pop() if self._spare else self._new_sample()
        if sample is None:
            return {}
        now_s = self._card.now_s()
        if not self._card.call(*self._sample_call, sample):
            self._spare.append(sample)
            self.is_unsupported = self._card.is_unsupported
            return {}
        self._taken.append((self._card.now_s(), sample))
        while len(self._taken) > 1 and now_s - self._taken[1][0] > _MIN_WINDOW_S:
            self._spare.append(self._taken.pop(0)[1])
        taken_s, earlier = self._taken[0]
        self.is_warming_up = not _MIN_WINDOW_S < now_s - taken_s <= self._longest_window_s
        return {} if self.is_warming_up else self._compare(earlier, sample)

    def read_sensor(self, metrics: MetricValues) -> None:
        """Adds a whole GPU's counters to `metrics`, except utilization, which must match nvidia-smi's."""
        if counted := self.read():
            counted.pop("utilization", None)
            metrics.update(counted)

    def close(self) -> None:
        """Frees the samples."""
        for sample in (*self._spare, *(sample for _, sample in self._taken)):
            self._library.ask("nvmlGpmSampleFree", sample)

    def _new_sample(self) -> ctypes.c_void_p | None:
        sample = self._library.ask("nvmlGpmSampleAlloc")
        return None if sample is None else ctypes.cast(sample, ctypes.c_void_p)

    def _compare(self, earlier: ctypes.c_void_p, later: ctypes.c_void_p) -> MetricValues:
        """Returns the plausible metrics between two samples."""
        if self._request is None:
            self._request = _Request()
        request = self._request
        _SAMPLES.pack_into(request.memory, _SAMPLES_OFFSET, earlier.value, later.value)
        if not self._library.call("nvmlGpmMetricsGet", request.pointer):
            return {}
        errors = _ERRORS.unpack_from(request.memory, _METRICS_OFFSET)
        values = _VALUES.unpack_from(request.memory, _METRICS_OFFSET)
        metrics: MetricValues = {}
        place = 0
        for name in _PERCENTS:
            percent = values[place]
            if not errors[place] and 0 <= percent <= 101:  # Counters can overshoot a little.
                metrics[name] = round(percent * 100) / 100 if percent < 100 else 100
            place += 1
        for name in _TRAFFIC:
            sent = values[place]
            received = values[place + 1]
            has_failed = errors[place] or errors[place + 1]
            if not has_failed and 0 <= sent < _MAX_MIB_PER_S and 0 <= received < _MAX_MIB_PER_S:
                metrics[name] = round((sent + received) * MIB)
            place += 2
        return metrics
